package uverbs

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/roced/roced/internal/abi"
)

// sysfs is the tree to which the preload library redirects the RDMA parts of
// /sys, and /dev/infiniband. A nil *sysfs keeps no tree.
type sysfs struct{ root string }

// entry is a file with a line of text, or a symbolic link.
type entry struct{ text, target string }

// fileSet maps paths in the tree to what they hold.
type fileSet map[string]entry

// Programs check that a device node is a character device which they may use.
// They never open this one: the preload library answers instead.
var deviceNode = entry{target: os.DevNull}

func newSysfs(runDir string) (*sysfs, error) {
	if runDir == "" {
		return nil, nil
	}
	t := &sysfs{filepath.Join(runDir, abi.SysfsName)}
	err := errors.Join(
		t.remove(),
		t.mkdir(filepath.Join(t.root, "class/infiniband")),
		t.write("class/infiniband_verbs/abi_version", entry{text: "6"}),
		t.write("class/misc/rdma_cm/abi_version", entry{text: "4"}),
		t.write("dev/infiniband/rdma_cm", deviceNode),
	)
	if err != nil {
		return nil, fmt.Errorf("writing the device tree: %w", err)
	}
	return t, nil
}

func (t *sysfs) remove() error {
	if t == nil {
		return nil
	}
	return os.RemoveAll(t.root)
}

// mkdir makes directories that all may read, whatever the umask.
func (t *sysfs) mkdir(dir string) error {
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := t.mkdir(filepath.Dir(dir)); err != nil {
		return err
	}
	if err := os.Mkdir(dir, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return os.Chmod(dir, 0o755)
}

// write replaces an entry in one step, since programs read at any moment.
func (t *sysfs) write(name string, e entry) error {
	path := filepath.Join(t.root, name)
	temporary := filepath.Join(filepath.Dir(path), "."+filepath.Base(path))
	err := t.mkdir(filepath.Dir(path))
	switch {
	case err != nil:
	case e.target != "":
		err = os.Symlink(e.target, temporary)
	default:
		err = errors.Join(os.WriteFile(temporary, []byte(e.text+"\n"), 0o644), os.Chmod(temporary, 0o644))
	}
	if err == nil {
		err = os.Rename(temporary, path)
	}
	if err != nil {
		_ = os.Remove(temporary)
	}
	return err
}

// directories are the parts of the tree that are the link's alone.
func (l *Link) directories() (node, verbs, device string) {
	uverbs := fmt.Sprint("uverbs", l.number)
	return "dev/infiniband/" + uverbs, "class/infiniband_verbs/" + uverbs, "class/infiniband/" + l.config.Name
}

// publish writes what differs from the link's last files; nil removes them all.
func (l *Link) publish(files fileSet) error {
	t := l.server.sysfs
	if t == nil || l.config.Device == nil {
		return nil
	}
	var errs []error
	if files == nil {
		node, verbs, device := l.directories()
		for _, name := range []string{node, verbs, device} {
			errs = append(errs, os.RemoveAll(filepath.Join(t.root, name)))
		}
		return errors.Join(errs...)
	}
	// In this order the device node comes last, and libibverbs lists no device without it.
	for _, name := range slices.Sorted(maps.Keys(files)) {
		if l.files[name] == files[name] {
			continue
		}
		if err := t.write(name, files[name]); err != nil {
			return fmt.Errorf("writing the device tree: %w", err)
		}
	}
	for name := range l.files {
		if _, kept := files[name]; !kept {
			errs = append(errs, os.Remove(filepath.Join(t.root, name)))
		}
	}
	l.files = files
	return errors.Join(errs...)
}

func (l *Link) describeFiles(port Port) fileSet {
	node, verbs, device := l.directories()
	guid := hexGroups(binary.BigEndian.AppendUint64(nil, l.config.GUID))
	state, physical := "1: DOWN", "3: Disabled"
	if port.Active {
		state, physical = "4: ACTIVE", "5: LinkUp"
	}
	speed := linkSpeed(port.SpeedMbps)
	ports := device + "/ports/1/"
	files := fileSet{
		node:                   deviceNode,
		verbs + "/ibdev":       {text: l.config.Name},
		verbs + "/abi_version": {text: "2"},
		// With no device number to look for, a failed open returns at once
		// instead of waiting five seconds for udev.
		verbs + "/dev": {text: "0:0"},

		device + "/node_type":                     {text: "1: CA"},
		device + "/node_guid":                     {text: guid},
		device + "/sys_image_guid":                {text: guid},
		device + "/node_desc":                     {text: "roced"},
		device + "/parent":                        {text: l.config.Netdev},
		device + "/device/net/" + l.config.Netdev: {target: "/sys/class/net/" + l.config.Netdev},

		ports + "state":      {text: state},
		ports + "phys_state": {text: physical},
		ports + "link_layer": {text: "Ethernet"},
		ports + "rate":       {text: speed.name},
		ports + "lid":        {text: "0x0"},
		ports + "pkeys/0":    {text: "0xffff"},
		// Unused GIDs are links to these, which take no memory in a tmpfs.
		ports + ".no_gid":   {text: hexGroups(make([]byte, 16))},
		ports + ".gid_type": {text: "RoCE v2"},
	}
	for i := range GIDTableLen {
		files[fmt.Sprint(ports, "gids/", i)] = entry{target: "../.no_gid"}
		files[fmt.Sprint(ports, "gid_attrs/types/", i)] = entry{target: "../../.gid_type"}
	}
	for _, gid := range port.GIDs {
		raw := gid.Addr.As16()
		files[fmt.Sprint(ports, "gids/", gid.Index)] = entry{text: hexGroups(raw[:])}
		files[fmt.Sprint(ports, "gid_attrs/ndevs/", gid.Index)] = entry{text: gid.Netdev}
	}
	return files
}

// hexGroups writes GUIDs and GIDs as sysfs does.
func hexGroups(b []byte) string {
	var groups []string
	for pair := range slices.Chunk(b, 2) {
		groups = append(groups, fmt.Sprintf("%x", pair))
	}
	return strings.Join(groups, ":")
}

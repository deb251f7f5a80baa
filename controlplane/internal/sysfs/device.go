package sysfs

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/roced/roced/internal/abi"
)

// Device is one verbs device in a Tree. One goroutine at a time uses it.
type Device struct {
	Tree         *Tree
	Number       int // the N of uverbsN
	Name, Netdev string
	GUID         uint64

	files fileSet // as last written
}

// Port is the part of a device that changes.
type Port struct {
	Active      bool
	Rate        string
	GIDTableLen int
	GIDs        []abi.GID // the entries in use
}

// Remove takes the device out of the tree.
func (d *Device) Remove() error {
	if d.Tree == nil {
		return nil
	}
	var errs []error
	node, verbs, device := d.directories()
	for _, name := range []string{node, verbs, device} {
		errs = append(errs, os.RemoveAll(filepath.Join(d.Tree.root, name)))
	}
	return errors.Join(errs...)
}

// directories are the parts of the tree that are the device's alone.
func (d *Device) directories() (node, verbs, device string) {
	uverbs := fmt.Sprint("uverbs", d.Number)
	return "dev/infiniband/" + uverbs, "class/infiniband_verbs/" + uverbs, "class/infiniband/" + d.Name
}

// Publish writes the files that have changed.
func (d *Device) Publish(port Port) error {
	t := d.Tree
	if t == nil {
		return nil
	}
	var errs []error
	files := d.describeFiles(port)
	// In this order the device node comes last, and libibverbs lists no device without it.
	for _, name := range slices.Sorted(maps.Keys(files)) {
		if d.files[name] == files[name] {
			continue
		}
		if err := t.write(name, files[name]); err != nil {
			return fmt.Errorf("writing the device tree: %w", err)
		}
	}
	for name := range d.files {
		if _, kept := files[name]; !kept {
			errs = append(errs, os.Remove(filepath.Join(t.root, name)))
		}
	}
	d.files = files
	return errors.Join(errs...)
}

func (d *Device) describeFiles(port Port) fileSet {
	node, verbs, device := d.directories()
	guid := hexGroups(binary.BigEndian.AppendUint64(nil, d.GUID))
	state, physical := "1: DOWN", "3: Disabled"
	if port.Active {
		state, physical = "4: ACTIVE", "5: LinkUp"
	}
	ports := device + "/ports/1/"
	files := fileSet{
		node:                   deviceNode,
		verbs + "/ibdev":       {text: d.Name},
		verbs + "/abi_version": {text: "2"},
		// With no device number to look for, a failed open returns at once
		// instead of waiting five seconds for udev.
		verbs + "/dev": {text: "0:0"},

		device + "/node_type":              {text: "1: CA"},
		device + "/node_guid":              {text: guid},
		device + "/sys_image_guid":         {text: guid},
		device + "/node_desc":              {text: "roced"},
		device + "/parent":                 {text: d.Netdev},
		device + "/device/net/" + d.Netdev: {target: "/sys/class/net/" + d.Netdev},

		ports + "state":      {text: state},
		ports + "phys_state": {text: physical},
		ports + "link_layer": {text: "Ethernet"},
		ports + "rate":       {text: port.Rate},
		ports + "lid":        {text: "0x0"},
		ports + "pkeys/0":    {text: "0xffff"},
		// Unused GIDs are links to these, which take no memory in a tmpfs.
		ports + ".no_gid":   {text: hexGroups(make([]byte, 16))},
		ports + ".gid_type": {text: "RoCE v2"},
	}
	for i := range port.GIDTableLen {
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

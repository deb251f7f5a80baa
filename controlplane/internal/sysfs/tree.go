// Package sysfs keeps the directory to which the preload library redirects the
// RDMA parts of /sys, and /dev/infiniband.
package sysfs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/roced/roced/internal/abi"
)

// Tree is the directory. A nil *Tree keeps nothing.
type Tree struct{ root string }

// entry is a file with a line of text, a symbolic link, or another name for a file of the tree.
type entry struct{ text, target, same string }

// fileSet maps paths in the tree to what they hold.
type fileSet map[string]entry

// Programs check that a device node is a character device which they may use.
// They never open this one: the preload library answers instead.
var deviceNode = entry{target: os.DevNull}

// All unused GIDs share these three files. The preload library knows an unused GID's attributes
// by their many names, and fails a read as the kernel does.
const (
	unusedGID    = "unused/gid"
	unusedType   = "unused/type"
	unusedNetdev = "unused/ndev"
)

// A device has no number. With one to look for, a failed open would wait five seconds for udev.
const deviceNumber = "0:0"

// New makes an empty tree in a run directory, which the caller must own, in place
// of any that is there. With no directory it returns nil.
func New(runDir string) (*Tree, error) {
	if runDir == "" {
		return nil, nil
	}
	t := &Tree{filepath.Join(runDir, abi.SysfsName)}
	const cm = "devices/virtual/misc/rdma_cm"
	files := fileSet{
		"class/infiniband_verbs/abi_version": {text: "6"},
		"dev/infiniband/rdma_cm":             deviceNode,
		cm + "/abi_version":                  {text: "4"},
		cm + "/dev":                          {text: deviceNumber},
		cm + "/uevent":                       {text: nodeEvent("rdma_cm")},
		unusedGID:                            {text: hexGroups(make([]byte, 16))},
		unusedType:                           {text: gidType},
		unusedNetdev:                         {},
	}
	files.link("class/misc/rdma_cm", cm)
	files.link(cm+"/subsystem", "class/misc")
	errs := []error{t.Remove(), t.mkdir(filepath.Join(t.root, "class/infiniband"))}
	for name, e := range files {
		errs = append(errs, t.write(name, e, "tree"))
	}
	if err := errors.Join(errs...); err != nil {
		return nil, fmt.Errorf("writing the device tree: %w", err)
	}
	return t, nil
}

// link adds a relative link, as those of sysfs are, to another place in the tree.
func (files fileSet) link(name, to string) {
	target, _ := filepath.Rel(filepath.Dir(name), to) // both start at the root
	files[name] = entry{target: target}
}

func nodeEvent(node string) string {
	return "MAJOR=0\nMINOR=0\nDEVNAME=infiniband/" + node + "\nDEVMODE=0666"
}

// Remove deletes the tree.
func (t *Tree) Remove() error {
	if t == nil {
		return nil
	}
	return os.RemoveAll(t.root)
}

// mkdir makes directories that all may read, whatever the umask.
func (t *Tree) mkdir(dir string) error {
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

// write replaces an entry in one step, since programs read at any moment. Each writer
// prepares its entries under its own name, at the root, where programs do not look.
func (t *Tree) write(name string, e entry, writer string) error {
	path, temporary := filepath.Join(t.root, name), filepath.Join(t.root, "."+writer)
	// Most entries are those of unused GIDs. A new name for a file appears in one step anyway.
	if e.same != "" && os.Link(filepath.Join(t.root, e.same), path) == nil {
		return nil
	}
	if e.text != "" {
		e.text += "\n"
	}
	err := t.mkdir(filepath.Dir(path))
	switch {
	case err != nil:
	case e.target != "":
		err = os.Symlink(e.target, temporary)
	case e.same != "":
		err = os.Link(filepath.Join(t.root, e.same), temporary)
	default:
		err = errors.Join(os.WriteFile(temporary, []byte(e.text), 0o644), os.Chmod(temporary, 0o644))
	}
	if err == nil {
		err = os.Rename(temporary, path)
	}
	if err != nil {
		_ = os.Remove(temporary)
	}
	return err
}

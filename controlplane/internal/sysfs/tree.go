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

// entry is a file with a line of text, or a symbolic link.
type entry struct{ text, target string }

// fileSet maps paths in the tree to what they hold.
type fileSet map[string]entry

// Programs check that a device node is a character device which they may use.
// They never open this one: the preload library answers instead.
var deviceNode = entry{target: os.DevNull}

// New makes an empty tree in a run directory, which the caller must own, in place
// of any that is there. With no directory it returns nil.
func New(runDir string) (*Tree, error) {
	if runDir == "" {
		return nil, nil
	}
	t := &Tree{filepath.Join(runDir, abi.SysfsName)}
	err := errors.Join(
		t.Remove(),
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

// write replaces an entry in one step, since programs read at any moment.
func (t *Tree) write(name string, e entry) error {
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

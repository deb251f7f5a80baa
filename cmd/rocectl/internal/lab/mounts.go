package lab

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
)

func mount(source, target, kind string, flags uintptr, options string) error {
	if err := unix.Mount(source, target, kind, flags, options); err != nil {
		return fmt.Errorf("mount on %s in a new namespace: %w", target, err)
	}
	return nil
}

func bind(source, target string) error {
	return mount(source, target, "", unix.MS_BIND|unix.MS_REC, "")
}

// ifPresent passes over the lack of a file that a machine need not have.
func ifPresent(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// mirror covers a directory with a tmpfs that has the chosen ones of its entries, so that the calling thread's mount namespace can
// add its own. An overlay would do that too, but a user namespace gets none over a directory with mounts in it, as a container's /etc is.
func mirror(dir string, chosen func(fs.DirEntry) bool) error {
	old, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer old.Close()
	var stat unix.Stat_t
	entries, err := old.ReadDir(0)
	if err := cmp.Or(err, unix.Fstat(int(old.Fd()), &stat)); err != nil {
		return err
	}
	if err := mount("tmpfs", dir, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, fmt.Sprintf("mode=%o", stat.Mode&^unix.S_IFMT)); err != nil {
		return err
	}
	for _, entry := range entries {
		if chosen(entry) {
			source := fmt.Sprintf("/proc/self/fd/%d/%s", old.Fd(), entry.Name())
			err = errors.Join(err, ifPresent(reproduce(source, filepath.Join(dir, entry.Name()))))
		}
	}
	return err
}

func allBut(names ...string) func(fs.DirEntry) bool {
	return func(entry fs.DirEntry) bool { return !slices.Contains(names, entry.Name()) }
}

// reproduce copies a link or a file, which ldconfig and its like can then replace. It mounts a directory, and what it cannot read.
func reproduce(source, target string) error {
	info, err := os.Lstat(source)
	switch {
	case err != nil:
		return err
	case info.IsDir():
		return cmp.Or(os.Mkdir(target, 0o755), bind(source, target))
	case info.Mode()&fs.ModeSymlink != 0:
		to, err := os.Readlink(source)
		return cmp.Or(err, os.Symlink(to, target))
	case !info.Mode().IsRegular() || unix.Access(source, unix.R_OK) != nil:
		return cmp.Or(os.WriteFile(target, nil, 0), bind(source, target))
	}
	content, err := os.ReadFile(source)
	if err := cmp.Or(err, os.WriteFile(target, content, 0o600)); err != nil {
		return err
	}
	owner := info.Sys().(*syscall.Stat_t)
	_ = os.Chown(target, int(owner.Uid), int(owner.Gid)) // a user namespace has only one owner
	return os.Chmod(target, info.Mode().Perm())
}

// replaceFile gives a mirror a file of its own. It never writes through a link, which may lead out of the mirror.
func replaceFile(path string, content []byte) error {
	if err := ifPresent(os.Remove(path)); err != nil {
		return err
	}
	return cmp.Or(os.WriteFile(path, content, 0o644), os.Chmod(path, 0o644))
}

var (
	// deviceParents are the directories of /sys in which a host's devices appear, each under deviceClasses.
	deviceParents = []string{"class", "devices/virtual"}
	deviceClasses = []string{"infiniband", "infiniband_verbs"}
)

// makeRoomInSysfs makes the mount points for showDevices, in place of the machine's RDMA devices.
func (k *keeper) makeRoomInSysfs() error {
	for _, parent := range deviceParents {
		if err := mirror("/sys/"+parent, allBut(deviceClasses...)); err != nil {
			return err
		}
		for _, class := range deviceClasses {
			if err := os.Mkdir(filepath.Join("/sys", parent, class), 0o755); err != nil {
				return err
			}
		}
	}
	const misc, cm = "/sys/class/misc", "rdma_cm"
	if err := mirror(misc, allBut(cm)); err != nil {
		return err
	}
	return os.Symlink(k.path(ownRunDir, abi.SysfsName, "class/misc", cm), filepath.Join(misc, cm))
}

// showDevices mounts a node's tree of devices in /sys, for programs that do not call libc. It runs on the host's thread.
func (k *keeper) showDevices(h Host) (err error) {
	for _, parent := range deviceParents {
		for _, class := range deviceClasses {
			err = errors.Join(err, bind(filepath.Join(h.RunDir, abi.SysfsName, parent, class), filepath.Join("/sys", parent, class)))
		}
	}
	return cmp.Or(err, bind(k.path(watchedFile), "/sys/class/infiniband_verbs/uverbs0/abi_version"))
}

// watchedFile stands in for a file that libibverbs reads as it looks for devices. The preload library leads programs past it.
const watchedFile = "abi_version"

// watchForStaticPrograms explains why a program that opens watchedFile will find no device.
func (k *keeper) watchForStaticPrograms() error {
	if err := os.WriteFile(k.path(watchedFile), []byte("2\n"), 0o444); err != nil {
		return err
	}
	// A user may have no more than 128 inotify descriptors, and a lab can do without.
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err == nil {
		_, _ = unix.InotifyAddWatch(fd, k.path(watchedFile), unix.IN_OPEN)
		go func() {
			events := os.NewFile(uintptr(fd), "inotify")
			defer events.Close()
			if _, err := events.Read(make([]byte, unix.SizeofInotifyEvent)); err == nil {
				complain("a program has looked for verbs devices without roced's preload library. If it is statically linked, it finds none; link it dynamically")
			}
		}()
	}
	return nil
}

// NoticesStaticPrograms reports whether the keeper does. Where the kernel has RDMA, libibverbs asks that and never looks in /sys.
func (l *Lab) NoticesStaticPrograms() bool {
	_, err := os.Stat("/sys/module/ib_core")
	return l.Root != "" && err != nil
}

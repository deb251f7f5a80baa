package lab

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
)

const (
	sharedMemory = "/dev/shm"
	// isolatedName is the lab's directory in a /dev/shm of its own. The dot hides it from "rm -r /dev/shm/*".
	isolatedName = ".roced-lab"
)

// privileged reports whether this process can make a network with no user namespace, in which XDP is refused.
func privileged() bool {
	const needed = 1<<unix.CAP_SYS_ADMIN | 1<<unix.CAP_NET_ADMIN
	var caps [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0])
	return err == nil && caps[0].Effective&needed == needed
}

// isolate gives the keeper its namespaces. In a user namespace, the user and the group keep their numbers.
func isolate(attr *syscall.SysProcAttr, confined bool) {
	attr.Cloneflags = unix.CLONE_NEWNS | unix.CLONE_NEWNET
	if confined {
		attr.Cloneflags |= unix.CLONE_NEWUSER
		attr.UidMappings = []syscall.SysProcIDMap{{ContainerID: os.Geteuid(), HostID: os.Geteuid(), Size: 1}}
		attr.GidMappings = []syscall.SysProcIDMap{{ContainerID: os.Getegid(), HostID: os.Getegid(), Size: 1}}
		attr.AmbientCaps = []uintptr{unix.CAP_SYS_ADMIN, unix.CAP_NET_ADMIN, unix.CAP_NET_RAW}
	}
}

// refusal explains the errno with which the keeper's namespaces were refused.
func refusal(err error) error {
	if errors.Is(err, unix.ENOSPC) {
		return errors.New("a limit on namespaces, such as user.max_user_namespaces, is 0 or used up")
	}
	return fmt.Errorf("user namespaces are forbidden here (%w)", err)
}

// isolatedDir makes the lab's directory, where only the keeper's mount namespace has it.
func isolatedDir() (string, error) {
	dir := filepath.Join(sharedMemory, isolatedName)
	err := mount("", "/", "", unix.MS_SLAVE|unix.MS_REC, "")
	if err == nil {
		err = newSharedMemory(isolatedName) // that of an outer lab
	}
	if err != nil {
		return "", NamespaceError{err}
	}
	return dir, os.Mkdir(dir, 0o755)
}

// newSharedMemory gives the calling thread's mount namespace a /dev/shm with no shared memory in it.
// The directories of the old one stay, but for one, since people build and work there.
func newSharedMemory(omitted string) error {
	return mirror(sharedMemory, func(entry fs.DirEntry) bool { return entry.IsDir() && entry.Name() != omitted })
}

// furnish makes the hosts' namespaces, which differ in all that programs tell hosts apart by.
func (k *keeper) furnish() error {
	if err := mirror("/etc", allBut(filepath.Base(abi.LabSettingsDir))); err != nil {
		return err
	}
	err := errors.Join(
		os.Mkdir(abi.LabSettingsDir, 0o755), os.Mkdir(k.path(ownRunDir), 0o755), k.resolveNames(),
		ifPresent(k.makeRoomInSysfs()), k.watchForStaticPrograms(), setPreloads("", nil), // those of an outer lab
	)
	if err != nil {
		return err
	}
	return k.onEachHost(func(s *site) error { return k.becomeHost(s.Host) })
}

var hostsDatabase = regexp.MustCompile(`(?m)^[ \t]*hosts[ \t]*:.*$`)

// resolveNames puts the hosts first in /etc/hosts, and keeps the machine's name services from being asked for them.
func (k *keeper) resolveNames() error {
	var table []byte
	for _, s := range k.hosts {
		table = fmt.Appendln(table, s.Addr, s.Name, k.ports(s.Host)[0].name())
		for _, p := range k.ports(s.Host)[1:] {
			table = fmt.Appendln(table, p.addr4(), p.name())
		}
	}
	// A file that cannot be read adds nothing.
	known, _ := os.ReadFile("/etc/hosts")
	services, _ := os.ReadFile("/etc/nsswitch.conf")
	return errors.Join(
		replaceFile("/etc/hosts", append(table, known...)),
		replaceFile("/etc/nsswitch.conf", hostsDatabase.ReplaceAll(services, []byte("hosts: files"))),
		ifPresent(bind(os.DevNull, "/var/run/nscd/socket")),
	)
}

// becomeHost moves the calling thread into a new host.
func (k *keeper) becomeHost(h Host) error {
	if err := unix.Unshare(unix.CLONE_NEWNS | unix.CLONE_NEWNET | unix.CLONE_NEWUTS); err != nil {
		return fmt.Errorf("make the namespaces of %s: %w", h.Name, refusal(err))
	}
	sysfs := filepath.Join(h.RunDir, ".sys")
	err := errors.Join(
		os.NewSyscallError("sethostname", unix.Sethostname([]byte(h.Name))),
		os.MkdirAll(sysfs, 0o755),
		k.boot(h),
		bind(filepath.Join(h.RunDir, bootID), "/proc/sys/kernel/random/boot_id"),
	)
	// A container that masks part of /sys refuses a new one. Its own interfaces then show there, which RDMA can bear.
	if err == nil && mount("sysfs", sysfs, "sysfs", unix.MS_RDONLY|unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "") == nil {
		err = errors.Join(ifPresent(bind(sysfs+"/class/net", "/sys/class/net")), ifPresent(bind(sysfs+"/devices/virtual/net", "/sys/devices/virtual/net")))
	}
	if err == nil && k.Confined {
		err = withholdCapabilities()
	}
	return err
}

// bootID is in a host's run directory. UCX takes processes with one boot ID to be on one host.
const bootID = ".boot_id"

// boot gives the calling thread what a host has anew each time that it starts.
func (k *keeper) boot(h Host) error {
	id := make([]byte, 16)
	rand.Read(id)
	return errors.Join(
		os.NewSyscallError("unshare", unix.Unshare(unix.CLONE_NEWIPC)),
		newSharedMemory(""),
		bind(h.RunDir, k.path(ownRunDir)),
		os.WriteFile(filepath.Join(h.RunDir, bootID), fmt.Appendf(nil, "%x-%x-%x-%x-%x\n", id[:4], id[4:6], id[6:8], id[8:10], id[10:]), 0o644),
	)
}

// withholdCapabilities keeps the calling thread's capabilities from the programs that it starts.
func withholdCapabilities() error {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var caps [2]unix.CapUserData
	if err := unix.Capget(&header, &caps[0]); err != nil {
		return os.NewSyscallError("capget", err)
	}
	caps[0].Inheritable, caps[1].Inheritable = 0, 0 // and with them the ambient ones
	return os.NewSyscallError("capset", unix.Capset(&header, &caps[0]))
}

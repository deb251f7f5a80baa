package session

import (
	"bytes"
	"fmt"
	"net"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/ipc"
)

// Peer is the process at the other end of a connection.
type Peer struct {
	Process
	GID  uint32
	Comm string // chosen by the process: escape it for display

	hadNetRaw bool
}

// Process identifies a client as it was when it connected.
type Process struct {
	PID int // 0 if it is outside the daemon's PID namespace
	UID uint32
	// Instance tells apart the processes that have had one PID. It is the inode
	// of a pidfd, which is the same for all before Linux 6.9.
	Instance   uint64
	Privileged bool // may bind ports below 1024
}

// Is reports whether both are one process, which may have changed its user in between.
func (p Process) Is(other Process) bool {
	return p.PID == other.PID && p.Instance == other.Instance && (p.PID != 0 || p.UID == other.UID)
}

// SameUser reports whether both belong to one user, or are one process.
func (p Process) SameUser(other Process) bool { return p.UID == other.UID || p.Is(other) }

func identify(sock *net.UnixConn) (Peer, error) {
	var cred *unix.Ucred
	var instance unix.Stat_t
	if err := ipc.Control(sock, func(fd int) (err error) {
		if pidfd, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PEERPIDFD); err == nil {
			_ = unix.Fstat(pidfd, &instance) // cannot fail
			unix.Close(pidfd)
		}
		cred, err = unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		return err
	}); err != nil {
		return Peer{}, err
	}
	p := Peer{Process: Process{PID: int(cred.Pid), UID: cred.Uid, Instance: instance.Ino}, GID: cred.Gid}
	comm, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", p.PID)) // a hidden process has no name
	p.Comm = strings.TrimSuffix(string(comm), "\n")
	caps := capabilitiesOf(cred.Pid)
	p.Privileged, p.hadNetRaw = p.UID == 0 || caps&(1<<unix.CAP_NET_BIND_SERVICE) != 0, caps&(1<<unix.CAP_NET_RAW) != 0
	return p, nil
}

// MaySendRaw reports whether the process has CAP_NET_RAW. It must have had it when it connected too, since its PID may now run another program.
func (p *Peer) MaySendRaw() bool {
	return p.hadNetRaw && capabilitiesOf(int32(p.PID))&(1<<unix.CAP_NET_RAW) != 0
}

// capabilitiesOf returns the first word of a process's effective set.
func capabilitiesOf(pid int32) uint32 {
	var caps [2]unix.CapUserData
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3, Pid: pid}
	if pid == 0 || unix.Capget(&header, &caps[0]) != nil || caps[0].Effective == 0 {
		return 0
	}
	// Anyone has every capability in a user namespace of their own making.
	theirs, err := os.ReadFile(fmt.Sprintf("/proc/%d/uid_map", pid))
	ours, _ := os.ReadFile("/proc/self/uid_map")
	if err != nil || !bytes.Equal(theirs, ours) {
		return 0
	}
	return caps[0].Effective
}

package uverbs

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
	PID        int // 0 if it is outside the daemon's PID namespace
	UID, GID   uint32
	Comm       string // chosen by the process: escape it for display
	Privileged bool   // may bind ports below 1024
}

func identify(sock *net.UnixConn) (Peer, error) {
	var cred *unix.Ucred
	if err := ipc.Control(sock, func(fd int) (err error) {
		cred, err = unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		return err
	}); err != nil {
		return Peer{}, err
	}
	p := Peer{PID: int(cred.Pid), UID: cred.Uid, GID: cred.Gid}
	comm, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", p.PID)) // a hidden process has no name
	p.Comm = strings.TrimSuffix(string(comm), "\n")
	p.Privileged = p.UID == 0 || mayBindLowPorts(cred.Pid)
	return p, nil
}

func mayBindLowPorts(pid int32) bool {
	var caps [2]unix.CapUserData
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3, Pid: pid}
	if pid == 0 || unix.Capget(&header, &caps[0]) != nil || caps[0].Effective&(1<<unix.CAP_NET_BIND_SERVICE) == 0 {
		return false
	}
	// Anyone has every capability in a user namespace of their own making.
	theirs, err := os.ReadFile(fmt.Sprintf("/proc/%d/uid_map", pid))
	ours, _ := os.ReadFile("/proc/self/uid_map")
	return err == nil && bytes.Equal(theirs, ours)
}

package session

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	mathrand "math/rand/v2"
	"os"

	"golang.org/x/sys/unix"
)

// privileges are what decides which processes a process can write to.
type privileges struct {
	uid, gid  uint32
	namespace string // the user namespace
	caps      uint32 // the first word of the permitted set
}

// covers reports whether p can write to every process that other can.
func (p privileges) covers(other privileges) bool {
	const reach = 1<<unix.CAP_SYS_PTRACE | 1<<unix.CAP_SETUID | 1<<unix.CAP_SETGID
	return p.uid == other.uid && p.gid == other.gid && p.namespace == other.namespace && other.caps&reach&^p.caps == 0
}

func privilegesOf(pid int, uid, gid uint32) (privileges, error) {
	var caps [2]unix.CapUserData
	capsErr := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3, Pid: int32(pid)}, &caps[0])
	namespace, err := os.Readlink(fmt.Sprintf("/proc/%d/ns/user", pid))
	return privileges{uid, gid, namespace, caps[0].Permitted}, errors.Join(capsErr, err)
}

// MayCopyByPID reports whether the engine may use process_vm_readv and process_vm_writev
// on the peer, whose /proc/self/mem is mem. A PID can come to name another program, by
// exec or by reuse, so the peer must be able to write to any that the daemon can.
func (p Peer) MayCopyByPID(mem *os.File, canary uint64) bool {
	// The PID may have changed hands already. A mark that is written through the
	// descriptor, and read by PID, shows that the privileges are the client's own.
	// Each check takes a random place in the page, which a process's contexts may share.
	mark := []byte(rand.Text())
	canary += 32 * (1 + mathrand.Uint64N(127))
	marked := func() bool {
		got := make([]byte, len(mark))
		local := unix.Iovec{Base: &got[0]}
		local.SetLen(len(got))
		_, err := unix.ProcessVMReadv(p.PID, []unix.Iovec{local}, []unix.RemoteIovec{{Base: uintptr(canary), Len: len(got)}}, 0)
		return err == nil && bytes.Equal(got, mark)
	}
	if p.PID == 0 || p.UID != uint32(os.Geteuid()) {
		return false
	}
	if _, err := mem.WriteAt(mark, int64(canary)); err != nil || !marked() {
		return false
	}
	client, clientErr := privilegesOf(p.PID, p.UID, p.GID)
	daemon, daemonErr := privilegesOf(os.Getpid(), uint32(os.Getuid()), uint32(os.Getgid()))
	return clientErr == nil && daemonErr == nil && client.covers(daemon) && marked()
}

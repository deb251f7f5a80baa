package adminapi

import (
	"errors"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/ipc"
)

// Caller is the process at the other end of a Unix socket, as it was when it connected.
type Caller struct {
	unix.Ucred
	groups []uint32 // supplementary
}

// Identify asks the kernel who is at the other end of a Unix socket.
func Identify(conn syscall.Conn) (who Caller, err error) {
	err = ipc.Control(conn, func(fd int) error {
		cred, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		if err == nil {
			who.Ucred = *cred
			who.groups, err = peerGroups(uintptr(fd))
		}
		return err
	})
	return who, err
}

func peerGroups(fd uintptr) ([]uint32, error) {
	for size := uint32(256); ; { // too small a size is answered with the right one
		groups := make([]uint32, size/4)
		_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, fd, unix.SOL_SOCKET, unix.SO_PEERGROUPS,
			uintptr(unsafe.Pointer(&groups[0])), uintptr(unsafe.Pointer(&size)), 0)
		if errno == 0 {
			return groups[:size/4], nil
		}
		if !errors.Is(errno, unix.ERANGE) {
			return nil, errno
		}
	}
}

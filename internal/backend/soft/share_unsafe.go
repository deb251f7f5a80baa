package soft

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
)

// Shared regions are mapped over pages of the Go heap, and not beside it. When the
// region closes, private pages go back in their place, and the collector frees them
// once the program has dropped its last slice. So a slice that outlives its region
// never faults, and no address space is lost.

// share makes whole pages of the heap a mapping of a new sealed file.
func share(pages []byte) (*os.File, error) {
	file, err := abi.NewSealedFile("roced-region", int64(len(pages)))
	if err != nil {
		return nil, err
	}
	if err := mapOver(pages, int(file.Fd()), unix.MAP_SHARED); err != nil {
		// A failed mmap may have left a hole.
		return nil, errors.Join(fmt.Errorf("share %d bytes: %w", len(pages), err), unshare(pages), file.Close())
	}
	return file, nil
}

// abandoned keeps pages that could not be made private from being used again.
var abandoned sync.Map

// unshare puts private, zeroed pages back.
func unshare(pages []byte) error {
	err := mapOver(pages, -1, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		abandoned.Store(&pages[0], nil)
	}
	return err
}

// mapOver cannot use unix.MmapPtr, whose result the race detector's pointer checks refuse in the heap.
func mapOver(pages []byte, fd, flags int) error {
	_, _, errno := unix.Syscall6(unix.SYS_MMAP, uintptr(unsafe.Pointer(&pages[0])), uintptr(len(pages)),
		unix.PROT_READ|unix.PROT_WRITE, uintptr(flags|unix.MAP_FIXED), uintptr(fd), 0)
	if errno != 0 {
		return os.NewSyscallError("mmap", errno)
	}
	return nil
}

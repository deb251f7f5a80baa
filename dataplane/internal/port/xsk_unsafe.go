package port

import (
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// xskRing is one of the four rings of an AF_XDP socket. Its indexes run freely.
type xskRing[T any] struct {
	producer *atomic.Uint32 // ours for the fill and TX rings, the kernel's for the other two
	consumer *atomic.Uint32 // the other side's
	flags    *atomic.Uint32 // the kernel's
	slots    []T
	mapping  []byte
}

func (r *xskRing[T]) mmap(fd int, page int64, at unix.XDPRingOffset, size int) error {
	var slot T
	m, err := unix.Mmap(fd, page, int(at.Desc)+size*int(unsafe.Sizeof(slot)), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE)
	if err != nil {
		return err
	}
	word := func(offset uint64) *atomic.Uint32 { return (*atomic.Uint32)(unsafe.Pointer(&m[offset])) }
	*r = xskRing[T]{word(at.Producer), word(at.Consumer), word(at.Flags), unsafe.Slice((*T)(unsafe.Pointer(&m[at.Desc])), size), m}
	return nil
}

func (r *xskRing[T]) at(index uint32) *T { return &r.slots[int(index)&(len(r.slots)-1)] }

func (r *xskRing[T]) needsWakeup() bool { return r.flags.Load()&unix.XDP_RING_NEED_WAKEUP != 0 }

func getsockopt[T any](fd, level, name int, value *T) error {
	size := uint32(unsafe.Sizeof(*value))
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(level), uintptr(name),
		uintptr(unsafe.Pointer(value)), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return errno
	}
	return nil
}

func registerUMEM(fd int, umem []byte, flags uint32) error {
	reg := unix.XDPUmemReg{Addr: uint64(uintptr(unsafe.Pointer(&umem[0]))), Len: uint64(len(umem)), Size: chunkBytes, Flags: flags}
	return unix.SetsockoptString(fd, unix.SOL_XDP, unix.XDP_UMEM_REG, unsafe.String((*byte)(unsafe.Pointer(&reg)), unsafe.Sizeof(reg)))
}

// kick has the kernel look at the TX ring (sendto) or the fill ring (recvfrom).
func kick(call uintptr, fd int) unix.Errno {
	_, _, errno := unix.RawSyscall6(call, uintptr(fd), 0, 0, unix.MSG_DONTWAIT, 0, 0)
	return errno
}

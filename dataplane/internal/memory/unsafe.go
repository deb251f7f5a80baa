package memory

import (
	"runtime"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// procmapQuery is the start of struct procmap_query of linux/fs.h. The kernel
// takes the fields that are left out as zero.
type procmapQuery struct {
	size, flags, addr uint64
	start, end        uint64
}

const (
	ioctlProcmapQuery = 0xc0686611
	mappingReadable   = 1
	mappingWritable   = 2
)

// queryMapping finds the mapping that holds addr, if it has the given protection.
func queryMapping(mapsFD int, addr, protection uint64) (mapping, unix.Errno) {
	q := procmapQuery{size: uint64(unsafe.Sizeof(procmapQuery{})), flags: protection, addr: addr}
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(mapsFD), ioctlProcmapQuery, uintptr(unsafe.Pointer(&q)))
	return mapping{q.start, q.end}, errno
}

// localBytes is memory of this process that its owner has pinned.
//
//go:nocheckptr
func localBytes(addr uint64, length int) []byte {
	return unsafe.Slice((*byte)(unsafe.Add(nil, addr)), length)
}

func wordAt(b []byte) *atomic.Uint64 { return (*atomic.Uint64)(unsafe.Pointer(&b[:8][0])) }

// tailBytes is the end of a message, which programs poll to learn that all of it is there.
const tailBytes = 8

// place copies into a client's memory, as a NIC would: unseen by the race
// detector, and with the tail of a message stored after everything before it.
//
//go:norace
func place(dst, src []byte, endsMessage bool) {
	if endsMessage {
		body := copy(dst, src[:max(len(src)-tailBytes, 0)])
		dst, src = dst[body:], src[body:]
		if runtime.GOARCH != "amd64" { // which keeps stores in order by itself
			var fence atomic.Uint32
			fence.Add(1)
			fence.Load()
		}
	}
	copy(dst, src)
}

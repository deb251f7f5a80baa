package memory

import (
	"runtime"
	"sync/atomic"
	"unsafe"
)

// localBytes is memory of this process that its owner has pinned.
//
//go:nocheckptr
func localBytes(addr uint64, length int) []byte {
	return unsafe.Slice((*byte)(unsafe.Add(nil, addr)), length)
}

func wordAt(b []byte) *atomic.Uint64 { return (*atomic.Uint64)(unsafe.Pointer(&b[:8][0])) }

// place copies into a client's memory, as a NIC would: unseen by the race
// detector, and with the tail of a WRITE stored after everything before it.
//
//go:norace
func place(dst, src []byte, endsWrite bool) {
	if !endsWrite {
		copy(dst, src)
		return
	}
	tail := max(len(src)-tailBytes, 0)
	copy(dst, src[:tail])
	if runtime.GOARCH != "amd64" { // which keeps stores in order by itself
		var fence atomic.Uint32
		fence.Add(1)
		fence.Load()
	}
	copy(dst[tail:], src[tail:])
}

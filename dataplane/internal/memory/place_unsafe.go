package memory

import (
	"encoding/binary"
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

// storesKeepOrder is whether other cores see a core's stores in the order in which it made them.
const storesKeepOrder = runtime.GOARCH == "amd64"

// place copies into a client's memory, as a NIC would: unseen by the race detector, and with the tail
// of a WRITE stored after everything before it. copy stores some bytes twice, so a program could see a
// flag again that it has just cleared. Each byte of the tail is therefore stored once, in order.
//
//go:norace
func place(dst, src []byte, endsWrite bool) {
	at := len(src)
	if endsWrite {
		at = max(at-tailBytes, 0)
	}
	copy(dst, src[:at])
	for at < len(src) {
		if !storesKeepOrder {
			var fence atomic.Uint32
			fence.Add(1)
			fence.Load()
		}
		// A store that straddles two cache lines may show in either order.
		room := cacheLine - int(uintptr(unsafe.Pointer(&dst[at]))%cacheLine)
		switch min(len(src)-at, room) {
		case 8:
			binary.NativeEndian.PutUint64(dst[at:], binary.NativeEndian.Uint64(src[at:]))
			at += 8
		case 4:
			binary.NativeEndian.PutUint32(dst[at:], binary.NativeEndian.Uint32(src[at:]))
			at += 4
		default:
			dst[at] = src[at]
			at++
		}
	}
}

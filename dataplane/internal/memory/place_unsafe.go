package memory

import (
	"encoding/binary"
	"math/bits"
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
// It is a variable for the tests.
var storesKeepOrder = runtime.GOARCH == "amd64"

// showTogether returns how many of the n bytes before end one copy can store so that the last does not show before the others.
// On arm64 only a word that is aligned to its size shows at once.
func showTogether(end uint64, n int) int {
	if storesKeepOrder {
		return min(n, 1+int((end-1)%cacheLine))
	}
	size := 1 << min(bits.TrailingZeros64(end), 3)
	for size > n {
		size /= 2
	}
	return size
}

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
		left := len(src) - at
		switch whole := showTogether(uint64(uintptr(unsafe.Pointer(&dst[at])))+uint64(left), left) == left; {
		case whole && left == 8:
			binary.NativeEndian.PutUint64(dst[at:], binary.NativeEndian.Uint64(src[at:]))
			at += 8
		case whole && left == 4:
			binary.NativeEndian.PutUint32(dst[at:], binary.NativeEndian.Uint32(src[at:]))
			at += 4
		default:
			dst[at] = src[at]
			at++
		}
	}
}

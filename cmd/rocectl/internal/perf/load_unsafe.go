package perf

import (
	"encoding/binary"
	"sync/atomic"
	"unsafe"
)

// loadByte reads b[i] ahead of any later read. b is aligned, and whole words long.
func loadByte(b []byte, i int) byte {
	var word [4]byte
	binary.NativeEndian.PutUint32(word[:], atomic.LoadUint32((*uint32)(unsafe.Pointer(&b[i&^3]))))
	return word[i&3]
}

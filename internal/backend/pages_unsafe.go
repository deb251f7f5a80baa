package backend

import (
	"os"
	"unsafe"
)

// AddressOf returns the address of b's first byte.
func AddressOf(b []byte) uint64 {
	return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b))))
}

// Pages returns size bytes of the Go heap that start at a page boundary. Up to
// its capacity the slice shares no page with another object.
func Pages(size int) []byte {
	page := os.Getpagesize()
	whole := (size + page - 1) / page * page
	b := make([]byte, whole+page)
	skip := int(-AddressOf(b) % uint64(page))
	return b[skip : skip+size : skip+whole]
}

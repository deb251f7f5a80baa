package dataplane

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

func currentCPU() int {
	var cpu uint32
	_, _, _ = unix.RawSyscall(unix.SYS_GETCPU, uintptr(unsafe.Pointer(&cpu)), 0, 0) // fails only for a bad pointer
	return int(cpu)
}

// yieldInPlace is runtime.Gosched, but it wakes no other thread. The runtime keeps it for outside use (go.dev/issue/67401).
//
//go:linkname yieldInPlace runtime.goyield
func yieldInPlace()

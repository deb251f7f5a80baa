package abi

import (
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

const futexWake = 1

// wakeFutex does not touch the word, so its client may have gone. A client with very many threads there costs the caller no more than one with a few.
func wakeFutex(word *atomic.Uint32) {
	const mostThreads = 64
	_, _, _ = unix.RawSyscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(word)), futexWake, mostThreads) // the threads' waits have a time limit
}

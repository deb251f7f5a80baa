package worker

import (
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// wakeFutex does not touch the word, so its client may have gone. A client with very many threads there costs the worker no more than one with a few.
func wakeFutex(word *atomic.Uint32) {
	const futexWake, mostThreads = 1, 64
	_, _, _ = unix.RawSyscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(word)), futexWake, mostThreads) // the threads' waits have a time limit
}

package abi

import (
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const futexWait, futexWake = 0, 1

// wakeFutex does not touch the word, so its client may have gone. A client with very many threads there costs the caller no more than one with a few.
func wakeFutex(word *atomic.Uint32) {
	const mostThreads = 64
	_, _, _ = unix.RawSyscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(word)), futexWake, mostThreads) // the threads' waits have a time limit
}

// waitFutex may return for no reason.
func waitFutex(word *atomic.Uint32, while uint32, patience time.Duration) {
	limit := unix.NsecToTimespec(int64(patience))
	_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(word)), futexWait, uintptr(while), uintptr(unsafe.Pointer(&limit)), 0, 0)
}

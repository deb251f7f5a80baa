package idle

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

func currentCPU() int {
	var cpu uint32
	_, _, _ = unix.RawSyscall(unix.SYS_GETCPU, uintptr(unsafe.Pointer(&cpu)), 0, 0) // fails only for a bad pointer
	return int(cpu)
}

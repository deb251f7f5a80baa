package soft

import (
	"math/rand/v2"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// canaryPage returns the address of this process's page for abi.Hello.Canary,
// or 0 if none could be mapped. Every context uses the same page, which is never unmapped.
var canaryPage = sync.OnceValue(func() uint64 {
	// The range lies above the Go heap and below the kernel's own choices. With a
	// smaller address space, as some arm64 kernels have, every try fails.
	const low, high, tries = 1 << 44, 1 << 46, 4
	size := uintptr(os.Getpagesize())
	for range tries {
		addr := uintptr(low+rand.Uint64N(high-low)) &^ (size - 1)
		got, _, errno := unix.Syscall6(unix.SYS_MMAP, addr, size, unix.PROT_READ|unix.PROT_WRITE,
			unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_FIXED_NOREPLACE, ^uintptr(0), 0)
		if errno != 0 {
			continue
		}
		_, _, errno = unix.Syscall(unix.SYS_MADVISE, got, size, unix.MADV_DONTFORK)
		if got == addr && errno == 0 {
			return uint64(addr)
		}
		_, _, _ = unix.Syscall(unix.SYS_MUNMAP, got, size, 0)
	}
	return 0
})

package soft

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/rdma"
)

// faultIn faults pages in for a region, and reports false where the kernel could not pin them.
func faultIn(addr, length uint64, access rdma.Access) bool {
	advice := uintptr(unix.MADV_POPULATE_READ)
	if access.NeedsWriting() {
		advice = unix.MADV_POPULATE_WRITE
	}
	populate := func(addr, length uint64) bool {
		_, _, errno := unix.Syscall(unix.SYS_MADVISE, uintptr(addr), uintptr(length), advice)
		return errno == 0
	}
	var host unix.Sysinfo_t
	if unix.Sysinfo(&host) == nil && length > host.Totalram*uint64(host.Unit) {
		return false
	}
	before := addr % uint64(os.Getpagesize())
	// Before Linux 5.14 even an empty range is refused, and the pages come with the first access.
	return populate(addr-before, before+length) || !populate(0, 0)
}

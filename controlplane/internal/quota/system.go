package quota

import (
	"fmt"
	"math"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
)

// The system limits what clients' objects take of the daemon's process, and the Go runtime dies if it
// cannot map memory. So clients together never get all the room, and one client never gets all of theirs.

// Taken counts what the ledgers that share it take of the room. Its zero value is ready for use.
type Taken [resourceCount]atomic.Int64

// ShareRoom makes a new ledger count the system's limits together with those of the process's other nodes.
func (l *Ledger) ShareRoom(taken *Taken) { l.taken = taken }

// AddressSpace is the size of a process's address space.
const AddressSpace = 1 << 47

// SystemRoom returns what the system allows this process.
func SystemRoom() Usage {
	files := unix.Rlimit{Cur: 1024}
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &files) // cannot fail
	room := Usage{Descriptors: int64(min(files.Cur, math.MaxInt32)), Mappings: 65530}
	if text, err := os.ReadFile("/proc/sys/vm/max_map_count"); err == nil {
		_, _ = fmt.Sscan(string(text), &room[Mappings]) // else the kernel's default stays
	}
	space := unix.Rlimit{Cur: AddressSpace}
	_ = unix.Getrlimit(unix.RLIMIT_AS, &space) // cannot fail
	var pages int64
	if text, err := os.ReadFile("/proc/self/statm"); err == nil {
		_, _ = fmt.Sscan(string(text), &pages) // else all of it counts as free
	}
	room[MappedBytes] = int64(min(space.Cur, AddressSpace)) - pages*int64(os.Getpagesize())
	return room
}

// checkRoom refuses n more of a resource that the system limits, unless there is room.
func (a *Account) checkRoom(r Resource, n int64) error {
	switch room := a.ledger.room[r]; {
	case a.ledger.taken[r].Load()+n <= room*7/8 && a.process[r]+n <= room*3/4:
		return nil
	case r == Descriptors:
		return abi.Errorf(unix.EMFILE, "too many connections, completion channels and multicast groups for roced's limit of %d open files; raise its LimitNOFILE", room)
	case r == Mappings:
		return abi.Errorf(unix.ENOMEM, "too many open devices and shared regions for roced's limit of %d mappings; raise vm.max_map_count and restart it", room)
	default:
		return abi.Errorf(unix.ENOMEM, "queues and shared regions fill the %d bytes of address space that roced has for them; raise its ulimit -v", room)
	}
}

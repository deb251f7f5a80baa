package quota

import (
	"fmt"
	"math"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
)

// Footprint is what a client's object takes of the daemon's process. The
// system limits each part, and the Go runtime dies if it cannot map memory, so
// clients together never get all, and one client never gets all of theirs.
type Footprint struct{ Descriptors, Mappings, Bytes int64 }

// Taken counts the footprints of the ledgers that share it. Its zero value is ready for use.
type Taken [resourceCount - descriptors]atomic.Int64

// ShareRoom makes a new ledger count the system's limits together with those of the process's other nodes.
func (l *Ledger) ShareRoom(taken *Taken) { l.taken = taken }

// AddressSpace is the size of a process's address space.
const AddressSpace = 1 << 47

// SystemRoom returns what the system allows this process.
func SystemRoom() Footprint {
	files := unix.Rlimit{Cur: 1024}
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &files) // cannot fail
	room := Footprint{Descriptors: int64(min(files.Cur, math.MaxInt32)), Mappings: 65530}
	if text, err := os.ReadFile("/proc/sys/vm/max_map_count"); err == nil {
		_, _ = fmt.Sscan(string(text), &room.Mappings) // else the kernel's default stays
	}
	space := unix.Rlimit{Cur: AddressSpace}
	_ = unix.Getrlimit(unix.RLIMIT_AS, &space) // cannot fail
	var pages int64
	if text, err := os.ReadFile("/proc/self/statm"); err == nil {
		_, _ = fmt.Sscan(string(text), &pages) // else all of it counts as free
	}
	room.Bytes = int64(min(space.Cur, AddressSpace)) - pages*int64(os.Getpagesize())
	return room
}

// ChargeFootprint reserves a footprint, or refuses and names the limit.
func (a *Account) ChargeFootprint(f Footprint) error {
	a.ledger.mu.Lock()
	defer a.ledger.mu.Unlock()
	return a.chargeFootprint(f)
}

func (a *Account) chargeFootprint(f Footprint) error {
	room := a.ledger.room
	exceeds := func(r Resource, n, room int64) bool {
		return n > 0 && (a.ledger.taken[r-descriptors].Load()+n > room*7/8 || a.process[r]+n > room*3/4)
	}
	switch {
	case exceeds(descriptors, f.Descriptors, room.Descriptors):
		return abi.Errorf(unix.EMFILE, "too many connections, completion channels and multicast groups for roced's limit of %d open files; raise its LimitNOFILE", room.Descriptors)
	case exceeds(mappings, f.Mappings, room.Mappings):
		return abi.Errorf(unix.ENOMEM, "too many open devices and shared regions for roced's limit of %d mappings; raise vm.max_map_count and restart it", room.Mappings)
	case exceeds(mappedBytes, f.Bytes, room.Bytes):
		return abi.Errorf(unix.ENOMEM, "queues and shared regions fill the %d bytes of address space that roced has for them; raise its ulimit -v", room.Bytes)
	}
	a.addFootprint(f, 1)
	return nil
}

// ReleaseFootprint undoes ChargeFootprint.
func (a *Account) ReleaseFootprint(f Footprint) {
	a.ledger.mu.Lock()
	defer a.ledger.mu.Unlock()
	a.addFootprint(f, -1)
}

func (a *Account) addFootprint(f Footprint, sign int64) {
	a.adjust(descriptors, sign*f.Descriptors)
	a.adjust(mappings, sign*f.Mappings)
	a.adjust(mappedBytes, sign*f.Bytes)
}

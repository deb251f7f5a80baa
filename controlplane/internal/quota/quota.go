// Package quota counts what clients hold, and keeps them within the node's
// limits and within what the system allows the daemon.
package quota

import (
	"cmp"
	"math"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/settings"
)

// Ledger holds the charges of all of a node's clients. Its methods, and those of
// its accounts, are safe from any goroutine.
type Ledger struct {
	room  Usage
	taken *Taken // of the room

	mu        sync.Mutex
	limits    settings.Limits
	used      Usage
	processes map[processKey]*Usage
	peak      Usage // since onShrink was called
	onShrink  func()
}

// NewLedger takes the limits, and what the system allows the daemon: see SystemRoom.
func NewLedger(limits settings.Limits, room Usage) *Ledger {
	return &Ledger{room: room, taken: new(Taken), limits: limits.WithDefaults(), processes: map[processKey]*Usage{}}
}

// OnShrink has f told whenever the clients have freed half of many objects. It must not block. Call this before any Open.
func (l *Ledger) OnShrink(f func()) { l.onShrink = f }

// SetLimits changes the limits. Clients keep what they already hold.
func (l *Ledger) SetLimits(limits settings.Limits) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.limits = limits.WithDefaults()
}

// Limits returns the limits in force.
func (l *Ledger) Limits() settings.Limits {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.limits
}

// Used returns what all clients hold.
func (l *Ledger) Used() Usage {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.used
}

// Resource is something that clients are charged for.
type Resource int

// The resources.
const (
	Connections Resource = iota
	QueuePairs
	MemoryKeys // regions and windows
	RingBytes
	Domains
	CompletionQueues
	SharedQueues
	AddressHandles
	Channels
	Attachments
	ThreadDomains
	XRCDomains
	// These are only counted, and have no limit of their own.
	Windows
	RegionBytes
	DeviceBytes
	// The system limits these: see SystemRoom.
	Descriptors
	Mappings
	MappedBytes
	resourceCount
)

var resourceNames = [resourceCount]string{
	Connections: "connections", QueuePairs: "QPs", MemoryKeys: "memory regions and windows", RingBytes: "bytes of rings",
	Domains: "PDs", CompletionQueues: "CQs", SharedQueues: "SRQs", AddressHandles: "address handles",
	Channels: "completion channels", Attachments: "multicast attachments", ThreadDomains: "thread domains", XRCDomains: "XRC domains",
}

// Usage is an amount of each resource.
type Usage [resourceCount]int64

// Add adds other to u.
func (u *Usage) Add(other Usage) {
	for r, n := range other {
		u[r] += n
	}
}

// Regions counts the memory keys that are not windows.
func (u *Usage) Regions() int64 { return u[MemoryKeys] - u[Windows] }

// Processes in other PID namespaces all show as PID 0, and share their limits by user.
type processKey struct {
	pid int
	uid uint32
}

// Account holds the charges of one connection. The limits on a client apply to
// the sum of its process's accounts.
type Account struct {
	ledger  *Ledger
	key     processKey
	process *Usage
	used    Usage
}

// Open charges a process for a new connection, or refuses and names the limit.
func (l *Ledger) Open(pid int, uid uint32) (*Account, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	key := processKey{pid, uid}
	a := &Account{ledger: l, key: key, process: cmp.Or(l.processes[key], new(Usage))}
	if err := a.charge(Usage{Connections: 1, Descriptors: 1 + 3}); err != nil { // the socket, and an event queue's three
		return nil, err
	}
	l.processes[key] = a.process
	return a, nil
}

// Close gives back all that the account holds.
func (a *Account) Close() {
	a.ledger.mu.Lock()
	defer a.ledger.mu.Unlock()
	a.replace(a.used, Usage{})
	if a.process[Connections] == 0 {
		delete(a.ledger.processes, a.key)
	}
}

// Used returns what the connection holds.
func (a *Account) Used() Usage {
	a.ledger.mu.Lock()
	defer a.ledger.mu.Unlock()
	return a.used
}

// bounds gives the limits on a resource, and their setting's name after "max-" or "max-client-".
func bounds(l settings.Limits, r Resource) (client, node int64, setting string) {
	switch r {
	case Connections:
		return int64(l.ClientConnections), int64(l.Connections), "connections"
	case QueuePairs:
		return int64(l.ClientQPs), int64(l.QPs), "qps"
	case MemoryKeys:
		return int64(l.ClientRegions), int64(l.Regions), "regions"
	case RingBytes:
		return l.ClientRingBytes, l.RingBytes, "ring-memory"
	}
	return int64(l.ClientObjects), math.MaxInt64, "objects"
}

// checkLimits refuses n more of a resource, if a setting does not allow them.
func (a *Account) checkLimits(r Resource, n int64) error {
	client, node, setting := bounds(a.ledger.limits, r)
	if a.process[r]+n > client {
		return abi.Errorf(unix.ENOMEM, "a process may have at most %d %s; raise roced's max-client-%s", client, resourceNames[r], setting)
	}
	if a.ledger.used[r]+n > node {
		return abi.Errorf(unix.ENOMEM, "the node may have at most %d %s; raise roced's max-%s", node, resourceNames[r], setting)
	}
	return nil
}

// Charge reserves all of a cost, or refuses and names the limit.
func (a *Account) Charge(cost Usage) error {
	a.ledger.mu.Lock()
	defer a.ledger.mu.Unlock()
	return a.charge(cost)
}

func (a *Account) charge(cost Usage) (err error) {
	for r := range resourceCount {
		switch n := cost[r]; {
		case n > 0 && r < Windows:
			err = a.checkLimits(r, n)
		case n > 0 && r >= Descriptors:
			err = a.checkRoom(r, n)
		}
		if err != nil {
			return err
		}
	}
	a.replace(Usage{}, cost)
	return nil
}

// Release undoes Charge.
func (a *Account) Release(cost Usage) { a.Replace(cost, Usage{}) }

// Replace charges one cost in place of another, whatever the limits.
func (a *Account) Replace(old, cost Usage) {
	a.ledger.mu.Lock()
	defer a.ledger.mu.Unlock()
	a.replace(old, cost)
}

func (a *Account) replace(old, cost Usage) {
	for r := range resourceCount {
		if n := cost[r] - old[r]; n != 0 {
			a.used[r] += n
			a.process[r] += n
			a.ledger.used[r] += n
			a.ledger.taken[r].Add(n)
			a.ledger.notePeak(r)
		}
	}
}

// manyObjects take a few megabytes of the daemon's heap.
const manyObjects = 1000

func (l *Ledger) notePeak(r Resource) {
	l.peak[r] = max(l.peak[r], l.used[r])
	if r != RingBytes && r < Windows && l.peak[r] >= manyObjects && l.used[r] < l.peak[r]/2 && l.onShrink != nil {
		l.peak[r] = l.used[r]
		l.onShrink()
	}
}

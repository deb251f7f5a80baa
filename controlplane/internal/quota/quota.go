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
	room  Footprint
	taken *Taken // of the room

	mu        sync.Mutex
	limits    settings.Limits
	used      Usage
	processes map[processKey]*Usage
	peak      Usage // since onShrink was called
	onShrink  func()
}

// NewLedger takes the limits, and what the system allows the daemon: see SystemRoom.
func NewLedger(limits settings.Limits, room Footprint) *Ledger {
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
	connections Resource = iota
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
	// The system limits these: see Footprint.
	descriptors
	mappings
	mappedBytes
	resourceCount
)

var resourceNames = [resourceCount]string{
	connections: "connections", QueuePairs: "QPs", MemoryKeys: "memory regions and windows", RingBytes: "bytes of rings",
	Domains: "PDs", CompletionQueues: "CQs", SharedQueues: "SRQs", AddressHandles: "address handles",
	Channels: "completion channels", Attachments: "multicast attachments", ThreadDomains: "thread domains", XRCDomains: "XRC domains",
}

// Usage is an amount of each resource.
type Usage [resourceCount]int64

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

// connectionFootprint is a socket, and an event queue's three descriptors.
var connectionFootprint = Footprint{Descriptors: 1 + 3}

// Open charges a process for a new connection, or refuses and names the limit.
func (l *Ledger) Open(pid int, uid uint32) (*Account, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	key := processKey{pid, uid}
	a := &Account{ledger: l, key: key, process: cmp.Or(l.processes[key], new(Usage))}
	if err := a.charge(connections, 1); err != nil {
		return nil, err
	}
	if err := a.chargeFootprint(connectionFootprint); err != nil {
		a.adjust(connections, -1)
		return nil, err
	}
	l.processes[key] = a.process
	return a, nil
}

// Close gives back all that the account holds.
func (a *Account) Close() {
	a.ledger.mu.Lock()
	defer a.ledger.mu.Unlock()
	for r, n := range a.used {
		a.adjust(Resource(r), -n)
	}
	if a.process[connections] == 0 {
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
	case connections:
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

// Charge reserves n of a resource, or refuses and names the limit.
func (a *Account) Charge(r Resource, n int64) error {
	a.ledger.mu.Lock()
	defer a.ledger.mu.Unlock()
	return a.charge(r, n)
}

func (a *Account) charge(r Resource, n int64) error {
	client, node, setting := bounds(a.ledger.limits, r)
	if a.process[r]+n > client {
		return abi.Errorf(unix.ENOMEM, "a process may have at most %d %s; raise roced's max-client-%s", client, resourceNames[r], setting)
	}
	if a.ledger.used[r]+n > node {
		return abi.Errorf(unix.ENOMEM, "the node may have at most %d %s; raise roced's max-%s", node, resourceNames[r], setting)
	}
	a.adjust(r, n)
	return nil
}

// Adjust changes what a connection is charged, whatever the limits.
func (a *Account) Adjust(r Resource, n int64) {
	a.ledger.mu.Lock()
	defer a.ledger.mu.Unlock()
	a.adjust(r, n)
}

func (a *Account) adjust(r Resource, n int64) {
	a.used[r] += n
	a.process[r] += n
	a.ledger.used[r] += n
	a.ledger.notePeak(r)
	if r >= descriptors {
		a.ledger.taken[r-descriptors].Add(n)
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

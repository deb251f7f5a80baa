package uverbs

import (
	"cmp"
	"math"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
)

// Limits bounds what clients hold. A client is a process, over all its
// connections. A zero field takes its value from DefaultLimits.
type Limits struct {
	Connections, ClientConnections int
	QPs, ClientQPs                 int
	Regions, ClientRegions         int // memory regions and windows
	// ClientObjects bounds each of a client's PDs, CQs, SRQs, address handles,
	// completion channels and multicast attachments.
	ClientObjects              int
	RingBytes, ClientRingBytes int64
}

// DefaultLimits lie well above what real programs use.
func DefaultLimits() Limits {
	return Limits{
		Connections: 32768, ClientConnections: 16384,
		QPs: 131072, ClientQPs: 32768,
		Regions: 1 << 20, ClientRegions: 1 << 18,
		ClientObjects: 65536,
		RingBytes:     16 << 30, ClientRingBytes: 4 << 30,
	}
}

func (l Limits) withDefaults() Limits {
	d := DefaultLimits()
	return Limits{
		Connections: cmp.Or(l.Connections, d.Connections), ClientConnections: cmp.Or(l.ClientConnections, d.ClientConnections),
		QPs: cmp.Or(l.QPs, d.QPs), ClientQPs: cmp.Or(l.ClientQPs, d.ClientQPs),
		Regions: cmp.Or(l.Regions, d.Regions), ClientRegions: cmp.Or(l.ClientRegions, d.ClientRegions),
		ClientObjects: cmp.Or(l.ClientObjects, d.ClientObjects),
		RingBytes:     cmp.Or(l.RingBytes, d.RingBytes), ClientRingBytes: cmp.Or(l.ClientRingBytes, d.ClientRingBytes),
	}
}

// SetLimits changes the limits. Clients keep what they already hold.
func (s *Server) SetLimits(limits Limits) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.limits = limits.withDefaults()
}

func (s *Server) currentLimits() Limits {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.limits
}

// resource is something that clients are charged for.
type resource int

const (
	connections resource = iota
	queuePairs
	memoryKeys // regions and windows
	ringBytes
	domains
	completionQueues
	sharedQueues
	addressHandles
	channels
	attachments
	// These are counted for Resources, and have no limit of their own.
	windows
	regionBytes
	// The system limits these: see footprint.
	descriptors
	mappings
	mappedBytes
	resourceCount
)

var resourceNames = [resourceCount]string{
	connections: "connections", queuePairs: "QPs", memoryKeys: "memory regions and windows", ringBytes: "bytes of rings",
	domains: "PDs", completionQueues: "CQs", sharedQueues: "SRQs", addressHandles: "address handles",
	channels: "completion channels", attachments: "multicast attachments",
}

type usage [resourceCount]int64

// Processes in other PID namespaces all show as PID 0, and share an account per user.
type accountKey struct {
	pid int
	uid uint32
}

type account struct {
	key  accountKey
	used usage
}

// bounds gives the limits on a resource, and their setting's name after "max-" or "max-client-".
func (l Limits) bounds(r resource) (client, node int64, setting string) {
	switch r {
	case connections:
		return int64(l.ClientConnections), int64(l.Connections), "connections"
	case queuePairs:
		return int64(l.ClientQPs), int64(l.QPs), "qps"
	case memoryKeys:
		return int64(l.ClientRegions), int64(l.Regions), "regions"
	case ringBytes:
		return l.ClientRingBytes, l.RingBytes, "ring-memory"
	}
	return int64(l.ClientObjects), math.MaxInt64, "objects"
}

// charge reserves n of a resource, or refuses and names the limit.
func (s *session) charge(r resource, n int64) error {
	s.server.mu.Lock()
	err := s.chargeLocked(r, n)
	s.server.mu.Unlock()
	if err != nil {
		s.warn("a client reached a limit", err)
	}
	return err
}

func (s *session) chargeLocked(r resource, n int64) error {
	client, node, setting := s.server.limits.bounds(r)
	if s.account.used[r]+n > client {
		return abi.Errorf(unix.ENOMEM, "a process may have at most %d %s; raise roced's max-client-%s", client, resourceNames[r], setting)
	}
	if s.server.used[r]+n > node {
		return abi.Errorf(unix.ENOMEM, "the node may have at most %d %s; raise roced's max-%s", node, resourceNames[r], setting)
	}
	s.adjustLocked(r, n)
	return nil
}

// adjust changes what a connection is charged, whatever the limits.
func (s *session) adjust(r resource, n int64) {
	s.server.mu.Lock()
	defer s.server.mu.Unlock()
	s.adjustLocked(r, n)
}

func (s *session) adjustLocked(r resource, n int64) {
	s.used[r] += n
	s.account.used[r] += n
	s.server.used[r] += n
}

// create charges for one object and makes it, or leaves no charge.
func create[T any](c *context, r resource, build func() (T, error)) (object T, err error) {
	if err := c.charge(r, 1); err != nil {
		return object, err
	}
	if object, err = build(); err != nil {
		c.adjust(r, -1)
	}
	return object, err
}

// createRings is create for an object with rings, whose size only the dataplane knows.
func createRings[T any](c *context, r resource, build func() (T, error), destroy func(T)) (T, error) {
	return create(c, r, func() (T, error) {
		object, err := build()
		if err != nil {
			return object, err
		}
		if err = c.charge(ringBytes, c.unchargedRings()); err != nil {
			destroy(object)
		}
		return object, err
	})
}

// resizeRing runs resize if the limits have room for the ring's growth. A
// resize cannot be undone, so the room is reserved first.
func (c *context) resizeRing(size uint32, from, to int, resize func() error) error {
	if to > from {
		// The number of slots is a power of two above the depth.
		grown := int64(size)
		for depth := from; depth < to; depth = 2*depth + 1 {
			grown *= 2
		}
		if err := c.charge(ringBytes, grown-int64(size)); err != nil {
			return err
		}
	}
	defer c.settleRings()
	return resize()
}

// settleRings makes the charge for rings equal to what the dataplane holds.
func (c *context) settleRings() { c.adjust(ringBytes, c.unchargedRings()) }

// Only the connection's goroutine writes its usage, so it may read it without the lock.
func (c *context) unchargedRings() int64 { return c.client.Usage().RingBytes - c.used[ringBytes] }

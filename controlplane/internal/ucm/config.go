package ucm

import (
	"cmp"
	"log/slog"
	"net/netip"
)

// Config is what a Service needs from its node.
type Config struct {
	// Route asks the host's routing table how dst is reached. src is the zero
	// Addr unless the caller has bound one, and index is 0 unless the caller
	// named an interface. For one of the host's own addresses it returns that
	// address and the interface that has it. It may block briefly, and its
	// errors wrap a unix.Errno.
	Route  func(src, dst netip.Addr, index int) (Route, error)
	Limits Limits
	Log    *slog.Logger
}

// Route is the answer of the host's routing table.
type Route struct {
	Source  netip.Addr
	Index   int // the outgoing interface
	PathMTU int // the largest RoCE payload on the route, if it has an MTU of its own
}

// Limits bounds what clients and peers can make a Service hold. A zero field
// takes its value from DefaultLimits.
type Limits struct {
	Backlog      int // requests that a listener has not yet read
	HalfOpen     int // incoming connections on a link that are not yet established
	IDsPerClient int // rdma_cm IDs and multicast memberships of one process
	IDs          int // the same for the whole node
}

// DefaultLimits lie well above what real programs use.
var DefaultLimits = Limits{Backlog: 1024, HalfOpen: 16384, IDsPerClient: 65536, IDs: 262144}

func (l Limits) withDefaults() Limits {
	d := DefaultLimits
	return Limits{cmp.Or(l.Backlog, d.Backlog), cmp.Or(l.HalfOpen, d.HalfOpen), cmp.Or(l.IDsPerClient, d.IDsPerClient), cmp.Or(l.IDs, d.IDs)}
}

// LinkConfig describes one verbs device. The Service calls the functions that
// may block on goroutines of its own, with no lock held.
type LinkConfig struct {
	Name string // the verbs device
	GUID uint64 // the node GUID, as a number: librdmacm finds the device by it
	// MaxReadDepth is how many READs and atomics a QP may have in flight; 0 means 128.
	MaxReadDepth uint8
	// Reach finds the next hop from src to dst, or fails within a bounded time
	// with an error that wraps a unix.Errno. It is not called when dst is on this link.
	Reach func(src, dst netip.Addr) error
	// Reached reports, without blocking, that Reach would succeed at once.
	Reached func(src, dst netip.Addr) bool
	// Send transmits MADs to QP 1 of dst, which may be on this link. It may
	// block as long as Reach does.
	Send func(src, dst netip.Addr, mads [][]byte) error
	// SendNow is Send if that takes no wait, and otherwise reports false. It must not call the Service.
	SendNow func(src, dst netip.Addr, mads [][]byte) bool
	// Received reports whether the QP has had a packet from its peer, in case
	// Link.FirstPacket was not called.
	Received func(qpn uint32) bool
}

// Address is an entry of a link's GID table.
type Address struct {
	IP       netip.Addr // unmapped, without a zone
	Index    int        // the interface that has it: the link or a VLAN above it
	GIDIndex int
	PathMTU  int // the largest RoCE payload on that interface, 256 to 4096
}

// Owner identifies the process behind a channel.
type Owner struct {
	PID        int
	UID        uint32
	Privileged bool // it may bind ports below 1024
}

// Entry describes an rdma_cm ID for the admin API.
type Entry struct {
	ID            uint32
	Link          string // empty for a wildcard listener
	Space         string // "tcp" or "udp"
	State         string // "listen", "established", ...
	Local, Remote netip.AddrPort
	LocalQPN      uint32
	RemoteQPN     uint32
	Pending       int // a listener's unread requests
	Owner         Owner
}

// Counter is a named count of events.
type Counter struct {
	Name, Help string
	Value      uint64
}

package ucm

import (
	"log/slog"
	"net/netip"

	"github.com/roced/roced/controlplane/internal/session"
	"github.com/roced/roced/internal/fault"
	"github.com/roced/roced/internal/settings"
	"github.com/roced/roced/internal/wire"
)

// Config is what a Service needs from its node.
type Config struct {
	// Route asks the host's routing table how dst is reached. src is the zero
	// Addr unless the caller has bound one, and index is 0 unless the caller
	// named an interface. For one of the host's own addresses it returns that
	// address and the interface that has it. It may block briefly, and its
	// errors wrap a unix.Errno.
	Route func(src, dst netip.Addr, index int) (Route, error)
	// HasAddress reports whether any interface of the host has an address. It must not block.
	HasAddress func(netip.Addr) bool
	Faults     *fault.Set
	Limits     settings.Limits
	Log        *slog.Logger
}

// Route is the answer of the host's routing table.
type Route struct {
	Source  netip.Addr
	Index   int // the outgoing interface
	PathMTU int // the largest RoCE payload on the route, if it has an MTU of its own
}

// LinkConfig describes one verbs device. The Service calls NextHop and Received with no lock held.
type LinkConfig struct {
	Name      string // the verbs device
	Interface string
	GUID      uint64 // the node GUID, as a number: librdmacm finds the device by it
	// MaxReadDepth is how many READs and atomics a QP may have in flight; 0 means 128.
	MaxReadDepth uint8
	// NextHop finds the way from src to dst, which may be on this link. With wait it takes a
	// bounded time; without, it fails at once unless the way is known. Errors wrap a unix.Errno.
	NextHop func(src, dst netip.Addr, wait bool) (Sender, error)
	// QPOwner returns the process that has a QP of the link, if the QP exists. It is
	// called with the Service's lock held, and must neither block nor call the Service.
	QPOwner func(wire.QPN) (owner Owner, exists bool)
	// Lingers reports whether a QP still needs its connection after its client has gone. It is called as QPOwner is.
	Lingers func(wire.QPN) bool
	// DeviceIndex is what RDMA netlink calls the link's device.
	DeviceIndex func() uint32
	// Received reports whether the QP has had a packet from its peer, in case
	// Link.FirstPacket was not called.
	Received func(wire.QPN) bool
}

// A Sender transmits MADs to QP 1 of a peer, without blocking.
type Sender func(mads [][]byte) error

// Address is an entry of a link's GID table.
type Address struct {
	IP       netip.Addr // unmapped, without a zone
	Index    int        // the interface that has it: the link or a VLAN above it
	GIDIndex int
	PathMTU  int // the largest RoCE payload on that interface, 256 to 4096
}

// Owner identifies the process behind a channel.
type Owner = session.Process

// Entry describes an rdma_cm ID for the admin API.
type Entry struct {
	ID            uint32
	Link          string // empty for a wildcard listener
	Space         string // "tcp" or "udp"
	State         string // "listen", "established", ...
	Local, Remote netip.AddrPort
	LocalQPN      uint32
	RemoteQPN     uint32
	Owner         Owner
}

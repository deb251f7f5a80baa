// Package port moves RoCE datagrams in and out of one interface, in batches:
// through AF_XDP, or through UDP sockets where there is no XDP.
package port

import (
	"cmp"
	"net/netip"

	"github.com/roced/roced/internal/linkmode"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// Config describes the interface, in the calling thread's network namespace.
type Config struct {
	Interface string
	Index     int
	Below     []int        // the indexes of the interfaces that it is stacked on
	Addresses []netip.Addr // those that it starts with
	linkmode.Settings
}

// Info says how a port serves its link.
type Info struct {
	Mode             linkmode.Mode // never Auto
	Trains, ZeroCopy bool
	MaxMTU           int // the largest link MTU that works without opening the port again
	// Backlog is how many packets of 1 KiB a port like this one can hold for its worker.
	Backlog int
	// SourcePort is the only UDP source port that the port can send from, or 0.
	SourcePort uint16
	// Reason says why sockets suit the interface better than XDP, if auto found so.
	Reason string
	// Fallback says what kept auto from the back end that it wanted.
	Fallback string
	// TrainsRefused says that the kernel would not segment a train, so that Trains has become false.
	TrainsRefused bool
}

// Port is one interface. Only its senders and receivers are for the packet path.
type Port interface {
	Info() Info
	// Queues returns the RX queues.
	Queues() []Queue
	// NewSender returns a sender for the nth worker, which counts in stats.
	NewSender(worker int, stats *SendStats) (Sender, error)
	// SetAddresses replaces the destinations, unicast and multicast, that are ours.
	SetAddresses([]netip.Addr) error
	// Steer starts or stops the delivery of a QP's packets.
	Steer(qpn wire.QPN, on bool) error
	// Counters returns the classifier's counters, and the frames lost to a full receive ring.
	Counters() (classifier []rdma.Counter, ringDrops uint64)
	// Close gives the interface back. No sender or receiver may be in use.
	Close() error
}

// XDP is a Port that receives through the classifier, and can give that up.
type XDP interface {
	Port
	// Progress tells whether the classifier's frames arrive.
	Progress() Progress
	// OpenSockets makes the port one of UDP sockets, on these addresses, from its next NewSender on.
	// It returns their queue. The older queues and senders stay valid until Close.
	OpenSockets([]netip.Addr) (Queue, error)
	// Detach takes the classifier off the interface, and restores what attaching it changed.
	Detach() error
}

// Progress counts an XDP port's frames. Only changes mean anything. A frame is never in Arrived before it is in Steered.
type Progress struct {
	Steered  uint64 // by the classifier to a socket
	Arrived  uint64 // at a socket, even if there was no room
	NoSocket uint64 // on an RX queue that has none
}

// Datagram is one UDP datagram: a packet, or a train of one QP's packets.
type Datagram struct {
	Link    []byte // the Ethernet header, if known
	IPUDP   wire.IPUDP
	Payload []byte
	// Segment is the size of its packets, or 0 if that must follow from the first.
	Segment int
	// UnknownID says that the headers are rebuilt from a socket's facts, which lack the IPv4 ID.
	UnknownID bool
	// Local says that it has never left this link.
	Local bool
	// For is the QP that this copy of a multicast datagram is for.
	For wire.QPN
	// Packet stands in place of Payload in a datagram that has never left the process, and so was not encoded.
	// Its IPUDP has no lengths. Run has the payloads of a wire.Run that follows it.
	Packet *wire.Packet
	Run    []byte
}

// Size is about how many bytes the datagram carries.
func (d *Datagram) Size() int {
	if d.Packet != nil {
		return len(d.Packet.Payload) + len(d.Run)
	}
	return len(d.Payload)
}

// Receiver is a source of datagrams.
type Receiver interface {
	// Receive appends the datagrams that are waiting, without blocking.
	// Their bytes are valid until the next call. A frame that is not a
	// datagram is given with no headers.
	Receive([]Datagram) []Datagram
}

// Queue is one RX queue, used by one worker.
type Queue interface {
	Receiver
	// FD is readable when there are more datagrams, once Receive has found none.
	FD() int
}

// Sender is one worker's way out. Packets leave in the order given, or are dropped and counted.
type Sender interface {
	// Send encodes a packet of a QP with the given path MTU. It returns the
	// bytes and their IPv4 ID, valid until the next call, or nil if it dropped it.
	Send(path *Path, p *wire.Packet, mtu int) (packet []byte, id uint16)
	// Flush gives the link what it will take, and reports false if some packets have to wait for another call.
	// It must follow any call of Send or Room.
	Flush() bool
	// Room is how many packets of data the sender wants now, and how many in all it can keep
	// without dropping any. The difference leaves room for ACKs while data waits.
	Room() (data, all int)
	// Departed changes whenever the link takes a packet.
	Departed() uint32
}

// Extender is a Sender that has a short way for a run.
type Extender interface {
	// Extend adds the first packets of a run to the packet before it, which was the last given to Send. It returns how many it could.
	Extend(path *Path, run wire.Run) int
}

// SendStats are a sender's counters.
type SendStats struct{ Frames, Doorbells, Dropped uint64 }

const (
	maxHeader         = wire.EthernetLen + wire.VLANLen + wire.IPv6Len + wire.UDPLen
	vlanPriorityShift = 13
)

// Path is the template of the headers below the BTH. It never changes.
type Path struct {
	flow   wire.Flow
	index  int
	ipAt   int
	header []byte
	room   [maxHeader]byte
}

// NewPath builds a template.
func NewPath(flow wire.Flow, hop wire.NextHop) *Path {
	flow.HopLimit, flow.SrcPort = cmp.Or(hop.HopLimit, flow.HopLimit), cmp.Or(hop.SourcePort, flow.SrcPort)
	if hop.VLAN != 0 {
		hop.VLAN |= uint16(hop.Priorities[flow.TrafficClass>>3&3]) << vlanPriorityShift
	}
	p := &Path{flow: flow, index: hop.Index}
	p.header = wire.AppendEthernet(p.room[:0], hop.DstMAC, hop.SrcMAC, hop.VLAN, flow.Src.Is6())
	p.ipAt = len(p.header)
	p.header = flow.Append(p.header)
	return p
}

// Link returns the Ethernet header.
func (p *Path) Link() []byte { return p.header[:p.ipAt] }

// IPUDP returns the IP and UDP headers, without lengths.
func (p *Path) IPUDP() wire.IPUDP { return p.header[p.ipAt:] }

// stamp writes the headers for a UDP payload of n bytes.
func (p *Path) stamp(frame []byte, n int) wire.IPUDP {
	e := wire.IPUDP(frame[p.ipAt:copy(frame, p.header)])
	e.SetLength(n, 0)
	return e
}

package cm

import (
	"math/rand/v2"
	"net/netip"

	"github.com/roced/roced/internal/wire"
)

// HopLimit is the hop limit of the paths that the CM sets up.
const HopLimit = 64

const (
	defaultPKey    = 0xffff
	pkeyBase       = 0x7fff // a P_Key without its membership bit
	permissiveLID  = 0xffff
	targetACKDelay = 15
	maxMTU         = 5
)

// Config describes the device that a Manager speaks for.
type Config struct {
	GUID         uint64
	MaxReadDepth uint8      // READs and atomics in flight on one QP, each way
	MaxHalfOpen  int        // incoming connections that are not yet established
	Rand         *rand.Rand // for IDs and starting PSNs
	// PathMTU gives the largest that a local address carries, coded as in a Service.
	PathMTU func(local netip.Addr) uint8
}

// Packet is a MAD to send.
type Packet struct {
	Endpoints
	Data []byte
}

// EventKind says what happened to a Conn.
type EventKind uint8

// The kinds of event.
const (
	Request      EventKind = iota // a new Conn: call Accept, Reject or Forget
	Reply                         // the peer accepted: call Confirm or Reject
	Connected                     // the passive side is established, or a SIDRREQ succeeded
	Rejected                      // Status is a Reason, or a SIDRStatus
	TimedOut                      // the peer did not answer a request or a reply
	Disconnected                  // call Disconnect, which does no harm a second time
	RTUOverdue                    // call DataArrived if the QP has had a packet
	TimeWaitOver                  // the QP of a disconnected Conn may be used again
	Echo                          // a probe was answered; Status is the peer's path MTU, or 0
	PathAnswered                  // an alternate path is agreed on, unless there is a Status or it is Unanswered
)

// Event is news of a Conn.
type Event struct {
	Kind       EventKind
	Conn       *Conn
	Params     Params
	Status     uint16
	Unanswered bool // no DREP, or no APR, came
}

// Stats counts what a Manager has seen.
type Stats struct {
	RequestsSent, RequestsReceived, Established uint64
	RejectsSent, RejectsReceived                uint64
	Retries, Timeouts, Duplicates, Unexpected   uint64
	Malformed, Unsupported, Stale, HalfOpenFull uint64
}

// peerKey names a connection by something that its peer chose. It includes the
// addresses, so that no host can reach another host's connections.
type peerKey struct {
	Endpoints
	datagram bool
	id       uint32
}

type qpKey struct {
	remote netip.Addr
	guid   uint64
	qpn    wire.QPN
}

// Manager is the connection manager of one device. It is not safe for
// concurrent use. After any call on it or on one of its Conns, the caller takes
// the Events and Packets, and calls Expire again by the Deadline.
type Manager struct {
	Stats Stats

	config    Config
	byID      map[uint32]*Conn   // every Conn, by local ID
	byRequest map[peerKey]*Conn  // passive Conns, to know a repeated request
	byQP      map[qpKey]*Conn    // live Conns, to know a stale one
	replied   map[wire.QPN]*Conn // Conns that wait for an RTU, by local QP
	halfOpen  int
	timers    timers
	events    []Event
	packets   []Packet
}

// NewManager returns a Manager with no connections.
func NewManager(config Config) *Manager {
	return &Manager{
		config: config, byID: map[uint32]*Conn{}, byRequest: map[peerKey]*Conn{}, byQP: map[qpKey]*Conn{}, replied: map[wire.QPN]*Conn{},
	}
}

// Events takes the events that have gathered, oldest first.
func (m *Manager) Events() []Event {
	events := m.events
	m.events = nil
	return events
}

// Packets takes the MADs that wait to be sent, oldest first.
func (m *Manager) Packets() []Packet {
	packets := m.packets
	m.packets = nil
	return packets
}

// SetMaxHalfOpen changes Config.MaxHalfOpen for the requests to come.
func (m *Manager) SetMaxHalfOpen(n int) { m.config.MaxHalfOpen = n }

// AwaitingRTU returns the Conn that has offered a QP in its REP, and heard nothing since; or nil.
func (m *Manager) AwaitingRTU(qpn wire.QPN) *Conn { return m.replied[qpn] }

// Len is the number of Conns, those in time-wait included.
func (m *Manager) Len() int { return len(m.byID) }

func (m *Manager) send(e Endpoints, mad MAD) {
	m.packets = append(m.packets, Packet{e, mad.Bytes()})
}

func (m *Manager) randomPSN() wire.PSN { return wire.PSN(m.config.Rand.Uint32N(1 << 24)) }

// register gives c a new local ID. IDs are random, so that a host off the path
// cannot guess one, and an old message finds no new connection.
func (m *Manager) register(c *Conn) {
	delete(m.byID, c.ids.Local)
	for {
		if id := m.config.Rand.Uint32(); id != 0 && m.byID[id] == nil {
			c.ids.Local = id
			m.byID[id] = c
			return
		}
	}
}

func (m *Manager) unregister(c *Conn) {
	m.timers.cancel(c)
	if m.byID[c.ids.Local] == c {
		delete(m.byID, c.ids.Local)
	}
	if m.byRequest[c.peerKey()] == c {
		delete(m.byRequest, c.peerKey())
	}
}

func (c *Conn) peerKey() peerKey {
	return peerKey{c.Service.Endpoints, c.Service.Datagram, c.ids.Remote}
}

func (c *Conn) qpKey() qpKey { return qpKey{c.Service.Remote, c.remoteGUID, c.QP.RemoteQPN} }

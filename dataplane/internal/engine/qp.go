package engine

import (
	"net/netip"
	"sync/atomic"

	"github.com/roced/roced/dataplane/internal/ids"
	"github.com/roced/roced/dataplane/internal/port"
	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/fault"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

type ahTable = ids.Table[*AH]

// Client is one open context, as one engine sees it.
type Client struct {
	engine  *Engine
	bell    *abi.Bell
	waiters *abi.Waiters
	ahs     *ahTable
	who     fault.Subject

	slots        [][]*QP // those that each doorbell is for; some may have moved away
	removed      bool
	watched      bool // its doorbells are polled
	activeAt     Time
	awakeAt      Time                      // when none of its threads was last seen asleep for the owner
	ready        [2 * laneCount]readyQueue // for each lane RC, and then the others
	stalledLines []*line

	copy      *Copy      // the one that is being staged or is under way
	waiting   []*Request // for that copy
	postponed *inbox     // datagrams that came while a copy was late or a QP awaited; nil if there are none
	awaited   int        // QPs that are moving here
	resuming  bool       // it is in the queue to have them delivered
	// SlowUntil is for the Copier to remember a client whose pages block.
	SlowUntil Time
}

// NewClient makes a client's state. Any goroutine may call it. The client is served after Control.AddClient.
func (e *Engine) NewClient(bell *abi.Bell, waiters *abi.Waiters, ahs *ids.Table[*AH]) *Client {
	c := &Client{engine: e, bell: bell, waiters: waiters, ahs: ahs, who: fault.Subject{Link: e.link.Name}}
	for i := range c.ready {
		c.ready[i].client = c
	}
	return c
}

// copyState says what a QP has in its client's copy. Unless that is nothing, only the end of the copy may change the QP.
type copyState uint8

const (
	notCopying copyState = iota
	placing              // data that has arrived, and is neither acknowledged nor completed
	loading              // data that it is about to send
)

// QP is a queue pair on its engine.
type QP struct {
	client    *Client
	transport *transport.QP
	number    wire.QPN
	slot      int
	pd        uint32
	kind      rdma.QPType
	sq        abi.Ring
	placement

	to        *Destination // nil until a connected QP has an address
	alternate *Destination // nil unless it has an alternate path
	mtu       int
	copying   copyState
	quota     int // what was left of its turn when it began loading

	unsettled  bool // it has had packets in this step
	backlogged bool // it is in the receiver's backlog
	scheduled  bool
	timer      timer
	creditState
	faults faultState
}

// NewQP makes a QP in the RESET state. Any goroutine may call it. The QP is served after Control.AddQP.
func (c *Client) NewQP(slot int, cfg transport.Config) *QP {
	const maxWindowBytes = 1 << 20
	cfg.MaxWindow, cfg.MaxWindowBytes = c.engine.credit.window, maxWindowBytes
	q := &QP{client: c, number: cfg.Number, slot: slot, pd: cfg.PD, kind: cfg.Type, sq: cfg.SQ}
	q.timer.owner = q
	q.faults.QP = c.engine.link.Faults.NewQP(c.who)
	q.faults.Subject.QP, cfg.Subject = cfg.Number, &q.faults.QP
	q.transport, q.context = transport.New(cfg), c.ahs
	q.owner.Store(c.engine)
	if cfg.Type == rdma.QPTypeUD {
		q.stayUntil.Store(int64(Never)) // its peers' packets arrive on any queue
	}
	return q
}

// AH is an address handle.
type AH struct {
	PD uint32
	To *Destination
}

// Hop is the next step of a path. It never changes.
type Hop struct {
	wire.NextHop
	Local bool // the destination is this link, and packets never leave the engines
}

// Destination is where a connected QP or an address handle sends. Engines share it.
type Destination struct {
	Flow wire.Flow
	Hop  *atomic.Pointer[Hop] // follows the host's routes

	template atomic.Pointer[template]
}

// template is a destination's headers for one next hop.
type template struct {
	flow      wire.Flow
	marked    atomic.Pointer[template]
	hop       *Hop
	path      *port.Path
	multicast bool
}

func newTemplate(flow wire.Flow, hop *Hop) *template {
	return &template{flow: flow, hop: hop, path: port.NewPath(flow, hop.NextHop), multicast: flow.Dst.IsMulticast()}
}

// isFrom reports whether a datagram has come the opposite way.
func (to *Destination) isFrom(src, dst netip.Addr) bool {
	return src == to.Flow.Dst && dst == to.Flow.Src
}

// current returns the template, made anew if the next hop has changed.
func (to *Destination) current() *template {
	t, hop := to.template.Load(), to.Hop.Load()
	if t == nil || t.hop != hop {
		t = newTemplate(to.Flow, hop)
		to.template.Store(t)
	}
	return t
}

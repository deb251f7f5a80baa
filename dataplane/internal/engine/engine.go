// Package engine carries the traffic of one worker's QPs between the clients' rings and the port.
//
// An Engine has no goroutine, reads no clock and never blocks. It belongs to one owner at a
// time, who alone calls its methods, except where a method says otherwise. The owner repeats Step:
//
//	requests (control.go)
//	receive (receive.go) -> copy the data into place (copy.go) -> complete and acknowledge
//	doorbells (doorbells.go) -> timers
//	transmit (transmit.go) -> copy the data that is missing -> transmit it
//	flush (lane.go)
//
// Nothing in a step allocates for each packet. Package worker is the owner in a daemon, and a
// seeded simulation is in this package's tests.
package engine

import (
	"net/netip"
	"sync/atomic"

	"github.com/roced/roced/dataplane/internal/ids"
	"github.com/roced/roced/dataplane/internal/port"
	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/fault"
	"github.com/roced/roced/internal/wire"
)

// Time is a reading of a monotonic clock. It is never 0.
type Time = transport.Time

// Never is the deadline of an engine that waits for nothing.
const Never = transport.Never

// Link is what the engines of one link share. Others change it while they run.
type Link struct {
	QPs     *ids.Table[*QP]
	Groups  atomic.Pointer[map[netip.Addr][]*QP] // the members of each multicast group; never nil
	Tap     atomic.Pointer[func(Tapped)]         // nil unless somebody captures
	PathMTU atomic.Int32                         // the largest, in bytes
	// OnMAD takes a packet for QP 1 without blocking, or reports false.
	OnMAD   func(MAD) bool
	MADRate int // per second
	Faults  *fault.Set
	Name    string      // of the interface
	Switch  *Switch     // if set, the link is on that, and its engines have neither sender nor receivers
	Down    atomic.Bool // it has no carrier, so the Switch passes nothing

	onSwitch []netip.Addr // guarded by the Switch
	engines  []*Engine
	peers    peers
	madPSN   atomic.Uint32
}

// Tapped is a packet of a local QP. Its bytes are valid during the call.
type Tapped struct {
	QP       wire.QPN
	Outbound bool
	Link     []byte // the Ethernet header, if there is one
	IPUDP    wire.IPUDP
	ID       uint16 // the packet's own IPv4 ID
	Packet   []byte
	Unsealed bool // it has no ICRC, only the room for one
}

// Config describes an engine.
type Config struct {
	Link      *Link
	Receivers []port.Receiver
	Sender    port.Sender
	Quantum   int // packets in a client's turn
	Window    int // packets that one QP may have in flight
	// Wake makes the owner call Step soon. Other engines call it.
	Wake func()
	// Serve has the requests run, on the caller's goroutine if the engine is free.
	Serve func()
}

// Engine is the state of one worker.
type Engine struct {
	link        *Link
	index       int // among the link's
	wake, serve func()
	clients     map[*ahTable]*Client
	turn        transport.Turn
	counters    transport.Counters
	steps       uint64
	busy        bool // the step has had work

	requests  requestQueue
	receiver  receiver
	copies    copies
	doorbells doorbells
	timers    timers
	credit    credit
	lanes     [laneCount]lane
	out       output
	mads      mads
	faults    faults
}

// New adds an engine to a link. Make them all before any runs.
func New(cfg Config) *Engine {
	e := &Engine{link: cfg.Link, index: len(cfg.Link.engines), wake: cfg.Wake, serve: cfg.Serve, clients: map[*ahTable]*Client{}}
	e.faults.cm.Link = cfg.Link.Name
	e.credit = credit{cfg.Window, cfg.Quantum, &cfg.Link.peers, map[netip.Addr]*account{}, map[shareKey]*share{}}
	e.turn.Out, e.turn.Counters, e.out.engine = &e.out, &e.counters, e
	e.receiver.queues = cfg.Receivers
	e.lanes[toLink] = lane{sender: cfg.Sender, quantum: cfg.Quantum}
	e.lanes[toSelf] = lane{sender: newDirect(e, nil), quantum: DirectQuantum}
	if fabric := cfg.Link.Switch; fabric != nil {
		e.lanes[toLink].sender = newDirect(e, fabric)
	}
	e.link.engines = append(e.link.engines, e)
	return e
}

// Step does one round of work, and reports whether there was any.
//
// The copier may let go of the engine during a copy. If another step has begun
// by the time that it is back, this one ends there.
func (e *Engine) Step(now Time, copier Copier) (busy bool) {
	e.beginStep(now)
	if !e.receiveHalf(copier) || !e.transmitHalf(copier) {
		return true
	}
	return e.busy
}

// StepInProgram is Step for an owner that is the QPs' program too. It sends before it receives,
// so that neither a post nor the program's look at what has arrived waits for the other half.
func (e *Engine) StepInProgram(now Time, copier Copier) {
	e.beginStep(now)
	if e.transmitHalf(copier) && e.receiveHalf(copier) {
		e.flush()
	}
}

func (e *Engine) beginStep(now Time) {
	e.steps++
	e.turn.Now, e.turn.Faults = now, e.link.Faults.Active()
	e.leaveRunningCopy()
	e.busy = e.runRequests()
}

// The halves report false if another step has taken over. A late copy ends where it
// would have on time, so that its client's receiving and sending take turns.

func (e *Engine) receiveHalf(copier Copier) bool {
	e.endLateCopies(loading)
	if !e.runCopies(copier) {
		return false
	}
	e.busy = e.receive() || e.busy
	if !e.runCopies(copier) {
		return false
	}
	e.receiver.inbox.returnLoans()
	e.turn.Notify(e.turn.Now)
	return true
}

func (e *Engine) transmitHalf(copier Copier) bool {
	e.endLateCopies(placing)
	e.takeDoorbells()
	if !e.turn.Faults.Frozen() {
		e.expireTimers()
		e.busy = e.transmit() || e.busy
	}
	if !e.runCopies(copier) {
		return false
	}
	e.flush()
	return true
}

// LinkFull reports whether the last step has left QPs or packets waiting for room.
func (e *Engine) LinkFull() bool { return e.lanes[toLink].retryAt != 0 }

// HasMail reports whether another engine has left this one a datagram or a request. Any goroutine may call it.
func (e *Engine) HasMail() bool { return e.receiver.inbox.waiting.Load() || e.HasRequests() }

// AtRest reports whether no step is needed until a client writes its eventfd, or somebody calls Config.Wake.
func (e *Engine) AtRest() bool {
	return len(e.doorbells.watched)+len(e.receiver.queues) == 0 && e.Deadline() == Never
}

// Deadline is when Step is next due, if no packet, doorbell or request comes. It may have passed.
func (e *Engine) Deadline() Time {
	if e.copies.ended() || e.receiver.pending() {
		return 0
	}
	if e.link.Faults.Active().Frozen() { // a request wakes it afterwards
		return e.turn.NotifyDeadline()
	}
	return min(e.timers.next(), e.heldDeadline(), e.turn.NotifyDeadline(),
		e.lanes[toLink].deadline(e.mads.waiting.Len() > 0), e.lanes[toSelf].deadline(false))
}

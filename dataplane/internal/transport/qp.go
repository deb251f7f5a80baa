// Package transport is the RC, UC and UD state machines of a queue pair.
//
// It has no sockets, goroutines or clock. Its driver gives a QP a Turn, and in it either
//
//	Receive, Receive, ..., run the stage, Settle
//
// or
//
//	Begin, Transmit, and while that says NeedLoad: run the stage, Transmit
//
// and calls Expire when the Deadline has come. Nothing is acknowledged or
// completed before Settle, so the copies of many packets can be merged.
package transport

import (
	"fmt"
	"math"
	"time"

	"github.com/roced/roced/dataplane/internal/memory"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// Time is a reading of a monotonic clock.
type Time = time.Duration

// Never is the deadline of a QP that waits for nothing.
const Never Time = math.MaxInt64

// Config is what a QP is created with.
type Config struct {
	Type           rdma.QPType
	Number         wire.QPN
	PD             uint32
	Memory         *memory.Space
	SQ             abi.Ring
	RQ             *RecvQueue
	SendCQ, RecvCQ *CQ
	MaxSendSGE     int
	MaxInline      int
	SignalAll      bool
	MaxMessage     uint32
	// MaxWindow and MaxWindowBytes bound what is sent and not yet acknowledged.
	MaxWindow, MaxWindowBytes int
	OnEvent                   func(rdma.EventType)
	// OnFirstPacket is called when a connected QP first hears from its peer.
	OnFirstPacket func()
	// OnFailure is told why the QP, or its send queue, stopped.
	OnFailure func(cause string)
}

// Output takes the packets of the QP whose turn it is.
type Output interface {
	// Send copies the packet. It may drop it, as any network may.
	Send(*wire.Packet)
	// Address directs the following datagrams to an address handle, and
	// returns the largest payload. It returns 0 if there is no such handle.
	Address(handle uint32) (mtu int)
}

// Turn is the state of one QP's turn on a worker.
type Turn struct {
	Now      Time
	Out      Output
	Counters *Counters
	Stage    memory.Stage
	// Quota is how many more packets this turn may send. Credit is how many
	// more the peer, which other QPs send to as well, can be asked to take.
	Quota, Credit int

	packet    wire.Packet
	gathered  [wire.MaxPathMTU]byte
	received  []rdma.WC // receive completions that wait for the stage
	solicited bool
	sent      []rdma.WC
	touched   uint32 // keeps the loads of prefetch from being optimised away
}

// Next says what a QP needs after Transmit.
type Next uint8

// The outcomes of Transmit, by rising urgency.
const (
	Idle       Next = iota // nothing, until a packet, a doorbell or its deadline
	NeedCredit             // another turn, when there is credit
	NeedTurn               // another turn
	NeedLoad               // the stage run, and this turn continued
)

// QP is a queue pair. One goroutine at a time may use it.
type QP struct {
	cfg     Config
	service wire.Opcode
	attr    rdma.QPAttr
	mtu     int
	req     requester
	resp    responder
	rate    rateLimiter

	established bool // a packet has arrived
	draining    bool // in SQD, with requests outstanding
	cnpDue      bool
	cnpAt       Time
	flushAt     Time // when to look for receives that were posted in the error state
	flushEvery  Time

	stats     Stats
	lastError string
}

// New returns a QP in the RESET state.
func New(cfg Config) *QP {
	q := &QP{cfg: cfg}
	switch cfg.Type {
	case rdma.QPTypeUC:
		q.service = wire.UC
	case rdma.QPTypeUD:
		q.service = wire.UD
	default:
		q.service = wire.RC
	}
	q.reset()
	return q
}

func (q *QP) reliable() bool { return q.service == wire.RC }

func (q *QP) receiving() bool { return q.attr.State >= rdma.QPRTR && q.attr.State < rdma.QPError }

func (q *QP) sending() bool { return q.attr.State == rdma.QPRTS || q.attr.State == rdma.QPSQD }

// Receive takes one packet with a good ICRC, under the IP header of its datagram.
// The driver has checked that a connected QP's packet is from its peer.
func (q *QP) Receive(t *Turn, p *wire.Packet, ipHeader []byte) {
	m := p.Mask()
	switch {
	case !q.receiving():
		t.Counters[DroppedState]++
		return
	case !p.InDefaultPartition():
		t.Counters[BadPKey]++
		return
	case m.Has(wire.CNP):
		t.Counters[CNPsReceived]++
		q.stats.CNPsRcvd++
		q.rate.slowDown(t.Now, q.req.rtt.smoothed)
		return
	case p.Opcode.Service() != q.service:
		t.Counters[DroppedService]++
		return
	}
	q.stats.RcvdPackets++
	q.stats.RcvdBytes += uint64(len(p.Payload))
	if !q.established && q.service != wire.UD {
		q.established = true
		q.cfg.OnFirstPacket()
		if q.attr.State == rdma.QPRTR {
			q.cfg.OnEvent(rdma.EventEstablished)
		}
	}
	switch {
	case q.service == wire.UD:
		q.receiveDatagram(t, p, ipHeader)
	case m.Has(wire.Request):
		q.receiveRequest(t, p)
	case q.sending():
		q.receiveResponse(t, p)
	}
}

// Settle ends a run of Receive calls, after the stage has run: it publishes
// the completions, and lets the acknowledgements go.
func (q *QP) Settle(t *Turn) {
	if tag, failed := t.Stage.Failure(); failed {
		q.storeFailed(t, storeTag(tag))
	}
	t.Stage.Reset()
	q.completeReceives(t)
	q.completeSends(t)
}

// Begin starts a turn of sending, which covers the requests posted until now.
func (q *QP) Begin(t *Turn) {
	t.Stage.Reset()
	r := &q.req
	posted := q.cfg.SQ.Distance(r.head, q.cfg.SQ.Producer())
	if posted < int(r.fetched-r.head) {
		q.Fail(t, "the program moved the send queue's producer index backwards")
		return
	}
	r.posted = r.head + uint32(posted)
}

// Transmit sends what the QP may. Requests go before responses, so that a
// reply does not wait behind the ACK of what it answers.
func (q *QP) Transmit(t *Turn) Next {
	if q.attr.State == rdma.QPError || q.attr.State == rdma.QPSQE {
		q.flushSends(t)
	}
	next := Idle
	if q.sending() {
		// Responses keep their share of the turn, however much there is to request.
		kept := 0
		if q.resp.answering() {
			kept = t.Quota / 2
		}
		t.Quota -= kept
		next = q.sendRequests(t)
		t.Quota += kept
		if next == NeedLoad {
			return next
		}
		q.completeSends(t)
	}
	if q.receiving() {
		next = max(next, q.sendResponses(t))
	}
	return next
}

// send gives a packet with its opcode, PSN and extensions set to the output.
func (q *QP) send(t *Turn, p *wire.Packet) {
	q.stats.SentPackets++
	q.stats.SentBytes += uint64(len(p.Payload))
	t.Quota--
	t.Out.Send(p)
}

// newPacket returns the turn's packet, addressed to the peer.
func (q *QP) newPacket(t *Turn) *wire.Packet {
	t.packet = wire.Packet{PKey: wire.DefaultPKey, DestQP: q.attr.DestQP}
	return &t.packet
}

// Deadline is when Expire is next due.
func (q *QP) Deadline() Time {
	switch {
	case q.attr.State == rdma.QPError:
		return q.flushAt
	case q.sending():
		return min(q.rate.deadline(), q.resp.deadline(), q.requestDeadline())
	}
	return min(q.rate.deadline(), q.resp.deadline())
}

// Expire acts on the timers that are due. Give the QP a turn of sending afterwards.
func (q *QP) Expire(t *Turn) {
	q.rate.expire(t.Now)
	if t.Now >= q.resp.deadline() {
		q.resp.oweAck()
	}
	switch {
	case q.attr.State == rdma.QPError:
		q.flushReceives(t)
	case q.sending():
		q.expireRequests(t)
	}
}

// InFlight is how many packets the QP has on their way. Those of a QP that has
// gone unanswered do not count, so that a dead peer QP holds up no other.
func (q *QP) InFlight() int {
	if !q.sending() || q.req.probed {
		return 0
	}
	return int(q.req.sendSeq - q.req.unacked)
}

// Fail puts the QP in the error state for a cause outside the protocol.
func (q *QP) Fail(t *Turn, cause string) {
	if q.attr.State != rdma.QPError {
		q.report(t, "%s", cause)
		q.enterError(t)
		q.cfg.OnEvent(rdma.EventQPFatal)
	}
}

func (q *QP) report(t *Turn, format string, args ...any) {
	t.Counters[QPErrors]++
	q.lastError = fmt.Sprintf(format, args...)
	q.cfg.OnFailure(q.lastError)
}

// Status is a snapshot of a QP.
type Status struct {
	Attr                   rdma.QPAttr // with the current PSNs
	Draining               bool
	SendQueued, RecvQueued int
	Stats                  Stats
	LastError              string
	Worker                 int // left for the driver to fill in
	Window                 int // in packets
	RTT                    time.Duration
}

// Status returns a snapshot.
func (q *QP) Status() Status {
	s := Status{
		Attr: q.attr, Draining: q.draining, SendQueued: q.cfg.SQ.Distance(q.req.head, q.cfg.SQ.Producer()),
		RecvQueued: q.cfg.RQ.Len(), Stats: q.stats, LastError: q.lastError, Window: q.req.window.size, RTT: q.req.rtt.smoothed,
	}
	s.Attr.CurState, s.Attr.SQPSN, s.Attr.RQPSN = q.attr.State, q.req.high.psn(), q.resp.expected
	return s
}

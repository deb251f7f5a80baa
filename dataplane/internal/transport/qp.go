// Package transport is the RC, XRC, UC and UD state machines of a queue pair.
//
// It has no sockets, goroutines or clock, and makes no copy that could block: it stages
// those in a Batch, which its driver runs. The driver gives a QP either
//
//	Receive or Resume, any number of times, run the batch if the QP is Staged, Settle
//
// or
//
//	Transmit, and if that says NeedLoad: run the batch, Transmit
//
// and calls Expire when the Deadline has come. While a QP is Staged, nothing else may change
// it. Nothing is acknowledged or completed before Settle, so many packets can share a copy.
package transport

import (
	"fmt"
	"time"

	"github.com/roced/roced/dataplane/internal/congestion"
	"github.com/roced/roced/dataplane/internal/memory"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
	inject "github.com/roced/roced/internal/fault"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// Time is a reading of a monotonic clock.
type Time = congestion.Time

// Never is the deadline of a QP that waits for nothing.
const Never = congestion.Never

// Config is what a QP is created with.
type Config struct {
	Type           rdma.QPType
	Number         wire.QPN
	PD             uint32
	Memory         *memory.Space
	SQ             abi.Ring
	RQ             *RecvQueue
	SendCQ, RecvCQ *CQ
	SRQs           XRCSRQs // of an XRC receive QP's domain
	MaxSendSGE     int
	MaxInline      int
	SignalAll      bool
	MaxMessage     uint32
	Subject        *inject.QP // what faults know of the QP
	// MaxWindow and MaxWindowBytes bound what is in flight on a short path.
	MaxWindow, MaxWindowBytes int
	OnEvent                   func(rdma.EventType)
	// OnFirstPacket is called when a connected QP first hears from its peer.
	OnFirstPacket func()
	// OnFailure is told why the QP, or its send queue, stopped.
	OnFailure func(cause string)
	Watcher   cause.Watcher // nil unless the client is being checked
	Tracer    *Tracer       // nil unless it is traced
}

// Output takes the packets of the QP whose turn it is.
type Output interface {
	// Send copies the packet. It may drop it, as any network may.
	Send(*wire.Packet)
	// SendRun sends the packets that follow the one just sent. It may change that.
	SendRun(*wire.Packet, wire.Run)
	// SendRxeFlush is Send for a FLUSH that needs the ICRC of wire.ResealRxeFlush.
	SendRxeFlush(*wire.Packet)
	// Address directs the following datagrams to an address handle, and
	// returns the largest payload. It returns 0 if there is no such handle.
	Address(handle uint32) (mtu int)
}

// Turn is what a QP is given to work with. One serves all the QPs of a worker.
type Turn struct {
	Now      Time
	Out      Output
	Counters *Counters
	Batch    *memory.Batch  // of the QP's client
	Faults   *inject.Active // nil unless some are in force
	// Quota is how many more packets this turn may send. Credit is how many
	// more the peer, which other QPs send to as well, can be asked to take.
	Quota, Credit int
	LacksCredit   bool // Transmit has stopped at a request for want of it

	notifications notifications
	packet        wire.Packet
	report        wire.Report
	gathered      [wire.MaxPathMTU]byte
	loaded        bool // this Transmit follows a NeedLoad, and must not stage more
	spareLists    [][]rdma.WC
	spareInline   [][]abi.InlineReceive
	sent          []rdma.WC
	traced        []tracedWC // of the completions that are about to be published
}

// Next says what a QP needs after Transmit.
type Next uint8

// The outcomes of Transmit, by rising urgency.
const (
	Idle     Next = iota // nothing, until a packet, a doorbell, its deadline, or the credit that it lacks
	NeedTurn             // another turn
	NeedLoad             // the batch run, and this turn continued
)

// QP is a queue pair. One goroutine at a time may use it.
type QP struct {
	cfg     Config
	service wire.Opcode
	attr    rdma.QPAttr
	mtu     int
	req     requester
	resp    responder

	selective *selective // nil while go-back-N has nothing to do
	xrc       *xrcTarget // nil unless it is an XRC receive QP
	path      *Path
	heldBytes *HeldBytes

	stage     memory.Stage
	received  []rdma.WC           // receive completions that wait for the stage
	inline    []abi.InlineReceive // for those of them that have abi.WCInline
	solicited bool
	written   bool // a WRITE has ended, for which a program may be polling its memory

	established     bool // a packet has arrived
	draining        bool // in SQD, with requests outstanding
	toldOfWrongPath bool // since its migration state was last set
	cnpDue          bool
	cnpAt           Time

	stats     Stats
	lastError string
	failure   *cause.Cause
	troubles  troubles
}

// New returns a QP in the RESET state.
func New(cfg Config) *QP {
	q := &QP{cfg: cfg}
	switch cfg.Type {
	case rdma.QPTypeUC:
		q.service = wire.UC
	case rdma.QPTypeUD:
		q.service = wire.UD
	case rdma.QPTypeXRCSend:
		q.service = wire.XRC
	case rdma.QPTypeXRCRecv:
		q.service, q.xrc = wire.XRC, &xrcTarget{home: cfg.Memory}
	default:
		q.service = wire.RC
	}
	q.reset()
	return q
}

func (q *QP) reliable() bool { return q.service == wire.RC || q.service == wire.XRC }

func (q *QP) receiving() bool { return q.attr.State >= rdma.QPRTR && q.attr.State < rdma.QPError }

func (q *QP) sending() bool { return q.attr.State == rdma.QPRTS || q.attr.State == rdma.QPSQD }

// Receive takes one packet with a good ICRC, under the IP header of its datagram.
// The driver has checked that a connected QP's packet is from its peer.
func (q *QP) Receive(t *Turn, p *wire.Packet, ipHeader []byte) {
	m := p.Mask()
	switch {
	case !q.receiving():
		t.Counters[DroppedState]++
		q.noteNotReceiving(t)
		return
	case !p.InDefaultPartition():
		t.Counters[BadPKey]++
		return
	case m.Has(wire.CNP):
		t.Counters[CNPsReceived]++
		q.stats.CNPsRcvd++
		q.req.congestion.Notified(t.Now)
		return
	case p.Opcode.Service() != q.service, m.Has(wire.HasXRCETH) && q.xrc == nil:
		t.Counters[DroppedService]++
		q.noteWrongService(t, p)
		return
	case q.MayMigrate() && !q.followPeer(t, p, ipHeader):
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
		if q.selective != nil {
			q.resumeRequests(t)
		}
	case q.sending():
		q.receiveResponse(t, p)
		if q.selective != nil {
			q.resumeResponses(t)
		}
	}
}

// Staged reports whether the QP has accesses in the turn's batch.
func (q *QP) Staged() bool { return q.stage.Staged() }

// Settle ends a run of Receive calls, once their data is placed. It publishes the completions,
// and sends the ACK if the turn has any quota. Sends complete first, because a message
// that came with their ACK may be the reply to them.
func (q *QP) Settle(t *Turn) {
	if tag, failed := q.stage.Failure(); failed {
		q.storeFailed(t, storeTag(tag))
	}
	q.stage.Reset()
	if q.selective != nil {
		q.selective.allowance = takenAtOnce
	}
	if len(q.received) > 0 && q.resp.responding() {
		q.holdReplies()
	}
	q.completeSends(t)
	q.completeReceives(t)
	if q.written {
		q.written = false
		t.notifications.addNews(q.cfg.RecvCQ.waiters)
	}
	r := &q.resp
	if bytes := int(q.stats.RcvdBytes - r.settledBytes); bytes >= q.mtu && q.path != nil {
		q.path.Received(t.Now, q.packetsFor(bytes))
	}
	r.settledBytes = q.stats.RcvdBytes
	r.settled.unacked, r.settled.expected, r.settled.msn = r.ackAt != 0 || r.pendingAck != 0, r.expected, r.msn
	if t.Quota > 0 {
		q.sendPendingAck(t)
	}
}

// Transmit sends what the QP may. An ACK goes before the requests, which may be replies to what it acknowledges.
func (q *QP) Transmit(t *Turn) Next {
	t.loaded, t.LacksCredit = q.Staged(), false
	if !t.loaded {
		q.notePosted(t)
	}
	if q.attr.State == rdma.QPError || q.attr.State == rdma.QPSQE {
		q.flushSends(t)
	}
	if q.attr.State == rdma.QPError {
		q.flushReceives(t)
	}
	if q.cnpDue && q.receiving() {
		q.sendCNP(t)
	}
	q.sendPendingAck(t)
	next := Idle
	if q.sending() {
		next = q.sendShareOfRequests(t)
		if q.cfg.Tracer != nil {
			q.traceSent()
		}
	}
	if q.receiving() {
		next = max(next, q.sendResponses(t))
	}
	if !t.loaded && q.Staged() {
		return NeedLoad // until then nothing may complete, since its memory is still to be read
	}
	q.req.recovery.blocked = t.LacksCredit
	q.stage.Reset()
	q.completeSends(t)
	if q.resp.fault != noFault && q.receiving() && !q.resp.responding() {
		q.failResponder(t)
	}
	return min(next, NeedTurn)
}

// notePosted settles which requests the turn covers. One that is posted later must not be served from its loads.
func (q *QP) notePosted(t *Turn) {
	r := &q.req
	posted, fetched := q.cfg.SQ.Distance(r.head, q.cfg.SQ.Producer()), int(r.fetched-r.head)
	if posted < fetched {
		q.fail(t, "", cause.Cause{Kind: cause.BadArgument, Text: "the program moved the send queue's producer index backwards"})
		return
	}
	if index, held := q.resp.firstHeldRequest(); held {
		posted = max(min(posted, q.cfg.SQ.Distance(r.head, index)), fetched)
	}
	if r.posted == r.head {
		q.troubles.oldestSince = t.Now
	}
	r.posted = r.head + uint32(posted)
}

// sendShareOfRequests leaves responses half of the turn, however much there is to request.
func (q *QP) sendShareOfRequests(t *Turn) Next {
	kept := 0
	if q.resp.responding() {
		kept = t.Quota / 2
	}
	t.Quota -= kept
	next := q.sendRequests(t)
	t.Quota += kept
	return next
}

// send gives a packet with its opcode, PSN and extensions set to the output.
func (q *QP) send(t *Turn, p *wire.Packet) {
	q.stats.SentPackets++
	q.stats.SentBytes += uint64(len(p.Payload))
	t.Quota--
	t.Out.Send(p)
}

// newPacket returns the turn's packet, addressed to the peer. MigReq stands for the state Migrated.
func (q *QP) newPacket(t *Turn) *wire.Packet {
	t.packet = wire.Packet{PKey: wire.DefaultPKey, DestQP: q.attr.DestQP, MigReq: !q.MayMigrate()}
	return &t.packet
}

// Deadline is when Expire is next due.
func (q *QP) Deadline() Time {
	switch {
	case q.sending():
		return min(q.req.congestion.Deadline(), q.resp.deadline(), q.req.deadline(), q.selectiveDeadline())
	case q.receiving():
		return min(q.req.congestion.Deadline(), q.resp.deadline(), q.selectiveDeadline())
	}
	return Never
}

// Expire acts on the timers that are due. Give the QP a turn of sending afterwards.
func (q *QP) Expire(t *Turn) {
	if q.receiving() {
		q.req.congestion.Expire(t.Now)
	}
	if q.selective != nil {
		q.expireSelective(t)
	}
	if t.Now >= q.resp.deadline() {
		q.resp.endAckDelay()
	}
	if q.sending() {
		q.expireRequests(t)
	}
}

// Fail puts the QP in the error state because a fault or an admin says so.
func (q *QP) Fail(t *Turn, text string) { q.fail(t, "", cause.Cause{Kind: cause.Injected, Text: text}) }

func (q *QP) fail(t *Turn, queue cause.Queue, c cause.Cause) {
	if q.attr.State != rdma.QPError {
		q.note(cause.Incident{Outcome: cause.Failed, Cause: c, Queue: queue})
		q.report(t, "%v", &c)
		q.enterError(t)
		q.cfg.OnEvent(rdma.EventQPFatal)
	}
}

func (q *QP) report(t *Turn, format string, args ...any) {
	q.lastError = fmt.Sprintf(format, args...)
	if !q.stage.Ended() {
		t.Counters[QPErrors]++
		q.cfg.OnFailure(q.lastError)
	}
}

// Status is a snapshot of a QP.
type Status struct {
	Attr                   rdma.QPAttr // with the current PSNs
	SendQueued, RecvQueued int
	Stats                  Stats
	LastError              string
	Failure                *cause.Cause // of LastError, or nil
	Worker                 int          // left for the driver to fill in
	Oldest                 cause.Oldest // likewise
	Window                 int          // in packets
	RTT                    time.Duration
}

// Status returns a snapshot.
func (q *QP) Status() Status {
	s := Status{
		Attr: q.attr, SendQueued: q.cfg.SQ.Distance(q.req.head, q.cfg.SQ.Producer()),
		Stats: q.stats, LastError: q.lastError, Failure: q.failure, RTT: q.req.rtt.Smoothed,
	}
	if !q.srqClosed() {
		s.RecvQueued = q.cfg.RQ.Len()
	}
	if q.reliable() && q.req.congestion != nil {
		s.Window = q.req.congestion.Window()
	}
	s.Attr.Draining = q.draining
	s.Attr.CurState, s.Attr.SQPSN, s.Attr.RQPSN = q.attr.State, q.req.high.psn(), q.resp.expected
	return s
}

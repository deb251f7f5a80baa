package transport

import (
	"cmp"
	"encoding/binary"
	"fmt"

	"github.com/roced/roced/dataplane/internal/fifo"
	"github.com/roced/roced/dataplane/internal/memory"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// responder is the receiving half of a QP.
type responder struct {
	expected wire.PSN
	msn      uint32

	// The message in progress.
	currentOp wire.Mask // wire.Send, wire.Write or 0
	offset    int
	addr      uint64
	rkey      uint32
	length    int
	recv      recvWQE

	pendingAck wire.Syndrome // the ACK or NAK to send; 0 for none
	nakSent    wire.Syndrome // the NAK after which packets are ignored until the expected one; 0 for none
	lastAhead  wire.PSN      // the latest of those ignored
	ackAt      Time          // when an ACK that nobody asked for is due; 0 for none
	// What has been placed and completed, if its ACK is still to come.
	settled struct {
		unacked  bool
		expected wire.PSN
		msn      uint32
	}
	settledBytes uint64 // Stats.RcvdBytes, as of then

	fault fault // the QP fails with this once earlier requests are answered
	cause error
	// injected replaces the status that the fault gives its receive, unless it is WCSuccess.
	injected rdma.WCStatus

	resources resourceQueue
	replays   fifo.Queue[replay]
}

// fault is why a request is refused.
type fault uint8

const (
	noFault fault = iota
	faultNotReady
	faultDatagramLength
	faultInvalid
	faultRemoteAccess
	faultReceiveLength
	faultReceiveMalformed
	faultReceiveMemory
	faultInvalidate
)

// faults gives each fatal fault's answer, the status of the receive in progress,
// and the event that is raised if there is none to carry the news.
var faults = [...]struct {
	answer wire.Syndrome
	status rdma.WCStatus
	event  rdma.EventType
	ours   bool // the fault is the receiver's, so it stops a UC QP too
}{
	faultInvalid:          {wire.NAKInvalidRequest, rdma.WCRemoteInvalid, rdma.EventQPRequestError, false},
	faultRemoteAccess:     {wire.NAKRemoteAccess, rdma.WCLocalAccess, rdma.EventQPAccessError, false},
	faultReceiveLength:    {wire.NAKInvalidRequest, rdma.WCLocalLength, rdma.EventQPRequestError, true},
	faultReceiveMalformed: {wire.NAKRemoteOperation, rdma.WCLocalQPOp, rdma.EventQPFatal, true},
	faultReceiveMemory:    {wire.NAKRemoteOperation, rdma.WCLocalProtection, rdma.EventQPFatal, true},
	// The message has arrived, so it is acknowledged, and only the receiver learns of the key (class J).
	faultInvalidate: {wire.AckNoCredits, rdma.WCRemoteInvalid, rdma.EventQPRequestError, true},
}

// refuse records the cause of a fault. Only a QP that fails by it, or is watched, has a use for it.
func (q *QP) refuse(f fault, why func() error) fault {
	if q.reliable() || faults[f].ours || q.watched() {
		q.resp.cause = why()
	}
	return f
}

// receiveRequest takes a packet of a connected QP's request through the responder's steps.
func (q *QP) receiveRequest(t *Turn, p *wire.Packet) {
	r, m := &q.resp, p.Mask()
	if r.fault != noFault || !q.checkPSN(t, p, m) {
		return
	}
	f := q.checkSequence(p, m)
	if f == noFault && q.xrc != nil {
		f = q.enterSRQ(p)
	}
	if f == noFault {
		f = q.checkOperation(p, m)
	}
	if f == noFault {
		f = q.checkResources(t, m, 0)
	}
	if f == noFault {
		f = q.checkLength(p, m)
	}
	var target memory.Span
	if f == noFault && m.Has(wire.RDMAOp) { // a SEND names no remote memory, and skips the key check
		target, f = q.checkKey(t, p, m)
	}
	if f == noFault {
		f = q.execute(t, p, m, target)
	}
	if f == noFault {
		f = q.complete(t, p, m)
	}
	if f != noFault {
		q.reject(t, f)
		return
	}
	q.accept(t, p, m)
}

// checkPSN reports whether the packet is the next in order, and deals with it if not.
func (q *QP) checkPSN(t *Turn, p *wire.Packet, m wire.Mask) bool {
	r := &q.resp
	ahead := p.PSN.Sub(r.expected)
	switch {
	case !q.reliable():
		// UC gives up the message in progress at a gap, and starts afresh at any FIRST or ONLY.
		if ahead != 0 || m.Has(wire.First) {
			r.currentOp, r.expected = 0, p.PSN
		}
		return true
	case ahead == 0:
		return true
	}
	if number, is := p.Greeting(); is && ahead < 0 {
		q.receiveGreeting(number)
		return false
	}
	q.noteOutOfSequence(t, p)
	switch {
	case ahead < 0:
		q.receiveDuplicate(t, p, m)
		return false
	case q.mayBeRoced(p) && !r.nakSent.IsRNR():
		q.receiveEarlyRequest(t, p)
	}
	if q.agreed() {
		return false
	}
	// One NAK answers a gap. If the numbers start over and the gap is still
	// there, the NAK or the packet was lost again, and it is repeated.
	if r.nakSent == 0 || r.nakSent == wire.NAKSequence && p.PSN.Sub(r.lastAhead) <= 0 {
		t.Counters[OutOfSequenceRequests]++
		r.pendingAck, r.nakSent = wire.NAKSequence, wire.NAKSequence
	}
	r.lastAhead = p.PSN
	return false
}

// checkSequence: a message is FIRST, MIDDLE..., LAST of one operation, or ONLY.
func (q *QP) checkSequence(p *wire.Packet, m wire.Mask) fault {
	if current := q.resp.currentOp; m.Has(wire.First) && current == 0 || !m.Has(wire.First) && m.Has(current) {
		return noFault
	}
	return q.refuse(faultInvalid, func() error { return &cause.Cause{Kind: cause.OutOfOrder, Op: p.Opcode.String()} })
}

// accessFor is the right that a request needs, of the QP and of its key.
func accessFor(p *wire.Packet, m wire.Mask) rdma.Access {
	switch {
	case m.Has(wire.Write | wire.AtomicWrite):
		return rdma.AccessRemoteWrite
	case m.Has(wire.Read):
		return rdma.AccessRemoteRead
	case m.Has(wire.Atomic):
		return rdma.AccessRemoteAtomic
	case m.Has(wire.Flush):
		// The placement types are in the order of their access flags.
		return rdma.Access(p.Placement) * rdma.AccessFlushGlobal
	}
	return 0
}

func (q *QP) checkOperation(p *wire.Packet, m wire.Mask) fault {
	if m.Has(wire.Flush) && (p.Placement == 0 || p.Placement > rdma.FlushGlobal|rdma.FlushPersistent || p.Level > rdma.FlushRegion) {
		return q.refuse(faultInvalid, func() error {
			return cause.Errorf(cause.BadOperation, 0, "FLUSH has placement type %d and selectivity level %d", p.Placement, p.Level)
		})
	}
	if missing := accessFor(p, m) &^ q.attr.Access; missing != 0 {
		return q.refuse(faultInvalid, func() error {
			return &cause.Cause{Kind: cause.QPNoRight, Op: p.Opcode.String(), Names: missing.String()}
		})
	}
	return noFault
}

var errReceiveMalformed = cause.Errorf(cause.BadLength, 0, "a posted receive has more SGEs than its queue allows")

// checkResources takes the receive that a message needs, unless that holds fewer than least bytes.
func (q *QP) checkResources(t *Turn, m wire.Mask, least int) fault {
	r := &q.resp
	switch {
	case m.Has(wire.RdAtomic) && (q.attr.MaxDestRdAtomic == 0 || r.resources.full()):
		return q.refuse(faultInvalid, func() error { return q.tooDeep(int(q.attr.MaxDestRdAtomic) + 1) })
	case !m.Has(wire.Send|wire.HasImm) || r.recv.taken:
		return noFault
	case t.Faults != nil:
		return q.takeReceiveUnderFaults(t, m, least)
	}
	return q.takeReceive(least)
}

func (q *QP) takeReceive(least int) fault {
	r := &q.resp
	found := q.cfg.RQ.take(&r.recv, least)
	switch {
	case !found:
		return faultNotReady
	case !r.recv.taken:
		return q.refuse(faultDatagramLength, func() error { return tooShort(least, r.recv.room) })
	case r.recv.malformed:
		r.cause = errReceiveMalformed
		return faultReceiveMalformed
	}
	return noFault
}

// checkLength holds the payload to the path MTU and to the message's own length.
func (q *QP) checkLength(p *wire.Packet, m wire.Mask) fault {
	r, n := &q.resp, len(p.Payload)
	if m.Has(wire.First) {
		r.offset, r.addr, r.rkey, r.length = 0, p.Addr, p.RKey, int(p.Length)
	}
	var ok bool
	switch {
	case m.Has(wire.AtomicWrite):
		ok = n == atomicBytes && r.length == atomicBytes
	case m.Has(wire.Atomic):
		ok, r.length = n == 0, atomicBytes
	case m.Has(wire.Flush):
		ok = n == 0
	case m.Has(wire.HasRETH) && p.Length > q.cfg.MaxMessage:
		return q.refuse(faultInvalid, func() error { return tooLong(int(p.Length), "message size limit", int(q.cfg.MaxMessage)) })
	case m.Has(wire.Read):
		ok = n == 0
	case m.Has(wire.Last):
		ok = n <= q.mtu && (m.Has(wire.Send) || r.offset+n == r.length)
	default:
		ok = n == q.mtu && (m.Has(wire.Send) || r.offset+n < r.length)
	}
	if !ok {
		return q.refuse(faultInvalid, func() error {
			return q.wrongLength(p, cause.Errorf(cause.BadLength, 0, "%v has a wrong length, %d bytes", p.Opcode, n))
		})
	}
	if room := min(r.recv.room, int(q.cfg.MaxMessage)); m.Has(wire.Send) && r.offset+n > room {
		return q.refuse(faultReceiveLength, func() error { return tooShort(r.offset+n, room) })
	}
	return noFault
}

// checkKey returns the memory that this packet touches. The key is checked
// for all that is left of the message, and anew for each packet, since it can go at any time.
func (q *QP) checkKey(t *Turn, p *wire.Packet, m wire.Mask) (memory.Span, fault) {
	r := &q.resp
	t.Counters[KeyChecks]++
	addr, length := r.addr+uint64(r.offset), r.length-r.offset
	if m.Has(wire.Flush) && p.Level == rdma.FlushRegion {
		addr, length = q.cfg.Memory.Start(r.rkey), 0
	} else if length == 0 && !m.Has(wire.Flush) {
		return memory.Span{}, noFault // no memory is touched, so no key is needed
	}
	span, err := q.cfg.Memory.Remote(q.cfg.PD, uint32(q.cfg.Number), r.rkey, addr, length, accessFor(p, m))
	if m.Has(wire.Atomic|wire.AtomicWrite) && (addr%atomicBytes != 0 || !span.Aligned()) {
		return span, q.refuse(faultInvalid, func() error {
			return &cause.Cause{Kind: cause.Misaligned, Op: p.Opcode.String(), Range: cause.Range{Start: addr, Length: atomicBytes}}
		})
	}
	if err != nil {
		return span, q.refuse(faultRemoteAccess, func() error {
			return q.cfg.Memory.Explain(err, remoteAccess(p.Opcode, r.rkey, addr, length), accessFor(p, m))
		})
	}
	if q.watched() {
		q.noteAccess(p, span)
	}
	return span, noFault
}

func (q *QP) execute(t *Turn, p *wire.Packet, m wire.Mask, target memory.Span) fault {
	r := &q.resp
	switch {
	case m.Has(wire.Send):
		r.cause = q.placeReceived(t, p, r.offset, p.Payload)
		if r.cause != nil {
			return faultReceiveMemory
		}
	case m.Has(wire.RdAtomic):
		// A READ or FLUSH has nothing to do here: its response, like any, waits for all earlier stores.
		res := q.addResource(p, m)
		if m.Has(wire.Atomic | wire.AtomicWrite) {
			q.stage.Update(t.Batch, target, atomicOf(p), &res.original, uint64(q.tag(p.PSN, tagRemote)))
		}
	case len(p.Payload) > 0:
		target.Len, q.written = len(p.Payload), q.written || m.Has(wire.Last)
		q.stage.Store(t.Batch, target, p.Payload, m.Has(wire.Last), uint64(q.tag(p.PSN, tagRemote)))
	}
	r.offset += len(p.Payload)
	return noFault
}

func atomicOf(p *wire.Packet) memory.Atomic {
	switch {
	case p.Opcode.Is(wire.OpCompareSwap):
		return memory.Atomic{Op: memory.CompareSwap, Compare: p.Compare, SwapAdd: p.SwapAdd}
	case p.Opcode.Is(wire.OpFetchAdd):
		return memory.Atomic{Op: memory.FetchAdd, SwapAdd: p.SwapAdd}
	}
	return memory.Atomic{Op: memory.AtomicWrite, SwapAdd: binary.NativeEndian.Uint64(p.Payload)}
}

// complete ends the receive that a message used, if any.
func (q *QP) complete(t *Turn, p *wire.Packet, m wire.Mask) fault {
	r := &q.resp
	if !m.Has(wire.Last) || !m.Has(wire.Send|wire.HasImm) {
		return noFault
	}
	if m.Has(wire.HasIETH) {
		if err := q.cfg.Memory.Invalidate(q.cfg.PD, uint32(q.cfg.Number), p.InvalidateKey); err != nil {
			return q.refuse(faultInvalidate, func() error { return fmt.Errorf("%v of R_Key %#x: %w", p.Opcode, p.InvalidateKey, err) })
		}
	}
	q.finishReceive(t, p, r.offset).SrcQP = uint32(q.attr.DestQP)
	return noFault
}

// accept moves on to the next packet, and notes what acknowledgement is due.
func (q *QP) accept(t *Turn, p *wire.Packet, m wire.Mask) {
	r := &q.resp
	r.currentOp = m & (wire.Send | wire.Write)
	if m.Has(wire.Last) {
		r.currentOp, r.msn = 0, r.msn+1
		if q.cfg.Tracer != nil {
			q.traceArrival(p, q.attr.Address.Dst, q.attr.DestQP, r.offset)
		}
	}
	r.expected, r.nakSent = r.expected.Add(1), 0
	if m.Has(wire.Last) && q.reliable() {
		r.ackAt = q.req.acks.ackDeadline(t.Now)
	}
	switch {
	case m.Has(wire.RdAtomic):
		r.expected, r.pendingAck, r.ackAt = p.PSN.Add(int(r.resources.newest().packets)), 0, 0 // its response acknowledges all before it
	case !q.reliable():
	case r.pendingAck != 0:
		r.pendingAck = wire.AckNoCredits
		if p.AckReq {
			t.Counters[AcksDeferred]++
		}
	case p.AckReq:
		r.pendingAck = wire.AckNoCredits
	}
}

func (q *QP) reject(t *Turn, f fault) {
	r := &q.resp
	switch {
	case !q.reliable() && !faults[f].ours:
		t.Counters[DroppedUnreliable]++
		q.noteDropped(f)
		r.currentOp = 0 // a receive that was taken serves the next message
	case f == faultNotReady:
		r.pendingAck = wire.NAKRNR + wire.Syndrome(q.attr.MinRNRTimer)
		r.nakSent = r.pendingAck
		q.noteUnserved(t, cause.Cause{Kind: cause.NoReceive}, waitPatience)
	default:
		q.stop(t, f)
	}
}

// stop takes no more requests. The QP fails in its next turn of sending, after
// it has answered the earlier ones and sent the NAK.
func (q *QP) stop(t *Turn, f fault) {
	r := &q.resp
	r.fault = f
	switch {
	case !q.reliable():
	case q.stage.Ended(): // a NIC's QP goes with its process: it has acknowledged what came before, and refuses nothing
		r.pendingAck = wire.AckNoCredits
	default:
		r.pendingAck = faults[f].answer
	}
	q.noteRequest(cause.Failed, cmp.Or(r.injected, faults[f].status), r.cause)
	q.report(t, "request with PSN %d refused: %v", r.expected, r.cause)
	if f == faultInvalidate {
		r.expected, r.msn = r.expected.Add(1), r.msn+1
	}
}

// failResponder carries out the failure that stop decided on.
func (q *QP) failResponder(t *Turn) {
	f := faults[q.resp.fault]
	told := q.failReceive(t, cmp.Or(q.resp.injected, f.status))
	q.completeReceives(t)
	q.enterError(t)
	if !told {
		q.cfg.OnEvent(f.event)
	}
}

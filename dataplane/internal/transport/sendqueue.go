package transport

import (
	"math/bits"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// operation is what a work request's opcode means on the wire and in its completion.
type operation struct {
	name                      string
	mask                      wire.Mask // 0 for a local operation
	first, middle, last, only wire.Opcode
	completion                rdma.WCOpcode
}

var operations = [...]operation{
	rdma.WRSend:        {"SEND", wire.Send, wire.OpSendFirst, wire.OpSendMiddle, wire.OpSendLast, wire.OpSendOnly, rdma.WCSend},
	rdma.WRSendImm:     {"SEND", wire.Send, wire.OpSendFirst, wire.OpSendMiddle, wire.OpSendLastImm, wire.OpSendOnlyImm, rdma.WCSend},
	rdma.WRSendInv:     {"SEND with invalidate", wire.Send, wire.OpSendFirst, wire.OpSendMiddle, wire.OpSendLastInv, wire.OpSendOnlyInv, rdma.WCSend},
	rdma.WRWrite:       {"WRITE", wire.Write, wire.OpWriteFirst, wire.OpWriteMiddle, wire.OpWriteLast, wire.OpWriteOnly, rdma.WCWrite},
	rdma.WRWriteImm:    {"WRITE", wire.Write, wire.OpWriteFirst, wire.OpWriteMiddle, wire.OpWriteLastImm, wire.OpWriteOnlyImm, rdma.WCWrite},
	rdma.WRRead:        {name: "READ", mask: wire.Read, only: wire.OpReadRequest, completion: rdma.WCRead},
	rdma.WRCompareSwap: {name: "compare-swap", mask: wire.Atomic, only: wire.OpCompareSwap, completion: rdma.WCCompareSwap},
	rdma.WRFetchAdd:    {name: "fetch-add", mask: wire.Atomic, only: wire.OpFetchAdd, completion: rdma.WCFetchAdd},
	rdma.WRAtomicWrite: {name: "ATOMIC_WRITE", mask: wire.AtomicWrite, only: wire.OpAtomicWrite, completion: rdma.WCAtomicWrite},
	rdma.WRFlush:       {name: "FLUSH", mask: wire.Flush, only: wire.OpFlush, completion: rdma.WCFlush},
	rdma.WRLocalInv:    {name: "local invalidate", completion: rdma.WCLocalInv},
	rdma.WRBindMW:      {name: "window bind", completion: rdma.WCBindMW},
}

// position picks the opcode of a packet within its message.
func (op *operation) position(first, last bool) wire.Opcode {
	switch {
	case first && last:
		return op.only
	case first:
		return op.first
	case last:
		return op.last
	}
	return op.middle
}

const atomicBytes = 8

// sendWQE is the checked part of a send queue entry. The rest, such as its
// gather list, stays in the ring and is checked each time that it is used.
type sendWQE struct {
	start, end seq // its packets; for a READ, those of the response
	length     uint32
	opcode     uint8
	flags      uint8
	sges       uint8
	part       uint8 // of a READ: see choosePart
	lead       uint8 // of a READ: the packets of a shorter request that comes first, or 0
	copied     bool  // its payload follows its SGE in the ring
	status     uint8 // an rdma.WCStatus; if not success, the send queue stops here
}

func (w *sendWQE) op() *operation            { return &operations[w.opcode] }
func (w *sendWQE) failed() bool              { return w.status != uint8(rdma.WCSuccess) }
func (w *sendWQE) has(f rdma.SendFlags) bool { return rdma.SendFlags(w.flags)&f != 0 }

// at returns a fetched entry.
func (r *requester) at(index uint32) *sendWQE { return &r.wqes[int(index)&(len(r.wqes)-1)] }

// makeRoom grows the entries with the work in progress, not with the ring, so that idle QPs stay small.
func (r *requester) makeRoom() {
	if int(r.fetched-r.head) < len(r.wqes) {
		return
	}
	wqes := make([]sendWQE, max(4, 2*len(r.wqes)))
	for i := r.head; i != r.fetched; i++ {
		wqes[int(i)&(len(wqes)-1)] = *r.at(i)
	}
	r.wqes = wqes
}

// fetch checks the next posted entry and gives it its PSNs, or carries it out
// if it is local. It reports false if the entry must wait behind a fence.
func (q *QP) fetch(t *Turn) bool {
	r := &q.req
	slot := q.cfg.SQ.Slot(r.fetched)
	e := slot.Send()
	opcode, flags, length, sges := e.Opcode, e.Flags, e.Length, e.NumSGE
	local := opcode == rdma.WRLocalInv || opcode == rdma.WRBindMW
	if local && flags&rdma.SendFence != 0 && r.unacked != r.next {
		return false
	}
	r.makeRoom()
	index := r.fetched
	w := r.at(index)
	*w = sendWQE{start: r.next, end: r.next, flags: uint8(flags), length: length}
	r.fetched++
	if int(opcode) >= len(operations) || operations[opcode].name == "" {
		q.failSend(t, index, rdma.WCLocalQPOp, cause.Errorf(cause.BadOperation, 0, "unknown opcode %d", opcode))
		return true
	}
	w.opcode = uint8(opcode)
	if t.Faults != nil && q.injectSend(t, index, opcode) {
		return true
	}
	var status rdma.WCStatus
	var err error
	if local {
		status, err = q.runLocal(e, w)
	} else {
		status, err = q.checkSend(slot, w, sges)
		w.copied = q.isCopied(slot, flags, sges, length) && !w.op().mask.Has(wire.RdAtomic)
	}
	if w.copied {
		t.Counters[CopiedSends]++
	}
	if err != nil {
		q.failSend(t, index, status, err)
	}
	return true
}

// isCopied reports whether an entry holds a copy of its payload.
func (q *QP) isCopied(slot abi.Slot, flags rdma.SendFlags, sges, length uint32) bool {
	return flags&abi.SendCopied != 0 && sges == 1 && abi.SGEBytes+int(length) <= len(slot.Inline())
}

func (q *QP) lacks(op *operation) error {
	return cause.Errorf(cause.BadOperation, 0, "a %v QP has no %s", q.cfg.Type, op.name)
}

func (q *QP) runLocal(e *abi.SendWQE, w *sendWQE) (rdma.WCStatus, error) {
	w.length = 0
	switch {
	case q.service == wire.UD:
		return rdma.WCLocalQPOp, q.lacks(w.op())
	case rdma.WROpcode(w.opcode) == rdma.WRBindMW:
		return rdma.WCBindError, q.cfg.Memory.Bind(q.cfg.PD, uint32(q.cfg.Number), *e.Args.Bind())
	}
	return rdma.WCBindError, q.cfg.Memory.Invalidate(q.cfg.PD, uint32(q.cfg.Number), e.Imm)
}

// checkSend refuses a request before any of it is sent.
func (q *QP) checkSend(slot abi.Slot, w *sendWQE, sges uint32) (rdma.WCStatus, error) {
	op := w.op()
	packets := 1
	switch {
	case (q.service + op.only).Info().Mask == 0:
		return rdma.WCLocalQPOp, q.lacks(w.op())
	case op.mask.Has(wire.Flush):
		w.end++
		return rdma.WCSuccess, nil
	case w.length > q.cfg.MaxMessage:
		return rdma.WCLocalLength, tooLong(int(w.length), "message size limit", int(q.cfg.MaxMessage))
	case op.mask.Has(wire.Atomic|wire.AtomicWrite) && w.length != atomicBytes:
		return rdma.WCLocalLength, cause.Errorf(cause.BadLength, 0, "an atomic operation takes %d bytes, not %d", atomicBytes, w.length)
	case op.mask.Has(wire.AtomicWrite):
		w.end++
		return rdma.WCSuccess, nil
	case q.service != wire.UD:
		packets = q.packetsFor(int(w.length))
	}
	switch {
	case w.has(rdma.SendInline) && op.mask.Has(wire.RdAtomic):
		return rdma.WCLocalQPOp, cause.Errorf(cause.BadOperation, 0, "only SEND and WRITE can be inline")
	case w.has(rdma.SendInline) && int(w.length) > q.cfg.MaxInline:
		return rdma.WCLocalLength, tooLong(int(w.length), "max_inline_data", q.cfg.MaxInline)
	case w.has(rdma.SendInline):
	case int(sges) > q.cfg.MaxSendSGE:
		return rdma.WCLocalQPOp, cause.Errorf(cause.BadLength, 0, "%d SGEs are more than the QP's %d", sges, q.cfg.MaxSendSGE)
	case op.mask.Has(wire.RdAtomic):
		w.sges, w.part = uint8(sges), q.choosePart() // as on hardware, the list is checked as the response fills it
	default:
		w.sges = uint8(sges)
		if status, err := q.checkList(slot.SendSGEs()[:sges], int(w.length)); err != nil {
			return status, err
		}
	}
	w.end += seq(packets)
	return rdma.WCSuccess, nil
}

// packetsFor is how many packets carry a message. An empty one takes one too.
func (q *QP) packetsFor(length int) int {
	return max(1, (length+q.mtu-1)>>bits.TrailingZeros(uint(q.mtu)))
}

// failSend stops the send queue at an entry. Those before it may still complete.
func (q *QP) failSend(t *Turn, index uint32, status rdma.WCStatus, err error) {
	w := q.req.at(index)
	if w.status == uint8(rdma.WCSuccess) {
		w.status = uint8(status)
		q.noteSend(cause.Failed, index, status, err)
		q.report(t, "work request %d ended with %v: %v", q.cfg.SQ.Slot(index).Send().ID, status, err)
	}
}

func (q *QP) sendCompletion(index uint32, w *sendWQE, status rdma.WCStatus) rdma.WC {
	return rdma.WC{
		ID: q.cfg.SQ.Slot(index).Send().ID, Status: status, Opcode: w.op().completion,
		Length: w.length, QPN: uint32(q.cfg.Number), Port: 1,
	}
}

// completeSends retires the requests that are done, in order.
func (q *QP) completeSends(t *Turn) {
	r := &q.req
	if !q.sending() {
		return
	}
	from, failed := r.head, false
	for ; r.head != r.fetched; r.head++ {
		w := r.at(r.head)
		failed = w.failed()
		if failed || w.end > r.unacked {
			break
		}
		if w.op().mask.Has(wire.Send) {
			t.Counters[RDMASends]++
		}
		if q.cfg.SignalAll || w.has(rdma.SendSignaled) {
			t.sent = append(t.sent, q.sendCompletion(r.head, w, rdma.WCSuccess))
		}
	}
	if r.head != from {
		r.catchUp()
		q.publishSends(t)
	}
	switch {
	case !q.sending(): // its CQ overflowed
	case r.aborted || failed && q.reliable():
		q.enterError(t)
	case failed:
		q.attr.State, q.draining = rdma.QPSQE, false
		q.flushSends(t)
	case q.draining && r.head == r.fetched:
		q.draining = false
		if q.attr.NotifyDrained {
			q.cfg.OnEvent(rdma.EventSQDrained)
		}
	}
}

// flushSends completes every posted request with an error, signalled or not.
func (q *QP) flushSends(t *Turn) {
	r := &q.req
	fetched := int(r.fetched - r.head)
	for i := range max(fetched, q.cfg.SQ.Distance(r.head, q.cfg.SQ.Producer())) {
		var w sendWQE
		if i < fetched {
			w = *r.at(r.head)
		}
		status := rdma.WCStatus(w.status)
		if status == rdma.WCSuccess {
			status = rdma.WCFlushed
		}
		t.sent = append(t.sent, q.sendCompletion(r.head, &w, status))
		r.head++
	}
	r.sending, r.acking, r.fetched, r.posted, r.unacked = r.head, r.head, r.head, r.head, r.next
	q.publishSends(t)
}

func (q *QP) discardSends() {
	r := &q.req
	r.head = q.cfg.SQ.Producer()
	r.sending, r.acking, r.fetched, r.posted = r.head, r.head, r.head, r.head
	q.cfg.SQ.SetConsumer(r.head)
	q.cfg.Tracer.restart(r.head)
}

func (q *QP) publishSends(t *Turn) {
	q.troubles.oldestSince = t.Now
	release := func(ticket uint32) { q.cfg.SQ.Release(q.req.head, ticket) }
	wcs := t.sent
	t.sent = t.sent[:0]
	if q.cfg.Tracer != nil {
		q.traceRetired(t, q.req.head, wcs, false)
	}
	if len(wcs) == 0 {
		release(0)
	} else if !q.cfg.SendCQ.push(t, wcs, nil, false, release) {
		q.overflowed(t, cause.SendQueue, q.cfg.SendCQ)
	}
}

func (q *QP) overflowed(t *Turn, queue cause.Queue, cq *CQ) {
	t.Counters[CQOverflows]++
	q.fail(t, queue, cause.Cause{Kind: cause.CQOverflow, Limit: uint64(cq.capacity())})
}

package transport

import (
	"fmt"
	"math"
	"math/bits"

	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// seq is a PSN that does not wrap: one message can span half the PSN space.
type seq int64

const noSeq seq = math.MinInt64

func (s seq) psn() wire.PSN { return wire.PSN(s) & wire.Mask24 }

// requester is the sending half of a QP.
type requester struct {
	// Send queue indexes, which run freely: head <= acking, next <= fetched <= posted.
	head    uint32 // the oldest entry that is not complete
	acking  uint32 // at or before the entry that holds unacked
	next    uint32 // at or before the entry that holds sendSeq
	fetched uint32
	posted  uint32 // as of Begin
	wqes    []sendWQE

	// unacked <= sendSeq <= high. sendSeq is below high only while going back.
	unacked, sendSeq, high seq
	answers                int // READs and the like sent since the last rewind, and not yet answered in full
	sinceAckReq            int
	aborted                bool // the QP fails once what is acknowledged has completed
	rxeFlush               bool // a FLUSH went unanswered, so each now goes with rxe's ICRC as well

	recovery
	window window
	rtt    rttEstimate
}

func (q *QP) startRequester(psn wire.PSN) {
	r := &q.req
	r.unacked, r.sendSeq, r.high = seq(psn), seq(psn), seq(psn)
	r.recovery = recovery{lastGap: noSeq, timed: noSeq}
	if q.reliable() {
		r.window = newWindow(min(q.cfg.MaxWindow, q.cfg.MaxWindowBytes/q.mtu))
	}
}

// seqOf places a PSN next to the oldest unacknowledged one.
func (r *requester) seqOf(psn wire.PSN) seq { return r.unacked + seq(psn.Sub(r.unacked.psn())) }

// indexOf finds the entry that holds a packet which was sent and is not complete.
func (r *requester) indexOf(s seq) uint32 {
	i := r.head
	for i+1 != r.fetched && r.at(i).end <= s {
		i++
	}
	return i
}

// catchUp keeps the other indexes from falling behind head.
func (r *requester) catchUp() {
	if int32(r.acking-r.head) < 0 {
		r.acking = r.head
	}
	if int32(r.next-r.head) < 0 {
		r.next = r.head
	}
}

// progressed is the outcome of a step of sendRequests after which it goes on.
const progressed Next = math.MaxUint8

func (q *QP) sendRequests(t *Turn) Next {
	r := &q.req
	if r.rnrUntil != 0 || r.aborted {
		return Idle
	}
	if r.probesDue > 0 && q.sendProbes(t) == NeedLoad {
		return NeedLoad
	}
	for {
		if r.next == r.fetched && r.sendSeq == r.high {
			q.sendSmall(t)
		}
		if r.next == r.fetched && (r.fetched == r.posted || q.attr.State != rdma.QPRTS || !q.fetch(t)) {
			return Idle
		}
		w := r.at(r.next)
		next := progressed
		switch {
		case w.status != uint8(rdma.WCSuccess):
			return Idle
		case r.sendSeq >= w.end:
			r.next++
		case t.Quota <= 0:
			return NeedTurn
		case w.has(rdma.SendFence) && r.answers > 0 && r.sendSeq == w.start:
			return Idle
		case q.service == wire.UD:
			next = q.sendDatagram(t, w)
		case w.op().mask.Has(wire.Answered):
			next = q.sendAnswered(t, w)
		default:
			next = q.sendBurst(t, w)
		}
		if next != progressed {
			return next
		}
	}
}

// needsCredit reports whether the next packets count against the peer's credit.
// Going back does not, since the timeout is running, and neither does a lone
// packet, so that a small message never queues behind other QPs' bulk.
func (r *requester) needsCredit(w *sendWQE) bool {
	return r.sendSeq == r.high && (r.sendSeq != r.unacked || w.end-w.start > 1)
}

// sendBurst sends as much of a SEND or WRITE as the turn, the window and the rate allow.
func (q *QP) sendBurst(t *Turn, w *sendWQE) Next {
	r := &q.req
	count := min(int(w.end-r.sendSeq), t.Quota)
	if q.reliable() {
		if count = min(count, r.room()); count <= 0 {
			return Idle
		}
		if r.needsCredit(w) {
			if count = min(count, t.Credit); count <= 0 {
				return NeedCredit
			}
		}
	}
	if count = q.rate.allow(t.Now, count, q.mtu); count == 0 {
		return Idle
	}
	bytes := q.stats.SentBytes
	sent, next := q.sendPackets(t, r.next, r.sendSeq, count)
	q.rate.spend(int(q.stats.SentBytes-bytes), sent)
	q.advance(t, sent)
	if r.sendSeq == w.end && w.length > wire.MaxPathMTU {
		t.Stage.Reset() // read-ahead is for small messages
	}
	return next
}

// sendPackets sends count packets of a SEND or WRITE, and asks for an ACK of the last.
func (q *QP) sendPackets(t *Turn, index uint32, from seq, count int) (sent int, next Next) {
	r := &q.req
	w, slot := r.at(index), q.cfg.SQ.Slot(index)
	op, e, p := w.op(), slot.Send(), q.newPacket(t)
	p.Addr, p.RKey, p.Length = e.Args.RDMA().Addr, e.Args.RDMA().RKey, w.length
	p.Imm, p.InvalidateKey = bits.ReverseBytes32(e.Imm), e.Imm
	offset := int(from-w.start) * q.mtu
	end := min(int(w.length), offset+count*q.mtu)
	var data []byte
	for ; sent < count; sent++ {
		n := min(q.mtu, end-offset)
		if len(data) < n {
			if data, next = q.payload(t, index, offset, n, end-offset); data == nil {
				return sent, next
			}
		}
		s := from + seq(sent)
		last := s+1 == w.end
		p.Opcode, p.PSN = q.service+op.position(s == w.start, last), s.psn()
		p.Payload, data, offset = data[:n], data[n:], offset+n
		p.Solicited = last && w.has(rdma.SendSolicited) && p.Mask().Has(wire.Send|wire.HasImm)
		r.sinceAckReq++
		p.AckReq = q.reliable() && (sent+1 == count || r.sinceAckReq >= r.window.ackEvery())
		if p.AckReq {
			r.sinceAckReq = 0
			r.startTiming(t.Now, s)
		}
		q.send(t, p)
	}
	return sent, progressed
}

// payload returns between need and want bytes of a request, or nil and what to do instead.
func (q *QP) payload(t *Turn, index uint32, offset, need, want int) ([]byte, Next) {
	w, slot := q.req.at(index), q.cfg.SQ.Slot(index)
	if w.has(rdma.SendInline) {
		return slot.Inline()[offset:w.length], progressed
	}
	data, err := q.gather(t, slot.SendSGEs()[:w.sges], offset, need, want)
	if err != nil {
		q.failSend(t, index, rdma.WCLocalProtection, err)
		return nil, Idle
	}
	return data, NeedLoad
}

// advance accounts for packets from sendSeq on that were sent or, for a READ, asked for.
func (q *QP) advance(t *Turn, packets int) {
	r := &q.req
	if packets == 0 {
		return
	}
	if r.unacked == r.high {
		r.waitingSince = t.Now
	}
	r.quietSince = t.Now
	if again := uint64(min(seq(packets), r.high-r.sendSeq)); again > 0 {
		q.stats.Retransmits += again
		t.Counters[Retransmits] += again
	}
	r.sendSeq += seq(packets)
	r.high = max(r.high, r.sendSeq)
	t.Credit -= packets
	if !q.reliable() {
		r.unacked = r.sendSeq
	}
}

// Nothing holds back the response to a READ, so a long one is asked for in
// parts, which the window can pace. Their bounds are fixed, because a repeated
// request must lie within the one that it repeats.
const (
	maxReadPackets = 256
	maxReadBytes   = 256 << 10
)

func (q *QP) partPackets() seq { return seq(min(maxReadPackets, maxReadBytes>>(7+q.attr.PathMTU))) }

// partStart and partEnd bound the request whose response includes packet s.
func (q *QP) partStart(w *sendWQE, s seq) seq { return w.start + (s-w.start)&^(q.partPackets()-1) }
func (q *QP) partEnd(w *sendWQE, s seq) seq   { return min(w.end, q.partStart(w, s)+q.partPackets()) }

// sendAnswered sends a request that has a response of its own.
func (q *QP) sendAnswered(t *Turn, w *sendWQE) Next {
	r := &q.req
	packets := int(q.partEnd(w, r.sendSeq) - r.sendSeq)
	switch {
	case r.answers >= max(1, int(q.attr.MaxRdAtomic)), r.room() <= 0:
		return Idle
	case r.needsCredit(w) && t.Credit <= 0:
		return NeedCredit
	}
	r.answers++
	r.startTiming(t.Now, r.sendSeq)
	q.askFor(t, r.next, r.sendSeq, packets)
	q.advance(t, packets)
	return progressed
}

// askFor sends the request for some packets of an entry's response.
func (q *QP) askFor(t *Turn, index uint32, from seq, packets int) {
	w, slot := q.req.at(index), q.cfg.SQ.Slot(index)
	op, args, p := w.op(), &slot.Send().Args, q.newPacket(t)
	p.Opcode, p.PSN, p.AckReq = op.only, from.psn(), true
	p.Addr, p.RKey, p.Length = args.RDMA().Addr, args.RDMA().RKey, w.length
	switch {
	case op.mask.Has(wire.Read):
		offset := int(from-w.start) * q.mtu
		p.Addr, p.Length = p.Addr+uint64(offset), uint32(min(int(w.length)-offset, packets*q.mtu))
	case op.mask.Has(wire.AtomicWrite):
		p.Payload = slot.Inline()[:atomicBytes]
	case op.mask.Has(wire.Flush):
		f := *args.Flush()
		p.RKey, p.Length, p.Placement, p.Level = f.RKey, f.Length, f.Placement, f.Level
		if f.Level == rdma.FlushRegion {
			p.Length = 0
		}
		// The peer drops one of the two, or takes it for a duplicate.
		if q.req.rxeFlush = q.req.rxeFlush || from < q.req.high; q.req.rxeFlush {
			q.send(t, p)
			p.RxeICRC = true
		}
	case op.only == wire.OpCompareSwap:
		p.RKey, p.Compare, p.SwapAdd = args.Atomic().RKey, args.Atomic().CompareAdd, args.Atomic().Swap
	default:
		p.RKey, p.SwapAdd = args.Atomic().RKey, args.Atomic().CompareAdd
	}
	q.send(t, p)
}

// ownQKey in a work request's Q_Key stands for the Q_Key of the QP.
const ownQKey = 1 << 31

func (q *QP) sendDatagram(t *Turn, w *sendWQE) Next {
	r := &q.req
	e := q.cfg.SQ.Slot(r.next).Send()
	to, length := *e.Args.UD(), int(w.length)
	switch mtu := t.Out.Address(to.AH); {
	case mtu == 0:
		q.failSend(t, r.next, rdma.WCLocalQPOp, fmt.Errorf("the QP's protection domain has no address handle %#x", to.AH))
		return Idle
	case length > mtu:
		q.failSend(t, r.next, rdma.WCLocalLength, fmt.Errorf("a datagram of %d bytes does not fit the MTU of %d", length, mtu))
		return Idle
	}
	p := q.newPacket(t)
	if length > 0 {
		data, next := q.payload(t, r.next, 0, length, length)
		if data == nil {
			return next
		}
		p.Payload = data[:length]
	}
	p.Opcode, p.PSN, p.Solicited = wire.UD+w.op().only, r.sendSeq.psn(), w.has(rdma.SendSolicited)
	p.DestQP, p.SrcQP, p.QKey, p.Imm = wire.QPN(to.QPN&wire.Mask24), q.cfg.Number, to.QKey, bits.ReverseBytes32(e.Imm)
	if to.QKey&ownQKey != 0 {
		p.QKey = q.attr.QKey
	}
	q.send(t, p)
	q.advance(t, 1)
	return progressed
}

package transport

import (
	"math"
	"math/bits"
	"sort"

	"github.com/roced/roced/dataplane/internal/congestion"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// seq is a PSN that does not wrap: one message can span half the PSN space.
type seq int64

const noSeq seq = math.MinInt64

func (s seq) psn() wire.PSN { return wire.PSN(s) & wire.Mask24 }

// flight is a requester's place among its packets: unacked <= next <= high.
type flight struct {
	unacked seq // the oldest that is not acknowledged
	next    seq // the one to send, which is below high only while going back
	high    seq // the first that was never sent
}

func (f *flight) empty() bool { return f.unacked == f.high }

// requester is the sending half of a QP.
type requester struct {
	// Send queue indexes, which run freely: head <= acking, sending <= fetched <= posted.
	head    uint32 // the oldest entry that is not complete
	acking  uint32 // at or before the entry that holds the flight's unacked
	sending uint32 // at or before the entry that holds the flight's next
	fetched uint32
	posted  uint32 // as of the start of the turn
	wqes    []sendWQE

	flight
	charges
	longest    int   // the most that the flight may span
	departed   int   // packets of the flight that selective repeat knows to have arrived, or to be lost
	rdAtomics  int   // READs and the like sent since the last rewind, whose responses are not complete
	innerParts int   // those of them that are parts of a READ, and not its last
	unasked    int   // the latest packets, if they are whole messages that asked for no ACK
	probes     uint  // since the last progress
	probesDue  uint8 // packets of a probe that are still to send
	aborted    bool  // the QP fails once what is acknowledged has completed
	rxeFlush   bool  // a FLUSH went unanswered, so each now goes with rxe's ICRC as well

	// The responder uses the last two as well.
	recovery   retransmission
	acks       ackPolicy
	congestion congestion.Controller
	rtt        congestion.RTT
}

// choosePolicies is called when the QP learns its path.
func (q *QP) choosePolicies() {
	r := &q.req
	r.recovery = retransmission{attr: &q.attr, flight: &r.flight, rtt: &r.rtt, path: &q.path, lastGap: noSeq, timed: noSeq}
	r.acks, r.longest = ackPolicy{}, longestFlight(q.mtu)
	limits := congestion.Limits{Short: min(q.cfg.MaxWindow, q.cfg.MaxWindowBytes/q.mtu), Long: r.longest}
	r.congestion = congestion.New(limits, q.mtu, &r.rtt)
}

// What is sent and not yet acknowledged is bounded on any path, since the peer may have to hold all of it.
const (
	maxFlightPackets = 16 << 10
	maxFlightBytes   = 16 << 20
)

func longestFlight(mtu int) int { return min(maxFlightPackets, maxFlightBytes/mtu) }

// windowRoom is how many more packets may be on their way.
func (r *requester) windowRoom() int {
	return r.recovery.limit(r.congestion.Window()) - int(r.next-r.unacked) + r.departed
}

// room is how many more packets may join the flight. No new one does while the peer's QP may have gone.
func (r *requester) room() int {
	if r.recovery.unanswered && r.next == r.high {
		return 0
	}
	return min(r.windowRoom(), r.longest-int(r.next-r.unacked))
}

// inFlight leaves out the messages that asked for no ACK: they have most likely arrived.
func (r *requester) inFlight() int { return max(int(r.next-r.unacked)-r.departed-r.unasked, 0) }

// seqOf places a PSN next to the oldest unacknowledged one.
func (r *requester) seqOf(psn wire.PSN) seq { return r.unacked + seq(psn.Sub(r.unacked.psn())) }

// indexOf finds the entry that holds a packet which was sent and is not complete.
func (r *requester) indexOf(s seq) uint32 {
	return r.head + uint32(sort.Search(int(r.fetched-r.head)-1, func(i int) bool { return r.at(r.head+uint32(i)).end > s }))
}

// catchUp keeps the other indexes from falling behind head.
func (r *requester) catchUp() {
	if int32(r.acking-r.head) < 0 {
		r.acking = r.head
	}
	if int32(r.sending-r.head) < 0 {
		r.sending = r.head
	}
}

// progressed is the outcome of a step of sendRequests after which it goes on.
const progressed Next = math.MaxUint8

func (q *QP) sendRequests(t *Turn) Next {
	r := &q.req
	if r.aborted || r.recovery.limit(1) == 0 {
		return Idle
	}
	if q.selective != nil {
		if next := q.sendRepairs(t); next != progressed {
			return next
		}
	}
	if next := q.sendProbes(t); next != progressed {
		return next
	}
	for {
		if r.sending == r.fetched && r.next == r.high {
			q.sendSmall(t)
		}
		if r.sending == r.fetched && (r.fetched == r.posted || q.attr.State != rdma.QPRTS || !q.fetch(t)) {
			return Idle
		}
		w := r.at(r.sending)
		next := progressed
		switch {
		case w.failed():
			return Idle
		case r.next >= w.end:
			r.sending++
		case t.Quota <= 0:
			return NeedTurn
		case w.has(rdma.SendFence) && r.rdAtomics > 0 && r.next == w.start:
			return Idle
		case q.service == wire.UD:
			next = q.sendDatagram(t, w)
		case w.op().mask.Has(wire.RdAtomic):
			next = q.sendRdAtomic(t, w)
		default:
			next = q.sendBurst(t, w)
		}
		if next != progressed {
			return next
		}
	}
}

// sendBurst sends as much of a SEND or WRITE as the window and admit allow.
func (q *QP) sendBurst(t *Turn, w *sendWQE) Next {
	r := &q.req
	room := t.Quota
	if q.reliable() {
		room = r.room()
	}
	if room <= 0 {
		return Idle
	}
	allowed, next := q.admit(t, room)
	if allowed > 0 {
		var sent int
		sent, next = q.sendPackets(t, r.sending, r.next, min(allowed, int(w.end-r.next)), allowed)
		q.advance(sent)
	}
	return next
}

// sendPackets sends count packets of a SEND or WRITE. If they have to be loaded, it loads up to ahead packets.
func (q *QP) sendPackets(t *Turn, index uint32, from seq, count, ahead int) (sent int, next Next) {
	r := &q.req
	w, slot := r.at(index), q.cfg.SQ.Slot(index)
	op, e, p := w.op(), slot.Send(), q.newPacket(t)
	p.Addr, p.RKey, p.Length = e.Args.RDMA().Addr, e.Args.RDMA().RKey, w.length
	p.Imm, p.InvalidateKey, p.SRQ = bits.ReverseBytes32(e.Imm), e.Imm, e.SRQ
	offset, window := int(from-w.start)*q.mtu, r.congestion.Window()
	end := min(int(w.length), offset+count*q.mtu)
	var data []byte
	for next = progressed; sent < count; sent++ {
		n := min(q.mtu, end-offset)
		if len(data) < n {
			data, next = q.payload(t, index, offset, n, end-offset, ahead-sent)
			if data == nil {
				break
			}
		}
		s := from + seq(sent)
		last := s+1 == w.end
		p.Opcode, p.PSN = q.service+op.position(s == w.start, last), s.psn()
		p.Payload, data, offset = data[:n], data[n:], offset+n
		p.Solicited = last && w.has(rdma.SendSolicited) && p.Mask().Has(wire.Send|wire.HasImm)
		need := ackCovered
		if sent+1 == count {
			need = q.needOfAck(t, index, s)
		}
		p.AckReq = q.reliable() && r.asksForAck(t, s, need, window)
		q.send(t, p)
		if p.IsMiddle() { // the burst's last packet, and so the message's, takes the general way
			run := max(min(len(data)/q.mtu, count-sent-2), 0)
			if q.reliable() {
				run = r.acks.cover(run, window)
			}
			data, offset, sent = q.sendRun(t, p, data, run), offset+run*q.mtu, sent+run
		}
	}
	q.spend(t, from, sent, sent, offset-int(from-w.start)*q.mtu)
	return sent, next
}

// needOfAck judges the last packet of a burst. Its ACK is optional if it is a lone new message that
// nobody waits for, and that can be sent again from the ring: the program may take a reply for
// proof that the message has arrived, and deregister its memory.
func (q *QP) needOfAck(t *Turn, index uint32, s seq) ackNeed {
	r := &q.req
	w := r.at(index)
	lone := s == r.high && w.end-w.start == 1 && index+1 == r.posted && r.inFlight() == 0
	inRing := w.has(rdma.SendInline) || w.copied || w.length == 0
	awaited := w.has(rdma.SendSignaled) || q.cfg.SignalAll || 2*int(r.posted-r.head) >= q.cfg.SQ.Cap() || min(r.room(), t.Credit) <= 1
	if lone && inRing && !awaited {
		return ackOptional
	}
	return ackNecessary
}

func (r *requester) asksForAck(t *Turn, s seq, need ackNeed, window int) bool {
	asks := r.acks.ask(t.Now, need, window)
	if asks {
		r.unasked = 0
		r.recovery.askedForAck(t.Now, s)
	} else if need == ackOptional {
		r.unasked++
		t.Counters[AcksSpared]++
	}
	return asks
}

// advance moves the flight's next past packets that were sent or, for a READ, asked for.
func (q *QP) advance(packets int) {
	r := &q.req
	r.next += seq(packets)
	r.high = max(r.high, r.next)
	if !q.reliable() {
		r.unacked = r.next
	}
}

// Nothing holds back the response to a READ, so a long one is asked for in
// parts, which the window can pace. Their bounds are fixed, because a repeated
// request must lie within the one that it repeats.
const (
	minReadPackets = 8
	maxReadPackets = 256
	maxReadBytes   = 256 << 10
)

// choosePart returns the logarithm of the packets in each part of a new READ. A part comes as one burst,
// so behind a full queue it is no longer than the window. Go-back-N keeps to long parts, which are fewer to ask for again.
func (q *QP) choosePart() uint8 {
	packets := min(maxReadPackets, maxReadBytes/q.mtu)
	if q.agreed() {
		packets = min(packets, max(q.req.congestion.Window(), minReadPackets))
	}
	return uint8(bits.Len(uint(packets)) - 1)
}

// mayBePart reports whether a response of so many packets could be a part that the peer has chosen.
func (q *QP) mayBePart(packets int) bool {
	if q.agreed() {
		return packets >= minReadPackets && bits.OnesCount(uint(packets)) == 1
	}
	return packets == min(maxReadPackets, maxReadBytes/q.mtu)
}

// partStart and partEnd bound the request whose response includes packet s.
func (w *sendWQE) partStart(s seq) seq {
	start := w.start + (s-w.start)>>w.part<<w.part
	if lead := w.start + seq(w.lead); s >= lead {
		return max(start, lead)
	}
	return start
}

func (w *sendWQE) partEnd(s seq) seq {
	if lead := w.start + seq(w.lead); s < lead {
		return lead
	}
	return min(w.end, w.start+((s-w.start)>>w.part+1)<<w.part)
}

// endsInnerPart reports whether a part that ends there is one that the peer knows for such: see mayBePart.
func (w *sendWQE) endsInnerPart(end seq) bool {
	return end != w.end && (w.lead == 0 || end > w.start+1<<w.part)
}

// mayLead reports whether a READ that begins now may ask for as little as there is credit for.
// So a QP learns cheaply whether its peer is there.
func (r *requester) mayLead() bool {
	return r.empty() && r.sending != r.fetched && r.at(r.sending).start == r.next
}

// rdAtomicsFull counts a long READ once if the peer is a roced, which always has MaxRdAtomic resources.
func (q *QP) rdAtomicsFull() bool {
	r, limit := &q.req, max(1, int(q.attr.MaxRdAtomic))
	return r.rdAtomics >= limit && (!q.agreed() || r.rdAtomics-r.innerParts >= limit || r.rdAtomics >= MaxRdAtomic)
}

// sendRdAtomic sends a request that has a response of its own.
func (q *QP) sendRdAtomic(t *Turn, w *sendWQE) Next {
	r := &q.req
	packets := int(w.partEnd(r.next) - r.next)
	if q.rdAtomicsFull() || r.room() <= 0 {
		return Idle
	}
	if next := q.admitRequestFor(t, packets); next != progressed {
		return next
	}
	if packets > t.Credit && r.mayLead() {
		packets, w.lead = t.Credit, uint8(t.Credit)
	}
	r.rdAtomics++
	if w.endsInnerPart(r.next + seq(packets)) {
		r.innerParts++
	}
	r.asksForAck(t, r.next, ackNecessary, 0)
	q.sendRdAtomicRequest(t, r.sending, r.next, packets, packets)
	q.advance(packets)
	return progressed
}

// sendRdAtomicRequest sends the request for some packets of an entry's response, and spends the credit for so many of them.
func (q *QP) sendRdAtomicRequest(t *Turn, index uint32, from seq, packets, charged int) {
	w, slot := q.req.at(index), q.cfg.SQ.Slot(index)
	op, args, p := w.op(), &slot.Send().Args, q.newPacket(t)
	p.Opcode, p.PSN, p.AckReq, p.SRQ = q.service+op.only, from.psn(), true, slot.Send().SRQ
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
		q.req.rxeFlush = q.req.rxeFlush || from < q.req.high && !q.agreed()
		if q.req.rxeFlush {
			defer t.Out.SendRxeFlush(p)
		}
	case op.only == wire.OpCompareSwap:
		p.RKey, p.Compare, p.SwapAdd = args.Atomic().RKey, args.Atomic().CompareAdd, args.Atomic().Swap
	default:
		p.RKey, p.SwapAdd = args.Atomic().RKey, args.Atomic().CompareAdd
	}
	q.send(t, p)
	q.spend(t, from, charged, 1, len(p.Payload))
}

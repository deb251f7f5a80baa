package transport

import (
	"cmp"
	"math/bits"
	"net/netip"

	"github.com/roced/roced/dataplane/internal/fifo"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/trace"
	"github.com/roced/roced/internal/wire"
)

// A QP's part in a trace. Nothing here is called unless Config.Tracer is set, and nothing changes what the QP does.
// It alone reads a clock, since a turn's time may lie before the post of a request that the turn sends.

// Tracer is what a traced QP remembers between its turns.
type Tracer struct {
	Track  *trace.Track
	PeerOf func(ah uint32) netip.Addr

	begun, retired uint32                // the send queue's entries before these have begun to leave, and have been counted
	departures     fifo.Queue[departure] // of the entries between the two
	last           *trace.Request        // the latest that was retired, if it is kept
	retransmits    uint64
	rnr            trace.Event     // the wait that is going on, if its Amount is not 0
	refused        uint32          // the entry that it holds up
	arrivals       []tracedArrival // since the last Settle
	class          trace.Class     // the latest, and its total
	total          *trace.Total
}

// departure is when the entries up to an index began to leave.
type departure struct {
	end uint32
	at  trace.Time
}

type tracedArrival struct {
	op               *operation
	from             netip.Addr
	fromQP, psn      uint32
	bytes, completes uint32 // completes: its place among the QP's receive completions, plus 1
}

// tracedWC is a completion whose poll is to be timed. index is its place in a batch, and then in the CQ's ring.
type tracedWC struct {
	index   uint32
	request *trace.Request
	track   *trace.Track
}

func (tr *Tracer) count(op *operation, peer netip.Addr, arrived bool, bytes uint32) *trace.Total {
	if class := (trace.Class{Op: op.name, Peer: peer, Arrived: arrived, SizeBits: trace.SizeBits(bytes)}); class != tr.class {
		tr.class, tr.total = class, tr.Track.Total(class)
	}
	tr.total.Count++
	return tr.total
}

// traceSent follows each turn of sending requests.
func (q *QP) traceSent() {
	tr, r := q.cfg.Tracer, &q.req
	begun := r.fetched
	if begun != r.head && r.at(begun-1).start == r.high && r.at(begun-1).end > r.high {
		begun--
	}
	if int32(begun-tr.begun) > 0 {
		tr.begun = begun
		tr.departures.Push(departure{begun, trace.Now()})
	}
	if again := q.stats.Retransmits - tr.retransmits; again > 0 {
		now := trace.Now()
		tr.retransmits += again
		tr.Track.Note(trace.Event{Name: trace.Retransmission, QP: uint32(q.cfg.Number), Begin: now, End: now, Amount: again})
	}
}

func (q *QP) traceRNR() {
	w := &q.cfg.Tracer.rnr
	if w.Amount == 0 {
		*w = trace.Event{Name: trace.RNRWait, QP: uint32(q.cfg.Number), Begin: trace.Now()}
	}
	w.Amount++
	q.cfg.Tracer.refused = q.req.indexOf(q.req.unacked)
}

// traceRetired counts the entries up to end, whose completions are wcs, unless they are unfinished.
func (q *QP) traceRetired(t *Turn, end uint32, wcs []rdma.WC, unfinished bool) {
	tr, now, flushed := q.cfg.Tracer, trace.Now(), !q.sending()
	if tr.rnr.Amount > 0 && int32(end-tr.refused) > 0 {
		tr.rnr.End = now
		tr.Track.Note(tr.rnr)
		tr.rnr.Amount = 0
	}
	if end == tr.retired || !tr.Track.Begin() {
		return
	}
	defer tr.Track.Unlock()
	var payload uint64
	for next := 0; tr.retired != end; tr.retired++ {
		for tr.departures.Len() > 0 && int32(tr.departures.Front().end-tr.retired) <= 0 {
			tr.departures.Pop()
		}
		w, e := q.tracedEntry(tr.retired, flushed || unfinished)
		signalled := !unfinished && next < len(wcs) && (flushed || q.cfg.SignalAll || w.has(rdma.SendSignaled))
		peer, peerQP := q.attr.Address.Dst, uint32(q.attr.DestQP)
		if q.service == wire.UD {
			peer, peerQP = tr.PeerOf(e.Args.UD().AH), e.Args.UD().QPN
		}
		psn := w.end - 1
		if w.op().mask.Has(wire.Read) {
			psn = w.start
		}
		bytes := w.length
		if w.op().mask.Has(wire.Flush) {
			bytes = 0
		}
		total, rank := tr.count(w.op(), peer, false, bytes), trace.RankOf(uint32(q.cfg.Number), uint32(psn.psn()))
		if flushed || unfinished {
			total.Failed++
			rank = tr.Track.RankOfFailure(rank)
		} else {
			payload += uint64(bytes)
			total.Bytes, total.Signalled = total.Bytes+uint64(bytes), total.Signalled+uint64(abi.Bit(signalled))
		}
		if tr.last != nil {
			tr.last.NextPosted, tr.last = trace.Time(e.Posted), nil
		}
		if tr.Track.Wants(rank) {
			tr.last = &trace.Request{
				Op: w.op().name, Peer: peer, QP: uint32(q.cfg.Number), PeerQP: peerQP, PSN: uint32(psn.psn()), Bytes: bytes,
				ID: e.ID, Rank: rank, Signalled: signalled, Unfinished: unfinished, Posted: trace.Time(e.Posted), Completed: now,
			}
			if tr.departures.Len() > 0 {
				tr.last.Sent = tr.departures.Front().at
			}
			if signalled {
				tr.last.Status, t.traced = uint64(wcs[next].Status), append(t.traced, tracedWC{uint32(next), tr.last, tr.Track})
			}
			tr.Track.Add(tr.last)
		}
		next += int(abi.Bit(signalled))
	}
	tr.Track.Active(now, payload)
	if flushed {
		tr.restart(end)
	}
}

// tracedEntry returns an entry, which may never have been fetched if it is doubtful.
func (q *QP) tracedEntry(index uint32, doubtful bool) (*sendWQE, *abi.SendWQE) {
	e := q.cfg.SQ.Slot(index).Send()
	if !doubtful || int32(q.cfg.Tracer.begun-index) > 0 {
		return q.req.at(index), e
	}
	w := &sendWQE{length: e.Length, start: q.req.high, end: q.req.high + 1}
	if op := e.Opcode; int(op) < len(operations) && operations[op].name != "" {
		w.opcode = uint8(op)
	}
	return w, e
}

// EndTrace is called when the trace ends before the QP does.
func (q *QP) EndTrace(t *Turn) {
	q.flushTrace(t)
	q.cfg.Tracer = nil
}

// flushTrace records the requests that are unfinished, and the polls so far.
func (q *QP) flushTrace(t *Turn) {
	if q.cfg.Tracer == nil {
		return
	}
	if q.sending() {
		q.traceRetired(t, q.req.head+uint32(q.cfg.SQ.Distance(q.req.head, q.cfg.SQ.Producer())), nil, true)
	}
	for _, cq := range []*CQ{q.cfg.SendCQ, q.cfg.RecvCQ} {
		cq.mu.Lock()
		cq.tracePolls(cq.ring.Consumer())
		cq.mu.Unlock()
	}
}

// restart is for a send queue that is now empty at an index.
func (tr *Tracer) restart(index uint32) {
	if tr != nil {
		tr.begun, tr.retired, tr.departures, tr.last = index, index, fifo.Queue[departure]{}, nil
	}
}

// arrivalOps has an operation for each kind of request packet, by the lowest bit of its mask.
var arrivalOps = func() (ops [bits.UintSize]*operation) {
	for i := range operations {
		if op := &operations[i]; op.mask != 0 {
			slot := &ops[bits.TrailingZeros(uint(op.mask))]
			*slot = cmp.Or(*slot, op)
		}
	}
	return ops
}()

// traceArrival is told of a message's last packet, when the receive that it may have taken is complete.
func (q *QP) traceArrival(p *wire.Packet, from netip.Addr, fromQP wire.QPN, bytes int) {
	const kinds = wire.Send | wire.Write | wire.Read | wire.Atomic | wire.AtomicWrite | wire.Flush
	tr, m := q.cfg.Tracer, p.Mask()
	a := tracedArrival{op: arrivalOps[bits.TrailingZeros(uint(m&kinds))], from: from, fromQP: uint32(fromQP), psn: uint32(p.PSN), bytes: uint32(bytes)}
	if m.Has(wire.Read | wire.Atomic) {
		a.bytes = uint32(q.resp.length)
	}
	if p.Opcode == wire.OpFetchAdd {
		a.op = &operations[rdma.WRFetchAdd]
	}
	if m.Has(wire.Send | wire.HasImm) {
		a.completes = uint32(len(q.received))
	}
	tr.arrivals = append(tr.arrivals, a)
}

// traceArrivals counts the messages that have been placed, just before their completions are published.
func (q *QP) traceArrivals(t *Turn) {
	tr := q.cfg.Tracer
	arrivals := tr.arrivals
	tr.arrivals = arrivals[:0]
	if len(arrivals) == 0 || !tr.Track.Begin() {
		return
	}
	defer tr.Track.Unlock()
	now := trace.Now()
	for _, a := range arrivals {
		tr.count(a.op, a.from, true, a.bytes).Bytes += uint64(a.bytes)
		rank := trace.RankOf(a.fromQP, a.psn)
		if !tr.Track.Wants(rank) {
			continue
		}
		r := &trace.Request{
			Op: a.op.name, Peer: a.from, QP: uint32(q.cfg.Number), PeerQP: a.fromQP, PSN: a.psn, Bytes: a.bytes,
			Rank: rank, Arrived: true, Posted: now, Sent: now, Completed: now,
		}
		if i := a.completes - 1; int(i) < len(q.received) {
			r.Signalled, r.ID, r.Status = true, q.received[i].ID, uint64(q.received[i].Status)
			t.traced = append(t.traced, tracedWC{i, r, tr.Track})
		}
		tr.Track.Add(r)
	}
	tr.Track.Active(now, 0)
}

// tracePush asks the client to stamp the polls of some of the n completions that are about to be published.
func (cq *CQ) tracePush(t *Turn, n int) {
	for _, wc := range t.traced {
		if int(wc.index) < n && cq.inline { // only the preload library knows the flag
			wc.index += cq.head
			cq.ring.Slot(wc.index).WC().Flags |= abi.WCTraced
			cq.traced.Push(wc)
		}
	}
	t.traced = t.traced[:0]
}

// tracePolls reads the stamps in the slots that the client has given back, before those are used again.
func (cq *CQ) tracePolls(consumer uint32) {
	for held := cq.ring.Distance(consumer, cq.head); cq.traced.Len() > 0 && int(cq.head-cq.traced.Front().index) > held; cq.traced.Pop() {
		wc := cq.traced.Front()
		if wc.track.Begin() {
			if stamp := *cq.ring.Slot(wc.index).Stamp(); trace.Time(stamp.Clock) >= wc.request.Completed {
				wc.request.Polled, wc.request.LackedCore = trace.Time(stamp.Clock), stamp.Wall == 1
			}
			wc.track.Unlock()
		}
	}
}

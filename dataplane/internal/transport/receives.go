package transport

import (
	"math/bits"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// placeReceived stores a SEND's data at an offset of the receive in progress. If that is the whole message, and it
// is short, it stays with its completion, which spares the engine a system call.
func (q *QP) placeReceived(t *Turn, p *wire.Packet, offset int, data []byte) error {
	w := &q.resp.recv
	if q.cfg.RecvCQ.inline && p.Mask()&(wire.First|wire.Last) == wire.First|wire.Last && len(data) > 0 && len(data) <= min(abi.MaxInlineReceive, int(w.sges[0].Length)) {
		to := w.sges[0]
		to.Length = uint32(len(data))
		if span, err := q.cfg.Memory.Local(q.cfg.RQ.pd, to.LKey, to.Addr, len(data), rdma.AccessLocalWrite); err == nil && span.NeedsCopy() {
			q.inline = append(borrow(q.inline, &t.spareInline), abi.InlineReceive{To: to})
			copy(q.inline[len(q.inline)-1].Data[:], data)
			w.flags = abi.WCInline
			t.Counters[InlineReceives]++
			return nil
		}
	}
	return q.scatter(t, q.cfg.RQ.pd, w.sges, offset, data, q.tag(p.PSN, 0))
}

// finishReceive completes the receive in progress with success, and returns the completion for additions.
func (q *QP) finishReceive(t *Turn, p *wire.Packet, length int) *rdma.WC {
	m := p.Mask()
	wc := rdma.WC{ID: q.resp.recv.id, Opcode: rdma.WCRecv, Length: uint32(length), QPN: uint32(q.cfg.Number), Port: 1}
	if m.Has(wire.Write) {
		wc.Opcode = rdma.WCRecvImm
	} else if q.watched() {
		q.noteReceiveList()
	}
	if m.Has(wire.HasImm) {
		wc.Flags, wc.Imm = rdma.WCWithImm, bits.ReverseBytes32(p.Imm)
	} else if m.Has(wire.HasIETH) {
		wc.Flags, wc.Imm = rdma.WCWithInv, p.InvalidateKey
	}
	wc.Flags |= q.resp.recv.flags
	q.resp.recv.taken = false
	t.Counters[RDMARecvs]++
	q.solicited = q.solicited || p.Solicited
	return q.addReceived(t, wc)
}

// failReceive completes the receive in progress with an error, and reports whether there was one.
func (q *QP) failReceive(t *Turn, status rdma.WCStatus) bool {
	w := &q.resp.recv
	if !w.taken {
		return false
	}
	w.taken = false
	q.addReceived(t, rdma.WC{ID: w.id, Status: status, Opcode: rdma.WCRecv, QPN: uint32(q.cfg.Number), Port: 1})
	return true
}

// borrow returns a QP's list, which is on loan from the turn, so that idle QPs stay small.
func borrow[T any](list []T, spare *[][]T) []T {
	if n := len(*spare); list == nil && n > 0 {
		list, *spare = (*spare)[n-1], (*spare)[:n-1]
	}
	return list
}

// addReceived keeps a completion until its data is placed.
func (q *QP) addReceived(t *Turn, wc rdma.WC) *rdma.WC {
	q.received = append(borrow(q.received, &t.spareLists), wc)
	return &q.received[len(q.received)-1]
}

// takeBack ends the loan of a QP's lists.
func (t *Turn) takeBack(wcs []rdma.WC, inline []abi.InlineReceive) {
	if wcs != nil {
		t.spareLists = append(t.spareLists, wcs[:0])
	}
	if inline != nil {
		t.spareInline = append(t.spareInline, inline[:0])
	}
}

func (q *QP) completeReceives(t *Turn) {
	if q.xrc != nil {
		q.completeVisits(t)
		return
	}
	if q.cfg.Tracer != nil {
		q.traceArrivals(t)
	}
	wcs, solicited := q.received, q.solicited
	if len(wcs) == 0 {
		return
	}
	q.received, q.solicited = nil, false
	fitted := q.cfg.RecvCQ.push(t, wcs, q.inline, solicited, func(ticket uint32) { q.cfg.RQ.release(wcs, ticket) })
	t.takeBack(wcs, q.inline)
	q.inline = nil
	if !fitted {
		q.overflowed(t, cause.ReceiveQueue, q.cfg.RecvCQ)
	}
}

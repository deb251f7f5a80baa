package transport

import (
	"math/bits"

	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// finishReceive completes the receive in progress with success, and returns the completion for additions.
func (q *QP) finishReceive(t *Turn, p *wire.Packet, length int) *rdma.WC {
	m := p.Mask()
	wc := rdma.WC{ID: q.resp.recv.id, Opcode: rdma.WCRecv, Length: uint32(length), QPN: uint32(q.cfg.Number), Port: 1}
	if m.Has(wire.Write) {
		wc.Opcode = rdma.WCRecvImm
	}
	if m.Has(wire.HasImm) {
		wc.Flags, wc.Imm = rdma.WCWithImm, bits.ReverseBytes32(p.Imm)
	} else if m.Has(wire.HasIETH) {
		wc.Flags, wc.Imm = rdma.WCWithInv, p.InvalidateKey
	}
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

// addReceived keeps a completion until its data is placed. The list is on loan from the turn, so that idle QPs stay small.
func (q *QP) addReceived(t *Turn, wc rdma.WC) *rdma.WC {
	if n := len(t.spareLists); q.received == nil && n > 0 {
		q.received, t.spareLists = t.spareLists[n-1], t.spareLists[:n-1]
	}
	q.received = append(q.received, wc)
	return &q.received[len(q.received)-1]
}

// CanCompleteEarly reports whether the QP has messages to complete, and nothing else that rests on its stores.
func (q *QP) CanCompleteEarly() bool {
	const fewRequests = 32
	r := &q.req
	if len(q.received) == 0 || q.resp.fault != noFault || q.resp.responding() || r.fetched-r.head > fewRequests {
		return false
	}
	for i := r.head; i != r.fetched; i++ {
		if r.at(i).op().mask.Has(wire.RdAtomic) {
			return false
		}
	}
	return true
}

// CompleteEarly publishes what Settle would, for a client that takes no completion before the data is placed.
// Settle must still follow. If a store fails after all, the QP does, but no receive.
func (q *QP) CompleteEarly(t *Turn) {
	q.completeSends(t)
	q.completeReceives(t)
}

func (q *QP) completeReceives(t *Turn) {
	wcs, solicited := q.received, q.solicited
	if len(wcs) == 0 {
		return
	}
	q.received, q.solicited = nil, false
	fitted := q.cfg.RecvCQ.push(t, wcs, solicited, func() { q.cfg.RQ.release(wcs) })
	t.spareLists = append(t.spareLists, wcs[:0])
	if !fitted {
		q.overflowed(t, cause.ReceiveQueue, q.cfg.RecvCQ)
	}
}

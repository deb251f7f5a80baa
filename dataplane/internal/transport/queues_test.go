package transport

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// flushable returns what a client would flush if its daemon died now.
func flushable(ring *abi.Ring) (ids []uint64) {
	tail, ready := ring.Peek()
	for i := range uint32(ready) {
		ids = append(ids, ring.Slot(tail+i).Recv().ID)
	}
	slices.Sort(ids)
	return ids
}

func TestAReceiveKeepsItsSlotWhileItIsFilled(t *testing.T) {
	n, a, b := pair(t, plain)
	n.filter = func(_ *end, p *wire.Packet) bool { return p.Opcode != wire.OpSendLast }
	for id, length := range []int{8, 3000} {
		b.postRecv(uint64(id), b.alloc(length))
		a.post(request{opcode: rdma.WRSend, pieces: one(a.filled(length))})
	}
	n.run(time.Millisecond)
	wantStatuses(t, "the first receive", &b.recvCQ, rdma.WCSuccess)
	if ids := flushable(&b.rq); !slices.Equal(ids, []uint64{1}) {
		t.Errorf("the ring holds %v", ids)
	}
}

// QPs of one SRQ begin and end messages, fail and are reset, in any order, while the SRQ is resized.
func TestAnSRQHoldsEachReceiveUntilItCompletes(t *testing.T) {
	r, depth := rand.New(rand.NewPCG(1, 1)), 15
	_, _, host := pair(t, plain)
	ring := newRing(depth, abi.RecvWQEBytes+testInline)
	cfg := host.cfg
	cfg.RQ = NewSRQ(ring, testPD, testSGEs, cfg.OnEvent)
	qps := []*QP{New(cfg), New(cfg), New(cfg), New(cfg), New(cfg)}
	open := map[uint64]bool{}
	for id := range uint64(5000) {
		switch q := qps[r.IntN(len(qps))]; r.IntN(8) {
		case 0, 1:
			if head, free := ring.Reserve(); free > 0 && len(open) < 15 {
				*ring.Slot(head).Recv() = abi.RecvWQE{ID: id, NumSGE: 1}
				ring.Slot(head).RecvSGEs()[0].Addr, open[id] = id, true
				ring.SetProducer(head + 1)
			}
		case 2, 3:
			if w := &q.resp.recv; !w.taken && q.takeReceive(0) == noFault && w.sges[0].Addr != w.id {
				t.Fatalf("receive %d has the buffer of %d", w.id, w.sges[0].Addr)
			}
		case 4:
			if q.resp.recv.taken {
				q.finishReceive(&host.turn, &wire.Packet{Opcode: wire.OpSendLast}, 0)
				q.completeReceives(&host.turn)
			}
		case 5:
			q.Fail(&host.turn, "a test did it")
		case 6:
			check(q.Modify(&host.turn, rdma.QPAttr{State: rdma.QPReset}, rdma.AttrState))
		default:
			depth = 15 + 31 - depth
			ring = newRing(depth, abi.RecvWQEBytes+testInline)
			check(cfg.RQ.Resize(ring, depth))
		}
		for _, wc := range poll(&host.recvCQ) {
			delete(open, wc.ID)
		}
		if got, want := flushable(&ring), slices.Sorted(maps.Keys(open)); !slices.Equal(got, want) {
			t.Fatalf("step %d: the ring holds %v, and %v are not complete", id, got, want)
		}
	}
}

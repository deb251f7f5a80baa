package dataplane

import (
	"bytes"
	"fmt"
	"testing"

	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/linkmode"
	"github.com/roced/roced/internal/rdma"
)

func TestQPMovesToTheWorkerOfItsRXQueue(t *testing.T) {
	for _, mode := range []linkmode.Mode{linkmode.Native, linkmode.Off} {
		for _, old := range []bool{false, true} {
			t.Run(fmt.Sprint(mode, "/old=", old), func(t *testing.T) {
				a, b := linkedPair(t, mode, 2, false)
				a.old, b.old = old, old
				if a.qp.Status().Worker != 1 {
					t.Fatal("the QP starts on the worker that has the RX queue")
				}
				for round := range 20 {
					from, to := a, b
					if round%2 == 1 {
						from, to = b, a
					}
					copy(from.buf, bytes.Repeat([]byte{byte(1 + round)}, len(from.buf)))
					from.post(rdma.WRWrite, len(from.buf), 4, rdma.SendSignaled)
					from.await(t, 1, nap)
					if !bytes.Equal(from.buf, to.buf) {
						t.Fatalf("the data of round %d did not arrive", round)
					}
				}
				for _, e := range []*end{a, b} {
					moves, copied := e.dev.counter(transport.QPMoves), e.dev.counter(transport.HandedOver)
					if worker := e.qp.Status().Worker; worker != 0 || moves != 1 || copied != 0 {
						t.Errorf("the QP is on worker %d after %d moves, and %d datagrams were handed over", worker, moves, copied)
					}
					check(e.qp.Destroy())
				}
			})
		}
	}
}

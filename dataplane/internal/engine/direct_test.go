package engine

import (
	"bytes"
	"testing"
	"time"

	"github.com/roced/roced/internal/rdma"
)

func TestALateCopyKeepsTheBytesThatItHasBorrowed(t *testing.T) {
	w, x, _ := newPath(t, conditions{})
	slow := x.host.newProgram(false)
	slow.clients[0].SlowUntil = 5 * time.Millisecond
	late, other := newTransfer(x, slow, rdma.WRWrite), newTransfer(x, x.host.newProgram(true), rdma.WRWrite)
	sent := late.request.pieces[0]
	for i := range sent {
		sent[i] = byte(i/1024 + 1)
	}
	for round := range 8 { // the inbox grows at first, and has two halves
		late.from.postSend(late.request)
		w.runTransfers(t, 10*time.Millisecond, other)
		w.run(20 * time.Millisecond)
		if !bytes.Equal(late.target, sent) {
			t.Fatalf("WRITE %d has not arrived as it was sent", round)
		}
	}
}

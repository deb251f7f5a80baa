package engine

import (
	"testing"

	"github.com/roced/roced/internal/rdma"
)

func TestAnEngineDozesOnlyAfterABurst(t *testing.T) {
	const asleepAt, dozingAt, burstAt = 0, 16, 20
	w, x, y := newPath(t, conditions{})
	writes := newTransferOf(x, y, rdma.WRWrite, 64, 1)
	expect := func(when string, asleep, dozing uint32) {
		if a, d := x.bellWord(0, asleepAt).Load(), x.bellWord(0, dozingAt).Load(); a != asleep || d != dozing {
			t.Errorf("%s: asleep is %d and dozing %d, want %d and %d", when, a, d, asleep, dozing)
		}
	}
	writes.from.postSend(writes.request)
	w.run(deepTime / 2)
	expect("after one post", 1, 0)

	x.bellWord(0, burstAt).Store(1)
	writes.from.postSend(writes.request)
	w.run(deepTime / 2)
	expect("in a burst", 0, 1)

	writes.from.postSend(writes.request)
	w.run(2 * deepTime)
	expect("after it", 1, 0)
	if left := writes.from.sq.Len(); left > 0 {
		t.Errorf("%d requests are left, although a dozing engine looks by itself", left)
	}
}

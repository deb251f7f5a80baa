package dataplane

import (
	"bytes"
	"fmt"
	"os"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/roced/roced/dataplane/internal/port"
	"github.com/roced/roced/dataplane/internal/transport"
)

// A copy through /proc/self/mem blocks for as long as the client's pages do,
// and nothing tells beforehand which will. Handing each to another thread would
// cost more than the copy. So the worker makes them itself, under a watch: if
// one blocks, a new goroutine takes over as the worker, and the old one is left
// to finish that copy. The client's QPs on this worker wait for it, and for a
// while its copies go to other goroutines from the start.

const (
	// The watch looks every guardSpins spin limits: 10 ms, and longer where waking it costs more.
	guardSpins = 200
	// A copy that is this late is left behind even if its thread is not seen to wait.
	guardPatience = 100
	suspectTime   = 10 * time.Second
)

// job is a turn that waits for its stage to run off the worker.
type job struct {
	qp      *QP
	turn    *transport.Turn
	sending bool
	done    chan struct{}
}

// blocking is what a member needs while a job is out.
type blocking struct {
	job          *job
	held         inbox
	delayed      []*QP
	suspectUntil transport.Time
	spareTurn    *transport.Turn
}

// guard watches a worker's copies.
type guard struct {
	copies   atomic.Uint64 // odd during a copy; whoever makes it even again is the worker
	thread   atomic.Int32  // that makes them
	watching atomic.Bool
	current  job // valid while copies is odd
	left     chan *job
}

// runStage makes the copies that a QP's turn has staged. If it reports false,
// they run elsewhere, and continueBlocked goes on with the turn.
func (w *worker) runStage(q *QP, sending bool) bool {
	t, g := w.turn, &w.guard
	if !w.inLoop || t.Now < q.member.suspectUntil {
		j := w.park(job{qp: q, turn: t, sending: sending})
		go func() {
			t.Stage.Run()
			w.finish(j)
		}()
		return false
	}
	if g.left == nil {
		g.left = make(chan *job, 1)
	}
	left := g.left
	g.current = job{qp: q, turn: t, sending: sending}
	n := g.copies.Add(1)
	if !g.watching.Load() && !g.watching.Swap(true) {
		go w.watchCopies(guardSpins * w.spin.limit)
	}
	t.Stage.Run()
	if !g.copies.CompareAndSwap(n, n+1) {
		w.finish(<-left)
		runtime.Goexit()
	}
	return true
}

// park sets a turn aside, and gives the worker a new one.
func (w *worker) park(j job) *job {
	m := j.qp.member
	j.done, m.job = make(chan struct{}), &j
	if w.turn, m.spareTurn = m.spareTurn, nil; w.turn == nil {
		w.turn = w.newTurn()
	}
	w.turn.Now = j.turn.Now
	return m.job
}

func (w *worker) finish(j *job) {
	close(j.done)
	w.post(func() { w.resumed.push(j.qp.member) })
}

// watchCopies runs for as long as the worker makes copies.
func (w *worker) watchCopies(tick time.Duration) {
	g := &w.guard
	for last, late := uint64(0), 0; ; time.Sleep(tick) {
		n := g.copies.Load()
		switch {
		case n != last:
			last, late = n, 0
		case n%2 == 0:
			g.watching.Store(false)
			if g.copies.Load() == n || g.watching.Swap(true) {
				return
			}
		default:
			if late++; (late >= guardPatience || waitsForPage(g.thread.Load())) && g.copies.CompareAndSwap(n, n+1) {
				w.takeOver()
			}
		}
	}
}

// waitsForPage tells a thread that waits for a page from one that waits for a CPU.
func waitsForPage(thread int32) bool {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/self/task/%d/stat", thread)) // without it, patience decides
	return bytes.Contains(stat, []byte(") D "))
}

// takeOver inherits mu from the goroutine that is blocked.
func (w *worker) takeOver() {
	g := &w.guard
	w.counters[transport.BlockedCopies]++
	j := w.park(g.current)
	j.qp.member.suspectUntil = w.dev.now() + suspectTime
	g.left <- j
	g.left = nil
	go w.loop()
}

// hold keeps a datagram until the member's job is done.
func (w *worker) hold(m *member, d *port.Datagram) {
	if !m.held.add(d) {
		w.counters[transport.DroppedBacklog]++
	}
}

// continueBlocked ends the turn of a finished job, and catches up with what waited for it.
func (w *worker) continueBlocked(m *member) {
	j := m.job
	m.job = nil
	for _, q := range m.delayed {
		w.ready.push(q)
	}
	clear(m.delayed)
	m.delayed = m.delayed[:0]
	if q := j.qp; !q.gone {
		j.turn.Now = w.turn.Now
		w.turn, m.spareTurn = j.turn, w.turn
		if j.sending {
			w.continueTurn(q)
		} else {
			q.transport.Settle(w.turn)
			w.schedule(q)
		}
	}
	w.batch, w.delivered = m.held.Receive(w.batch[:0]), 0
	w.deliverBatch()
}

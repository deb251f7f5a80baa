package worker

import (
	"slices"
	"time"

	"github.com/roced/roced/dataplane/internal/engine"
	"github.com/roced/roced/dataplane/internal/idle"
	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/abi"
)

// thread is a goroutine that steps some of a pool's workers in turn. Package idle says what it does between two rounds.
type thread struct {
	pool    *Pool
	first   bool
	workers []*Worker
	core    int // that it is pinned to, or -1

	os                   *idle.Thread
	yields               bool
	uncounted            []transport.Counter // what it has done since the last round, which each worker counts
	polledAt, reviewedAt engine.Time

	copied   engine.Time // how long its copies have taken since the last review
	stepping *Worker
	watchdog watchdog
	replaced bool // another thread has its workers now
}

// pollEvery is how often a first thread that does not sleep looks for the eventfds of clients that are not watched.
const pollEvery = 100 * time.Microsecond

func (th *thread) run() {
	var (
		p      = th.pool
		policy idle.Policy
		lost   engine.Time // in the last yield
		t      = Now()
	)
	cfg := p.idle
	cfg.CPU = th.core
	th.os, th.yields, th.reviewedAt = idle.Lock(cfg, t), true, t
	for !th.first || !p.closing.Load() {
		if th.first {
			if t-th.polledAt > pollEvery {
				th.polledAt = t
				p.watch(p.waiter.poll(), t)
			}
			th.workers = p.takeHanded(th.workers)
		}
		var found idle.Step
		found, t = th.round(t)
		if th.replaced {
			return
		}
		if found.Busy { // or else the yield has kept no work waiting
			found.Lost = max(found.Lost, lost)
		}
		next := policy.Next(found, t)
		if th.yields && !policy.Yields(t) {
			th.uncounted = append(th.uncounted, transport.YieldBackoffs)
		}
		th.yields, lost = policy.Yields(t), 0
		if ends := th.balance(next, t); ends {
			return
		}
		th.os.Prepare(th.yields, t)
		switch {
		case th.first && p.driven.Load() && !found.More:
			p.standBy()
			t = Now()
		case next == idle.Sleep:
			p.sleep(th.workers)
			t = Now()
		case next == idle.Yield:
			th.uncounted = append(th.uncounted, transport.Yields)
			th.os.Yield()
			before := t
			t = Now()
			if t-before > abi.LongYieldNS {
				lost = t - before
			}
		default:
			t = Now()
		}
	}
	close(p.closed)
}

// round gives each worker a step, and returns what those have come to, and the time.
func (th *thread) round(t engine.Time) (found idle.Step, _ engine.Time) {
	core := th.os.Core(t)
	for i := 0; i < len(th.workers); i++ {
		w := th.workers[i]
		w.mu.Lock()
		th.stepping = w
		busy := !w.stopping && w.engine.Step(t, th)
		if th.replaced {
			w.unlock()
			w.wake() // for what has waited for the copy
			return found, t
		}
		if busy {
			start := t
			t = Now()
			w.load += t - start
			found.Busy, found.More = true, found.More || w.engine.Deadline() <= t
		}
		found.LinkFull = found.LinkFull || w.engine.LinkFull()
		found.Lost = max(found.Lost, w.engine.MeetThreads(core, th.yields))
		for _, c := range th.uncounted {
			w.engine.Count(c)
		}
		if !busy && w.leavesThread() {
			th.workers, i = slices.Delete(th.workers, i, i+1), i-1
		}
		w.unlock()
	}
	th.uncounted = th.uncounted[:0]
	if found.Busy && !found.More {
		found.More = th.pool.anyHanded.Load() || slices.ContainsFunc(th.workers, func(w *Worker) bool { return w.engine.HasMail() })
	}
	return found, t
}

// leavesThread takes a worker from its thread if it is stopping, or needs no steps until it is woken. It is called with mu held.
func (w *Worker) leavesThread() bool {
	if w.stopping {
		w.place.Store(stopped)
		close(w.stopped)
		return true
	}
	if !w.engine.AtRest() {
		return false
	}
	w.load = 0
	w.place.Store(resting)
	if w.engine.HasMail() { // whose sender has found it still on the thread
		w.wake()
	}
	return true
}

package worker

import (
	"cmp"
	"slices"
	"time"

	"github.com/roced/roced/dataplane/internal/engine"
	"github.com/roced/roced/dataplane/internal/idle"
	"github.com/roced/roced/dataplane/internal/transport"
)

// A pool's threads follow the load. A thread whose steps have had work for most of the time gives about half of that
// work to a new helper. Time that it has yielded to programs does not count, so it does that only on a core of its own.
// A helper gives its workers back to the first thread when it has little to do, or when the machine is busy.

const (
	reviewEvery = 4 * time.Millisecond
	// A thread is overloaded, and a helper worth having, from these shares of the time.
	heavyLoad, lightLoad = 0.6, 0.15
)

// balance is called after each round, and reports whether the thread is a helper that has ended.
func (th *thread) balance(next idle.Action, t engine.Time) (ends bool) {
	p := th.pool
	ends = !th.first && (next == idle.Sleep || !th.yields)
	if period := t - th.reviewedAt; period > reviewEvery && p.MaxThreads > 1 {
		th.reviewedAt = t
		kept, given := split(th.workers)
		total, part := share(th.workers, period), share(given, period)
		for _, w := range th.workers {
			w.load = 0
		}
		ends = ends || !th.first && total < lightLoad
		if !ends && th.yields && total > heavyLoad && part > lightLoad && p.startHelper(given) {
			th.workers = kept
		}
	}
	if ends {
		setPlace(th.workers, onFirst)
		p.hand(th.workers...)
		p.helpers.Add(-1)
	}
	return ends
}

// split makes two parts of about the same load. Workers that have had no work are kept.
func split(workers []*Worker) (kept, given []*Worker) {
	var lead engine.Time // of the kept
	for _, w := range slices.SortedFunc(slices.Values(workers), func(a, b *Worker) int { return cmp.Compare(b.load, a.load) }) {
		if lead > 0 && w.load > 0 {
			given, lead = append(given, w), lead-w.load
		} else {
			kept, lead = append(kept, w), lead+w.load
		}
	}
	return kept, given
}

func share(workers []*Worker, period engine.Time) (sum float64) {
	for _, w := range workers {
		sum += float64(w.load) / float64(period)
	}
	return sum
}

// startHelper reports false if the pool has all the threads that it may have.
func (p *Pool) startHelper(workers []*Worker) bool {
	if int(p.helpers.Add(1)) >= p.MaxThreads {
		p.helpers.Add(-1)
		return false
	}
	setPlace(workers, onHelper)
	go (&thread{pool: p, workers: workers, uncounted: []transport.Counter{transport.ThreadMoves}}).run()
	return true
}

func setPlace(workers []*Worker, place int32) {
	for _, w := range workers {
		w.place.Store(place)
	}
}

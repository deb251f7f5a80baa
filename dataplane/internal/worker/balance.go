package worker

import (
	"cmp"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/dataplane/internal/engine"
	"github.com/roced/roced/dataplane/internal/idle"
	"github.com/roced/roced/dataplane/internal/transport"
)

// A pool's threads follow the load. A thread whose steps have had work for most of the time gives about half of that
// work to a new helper. A helper gives its workers back to the first thread when it has little to do, or when the machine is busy.
//
// Threads take at most half of the cores, and leave the rest to the programs. But programs only wait for the pool
// if busy hosts far outnumber the cores, or in a bulk transfer, and then each core may have a thread. Those threads are
// pinned, because the kernel takes waiting programs for load, and would often put two of the threads on one core.

const (
	reviewEvery = 4 * time.Millisecond
	// A thread is overloaded, and a helper worth having, from these shares of the time.
	heavyLoad, lightLoad = 0.6, 0.15
	// A thread may use a core beyond the half if it has so many busy workers, or copies for this share of the time.
	manyWorkers, bulkLoad = 4, 0.7
)

// balance is called after each round, and reports whether the thread is a helper that has ended.
func (th *thread) balance(next idle.Action, t engine.Time) (ends bool) {
	p := th.pool
	ends = !th.first && (next == idle.Sleep || !th.yields)
	if period := t - th.reviewedAt; period > reviewEvery && p.Cores > 1 && !ends {
		th.reviewedAt = t
		ends = th.review(period, t)
	}
	if ends {
		th.unpin(t)
		setPlace(th.workers, onFirst)
		p.hand(th.workers...)
		p.helpers.Add(-1)
	}
	return ends
}

// review starts a helper if that is due, and reports whether the thread is one that has too little to do.
func (th *thread) review(period, t engine.Time) (ends bool) {
	total, busy := share(th.workers, period)
	var kept, given []*Worker
	if th.yields && total > heavyLoad {
		kept, given = split(th.workers)
	}
	part, _ := share(given, period)
	for _, w := range th.workers {
		w.load = 0
	}
	// From 1 on, the programs only wait for this thread. A split halves it.
	demand := max(float64(busy)/manyWorkers, float64(th.copied)/float64(period)/bulkLoad)
	th.copied = 0
	if part > lightLoad && th.startHelper(given, demand >= 1, t) {
		th.workers = kept
	}
	if th.pool.helpers.Load() == 0 {
		th.unpin(t)
	}
	return !th.first && (total < lightLoad || th.core >= 0 && demand < 0.5)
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

// share returns for what part of a period the workers have had work, and how many of them have.
func share(workers []*Worker, period engine.Time) (sum float64, busy int) {
	for _, w := range workers {
		if w.load > 0 {
			sum, busy = sum+float64(w.load)/float64(period), busy+1
		}
	}
	return sum, busy
}

// startHelper reports false if the pool has all the threads that it may have. It may have more if the programs only await it.
func (th *thread) startHelper(workers []*Worker, awaited bool, t engine.Time) bool {
	p := th.pool
	helper := &thread{pool: p, core: -1, workers: workers, uncounted: []transport.Counter{transport.ThreadMoves}}
	switch threads := 1 + int(p.helpers.Add(1)); {
	case threads <= p.Cores/2:
	case threads <= p.Cores && awaited && !p.idle.Embedded:
		if th.core < 0 {
			th.core = p.takeCore(th.os.Core(t))
			th.os.KeepTo(th.core, t)
		}
		helper.core = p.takeCore(th.core)
	default:
		p.helpers.Add(-1)
		return false
	}
	setPlace(workers, onHelper)
	go helper.run()
	return true
}

// takeCore returns the first core, from a given one on, that the process may use and no thread is pinned to; or else -1.
func (p *Pool) takeCore(from int) int {
	const maxCores = 1024
	var allowed unix.CPUSet
	_ = unix.SchedGetaffinity(unix.Getpid(), &allowed) // if it fails, threads stay free
	p.mu.Lock()
	defer p.mu.Unlock()
	for i := range maxCores {
		if core := (max(from, 0) + i) % maxCores; allowed.IsSet(core) && !p.taken.IsSet(core) {
			p.taken.Set(core)
			return core
		}
	}
	return -1
}

func (th *thread) unpin(t engine.Time) {
	if p := th.pool; th.core >= 0 {
		p.mu.Lock()
		p.taken.Clear(th.core)
		p.mu.Unlock()
		th.core = -1
		th.os.KeepTo(-1, t)
	}
}

func setPlace(workers []*Worker, place int32) {
	for _, w := range workers {
		w.place.Store(place)
	}
}

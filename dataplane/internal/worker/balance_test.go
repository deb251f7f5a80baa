package worker

import (
	"testing"
	"time"

	"github.com/roced/roced/dataplane/internal/engine"
	"github.com/roced/roced/dataplane/internal/idle"
	"github.com/roced/roced/dataplane/internal/transport"
)

func TestThreadsFollowTheLoad(t *testing.T) {
	const period = 100 * time.Millisecond
	for name, c := range map[string]struct {
		percent     []int // each worker's load
		cores, kept int
		busyMachine bool
		copying     int // percent
	}{
		"heavy":                 {percent: []int{30, 25, 20, 15, 0}, cores: 4, kept: 3},
		"light":                 {percent: []int{25, 25}, cores: 4, kept: 2},
		"all of it on one":      {percent: []int{90, 5}, cores: 4, kept: 2},
		"on a small machine":    {percent: []int{50, 50}, cores: 2, kept: 2},
		"many hosts on it":      {percent: []int{20, 20, 20, 20}, cores: 2, kept: 2},
		"a bulk transfer on it": {percent: []int{50, 45}, cores: 2, kept: 1, copying: 85},
		"beside busy processes": {percent: []int{50, 50}, cores: 4, kept: 2, busyMachine: true},
	} {
		t.Run(name, func(t *testing.T) {
			pool := &Pool{Cores: c.cores}
			th := &thread{pool: pool, first: true, core: -1, os: idle.Lock(idle.Config{CPU: -1}, 0), yields: !c.busyMachine}
			th.copied = period * engine.Time(c.copying) / 100
			for _, percent := range c.percent {
				w := newWorker(t, pool)
				defer w.Close()
				w.load, th.workers = period*engine.Time(percent)/100, append(th.workers, w)
			}
			if ends := th.balance(idle.Continue, period); ends || len(th.workers) != c.kept {
				t.Errorf("the thread keeps %d workers, want %d", len(th.workers), c.kept)
			}
			for end := time.Now().Add(time.Minute); pool.helpers.Load() > 0; time.Sleep(time.Millisecond) {
				if time.Now().After(end) {
					t.Fatal("a helper with nothing to do goes on")
				}
			}
			th.balance(idle.Continue, 2*period)
			if th.core >= 0 || pool.taken.Count() > 0 {
				t.Error("a thread that has no helpers is still pinned")
			}
			var moves uint64
			for _, w := range pool.members() {
				w.Do(engine.Request{Run: func(c engine.Control) { moves += c.Counters()[transport.ThreadMoves] }})
				w.Stop()
			}
			if want := uint64(len(c.percent) - c.kept); moves != want {
				t.Errorf("a helper has stepped %d workers, want %d", moves, want)
			}
		})
	}
}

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
		percent       []int // each worker's load
		threads, kept int
		busyMachine   bool
	}{
		"heavy":                 {percent: []int{30, 25, 20, 15, 0}, threads: 2, kept: 3},
		"light":                 {percent: []int{25, 25}, threads: 2, kept: 2},
		"all of it on one":      {percent: []int{90, 5}, threads: 2, kept: 2},
		"on a small machine":    {percent: []int{50, 50}, threads: 1, kept: 2},
		"beside busy processes": {percent: []int{50, 50}, threads: 2, kept: 2, busyMachine: true},
	} {
		t.Run(name, func(t *testing.T) {
			pool := &Pool{MaxThreads: c.threads}
			th := &thread{pool: pool, first: true, yields: !c.busyMachine}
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

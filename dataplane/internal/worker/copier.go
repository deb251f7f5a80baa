package worker

import (
	"bytes"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"github.com/roced/roced/dataplane/internal/engine"
)

// A copy blocks for as long as the client's pages do, and nothing tells beforehand which will.
// Handing each to another thread would cost more than the copy. So the worker's goroutine makes
// them itself, without the engine. If one takes long, a watchdog starts a new goroutine to be
// the worker, and for a while that client's copies go to the background from the start.

const (
	// The watchdog acts when it finds the same copy twice, and its thread asleep.
	watchdogTick = 5 * time.Millisecond
	// A thread that only waits for a core is left alone for this many ticks.
	runnableTicks = 20
	// A copy that has blocked sends its client's next ones to the background for this
	// many times as long. So a client can hold the worker up for only a small part of the time.
	slowFactor  = 20
	maxSlowTime = 10 * time.Second
)

type watchdog struct {
	copies  atomic.Uint64 // odd during a copy
	thread  int           // that makes them
	running bool
}

// inlineCopier is the Copier of the worker's goroutine.
type inlineCopier struct{ *Worker }

func (w inlineCopier) Copy(c *engine.Copy) bool {
	start := now()
	if start < c.Client.SlowUntil {
		return backgroundCopier(w).Copy(c)
	}
	if !w.runWatched(c.Batch.Run) {
		noteTime(c.Client, start, now())
	}
	return true
}

// runWatched lets go of the engine for work that may block. It reports false if the goroutine has been replaced meanwhile.
func (w *Worker) runWatched(work func()) bool {
	dog := &w.watchdog
	if !dog.running {
		dog.running = true
		go w.watchCopies()
	}
	number := dog.copies.Add(1)
	w.unlock()
	work()
	w.mu.Lock()
	return dog.copies.CompareAndSwap(number, number+1)
}

func noteTime(c *engine.Client, start, end engine.Time) {
	if took := end - start; took > watchdogTick {
		c.SlowUntil = max(c.SlowUntil, end+min(slowFactor*took, maxSlowTime))
	}
}

// watchCopies runs for as long as the worker makes copies.
func (w *Worker) watchCopies() {
	dog := &w.watchdog
	for last, ticks, watching := uint64(0), 0, true; watching; ticks++ {
		time.Sleep(watchdogTick)
		if number := dog.copies.Load(); number != last {
			last, ticks = number, 0
		} else {
			watching = w.checkCopy(number, ticks > runnableTicks)
		}
	}
}

func runnable(thread int) bool {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/self/task/%d/stat", thread)) // without it, the thread counts as asleep
	return bytes.Contains(stat, []byte(") R "))
}

// checkCopy replaces the goroutine if it is still in that copy, and reports whether the watchdog has to go on.
func (w *Worker) checkCopy(number uint64, overdue bool) bool {
	if !w.mu.TryLock() {
		return true
	}
	defer w.unlock()
	switch dog := &w.watchdog; {
	case dog.copies.Load() != number:
	case number%2 == 0:
		dog.running = false
	case overdue || !runnable(dog.thread):
		dog.copies.Add(1)
		w.startLoop()
	}
	return w.watchdog.running
}

// backgroundCopier gives each copy a goroutine.
type backgroundCopier struct{ *Worker }

func (w backgroundCopier) Copy(c *engine.Copy) bool {
	go func() {
		start := now()
		c.Batch.Run()
		end := now()
		w.Submit(engine.Request{Run: func(control engine.Control) {
			noteTime(c.Client, start, end)
			control.Copied(c)
		}})
	}()
	return false
}

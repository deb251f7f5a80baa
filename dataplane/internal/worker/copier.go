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
	copies  atomic.Uint64 // begun so far
	copying bool          // the worker's goroutine is in the last of them
	thread  int           // that makes them
	running bool
}

// inlineCopier is the Copier of one of the worker's goroutines.
type inlineCopier struct {
	*Worker
	loop int
}

// Copy lets go of the engine meanwhile. A goroutine that has been replaced may still be in its step,
// but the watchdog no longer covers it.
func (w inlineCopier) Copy(c *engine.Copy) bool {
	start, dog := now(), &w.watchdog
	if start < c.Client.SlowUntil || w.loop != w.loops {
		return backgroundCopier{w.Worker}.Copy(c)
	}
	if !dog.running {
		dog.running = true
		go w.watchCopies()
	}
	dog.copies.Add(1)
	dog.copying = true
	w.unlock()
	c.Batch.Run()
	w.mu.Lock()
	if w.loop == w.loops {
		dog.copying = false
	} else {
		noteTime(c.Client, start, now())
	}
	return true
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
	case !dog.copying:
		dog.running = false
	case overdue || !runnable(dog.thread):
		dog.copying = false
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

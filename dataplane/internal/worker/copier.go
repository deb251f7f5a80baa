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
// Handing each to another thread would cost more than the copy. So a worker's thread makes
// them itself, without the engine. If one takes long, a watchdog starts a new thread in its
// place, and for a while that client's copies go to the background from the start.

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

// watchdog is what a thread shares with the goroutine that watches its copies.
type watchdog struct {
	copies   atomic.Uint64 // odd during a copy; whichever of the two makes it even has the thread's workers
	threadID atomic.Int64
	running  atomic.Bool
}

// Copy lets go of the engine meanwhile. A thread that has been replaced may still be in its step,
// but the watchdog no longer covers it.
func (th *thread) Copy(c *engine.Copy) bool {
	w, start, dog := th.stepping, Now(), &th.watchdog
	if start < c.Client.SlowUntil || th.replaced {
		return backgroundCopier{w}.Copy(c)
	}
	if id := int64(th.os.ID); dog.threadID.Load() != id {
		dog.threadID.Store(id)
	}
	number := dog.copies.Add(1)
	if !dog.running.Load() && !dog.running.Swap(true) {
		go th.watchCopies()
	}
	w.unlock()
	c.Batch.Run()
	th.replaced = !dog.copies.CompareAndSwap(number, number+1)
	end := Now()
	w.mu.Lock()
	th.copied += end - start
	if th.replaced {
		noteTime(c.Client, start, end)
	}
	return true
}

func noteTime(c *engine.Client, start, end engine.Time) {
	if took := end - start; took > watchdogTick {
		c.SlowUntil = max(c.SlowUntil, end+min(slowFactor*took, maxSlowTime))
	}
}

// watchCopies runs for as long as the thread makes copies.
func (th *thread) watchCopies() {
	dog := &th.watchdog
	for last, ticks := uint64(0), 0; ; ticks++ {
		time.Sleep(watchdogTick)
		switch number := dog.copies.Load(); {
		case number != last:
			last, ticks = number, 0
		case number%2 == 0:
			dog.running.Store(false)
			if dog.copies.Load() == number || dog.running.Swap(true) { // a copy may have begun, and counted on this goroutine
				return
			}
		case (ticks > runnableTicks || !runnable(dog.threadID.Load())) && dog.copies.CompareAndSwap(number, number+1):
			go (&thread{pool: th.pool, first: th.first, core: th.core, workers: th.workers}).run()
			return
		}
	}
}

func runnable(threadID int64) bool {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/self/task/%d/stat", threadID)) // without it, the thread counts as asleep
	return bytes.Contains(stat, []byte(") R "))
}

// backgroundCopier gives each copy a goroutine.
type backgroundCopier struct{ *Worker }

func (w backgroundCopier) Copy(c *engine.Copy) bool {
	go func() {
		start := Now()
		c.Batch.Run()
		end := Now()
		w.Submit(engine.Request{Run: func(control engine.Control) {
			noteTime(c.Client, start, end)
			control.Copied(c)
		}})
	}()
	return false
}

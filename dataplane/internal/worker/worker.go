// Package worker runs engines: it is the goroutines, the clock, the sleeping and the copying.
//
// A Worker is an engine and its lock. A Pool has the threads that step workers. On a real interface each worker
// has a pool, and so a thread, of its own. All the workers on a switch in memory share one pool.
//
// An engine belongs to whoever holds Worker.mu, and nobody blocks while holding it. A thread lets go
// between steps, and so to sleep and to yield, and for each copy (copier.go). While it is free, others may take it:
//
//   - whoever submits a request, to run the requests, which spares both a wake-up;
//   - an embedded node's program, to run a step (drive.go);
//   - the thread that the watchdog has started in place of one whose copy blocks.
package worker

import (
	"cmp"
	"sync"
	"sync/atomic"
	"time"

	"github.com/roced/roced/dataplane/internal/engine"
	"github.com/roced/roced/dataplane/internal/idle"
	"github.com/roced/roced/dataplane/internal/port"
)

// Config describes a worker.
type Config struct {
	Engine engine.Config // without Receivers, Wake and Serve
	Queues []port.Queue
	Pool   *Pool       // nil for one of its own, which a worker with Queues needs
	Idle   idle.Config // of the pool's threads, if this is its first worker
}

// Worker is an engine and its lock. Its methods are safe from any goroutine.
type Worker struct {
	pool    *Pool
	place   atomic.Int32
	stopped chan struct{}
	load    engine.Time // how long its steps have had work since the last review; its thread's

	mu       sync.Mutex
	engine   *engine.Engine
	stopping bool
}

// The places of a worker.
const (
	resting  = iota // no thread steps it, since it waits only for an eventfd or for wake
	onFirst         // the pool's first thread has it, or is about to take it
	onHelper        // another thread has it, and those never sleep
	stopped
)

var started = time.Now()

// Now reads the clock that the engines are given. It is never 0, which the engine takes for no time at all.
func Now() engine.Time { return time.Since(started) + time.Second }

// New makes a worker, which is to be started, stopped and closed.
func New(cfg Config) (*Worker, error) {
	w := &Worker{pool: cmp.Or(cfg.Pool, new(Pool)), stopped: make(chan struct{})}
	for _, q := range cfg.Queues {
		cfg.Engine.Receivers = append(cfg.Engine.Receivers, q)
	}
	cfg.Engine.Wake, cfg.Engine.Serve = w.wake, w.serveRequests
	w.engine = engine.New(cfg.Engine)
	if err := w.pool.join(w, cfg.Idle); err != nil {
		return nil, err
	}
	w.pool.addQueues(cfg.Queues)
	return w, nil
}

// Start has the worker stepped. Call it when the link has all its workers.
func (w *Worker) Start() { w.wake() }

// Stop returns when no step will begin any more. Requests still run afterwards, on their callers' goroutines.
func (w *Worker) Stop() {
	w.Do(engine.Request{Run: func(engine.Control) { w.stopping = true }})
	w.wake()
	w.Release()
	<-w.stopped
}

// Close leaves the pool, once no worker of the link runs.
func (w *Worker) Close() { w.pool.leave(w) }

// wake sees to it that a step follows.
func (w *Worker) wake() {
	switch w.place.Load() {
	case resting:
		if w.place.CompareAndSwap(resting, onFirst) {
			w.pool.hand(w)
		}
	case onFirst:
		w.pool.wake()
	}
}

// unlock gives the engine up. Whoever submitted a request meanwhile could not take it, and counts on this.
func (w *Worker) unlock() {
	w.mu.Unlock()
	w.serveRequests()
}

// serveRequests runs the requests, unless another owner will.
func (w *Worker) serveRequests() {
	for w.engine.HasRequests() && w.mu.TryLock() {
		t := Now()
		w.engine.ServeRequests(t)
		due := w.engine.Deadline()
		wakes := due <= t || due != engine.Never && w.place.Load() == resting
		if !wakes && w.pool.asleep.Load() {
			w.pool.arm(due, t)
		}
		w.mu.Unlock()
		if wakes {
			w.wake()
		}
	}
}

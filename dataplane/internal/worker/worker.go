// Package worker runs an engine: it is the goroutine, the clock, the sleeping and the copying.
//
// The engine belongs to whoever holds Worker.mu, and nobody blocks while holding it. The worker's
// goroutine lets go between steps, and so to sleep, to yield, and for each copy (copier.go).
// While it is free, others may take it:
//
//   - whoever submits a request, to run the requests, which spares both a wake-up;
//   - an embedded node's program, to run a step (drive.go);
//   - the watchdog, to start a new goroutine in place of one whose copy blocks.
package worker

import (
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/dataplane/internal/engine"
	"github.com/roced/roced/dataplane/internal/idle"
	"github.com/roced/roced/dataplane/internal/port"
	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/abi"
)

// Config describes a worker.
type Config struct {
	Engine engine.Config // without Receivers, Wake and Serve
	Queues []port.Queue
	Idle   idle.Config
}

// Worker is an engine and what runs it. Its methods are safe from any goroutine.
type Worker struct {
	idle     idle.Config
	waiter   waiter
	asleep   atomic.Bool
	driven   atomic.Bool // Drive was called since the goroutine last looked
	released chan struct{}
	stopped  chan struct{}

	mu       sync.Mutex
	engine   *engine.Engine
	clients  map[int32]*engine.Client // by eventfd
	polledAt engine.Time
	waiting  bool // the goroutine is in waiter.wait, and nobody else may take its events
	stopping bool
	loops    int // how many goroutines have been started; the latest is the worker's
	watchdog watchdog
}

var started = time.Now()

// now is never 0, which the engine takes for no time at all.
func now() engine.Time { return time.Since(started) + time.Second }

// New makes a worker, which is to be started and closed.
func New(cfg Config) (*Worker, error) {
	w := &Worker{idle: cfg.Idle, released: make(chan struct{}, 1), stopped: make(chan struct{}), clients: map[int32]*engine.Client{}}
	if err := w.waiter.open(); err != nil {
		w.waiter.close()
		return nil, err
	}
	for _, q := range cfg.Queues {
		cfg.Engine.Receivers = append(cfg.Engine.Receivers, q)
		w.waiter.addQueue(q.FD())
	}
	cfg.Engine.Wake, cfg.Engine.Serve = w.wake, w.serveRequests
	w.engine = engine.New(cfg.Engine)
	return w, nil
}

// Start starts the goroutine.
func (w *Worker) Start() {
	w.mu.Lock()
	defer w.unlock()
	w.startLoop()
}

// startLoop is called with mu held. An earlier goroutine ends when it next looks.
func (w *Worker) startLoop() {
	w.loops++
	go w.loop(w.loops)
}

// Stop ends a goroutine that was started. Requests still run afterwards, on their callers' goroutines.
func (w *Worker) Stop() {
	w.Do(engine.Request{Run: func(engine.Control) { w.stopping = true }})
	w.wake()
	w.Release()
	<-w.stopped
}

// Close frees the descriptors, once no worker of the link runs.
func (w *Worker) Close() { w.waiter.close() }

func (w *Worker) loop(number int) {
	var (
		policy idle.Policy
		copier engine.Copier = inlineCopier{w, number}
		lost   engine.Time   // in the last yield
	)
	thread, yields := idle.Lock(w.idle, now()), true
	w.mu.Lock()
	for !w.stopping && w.loops == number {
		w.watchdog.thread = thread.ID
		busy := w.engine.Step(w.beginStep(), copier)
		if w.loops != number {
			break
		}
		t := now()
		if !busy {
			lost = 0 // it has kept no work waiting
		}
		lost = max(lost, w.engine.MeetThreads(thread.Core(t), yields))
		next := policy.Next(idle.Step{Busy: busy, More: busy && w.engine.Deadline() <= t, LinkFull: w.engine.LinkFull(), Lost: lost}, t)
		if next == idle.Yield {
			w.engine.Count(transport.Yields)
		} else if yields && !policy.Yields(t) {
			w.engine.Count(transport.YieldBackoffs)
		}
		yields, lost = policy.Yields(t), 0
		w.unlock()
		thread.Prepare(yields, t)
		switch {
		case w.driven.Load():
			w.standBy()
		case next == idle.Sleep:
			w.sleep()
		case next == idle.Yield:
			thread.Yield()
			if took := now() - t; took > abi.LongYieldNS {
				lost = took
			}
		}
		w.mu.Lock()
	}
	if w.loops == number {
		close(w.stopped)
	}
	w.unlock()
	w.wake() // one that was replaced has just ended a copy
}

// pollEvery is how often a worker that does not sleep looks for the eventfds of clients that it does not watch.
const pollEvery = 100 * time.Microsecond

// beginStep returns the time.
func (w *Worker) beginStep() engine.Time {
	t := now()
	if t-w.polledAt > pollEvery && !w.waiting && w.engine.HasUnwatched() {
		w.watch(w.waiter.poll(), t)
	}
	return t
}

func (w *Worker) watch(events []unix.EpollEvent, t engine.Time) {
	w.polledAt = t
	for _, event := range events {
		if c := w.clients[event.Fd]; c != nil {
			w.engine.Watch(c, t)
		}
	}
}

// sleep announces itself and then looks once more, so that no wake-up is lost.
func (w *Worker) sleep() {
	w.mu.Lock()
	w.asleep.Store(true)
	if w.engine.Sleep() && !w.stopping {
		w.waiter.arm(w.engine.Deadline(), now())
		w.waiting = true
		queues := w.waiter.asleep
		w.unlock()
		events := w.waiter.wait(queues)
		w.mu.Lock()
		w.waiting = false
		w.watch(events, now())
	}
	w.asleep.Store(false)
	w.engine.Wake()
	w.unlock()
}

func (w *Worker) wake() {
	if w.asleep.Load() && w.asleep.Swap(false) {
		w.waiter.wake()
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
		t := now()
		w.engine.ServeRequests(t)
		due := w.engine.Deadline()
		if due > t && w.asleep.Load() {
			w.waiter.arm(due, t)
		}
		w.mu.Unlock()
		if due <= t {
			w.wake()
		}
	}
}

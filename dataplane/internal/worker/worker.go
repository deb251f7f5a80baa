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
	"github.com/roced/roced/internal/abi"
)

// Config describes a worker.
type Config struct {
	Engine  engine.Config // without Receivers, Wake and Serve
	Queues  []port.Queue
	Idle    idle.Config
	Errands Errands
}

// Errands are what steps leave for the control plane. A worker runs them itself, as it does a copy,
// because waking another thread would cost more than most of them.
type Errands interface {
	Pending() bool
	// RunSome runs a few, and delegates the rest. It may block.
	RunSome()
	// Delegate has them run on another goroutine.
	Delegate()
}

// Worker is an engine and what runs it. Its methods are safe from any goroutine.
type Worker struct {
	idle     idle.Config
	errands  Errands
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
	w := &Worker{idle: cfg.Idle, errands: cfg.Errands, released: make(chan struct{}, 1), stopped: make(chan struct{}), clients: map[int32]*engine.Client{}}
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
	policy := idle.New(w.idle, now)
	defer policy.Close()
	w.mu.Lock()
	for !w.stopping && w.loops == number {
		w.watchdog.thread = policy.Thread()
		w.engine.SetYields(policy.Yields())
		start := w.beginStep()
		busy := w.engine.Step(start, inlineCopier{w})
		if w.loops != number || busy && w.errands.Pending() && !w.runWatched(w.errands.RunSome) {
			break
		}
		report := idle.Report{
			Busy: busy, Quanta: w.engine.Quanta(), LinkFull: w.engine.LinkFull(), Clients: len(w.clients),
			News: w.engine.HasNews(), Completed: w.engine.HasCompleted(), Given: w.engine.TurnGiven(),
			Crowded: w.engine.Crowded(), Requests: w.engine.Served(),
		}
		if policy.Choose(report, start) {
			w.endTurns(policy)
		} else {
			w.unlock()
		}
		if w.driven.Load() {
			w.standBy()
		} else if policy.Act(report) {
			w.sleep(policy)
		}
		w.mu.Lock()
	}
	if w.loops == number {
		close(w.stopped)
	}
	w.unlock()
	w.wake() // one that was replaced has just ended a copy
	w.errands.Delegate()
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
func (w *Worker) sleep(policy *idle.Policy) {
	w.mu.Lock()
	w.asleep.Store(true)
	if w.engine.Sleep() && !w.stopping {
		w.waiter.arm(w.engine.Deadline(), now())
		w.waiting = true
		queues := w.waiter.asleep
		w.endTurns(policy)
		events := w.waiter.wait(queues)
		w.mu.Lock()
		w.waiting = false
		w.watch(events, now())
	}
	w.asleep.Store(false)
	w.engine.Wake()
	w.unlock()
}

// endTurns gives the engine up, and wakes the threads that have given the worker their core.
func (w *Worker) endTurns(policy *idle.Policy) {
	var few [8]*atomic.Uint32
	futexes, shared := w.engine.EndTurns(policy.Core(), few[:0])
	w.unlock()
	if shared {
		policy.NoteSharedTurn()
	}
	for _, futex := range futexes {
		abi.WakeFutex(futex)
	}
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

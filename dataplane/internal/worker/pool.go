package worker

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/dataplane/internal/engine"
	"github.com/roced/roced/dataplane/internal/idle"
	"github.com/roced/roced/dataplane/internal/port"
)

// Cores is how many the process can keep busy. GOMAXPROCS, before anybody has changed it, knows a container's quota.
var Cores = min(runtime.NumCPU(), runtime.GOMAXPROCS(0))

// Pool is the threads of some workers. Its zero value is ready for use, and it runs for as long as it has workers.
//
// The first thread steps each worker that has something to do, and is the only one that sleeps.
// Under heavy load it gives some workers to helper threads, which give them back when the load is over (balance.go).
type Pool struct {
	Cores int // that its threads share with the programs; with 0 it has one thread

	life    sync.Mutex // orders join and leave
	workers atomic.Pointer[[]*Worker]
	idle    idle.Config
	closing atomic.Bool
	closed  chan struct{}

	helpers   atomic.Int32
	asleep    atomic.Bool // the first thread is, or is about to be
	anyHanded atomic.Bool
	driven    atomic.Bool // Drive was called since the first thread last looked
	released  chan struct{}

	mu      sync.Mutex // taken after a worker's
	waiter  waiter
	taken   unix.CPUSet      // the cores that threads are pinned to
	handed  []*Worker        // for the first thread to take
	clients map[int32]Client // by eventfd
}

func (p *Pool) members() []*Worker {
	if list := p.workers.Load(); list != nil {
		return *list
	}
	return nil
}

func (p *Pool) join(w *Worker, cfg idle.Config) error {
	p.life.Lock()
	defer p.life.Unlock()
	if len(p.members()) == 0 {
		p.waiter = waiter{}
		if err := p.waiter.open(); err != nil {
			p.waiter.close()
			return err
		}
		p.idle, p.clients, p.closed, p.released = cfg, map[int32]Client{}, make(chan struct{}), make(chan struct{}, 1)
		p.closing.Store(false)
		go (&thread{pool: p, first: true, core: cfg.CPU}).run()
	}
	p.workers.Store(new(append(slices.Clone(p.members()), w)))
	return nil
}

func (p *Pool) leave(w *Worker) {
	p.life.Lock()
	defer p.life.Unlock()
	p.workers.Store(new(slices.DeleteFunc(slices.Clone(p.members()), func(other *Worker) bool { return other == w })))
	if len(p.members()) == 0 {
		p.closing.Store(true)
		p.wake()
		w.Release()
		<-p.closed
		p.waiter.close()
	}
}

func (p *Pool) addQueues(queues []port.Queue) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, q := range queues {
		p.waiter.addQueue(q.FD())
	}
}

// hand gives the first thread workers whose place says so already.
func (p *Pool) hand(workers ...*Worker) {
	p.mu.Lock()
	p.handed = append(p.handed, workers...)
	p.anyHanded.Store(true)
	p.mu.Unlock()
	p.wake()
}

// takeHanded appends them.
func (p *Pool) takeHanded(workers []*Worker) []*Worker {
	if !p.anyHanded.Load() {
		return workers
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	workers, p.handed = append(workers, p.handed...), p.handed[:0]
	p.anyHanded.Store(false)
	return workers
}

func (p *Pool) wake() {
	if p.asleep.Load() && p.asleep.Swap(false) {
		p.waiter.wake()
	}
}

// arm makes sure that the first thread is awake by a deadline.
func (p *Pool) arm(deadline, t engine.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.waiter.arm(deadline, t)
}

// watch has the bells polled of the clients that have written their eventfds.
func (p *Pool) watch(events []unix.EpollEvent, t engine.Time) {
	for _, event := range events {
		p.mu.Lock()
		c, isClient := p.clients[event.Fd]
		p.mu.Unlock()
		if w := c.Worker; isClient {
			w.mu.Lock()
			w.engine.Watch(c.Client, t)
			w.unlock()
			w.wake()
		}
	}
}

// sleep is for the first thread, which has these workers. It announces itself and then looks once more, so that no wake-up is lost.
func (p *Pool) sleep(workers []*Worker) {
	p.asleep.Store(true)
	sleeps, deadline := true, engine.Never
	for _, w := range workers {
		w.mu.Lock()
		sleeps = sleeps && !w.stopping && w.engine.Sleep()
		deadline = min(deadline, w.engine.Deadline())
		w.unlock()
	}
	var events []unix.EpollEvent
	if sleeps && !p.anyHanded.Load() && !p.closing.Load() {
		p.mu.Lock()
		p.waiter.arm(deadline, Now())
		queues := p.waiter.asleep
		p.mu.Unlock()
		events = p.waiter.wait(queues)
	}
	p.asleep.Store(false)
	p.watch(events, Now())
	for _, w := range workers {
		w.mu.Lock()
		w.engine.Wake()
		w.unlock()
	}
}

package dataplane

import (
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/roced/roced/dataplane/internal/port"
	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/wire"
)

// A worker repeats one step, which runs to completion:
//
//	requests -> receive (receive.go) -> doorbells (member.go) -> timers -> transmit (transmit.go) -> flush
//
// Whoever holds mu is the worker, and alone touches its QPs. That is its
// goroutine, except while that sleeps: then the control plane runs its own
// requests, and the caller of Drive runs steps. Nothing else in a step takes
// a lock per packet, and nothing allocates.
type worker struct {
	dev   *Device
	index int
	load  atomic.Int64 // its QPs

	requestsMu sync.Mutex
	requests   []func()
	backlog    atomic.Int64 // len(requests)
	inbox      inbox        // datagrams from other workers, and from this link to itself
	asleep     atomic.Bool
	waiter     waiter
	driven     atomic.Bool // Drive was called since the goroutine last looked
	released   chan struct{}
	stopped    chan struct{}
	guard      guard

	mu       sync.Mutex
	inLoop   bool // the goroutine holds mu
	stopping bool
	turn     *transport.Turn
	counters transport.Counters
	spin     spinPolicy
	handled  uint64 // packets of QPs, as of the last sleep
	mads     uint64 // packets of QP 1

	receivers  []port.Receiver
	batch      []port.Datagram
	delivered  int // of batch
	unsettled  *QP
	packet     wire.Packet
	inMessage  int // bytes received since a message last ended
	nextLook   transport.Time
	madsPaidAt transport.Time

	members   map[int32]*member // by eventfd
	watched   []*member         // those whose doorbells are polled
	rung      []uint16
	polledAt  transport.Time
	bellsDue  transport.Time // when a sleep must end, for the doorbells that will not end it
	resumed   queue[*member]
	ready     queue[*QP]
	timers    timers
	peers     map[netip.Addr]*peer
	out       output
	sendStats port.SendStats
	flushed   bool
	quantum   int // packets in one QP's turn
	window    int // packets that one QP may have in flight
}

func newWorker(d *Device, index int) (*worker, error) {
	w := &worker{
		dev: d, index: index, released: make(chan struct{}, 1), stopped: make(chan struct{}),
		members: map[int32]*member{}, peers: map[netip.Addr]*peer{}, flushed: true, bellsDue: transport.Never,
		quantum: frameQuantum, window: min(frameWindow, d.info.Backlog/4),
	}
	if d.info.Trains {
		w.quantum, w.window = trainQuantum, min(trainWindow, d.info.Backlog/2)
	}
	w.turn = w.newTurn()
	if err := w.waiter.open(); err != nil {
		return w, err
	}
	w.spin.limit = spinLimit(&w.waiter)
	w.receivers = []port.Receiver{&w.inbox}
	for i, r := range d.port.Receivers() {
		if i%d.cfg.Workers != index {
			continue
		}
		w.receivers = append(w.receivers, r)
		w.waiter.addQueue(r.FD())
	}
	var err error
	w.out = output{worker: w, loopback: port.NewLoopback(w.loopBack)}
	w.out.link, err = d.port.NewSender(index, &w.sendStats)
	return w, err
}

func (w *worker) newTurn() *transport.Turn {
	return &transport.Turn{Out: &w.out, Counters: &w.counters}
}

func (w *worker) start() {
	w.mu.Lock()
	go w.loop()
}

// stop leaves the worker to run later requests, which then find nothing to do, on their callers' goroutines.
func (w *worker) stop() {
	w.do(func() { w.stopping = true })
	w.wake()
	w.release()
	<-w.stopped
}

// loop is called with mu held.
func (w *worker) loop() {
	seat := takeSeat(w)
	defer seat.close()
	for w.inLoop = true; !w.stopping; {
		busy := w.step()
		seat.tend(w.turn.Now)
		switch {
		case w.driven.Load():
			w.standBy()
		case busy:
			w.spin.worked()
		case !w.stopping && !w.spin.keepsSpinning(w.turn.Now):
			w.sleep()
		}
	}
	w.inLoop = false
	w.flush()
	w.serveRequests()
	close(w.stopped)
}

func (w *worker) yield() {
	w.inLoop = false
	w.mu.Unlock()
}

func (w *worker) resume() {
	w.mu.Lock()
	w.inLoop = true
}

// step reports whether there was anything to do.
func (w *worker) step() bool {
	w.turn.Now = w.dev.now()
	w.deliverBatch() // what a takeover cut short
	w.runRequests()
	received := w.receive()
	return w.transmit() || received
}

// drive sends before it receives. So a program sees what arrived at once, and
// its reply leaves ahead of the ACK.
func (w *worker) drive() {
	if !w.driven.Load() {
		w.driven.Store(true)
	}
	if !w.mu.TryLock() {
		return
	}
	if !w.stopping {
		w.turn.Now = w.dev.now()
		w.runRequests()
		w.transmit()
		w.receive()
	}
	w.mu.Unlock()
	w.wake() // so that the goroutine stands by, and does what is left if no call follows
}

// standByCheck is how soon the goroutine notices that the calls of Drive have stopped.
const standByCheck = time.Millisecond

func (w *worker) standBy() {
	w.yield()
	defer w.resume()
	tick := time.NewTicker(standByCheck)
	defer tick.Stop()
	for w.driven.Swap(false) {
		select {
		case <-tick.C:
		case <-w.released:
			return
		}
	}
}

func (w *worker) release() {
	w.driven.Store(false)
	select {
	case w.released <- struct{}{}:
	default:
	}
}

// post has f run by whoever is the worker, in order.
func (w *worker) post(f func()) {
	w.requestsMu.Lock()
	w.requests = append(w.requests, f)
	w.backlog.Add(1)
	w.requestsMu.Unlock()
	if w.mu.TryLock() {
		w.serveRequests()
	} else {
		w.wake()
	}
}

// serveRequests stands in for the goroutine, which spares both a wake-up. It releases mu.
func (w *worker) serveRequests() {
	for {
		w.turn.Now = w.dev.now()
		w.runRequests()
		stopped := w.stopping
		if !stopped {
			w.flush()
			w.waiter.arm(min(w.timers.next(), w.bellsDue), w.turn.Now)
		}
		more := w.ready.len() > 0 || w.resumed.len() > 0 || !w.flushed
		w.mu.Unlock()
		if more && !stopped {
			w.wake()
		}
		// A request that came meanwhile could not take the lock, and after a stop nobody else will run it.
		if w.backlog.Load() == 0 || !w.mu.TryLock() {
			return
		}
	}
}

// do is post, and waits until f has run.
func (w *worker) do(f func()) {
	if w.mu.TryLock() {
		w.turn.Now = w.dev.now()
		w.runRequests()
		f()
		w.serveRequests()
		return
	}
	done := make(chan struct{})
	w.post(func() {
		f()
		close(done)
	})
	<-done
}

func (w *worker) runRequests() {
	if w.backlog.Load() == 0 {
		return
	}
	w.requestsMu.Lock()
	requests := w.requests
	w.requests = nil
	w.backlog.Store(0)
	w.requestsMu.Unlock()
	for _, f := range requests {
		f()
	}
}

func (w *worker) wake() {
	if w.asleep.Load() && w.asleep.Swap(false) {
		w.waiter.wake()
	}
}

// sleep announces itself and then looks once more, so that no wake-up is lost.
func (w *worker) sleep() {
	w.asleep.Store(true)
	if w.bellsSleep() && w.backlog.Load() == 0 && w.inbox.empty() {
		w.counters[transport.Sleeps]++
		w.waiter.arm(min(w.timers.next(), w.followUp(), w.bellsDue), w.turn.Now)
		w.yield()
		events := w.waiter.wait()
		w.resume()
		w.watch(events)
	}
	w.asleep.Store(false)
	w.bellsWake()
}

// followUp is when to wake once more after a few packets. Where two workers
// share a core with a program that spins, the kernel now and then runs the
// program although a worker is waiting, and thinks again only at its next tick,
// milliseconds later, or at a wake-up. This is that wake-up.
func (w *worker) followUp() transport.Time {
	const few = 8
	before := w.handled
	w.handled = w.counters[transport.SentPackets] + w.counters[transport.ReceivedPackets] - w.mads
	if n := w.handled - before; n == 0 || n > few || w.spin.score > 0 {
		return transport.Never
	}
	return w.turn.Now + 2*w.spin.limit
}

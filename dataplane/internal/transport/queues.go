package transport

import (
	"sync"

	"github.com/roced/roced/dataplane/internal/fifo"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
)

// CQ is the engine's end of a completion queue. Workers share it.
type CQ struct {
	arm          *abi.Arm
	waiters      *abi.Waiters
	onCompletion func()
	onEvent      func(rdma.EventType)
	stamp        func() abi.Stamp // nil unless completions carry the time
	inline       bool             // its entries have room for an abi.InlineReceive
	mayOverrun   bool

	mu          sync.Mutex
	ring        abi.Ring
	head        uint32
	overflowed  bool
	quietEvents uint64
	moderation  moderation
	troubles    cqTroubles
	traced      fifo.Queue[tracedWC] // whose polls are yet to be timed
}

// NewCQ serves an empty ring.
func NewCQ(ring abi.Ring, arm *abi.Arm, waiters *abi.Waiters, onCompletion func(), onEvent func(rdma.EventType)) *CQ {
	return &CQ{ring: ring, arm: arm, waiters: waiters, inline: len(ring.Slot(0)) >= abi.CompletionBytes, onCompletion: onCompletion, onEvent: onEvent}
}

// StampCompletions has each completion carry a reading of a clock. Call it before any QP uses the CQ.
func (cq *CQ) StampCompletions(now func() abi.Stamp) { cq.stamp = now }

// IgnoreOverruns has the CQ drop the completions that do not fit, so no message may travel with one. Call it before any QP uses the CQ.
func (cq *CQ) IgnoreOverruns() { cq.mayOverrun, cq.inline = true, false }

// push publishes completions with one store, and reports false if the CQ has overflowed. Just before, it calls release to free
// the slots of their requests: a program that sees a completion may post again, and one whose daemon is killed
// flushes only the requests that still have a slot.
func (cq *CQ) push(t *Turn, wcs []rdma.WC, inline []abi.InlineReceive, solicited bool, release func(ticket uint32)) bool {
	cq.mu.Lock()
	consumer := cq.ring.Consumer()
	cq.notePush(t.Now, consumer, wcs)
	if cq.traced.Len() > 0 {
		cq.tracePolls(consumer)
	}
	n := min(len(wcs), cq.ring.Cap()-cq.ring.Distance(consumer, cq.head))
	for i := range n {
		slot := cq.ring.Slot(cq.head + uint32(i))
		*slot.WC() = wcs[i]
		if wcs[i].Flags&abi.WCInline != 0 {
			*slot.InlineReceive(), inline = inline[0], inline[1:]
		}
		solicited = solicited || wcs[i].Status != rdma.WCSuccess
	}
	if cq.stamp != nil {
		now := cq.stamp()
		for i := range uint32(n) {
			*cq.ring.Slot(cq.head + i).Stamp() = now
		}
	}
	if len(t.traced) > 0 {
		cq.tracePush(t, n)
	}
	cq.head += uint32(n)
	t.notifications.addNews(cq.waiters)
	release(cq.ring.Announce(cq.head))
	cq.ring.SetProducer(cq.head)
	if inline != nil {
		cq.waiters.NoteInlineReceives()
	}
	overflows := n < len(wcs) && !cq.mayOverrun
	firstOverflow := overflows && !cq.overflowed
	cq.overflowed = cq.overflowed || overflows
	loud := !cq.holdsEvent(t, n, solicited) && cq.fire(t, solicited)
	cq.mu.Unlock()

	if loud {
		cq.onCompletion()
	}
	if firstOverflow {
		cq.onEvent(rdma.EventCQError)
	}
	return !overflows
}

// fire raises the event that the CQ is armed for, and reports whether the caller is to write it to the channel. It needs the lock.
func (cq *CQ) fire(t *Turn, solicited bool) (loud bool) {
	event := cq.arm.Fire(solicited)
	if event == abi.QuietEvent {
		cq.quietEvents++
		t.Counters[QuietEvents]++
		t.notifications.fresh = append(t.notifications.fresh, quietEvent{cq, cq.quietEvents, t.Now + quietPatience})
	}
	return event == abi.LoudEvent
}

func (cq *CQ) capacity() int {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	return cq.ring.Cap()
}

// Resize moves the unread completions to a new ring, unless there are more than depth.
func (cq *CQ) Resize(ring abi.Ring, depth int) error {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	tail := cq.ring.Consumer()
	n := cq.ring.Distance(tail, cq.head)
	if n > depth {
		return invalid("the CQ holds %d completions, more than the %d asked for", n, depth)
	}
	moveEntries(&ring, &cq.ring, tail, n)
	cq.ring, cq.head = ring, uint32(n)
	cq.traced.Clear()
	return nil
}

func moveEntries(to, from *abi.Ring, tail uint32, n int) {
	for i := range uint32(n) {
		copy(to.Slot(i), from.Slot(tail+i))
	}
	to.SetProducer(uint32(n))
}

// RecvQueue is the engine's end of a receive queue, or of an SRQ, which workers share.
//
// Its ring holds the ID of every receive that is not complete, so that the client can flush them if the daemon dies.
type RecvQueue struct {
	pd      uint32
	maxSGE  int
	shared  bool
	onEvent func(rdma.EventType)

	mu    sync.Mutex // held only if shared
	ring  abi.Ring
	open  uint32 // from here to tail lie the receives that are taken and not complete, in any order
	tail  uint32
	ready int // entries known to be there, which spares a look at the client's cache line
	limit int
}

// NewRecvQueue serves the empty ring of one QP.
func NewRecvQueue(ring abi.Ring, pd uint32, maxSGE int) *RecvQueue {
	return &RecvQueue{ring: ring, pd: pd, maxSGE: maxSGE}
}

// NewSRQ serves the empty ring of a shared receive queue.
func NewSRQ(ring abi.Ring, pd uint32, maxSGE int, onEvent func(rdma.EventType)) *RecvQueue {
	return &RecvQueue{ring: ring, pd: pd, maxSGE: maxSGE, shared: true, onEvent: onEvent}
}

func (rq *RecvQueue) lock() {
	if rq.shared {
		rq.mu.Lock()
	}
}

func (rq *RecvQueue) unlock() {
	if rq.shared {
		rq.mu.Unlock()
	}
}

// recvWQE is the private copy of the receive that a message is filling.
type recvWQE struct {
	taken     bool // from the ring, and not yet complete
	malformed bool
	slot      uint32
	id        uint64
	sges      []rdma.SGE
	room      int
	flags     rdma.WCFlags // to add to its completion
}

// take copies the oldest receive out of the ring, and reports whether there was one.
// One that is well-formed and holds fewer than least bytes is copied, but not taken.
func (rq *RecvQueue) take(w *recvWQE, least int) bool {
	rq.lock()
	defer rq.unlock()
	if rq.ready == 0 || rq.limit > 0 {
		rq.ready = rq.ring.Distance(rq.tail, rq.ring.Producer())
		if rq.ready == 0 {
			return false
		}
	}
	slot := rq.ring.Slot(rq.tail)
	count := int(slot.Recv().NumSGE)
	w.id, w.malformed, w.sges, w.room, w.flags = slot.Recv().ID, count > rq.maxSGE, w.sges[:0], 0, 0
	if !w.malformed {
		w.sges = append(w.sges, slot.RecvSGEs()[:count]...)
	}
	for _, sge := range w.sges {
		w.room += int(sge.Length)
	}
	w.taken = w.room >= least || w.malformed
	w.slot = rq.tail
	if !w.taken {
		return true
	}
	rq.tail++
	rq.ready--
	if rq.ready < rq.limit {
		rq.limit = 0
		rq.onEvent(rdma.EventSRQLimit)
	}
	return true
}

// release gives a slot back to the client for each receive that has completed.
func (rq *RecvQueue) release(completed []rdma.WC, ticket uint32) {
	rq.lock()
	defer rq.unlock()
	for i := range completed {
		if rq.shared {
			rq.moveTo(rq.open, completed[i].ID) // its QPs complete them in any order
		}
		rq.open++
	}
	rq.ring.Release(rq.open, ticket)
}

// moveTo exchanges the ID of a receive that is taken with that in another one's slot.
func (rq *RecvQueue) moveTo(index uint32, id uint64) {
	to := rq.ring.Slot(index).Recv()
	for i := range uint32(rq.ring.Distance(rq.open, rq.tail)) {
		if from := rq.ring.Slot(rq.open + i).Recv(); from.ID == id {
			from.ID, to.ID = to.ID, id
			return
		}
	}
}

// putBack makes a receive that was taken the next one again.
func (rq *RecvQueue) putBack(w *recvWQE) {
	rq.lock()
	defer rq.unlock()
	rq.moveTo(rq.tail-1, w.id)
	rq.tail--
	rq.ready++
	slot := rq.ring.Slot(rq.tail)
	slot.Recv().NumSGE = uint32(copy(slot.RecvSGEs(), w.sges))
	w.taken = false
}

func (rq *RecvQueue) discard() {
	rq.tail, rq.ready = rq.ring.Producer(), 0
	rq.open = rq.tail
	rq.ring.SetFlushing(false)
	rq.ring.SetConsumer(rq.open)
}

// Len is the number of receives posted and not yet taken.
func (rq *RecvQueue) Len() int {
	rq.lock()
	defer rq.unlock()
	return rq.ring.Distance(rq.tail, rq.ring.Producer())
}

// Limit returns an SRQ's limit, which is 0 once its event has fired.
func (rq *RecvQueue) Limit() int {
	rq.lock()
	defer rq.unlock()
	return rq.limit
}

// SetLimit asks for an event when fewer than limit receives are left in an SRQ.
func (rq *RecvQueue) SetLimit(limit int) {
	rq.lock()
	defer rq.unlock()
	rq.limit = limit
}

// Resize moves an SRQ's receives to a new ring, unless there are more than depth.
func (rq *RecvQueue) Resize(ring abi.Ring, depth int) error {
	rq.lock()
	defer rq.unlock()
	taken := rq.ring.Distance(rq.open, rq.tail)
	n := taken + rq.ring.Distance(rq.tail, rq.ring.Producer())
	if n > depth {
		return invalid("the SRQ holds %d receives, more than the %d asked for", n, depth)
	}
	moveEntries(&ring, &rq.ring, rq.open, n)
	rq.ring, rq.open, rq.tail, rq.ready = ring, 0, uint32(taken), n-taken
	return nil
}

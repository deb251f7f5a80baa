package engine

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/roced/roced/dataplane/internal/transport"
)

// doorbells knows the clients whose bells are polled. Any other writes its eventfd when it rings.
type doorbells struct {
	watched   []*Client
	unwatched int
	yields    bool
	rung      []uint16
	lookAt    Time // when the bells that Sleep has left unheard are due; else 0
}

// watchTime is how long a client without traffic is still polled.
const watchTime = 20 * time.Millisecond

// A worker that does not yield takes the core from a program at each post that wakes it. So once a
// client announces a burst, has deepQueue requests under way on a QP, or has rung for manyQPs within deepTime,
// the worker dozes for deepTime: a post does not wake it, and it looks at the bell every lookEvery.
const deepQueue, manyQPs, deepTime, lookEvery = 32, 16, 2 * time.Millisecond, 100 * time.Microsecond

// Watch polls the bell of a client that has written its eventfd, or has had packets.
func (e *Engine) Watch(c *Client, now Time) {
	c.activeAt = now
	if d := &e.doorbells; !c.watched && !c.removed {
		c.watched = true
		c.bell.Wake()
		c.bell.SetYields(d.yields)
		d.watched = append(d.watched, c)
		d.unwatched--
	}
}

// HasUnwatched reports whether any client may write its eventfd while the engine is awake.
func (e *Engine) HasUnwatched() bool { return e.doorbells.unwatched > 0 }

// SetYields tells the clients whether the owner takes turns with them by sched_yield.
func (e *Engine) SetYields(yields bool) {
	if d := &e.doorbells; d.yields != yields {
		d.yields = yields
		for _, c := range d.watched {
			c.bell.SetYields(yields)
		}
	}
}

// TurnGiven reports whether a thread that has nothing to do has given the owner its core.
func (e *Engine) TurnGiven() bool {
	return slices.ContainsFunc(e.doorbells.watched, func(c *Client) bool { return c.bell.TurnGiven() })
}

// Crowded reports whether a thread has found that its yields lose the core.
func (e *Engine) Crowded() bool {
	return slices.ContainsFunc(e.doorbells.watched, func(c *Client) bool { return c.bell.Crowded() })
}

// EndTurns tells the clients that the owner, which is on core, gives way. It appends the futexes
// on which their threads wait for that, and reports whether one of those threads shares the core.
func (e *Engine) EndTurns(core int, futexes []*atomic.Uint32) (_ []*atomic.Uint32, shared bool) {
	for _, c := range e.doorbells.watched {
		futex, given := c.bell.EndTurn(core)
		if futex != nil {
			futexes = append(futexes, futex)
		}
		shared = shared || given
	}
	return futexes, shared
}

// takeDoorbells gives a turn to each QP that has rung.
func (e *Engine) takeDoorbells() {
	d, now := &e.doorbells, e.turn.Now
	for i := len(d.watched) - 1; i >= 0; i-- {
		c := d.watched[i]
		if !c.bell.Pending() {
			if now-c.activeAt > watchTime && !c.bell.HasTurn() && c.bell.Sleep() {
				c.watched, d.watched = false, slices.Delete(d.watched, i, i+1)
				c.bell.SetYields(false)
				d.unwatched++
			}
			continue
		}
		c.activeAt = now
		d.rung = c.bell.Take(d.rung[:0])
		for _, slot := range d.rung {
			if int(slot) < len(c.slots) {
				for _, q := range c.slots[slot] {
					e.ring(q)
				}
			}
		}
	}
}

func (e *Engine) ring(q *QP) {
	if !e.owns(q) {
		e.passRingOn(q)
		return
	}
	e.counters[transport.Doorbells]++
	e.schedule(q)
	if !e.doorbells.yields {
		q.client.noteRing(q, e.turn.Now)
	}
}

func (c *Client) noteRing(q *QP, now Time) {
	if now-c.countedAt > deepTime {
		c.rungQPs, c.countedAt = 0, now
	}
	if q.countedAt != c.countedAt {
		c.rungQPs, q.countedAt = c.rungQPs+1, c.countedAt
	}
	if c.bell.TakeBurst() || c.rungQPs >= manyQPs || q.transport.Queued() >= deepQueue {
		c.deepUntil = now + deepTime
	}
}

// Sleep asks the watched clients to write their eventfds too. It reports false if
// there is work already. Wake must follow in either case.
func (e *Engine) Sleep() bool {
	for _, c := range e.doorbells.watched {
		if e.turn.Now < c.deepUntil {
			c.bell.Doze()
			e.doorbells.lookAt = e.turn.Now + lookEvery
		} else if !c.bell.Sleep() {
			return false
		}
	}
	if e.HasRequests() || e.Deadline() <= e.turn.Now {
		return false
	}
	e.counters[transport.Sleeps]++
	return true
}

// Wake undoes Sleep.
func (e *Engine) Wake() {
	e.doorbells.lookAt = 0
	for _, c := range e.doorbells.watched {
		c.bell.Wake()
	}
}

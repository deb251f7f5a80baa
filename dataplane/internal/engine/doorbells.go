package engine

import (
	"slices"
	"time"

	"github.com/roced/roced/dataplane/internal/transport"
)

// doorbells knows the clients whose bells are polled. Any other writes its eventfd when it rings.
type doorbells struct {
	watched []*Client
	rung    []uint16
}

// watchTime is how long a client without traffic is still polled.
const watchTime = 20 * time.Millisecond

// Watch polls the bell of a client that has written its eventfd, or has had packets.
func (e *Engine) Watch(c *Client, now Time) {
	c.activeAt = now
	if d := &e.doorbells; !c.watched && !c.removed {
		c.watched = true
		c.bell.Wake()
		d.watched = append(d.watched, c)
	}
}

// watchOwner is Watch for the client that an XRC receive QP has had packets for.
func (e *Engine) watchOwner(srq *transport.XRCSRQ) {
	context, _ := srq.Client.(*ahTable)
	if c := e.clients[context]; c != nil {
		e.Watch(c, e.turn.Now)
	}
}

// WatchAll is Watch for every client that is not watched.
func (e *Engine) WatchAll(now Time) {
	if len(e.doorbells.watched) == len(e.clients) {
		return
	}
	for _, c := range e.clients {
		e.Watch(c, now)
	}
}

// MeetThreads tells the clients' threads that the owner has run, on which core, and whether they are to yield.
// It returns the longest of the long yields that they have reported since the last call. Package idle has the rule.
func (e *Engine) MeetThreads(core int, yields bool) (lost Time) {
	for _, c := range e.doorbells.watched {
		lost = max(lost, c.bell.Meet(core, yields))
		if !c.bell.HasSleeper() {
			c.awakeAt = e.turn.Now
		} else if e.turn.Now-c.awakeAt > longestHandover {
			e.wakeSleeper(c)
		}
	}
	return lost
}

// longestHandover is how long a thread that has given the owner its core sleeps without news.
// The owner keeps that time, because a kernel timer so short costs more than a round trip.
const longestHandover = 50 * time.Microsecond

func (e *Engine) wakeSleeper(c *Client) {
	c.awakeAt = e.turn.Now
	c.bell.ForgetSleeper()
	if c.waiters.Notify() {
		e.counters[transport.ThreadWakeups]++
	}
}

// Count adds one to a counter that is the owner's to keep.
func (e *Engine) Count(c transport.Counter) { e.counters[c]++ }

// takeDoorbells gives a turn to each QP that has rung.
func (e *Engine) takeDoorbells() {
	d, now := &e.doorbells, e.turn.Now
	for i := len(d.watched) - 1; i >= 0; i-- {
		c := d.watched[i]
		if !c.bell.Pending() {
			if now-c.activeAt > watchTime && c.bell.Sleep() {
				e.wakeSleeper(c)
				c.watched, d.watched = false, slices.Delete(d.watched, i, i+1)
				c.bell.Leave()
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
}

// Sleep asks the watched clients to write their eventfds too. It reports false if
// there is work already. Wake must follow in either case.
func (e *Engine) Sleep() bool {
	for _, c := range e.doorbells.watched {
		if !c.bell.Sleep() {
			return false
		}
		if c.bell.HasSleeper() {
			e.wakeSleeper(c)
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
	for _, c := range e.doorbells.watched {
		c.bell.Wake()
	}
}

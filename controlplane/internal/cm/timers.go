package cm

import (
	"container/heap"
	"time"
)

const (
	// What a REQ announces, as Linux does: 4.3 s for an answer, and 15 retries.
	responseTimeout = 20
	maxRetries      = 15
	// What an MRA asks for, and the most that one is granted: 69 s.
	serviceTimeout = 24

	// Our own retries come sooner than announced, since duplicates do no harm
	// and a LAN answers in microseconds. They double from the first interval
	// to the last, and give up after 28 s.
	firstRetry = 250 * time.Millisecond
	lastRetry  = 2 * time.Second

	// timeWait outlasts the packets of a disconnected QP that are still on their way.
	timeWait = time.Second
	// maxConns is the size above which ended connections are not remembered.
	maxConns = 1 << 19
)

// duration decodes a timeout field: 4.096 µs times a power of two.
func duration(exponent uint8) time.Duration { return 4096 * time.Nanosecond << exponent }

// Deadline is when Expire next has work, or the zero Time.
func (m *Manager) Deadline() time.Time {
	if len(m.timers) == 0 {
		return time.Time{}
	}
	return m.timers[0].deadline
}

// Expire fires the timers that are due.
func (m *Manager) Expire(now time.Time) {
	for len(m.timers) > 0 && !m.timers[0].deadline.After(now) {
		c := m.timers[0]
		m.timers.cancel(c)
		c.expire(now)
	}
}

func (c *Conn) expire(now time.Time) {
	switch {
	case c.State == TimeWait:
		if c.connected {
			c.report(Event{Kind: TimeWaitOver})
		}
		c.Forget()
	case c.probe:
		c.report(Event{Kind: TimedOut})
		c.Forget()
	case c.State == REQReceived || c.retries == maxRetries:
		c.giveUp(now)
	default:
		c.retries++
		c.m.Stats.Retries++
		c.resend()
		c.m.timers.set(c, now.Add(min(firstRetry<<c.retries, lastRetry)))
		if c.State == REPSent {
			c.report(Event{Kind: RTUOverdue})
		}
	}
}

func (c *Conn) giveUp(now time.Time) {
	c.m.Stats.Timeouts++
	switch {
	case c.paths.proposed:
		c.endProposal()
		c.report(Event{Kind: PathAnswered, Unanswered: true})
	case c.State == DREQSent:
		c.report(Event{Kind: Disconnected, Unanswered: true})
		c.enterTimeWait(now)
	case c.Service.Datagram:
		c.report(Event{Kind: TimedOut})
		c.Forget()
	default:
		c.report(Event{Kind: TimedOut})
		c.reject(now, &REJ{Reason: ReasonTimeout})
	}
}

func (c *Conn) sendUntilAnswered(now time.Time, mad MAD) {
	c.retries, c.extended = 0, 0
	c.send(mad)
	c.m.timers.set(c, now.Add(firstRetry))
}

// enterTimeWait ends the connection. One whose last message was a REJ or SIDRREP stays
// until the peer's next retry is past, to repeat the answer if it was lost.
func (c *Conn) enterTimeWait(now time.Time) {
	wait := timeWait
	switch {
	case c.m.Len() > maxConns:
		wait = 0
	case c.connected:
	case c.delayed:
		wait += duration(serviceTimeout)
	default:
		wait += duration(responseTimeout)
	}
	c.enter(TimeWait)
	c.m.timers.set(c, now.Add(wait))
}

// timers is a heap of the Conns that have a deadline.
type timers []*Conn

func (t *timers) set(c *Conn, deadline time.Time) {
	t.cancel(c)
	c.deadline = deadline
	heap.Push(t, c)
}

func (t *timers) cancel(c *Conn) {
	if c.slot != 0 {
		heap.Remove(t, c.slot-1)
	}
}

func (t timers) Len() int           { return len(t) }
func (t timers) Less(i, j int) bool { return t[i].deadline.Before(t[j].deadline) }

func (t timers) Swap(i, j int) {
	t[i], t[j] = t[j], t[i]
	t[i].slot, t[j].slot = i+1, j+1
}

func (t *timers) Push(x any) {
	c := x.(*Conn)
	*t = append(*t, c)
	c.slot = len(*t)
}

func (t *timers) Pop() any {
	last := len(*t) - 1
	c := (*t)[last]
	(*t)[last], c.slot = nil, 0
	*t = (*t)[:last]
	return c
}

package transport

import "time"

// A quiet event is a mark in a CQ's arm word, where the client's epoll loop finds it without a system call.
// It is announced on the completion channel after all if that loop sleeps, or has not taken it in time.

// quietPatience is longer than a busy loop takes to come round, and bounds the harm if the program waits in another way.
const quietPatience = time.Millisecond

// QuietEvents are those that one worker has marked, oldest first.
type QuietEvents struct {
	marked fifo[quietEvent]
	fresh  []quietEvent // it has yet to look for their sleepers
}

type quietEvent struct {
	cq     *CQ
	number uint64 // among the CQ's
	due    Time
}

// Announce wakes the loops that sleep, each with one event, and announces the events that are overdue at now.
// The driver calls it after a batch, so that a loop wakes to all of that.
func (e *QuietEvents) Announce(now Time) {
	if len(e.fresh)+e.marked.len() > 0 {
		e.announce(now)
	}
}

func (e *QuietEvents) announce(now Time) {
	for _, event := range e.fresh {
		if event.cq.announce(event.number, false) {
			e.marked.push(event)
		}
	}
	clear(e.fresh)
	e.fresh = e.fresh[:0]
	for e.marked.len() > 0 {
		if oldest := e.marked.front(); oldest.cq.announce(oldest.number, now >= oldest.due) {
			return
		}
		e.marked.pop()
	}
}

// Deadline is when Announce is next due.
func (e *QuietEvents) Deadline() Time {
	switch {
	case len(e.fresh) > 0:
		return 0
	case e.marked.len() > 0:
		return e.marked.front().due
	}
	return Never
}

// announce writes a quiet event to the channel if that is due, and reports whether it still waits for the client.
func (cq *CQ) announce(number uint64, overdue bool) (waits bool) {
	cq.mu.Lock()
	current := cq.quietEvents == number
	loud := current && cq.arm.Reclaim(cq.sleepers, overdue)
	waits = current && !loud && !overdue && cq.arm.Fired()
	cq.mu.Unlock()
	if loud {
		cq.onCompletion()
	}
	return waits
}

// Close gives up the CQ's arm word.
func (cq *CQ) Close() {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	cq.quietEvents++
}

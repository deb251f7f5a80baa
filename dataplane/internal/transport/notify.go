package transport

import (
	"time"

	"github.com/roced/roced/dataplane/internal/fifo"
	"github.com/roced/roced/internal/abi"
)

// Programs hear of a batch's results together, when the driver calls Notify. Threads that wait in a poll hear through
// their client's futex. An epoll loop gets a quiet event: a mark in the CQ's arm word, where it looks without a system call.
// That event is written to the completion channel after all if the loop sleeps, or has not taken it in time.

// quietPatience is longer than a busy loop takes to come round, and bounds the harm if the program waits in another way.
const quietPatience = time.Millisecond

// notifications are what one worker has yet to tell programs.
type notifications struct {
	news   []*abi.Waiters
	fresh  []quietEvent           // it has yet to look whether their loops sleep
	marked fifo.Queue[quietEvent] // oldest first
	held   []heldEvent            // of moderated CQs, by when they are due
}

type quietEvent struct {
	cq     *CQ
	number uint64 // among the CQ's
	due    Time
}

func (e *notifications) addNews(w *abi.Waiters) {
	if n := len(e.news); n == 0 || e.news[n-1] != w {
		e.news = append(e.news, w)
	}
}

// Notify wakes the threads and loops that sleep, and writes the quiet events that are overdue at now.
func (t *Turn) Notify(now Time) {
	if e := &t.notifications; len(e.news)+len(e.fresh)+e.marked.Len()+len(e.held) > 0 {
		t.raiseHeld(now)
		e.notify(now, t.Counters)
	}
}

func (e *notifications) notify(now Time, counters *Counters) {
	for _, w := range e.news {
		if w.Notify() {
			counters[ThreadWakeups]++
		}
	}
	clear(e.news)
	e.news = e.news[:0]
	for _, event := range e.fresh {
		if event.cq.announce(event.number, false) {
			e.marked.Push(event)
		}
	}
	clear(e.fresh)
	e.fresh = e.fresh[:0]
	for e.marked.Len() > 0 {
		if oldest := e.marked.Front(); oldest.cq.announce(oldest.number, now >= oldest.due) {
			return
		}
		e.marked.Pop()
	}
}

// NotifyDeadline is when Notify is next due.
func (t *Turn) NotifyDeadline() Time {
	e, due := &t.notifications, Never
	switch {
	case len(e.news)+len(e.fresh) > 0:
		return 0
	case e.marked.Len() > 0:
		due = e.marked.Front().due
	}
	if len(e.held) > 0 {
		due = min(due, e.held[0].due)
	}
	return due
}

// announce writes a quiet event to the channel if that is due, and reports whether it still waits for the client.
func (cq *CQ) announce(number uint64, overdue bool) (waits bool) {
	cq.mu.Lock()
	current := cq.quietEvents == number
	loud := current && cq.arm.Reclaim(cq.waiters, overdue)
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
	cq.moderation.end()
}

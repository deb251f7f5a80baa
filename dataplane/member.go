package dataplane

import (
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/abi"
)

// member is a client as one worker sees it.
type member struct {
	client *Client
	worker *worker
	bell   *abi.Bell
	wakeFD int
	slots  numbers // guarded by client.mu

	// The worker's own.
	qps     []*QP // by slot
	watched bool
	rangAt  transport.Time
	moderation
	blocking
}

const (
	// A client that has not rung for this long is no longer polled, and costs
	// nothing until it writes its eventfd.
	watchTime = 20 * time.Millisecond
	// A worker that never sleeps looks this often for such a write.
	pollEvery = 100 * time.Microsecond
)

func (w *worker) join(c *Client) (*member, error) {
	fd, err := newEventFD()
	if err != nil {
		return nil, fmt.Errorf("make a client's eventfd: %w", err)
	}
	if err := w.waiter.add(fd); err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	m := &member{client: c, worker: w, bell: c.doorbells.Bell(w.index), wakeFD: fd}
	m.bell.Sleep()
	w.do(func() { w.members[int32(fd)] = m })
	return m, nil
}

func (w *worker) leave(m *member) {
	w.do(func() {
		delete(w.members, int32(m.wakeFD))
		w.watched = slices.DeleteFunc(w.watched, func(other *member) bool { return other == m })
		if !w.stopping {
			w.waiter.remove(m.wakeFD)
		}
	})
	_ = unix.Close(m.wakeFD)
}

func (m *member) seat(slot int, q *QP) {
	for len(m.qps) <= slot {
		m.qps = append(m.qps, nil)
	}
	m.qps[slot] = q
}

// watch starts polling the doorbells of the clients that wrote their eventfd.
func (w *worker) watch(events []unix.EpollEvent) {
	w.polledAt = w.dev.now()
	for _, event := range events {
		if m := w.members[event.Fd]; m != nil && !m.watched {
			m.watched, m.rangAt = true, w.polledAt
			w.watched = append(w.watched, m)
		}
	}
}

// takeDoorbells gives a turn to each QP that has rung.
func (w *worker) takeDoorbells() {
	now := w.turn.Now
	if now-w.polledAt > pollEvery && len(w.watched) < len(w.members) {
		events := w.waiter.poll()
		w.watch(events)
		if len(events) > 0 && !w.inLoop { // a caller of Drive has taken edges that the goroutine may be waiting for
			w.waiter.wake()
		}
	}
	for i := len(w.watched) - 1; i >= 0; i-- {
		m := w.watched[i]
		if !m.bell.Pending() {
			// A program that drives the engine would only wake itself.
			if now-m.rangAt > watchTime && !w.dev.cfg.Driven && m.bell.Sleep() {
				m.watched, w.watched = false, slices.Delete(w.watched, i, i+1)
			}
			continue
		}
		m.rangAt = now
		w.rung = m.bell.Take(w.rung[:0])
		for _, slot := range w.rung {
			if int(slot) < len(m.qps) && m.qps[slot] != nil {
				w.counters[transport.Doorbells]++
				m.noteRing(m.qps[slot], now)
				w.schedule(m.qps[slot])
			}
		}
	}
}

// bellsSleep asks the watched clients for a wake-up, and reports false if one has rung already.
func (w *worker) bellsSleep() bool {
	for _, m := range w.watched {
		if m.moderated(w.turn.Now) {
			w.bellsDue = w.turn.Now + moderationSpins*w.spin.limit
		} else if !m.bell.Sleep() {
			return false
		}
	}
	return true
}

func (w *worker) bellsWake() {
	w.bellsDue = transport.Never
	for _, m := range w.watched {
		m.bell.Wake()
	}
}

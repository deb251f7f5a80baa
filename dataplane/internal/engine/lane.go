package engine

import (
	"time"

	"github.com/roced/roced/dataplane/internal/fifo"
	"github.com/roced/roced/dataplane/internal/port"
)

// The ways out of an engine. Each has its own queue, so that a full link does not hold up traffic within the host.
const (
	toLink = iota
	toSelf
	laneCount
)

// lane is a way out, and the clients that have something to send that way.
//
// While its sender is full the QPs wait. Nothing tells when an AF_XDP ring has room again, so
// the lane looks on a timer, which finds the pace of the link. Only a link that takes nothing
// at all for stallTime is given packets to drop, so that QPs come to an end.
type lane struct {
	sender  port.Sender
	quantum int
	clients fifo.Queue[*readyQueue]

	used     bool // the sender has been called since it was flushed
	full     bool // QPs are waiting for room
	retryAt  Time // 0 unless they are, or packets wait in the sender
	pause    Time
	departed uint32
	movedAt  Time // when the link last took a packet, or began to be waited for
}

const (
	minPause, maxPause = 25 * time.Microsecond, time.Millisecond
	stallTime          = 2 * time.Second
)

// readyQueue is a client's QPs that want a turn on one lane.
type readyQueue struct {
	client *Client
	qps    fifo.Queue[*QP]
	active bool // it is in the lane's queue
}

func (l *lane) activate(ready *readyQueue) {
	if !ready.active && ready.qps.Len() > 0 && !ready.client.stalled() {
		ready.active = true
		l.clients.Push(ready)
	}
}

// use returns the sender for a call that Flush must follow.
func (l *lane) use() port.Sender {
	l.used = true
	return l.sender
}

// room is how many packets a turn may send now.
func (l *lane) room(now Time) int {
	data, _ := l.use().Room()
	if data == 0 && l.retryAt != 0 && now-l.movedAt > stallTime {
		return l.quantum
	}
	return min(data, l.quantum)
}

// flush also sets the time to look again, if anything waits.
func (l *lane) flush(now Time) {
	l.used = false
	if l.sender.Flush() && !l.full {
		if l.retryAt != 0 {
			l.retryAt, l.pause = 0, l.pause/4
		}
		return
	}
	if departed := l.sender.Departed(); departed != l.departed || l.retryAt == 0 {
		l.departed, l.movedAt = departed, now
	}
	if now >= l.retryAt {
		l.pause = min(max(2*l.pause, minPause), maxPause)
		l.retryAt = now + l.pause
	}
}

func (l *lane) deadline(otherWork bool) Time {
	switch {
	case !l.full && (l.clients.Len() > 0 || otherWork):
		return 0
	case l.retryAt != 0:
		return l.retryAt
	}
	return Never
}

func (e *Engine) flush() {
	e.turn.Notify(e.turn.Now)
	for i := range e.lanes {
		if l := &e.lanes[i]; l.used || l.retryAt != 0 {
			l.flush(e.turn.Now)
		}
	}
}

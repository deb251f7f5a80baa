package transport

import (
	"time"

	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// In a ping-pong, an ACK for each message doubles the frames. Nobody waits for
// that of an unsignalled message, so in a quick run of them only some ask for
// one. A responder of ours sends the last one unasked, a little later. Others
// never do: then a probe draws it, and the QP asks every time for a while.

const (
	quickRun    = 100 * time.Microsecond
	maxUnasked  = 15
	lazyAckWait = 500 * time.Microsecond // well below minProbeWait
	askingTime  = 20 * time.Millisecond  // short, since a peer of ours that stalls draws a probe too
)

// needsNoAck reports whether the one message that is waiting, of one packet, can go without asking.
func (q *QP) needsNoAck(t *Turn, flags rdma.SendFlags) bool {
	r := &q.req
	return flags&rdma.SendSignaled == 0 && !q.cfg.SignalAll && t.Now-r.quietSince < quickRun && t.Now >= r.askUntil &&
		r.sinceAckReq < maxUnasked && 2*int(r.posted-r.head) < q.cfg.SQ.Cap() && r.room() > 1 && t.Credit > 1
}

// ackLater notes a message that did not ask for an ACK.
func (r *responder) ackLater(now Time) {
	if r.ackAt == 0 {
		r.ackAt = now + lazyAckWait
	}
}

func (r *responder) deadline() Time {
	if r.ackAt == 0 {
		return Never
	}
	return r.ackAt
}

// oweAck makes the ACK that was put off due now.
func (r *responder) oweAck() {
	if r.ackAt != 0 && r.owed == 0 {
		r.owed = wire.AckNoCredits
	}
	r.ackAt = 0
}

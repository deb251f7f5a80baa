package dataplane

import (
	"maps"
	"slices"
	"time"

	"github.com/roced/roced/dataplane/internal/engine"
	"github.com/roced/roced/internal/rdma"
)

func (c *Client) drainDatagrams() {
	c.mu.Lock()
	senders := slices.Collect(maps.Keys(c.datagramQPs))
	c.mu.Unlock()
	drain(senders...)
}

const (
	// drainTime bounds the wait for sends that cannot leave.
	drainTime  = time.Second
	drainCheck = 100 * time.Microsecond
)

// drain lets the sends that are queued now leave. A NIC sends them within
// microseconds, so programs take an unreliable send for done once it is posted.
func drain(qps ...*QP) {
	end := time.Now().Add(drainTime)
	for _, q := range qps {
		left, at := q.queued()
		for left > 0 && time.Now().Before(end) {
			time.Sleep(drainCheck)
			queued, now := q.queued()
			left, at = min(left-q.sq.Distance(at, now), queued), now
		}
	}
}

// Sending reports whether the QP has sends that can still complete.
func (q *QP) Sending() bool {
	count, _ := q.queued()
	return count > 0
}

// queued returns how many sends wait in a QP that can send them, and the index of the first.
func (q *QP) queued() (count int, first uint32) {
	q.worker.Do(engine.Request{QP: q.onEngine, DuringCopy: true, Run: func(c engine.Control) {
		if s := c.Status(q.onEngine); s.Attr.State == rdma.QPRTS && s.SendQueued > 0 {
			count, first = s.SendQueued, q.sq.Consumer()
			c.Ring(q.onEngine)
		}
	}})
	return count, first
}

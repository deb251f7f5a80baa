package engine

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/rdma"
)

// A Request is the one way in for everything but packets and doorbells. The owner runs it,
// in the order of submission, unless it has to wait for a copy. Then it runs as that copy
// ends, before its client has another.
type Request struct {
	// QP is the QP that Run may change. The request waits while that QP has a copy under way.
	QP *QP
	// After makes the request wait for whatever copy this client has under way.
	After *Client
	Run   func(Control)
}

// requestQueue is shared with any goroutine.
type requestQueue struct {
	nonEmpty atomic.Bool
	mu       sync.Mutex
	waiting  []*Request
}

// Submit queues a request. Any goroutine may call it, and must then see to it that the owner runs.
func (e *Engine) Submit(r *Request) {
	q := &e.requests
	q.mu.Lock()
	defer q.mu.Unlock()
	q.waiting = append(q.waiting, r)
	q.nonEmpty.Store(true)
}

// HasRequests reports whether any were submitted and not yet looked at. Any goroutine may call it.
func (e *Engine) HasRequests() bool { return e.requests.nonEmpty.Load() }

// ServeRequests runs the requests between two steps, or during a copy.
func (e *Engine) ServeRequests(now Time) {
	e.turn.Now = now
	e.runRequests()
	e.sendMADs()
	e.flush()
}

func (e *Engine) runRequests() bool {
	q := &e.requests
	if !q.nonEmpty.Load() {
		return false
	}
	q.mu.Lock()
	requests := q.waiting
	q.waiting = nil
	q.nonEmpty.Store(false)
	q.mu.Unlock()
	for _, r := range requests {
		switch {
		case r.QP != nil && r.QP.copying != notCopying:
			r.QP.client.waiting = append(r.QP.client.waiting, r)
		case r.After != nil && r.After.copy != nil:
			r.After.waiting = append(r.After.waiting, r)
		default:
			r.Run(Control{e, r.QP})
		}
	}
	return true
}

// Control is what a request may do, while it runs.
type Control struct {
	engine *Engine
	qp     *QP // the request's, which has no copy under way
}

// AddClient starts to serve a client. It must write its eventfd when it first rings.
func (c Control) AddClient(client *Client) {
	client.bell.Sleep()
	c.engine.doorbells.unwatched++
}

// RemoveClient destroys all of a client's QPs at once. A copy may still be under way:
// it touches no ring, and a request with After runs when it has ended.
func (c Control) RemoveClient(client *Client) {
	e := c.engine
	for _, q := range client.qps {
		if q != nil {
			e.destroy(q)
		}
	}
	client.removed, client.postponed = true, nil
	if client.watched {
		e.doorbells.watched = slices.DeleteFunc(e.doorbells.watched, func(other *Client) bool { return other == client })
	} else {
		e.doorbells.unwatched--
	}
}

// AddQP starts to serve the request's QP.
func (c Control) AddQP() {
	q, client := c.qp, c.qp.client
	for len(client.qps) <= q.slot {
		client.qps = append(client.qps, nil)
	}
	client.qps[q.slot] = q
}

// Destroyed reports whether the request's QP is. Nothing more may then be done to it.
func (c Control) Destroyed() bool { return c.qp.destroyed }

// Check says whether Modify would accept a change.
func (c Control) Check(a rdma.QPAttr, mask rdma.AttrMask) error { return c.qp.transport.Check(a, mask) }

// Modify changes the request's QP. If mask has an address, destination is asked for its way there.
func (c Control) Modify(a rdma.QPAttr, mask rdma.AttrMask, destination func(rdma.QPAttr) *Destination) error {
	e, q := c.engine, c.qp
	e.out.serve(q)
	if err := q.transport.Modify(&e.turn, a, mask); err != nil {
		return err
	}
	now := q.transport.Status()
	q.mtu = now.Attr.PathMTU.Bytes()
	switch {
	case mask&rdma.AttrAV != 0:
		e.connect(q, destination(now.Attr))
	case now.Attr.State == rdma.QPReset:
		e.connect(q, nil)
	}
	if now.SendQueued > 0 {
		e.schedule(q)
	}
	e.account(q)
	return nil
}

// Fail puts the request's QP in the error state, with a fatal event.
func (c Control) Fail(cause string) {
	c.engine.out.serve(c.qp)
	c.qp.transport.Fail(&c.engine.turn, cause)
	c.engine.account(c.qp)
}

// Destroy ends the request's QP.
func (c Control) Destroy() { c.engine.destroy(c.qp) }

// Status returns a snapshot of any QP, also during a copy. That of a destroyed QP is in the error state.
func (c Control) Status(q *QP) transport.Status {
	if q.destroyed {
		return transport.Status{Attr: rdma.QPAttr{State: rdma.QPError, CurState: rdma.QPError}}
	}
	return q.transport.Status()
}

// Ring is a QP's doorbell.
func (c Control) Ring(q *QP) { c.engine.schedule(q) }

// Counters returns the engine's share of the link's counters.
func (c Control) Counters() transport.Counters { return c.engine.counters }

func (e *Engine) connect(q *QP, to *Destination) {
	e.credit.leave(q, e.schedule)
	q.to = to
	if to != nil {
		e.credit.join(q)
	}
}

func (e *Engine) destroy(q *QP) {
	if q.copying == notCopying {
		e.out.serve(q)
		q.transport.Acknowledge(&e.turn)
	}
	q.destroyed, q.client.qps[q.slot] = true, nil
	e.connect(q, nil)
	e.timers.remove(q)
}

package engine

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/roced/roced/dataplane/internal/port"
	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/rdma"
)

// A Request is the one way in for everything but packets and doorbells. The owner runs it,
// in the order of submission, unless it has to wait for a copy. Then it runs as that copy
// ends, before its client has another.
type Request struct {
	// QP is the QP that Run may change. The request goes to its engine, and waits while it has a copy under way.
	QP *QP
	// DuringCopy spares that wait. Run may then only look at the QP, and ring for it.
	DuringCopy bool
	// After makes the request wait for whatever copy this client has under way.
	After *Client
	Run   func(Control)
}

// requestQueue is shared with any goroutine.
type requestQueue struct {
	nonEmpty atomic.Bool
	mu       sync.Mutex
	waiting  []*Request
	spare    []*Request // the owner's
}

// Submit queues a request, here or on the engine of its QP, which it returns.
// Any goroutine may call it, and must then see to it that that engine runs.
func (e *Engine) Submit(r *Request) *Engine {
	if r.QP != nil {
		e = r.QP.owner.Load()
	}
	q := &e.requests
	q.mu.Lock()
	defer q.mu.Unlock()
	q.waiting = append(q.waiting, r)
	q.nonEmpty.Store(true)
	return e
}

// Serve is Config.Serve.
func (e *Engine) Serve() { e.serve() }

// forward gives a request to another engine's QP.
func (e *Engine) forward(r *Request) { e.Submit(r).wake() }

// HasRequests reports whether any were submitted and not yet looked at. Any goroutine may call it.
func (e *Engine) HasRequests() bool { return e.requests.nonEmpty.Load() }

// ServeRequests runs the requests between two steps, or during a copy.
func (e *Engine) ServeRequests(now Time) {
	e.turn.Now, e.turn.Faults = now, e.link.Faults.Active()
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
	q.waiting = q.spare[:0]
	q.nonEmpty.Store(false)
	q.mu.Unlock()
	for _, r := range requests {
		e.run(r)
	}
	clear(requests)
	q.spare = requests
	return true
}

func (e *Engine) run(r *Request) {
	switch {
	case r.QP != nil && !e.owns(r.QP):
		e.forward(r)
	case r.QP != nil && !r.DuringCopy && r.QP.copying != notCopying:
		r.QP.client.waiting = append(r.QP.client.waiting, r)
	case r.After != nil && r.After.copy != nil:
		r.After.waiting = append(r.After.waiting, r)
	default:
		r.Run(Control{e, r.QP})
	}
}

// Control is what a request may do, while it runs.
type Control struct {
	engine *Engine
	qp     *QP // the request's
}

// AddClient starts to serve a client. It must write its eventfd when it first rings.
func (c Control) AddClient(client *Client) {
	client.bell.Sleep()
	c.engine.clients[client.ahs] = client
}

// RemoveClient destroys all of a client's QPs at once. A copy may still be under way:
// it touches no ring, and a request with After runs when it has ended.
func (c Control) RemoveClient(client *Client) {
	e := c.engine
	for _, q := range slices.Concat(client.slots...) {
		if e.owns(q) && !q.destroyed.Load() {
			e.destroy(q)
		}
	}
	e.turn.Notify(Never) // its doorbell area is about to go
	e.out.qp = nil       // through one QP, all the client's memory would stay in use
	delete(e.clients, client.ahs)
	client.removed, client.postponed = true, nil
	if client.watched {
		e.doorbells.watched = slices.DeleteFunc(e.doorbells.watched, func(other *Client) bool { return other == client })
	}
}

// AddQP starts to serve the request's QP.
func (c Control) AddQP() { c.qp.client.addQP(c.qp) }

// Destroyed reports whether the request's QP is. Nothing more may then be done to it.
func (c Control) Destroyed() bool { return c.qp.destroyed.Load() }

// Check says whether Modify would accept a change.
func (c Control) Check(a rdma.QPAttr, mask rdma.AttrMask) error { return c.qp.transport.Check(a, mask) }

// Modify changes the request's QP. For each address in mask, destination is asked for its way there.
func (c Control) Modify(a rdma.QPAttr, mask rdma.AttrMask, destination func(rdma.QPAttr) *Destination) error {
	e, q := c.engine, c.qp
	e.out.serve(q)
	if err := q.transport.Modify(&e.turn, a, mask); err != nil {
		return err
	}
	now := q.transport.Status()
	q.mtu = now.Attr.PathMTU.Bytes()
	if mask&rdma.AttrSQPSN != 0 {
		q.faults.StartRequests(now.Attr.SQPSN)
	}
	if mask&rdma.AttrRQPSN != 0 {
		q.faults.StartResponses(now.Attr.RQPSN)
	}
	switch {
	case mask&rdma.AttrAV != 0:
		e.connect(q, destination(now.Attr))
	case now.Attr.State == rdma.QPReset:
		e.connect(q, nil)
		q.alternate = nil
	}
	if mask&rdma.AttrAltPath != 0 {
		now.Attr.Address = a.AltAddress
		q.alternate = destination(now.Attr)
	}
	e.followMigration(q)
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

// EndTrace records what the request's QP has under way, and stops tracing it.
func (c Control) EndTrace() {
	if !c.Destroyed() {
		c.qp.transport.EndTrace(&c.engine.turn)
	}
}

// Destroy ends the request's QP.
func (c Control) Destroy() { c.engine.destroy(c.qp) }

// Status returns a snapshot of the request's QP, also during a copy. That of a destroyed QP is in the error state.
func (c Control) Status(q *QP) transport.Status {
	if q.destroyed.Load() {
		return transport.Status{Attr: rdma.QPAttr{State: rdma.QPError, CurState: rdma.QPError}}
	}
	status := q.transport.Status()
	status.Worker, status.Oldest = c.engine.index, q.transport.Oldest(c.engine.turn.Now)
	return status
}

// Ring is the doorbell of the request's QP.
func (c Control) Ring(q *QP) { c.engine.schedule(q) }

// Reroute sends through another sender from now on, and receives from more queues.
func (c Control) Reroute(sender port.Sender, queues ...port.Receiver) {
	e := c.engine
	e.flush()
	e.lanes[toLink].sender = sender
	e.receiver.queues = append(e.receiver.queues, queues...)
}

// Counters returns the engine's share of the link's counters.
func (c Control) Counters() transport.Counters { return c.engine.counters }

func (e *Engine) connect(q *QP, to *Destination) {
	e.leaveAccount(q)
	q.to = to
	if to != nil {
		q.faults.Peer = to.Flow.Dst
		e.joinAccount(q)
	}
}

// followMigration follows each call in which a QP may have moved to its alternate path.
func (e *Engine) followMigration(q *QP) {
	if q.alternate != nil && !q.transport.HasAlternate() {
		e.connect(q, q.alternate)
		q.alternate = nil
	}
}

func (e *Engine) destroy(q *QP) {
	e.out.serve(q)
	q.transport.Close(&e.turn)
	q.destroyed.Store(true)
	q.client.removeQP(q)
	e.connect(q, nil)
	e.timers.remove(&q.timer)
}

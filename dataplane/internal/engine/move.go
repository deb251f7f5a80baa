package engine

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/abi"
)

// A connected QP moves to the engine whose RX queue its packets arrive on, so that they are not copied from one to the other.
//
//	attract  The new engine claims the QP, and postpones its client's datagrams, so that none overtakes another.
//	release  The old engine lets go, in a request, and so not during a copy.
//	adopt    The new engine takes over, in a request, and delivers those datagrams.
//
// A QP keeps its doorbell slot, which it may share with another on the new engine. Its send queue says which bell to ring.
// A client that does not look there rings the first engine, which passes the doorbell on.

// placement is the part of a QP that any engine may use.
type placement struct {
	owner     atomic.Pointer[Engine]
	claimant  atomic.Pointer[Engine] // nil unless it is moving
	stayUntil atomic.Int64           // a Time
	destroyed atomic.Bool            // only the owner sets it
	context   *ahTable               // what the Clients of one context share, and so are found by

	ringing atomic.Bool // ring is queued
	ring    Request
}

// minStay keeps a QP from following packets that are spread over several queues.
const minStay = 100 * time.Millisecond

// attract has another engine's QP come here, if it may. It returns the client
// that is to postpone the QP's datagram, or nil if that is to be handed over now.
func (e *Engine) attract(q *QP, fromQueue bool) *Client {
	client := e.clients[q.context]
	switch {
	case client == nil || q.claimant.Load() == e:
		return client
	case !fromQueue:
		return nil
	case e.turn.Now >= Time(q.stayUntil.Load()) && q.claimant.CompareAndSwap(nil, e):
	case client.postponed != nil: // a QP that would not come may have earlier datagrams there
		return client
	default:
		return nil
	}
	q.stayUntil.Store(int64(e.turn.Now + minStay))
	client.awaited++
	e.forward(&Request{QP: q, Run: func(c Control) { c.engine.release(q, client) }})
	return client
}

func (e *Engine) release(q *QP, to *Client) {
	// What it sends next could overtake what is still in this engine's TX ring. RC mends that, and UC would lose a message.
	moves := !q.destroyed.Load() && (q.kind.Reliable() || q.transport.Status().Stats.SentPackets == 0)
	if !moves {
		q.stayUntil.Store(int64(Never))
	} else {
		e.flush()
		e.timers.remove(&q.timer)
		e.leaveAccount(q)
		q.scheduled, q.backlogged = false, false // its places in the queues are passed over
	}
	to.engine.Submit(&Request{Run: func(Control) {
		if moves {
			q.owner.CompareAndSwap(e, to.engine)
		}
		q.claimant.Store(nil)
		if moves {
			to.engine.adopt(q, to)
		}
		to.awaited--
		to.engine.resumeReceiving(to)
	}})
	// Only now, so that every request for the QP finds it adopted.
	if moves {
		q.owner.CompareAndSwap(e, to.engine)
	}
	to.engine.wake()
}

func (e *Engine) adopt(q *QP, client *Client) {
	q.client = client
	if client.removed {
		q.destroyed.Store(true)
		return
	}
	e.counters[transport.QPMoves]++
	client.addQP(q)
	q.sq.SetHandle(abi.QPHandle(e.index, q.slot))
	if q.to != nil {
		e.joinAccount(q)
	}
	e.account(q)
	e.schedule(q)
}

// owns reports whether the engine may use a QP. One that it has yet to adopt is not its own.
func (e *Engine) owns(q *QP) bool { return q.owner.Load() == e && q.claimant.Load() != e }

// addQP makes a QP's slot in the client's bell ring for it.
func (c *Client) addQP(q *QP) {
	for len(c.slots) <= q.slot {
		c.slots = append(c.slots, nil)
	}
	c.removeQP(q)
	c.slots[q.slot] = append(c.slots[q.slot], q)
}

// removeQP also forgets the slot's QPs that were destroyed on other engines.
func (c *Client) removeQP(q *QP) {
	c.slots[q.slot] = slices.DeleteFunc(c.slots[q.slot], func(other *QP) bool { return other == q || other.destroyed.Load() })
}

// passRingOn gives a doorbell to the engine that a QP has moved to.
func (e *Engine) passRingOn(q *QP) {
	if q.destroyed.Load() || q.ringing.Swap(true) {
		return
	}
	if q.ring.Run == nil {
		q.ring = Request{QP: q, DuringCopy: true, Run: func(c Control) {
			q.ringing.Store(false)
			c.Ring(q)
		}}
	}
	e.forward(&q.ring)
}

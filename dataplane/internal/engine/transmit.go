package engine

import (
	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/wire"
)

// The way out. Clients take turns of one quantum of packets, and a client's QPs take turns
// within that. So one client holds up another for one quantum, however many QPs it has.
// Its UC and UD QPs count as a client of their own, since a peer gives up on a response that waits behind them all.

// maxTurns bounds the turns of a step that send nothing.
const maxTurns = 256

func (q *QP) lane() int {
	if q.to != nil && q.to.Hop.Load().Local {
		return toSelf
	}
	return toLink
}

func (e *Engine) schedule(q *QP) {
	if q.scheduled {
		return
	}
	kind := q.lane()
	ready := &q.client.ready[kind]
	if !q.kind.Reliable() {
		ready = &q.client.ready[laneCount+kind]
	}
	q.scheduled = true
	ready.qps.Push(q)
	e.lanes[kind].activate(ready)
}

func (e *Engine) expireTimers() {
	for e.timers.next() <= e.turn.Now {
		switch owner := e.timers.pop().(type) {
		case *QP:
			e.expire(owner)
		case *account:
			owner.expire()
		}
	}
}

func (e *Engine) expire(q *QP) {
	switch {
	case q.transport.Deadline() > e.turn.Now:
	case q.client.copy != nil: // its ACKs wait among the client's datagrams, and its turn sets the timer again
		q.transport.ForgetTiming()
	default:
		e.out.serve(q)
		q.transport.Expire(&e.turn)
		e.followMigration(q)
		e.account(q)
	}
	e.schedule(q)
}

// transmit reports whether any QP had a turn.
func (e *Engine) transmit() (busy bool) {
	e.lanes[toLink].full, e.lanes[toSelf].full = false, false
	if len(e.faults.held) > 0 {
		e.sendHeld()
	}
	e.sendMADs()
	for i := range e.lanes {
		l := &e.lanes[i]
		work := budget{packets: l.quantum, turns: maxTurns}
		for n := l.clients.Len(); n > 0 && work.left() && !l.full; n-- {
			l.full = l.room(e.turn.Now) == 0
			if !l.full {
				e.serveClient(l, l.clients.Pop(), &work)
				busy = true
			}
		}
	}
	return busy
}

// budget is what a step may still do on a lane.
type budget struct{ packets, turns int }

func (b *budget) left() bool { return b.packets > 0 && b.turns > 0 }

func (e *Engine) serveClient(l *lane, ready *readyQueue, work *budget) {
	for n := ready.qps.Len(); n > 0 && work.left() && !ready.client.stalled(); n-- {
		room := l.room(e.turn.Now)
		if room == 0 {
			break
		}
		q := ready.qps.Pop()
		work.turns--
		if !e.owns(q) {
			continue
		}
		q.scheduled = false
		switch {
		case q.destroyed.Load():
		case q.copying != notCopying: // it has had a turn on the other lane
			e.schedule(q)
		default:
			work.packets -= e.beginTurn(q, room)
		}
	}
	ready.active = false
	l.activate(ready)
}

// beginTurn returns how many packets the QP has sent, or is loading.
func (e *Engine) beginTurn(q *QP, quota int) int {
	t := &e.turn
	e.batchFor(q.client)
	staged := t.Batch.Bytes()
	e.takeTurn(q, quota)
	e.noteStaged(q, loading)
	return quota - t.Quota + (t.Batch.Bytes()-staged)/max(q.mtu, wire.MaxPathMTU/4)
}

// continueTurn sends what a QP has loaded. What no longer fits the link is loaded again later.
func (e *Engine) continueTurn(q *QP) {
	e.takeTurn(q, min(q.quota, e.lanes[q.lane()].room(e.turn.Now)))
}

func (e *Engine) takeTurn(q *QP, quota int) {
	t := &e.turn
	t.Quota, t.Credit = quota, 0
	if q.share != nil {
		t.Credit = q.share.account.take(q)
	}
	credit := t.Credit
	e.out.serve(q)
	next := q.transport.Transmit(t)
	if next == transport.NeedLoad {
		q.quota = t.Quota
		if t.Credit > 0 {
			q.granted = q.transport.Wants(min(t.Credit, t.Quota))
		}
	}
	if t.Credit < credit && q.kind.Reliable() {
		q.share.account.sentAt = t.Now
	}
	e.account(q)
	if next == transport.NeedTurn {
		e.schedule(q)
	}
	switch {
	case t.LacksCredit && next != transport.NeedLoad:
		q.share.account.wait(q)
	case next == transport.Idle:
		q.leaveLine()
	}
}

// account brings the timers, the credit and the backlog up to date with a QP.
func (e *Engine) account(q *QP) {
	e.timers.noLaterThan(&q.timer, q.transport.Deadline())
	if q.share != nil {
		q.share.account.settle(q)
	}
	if q.transport.Backlogged() && !q.backlogged {
		q.backlogged = true
		e.receiver.backlog.Push(q)
	}
}

package engine

import (
	"cmp"
	"net/netip"

	"github.com/roced/roced/dataplane/internal/transport"
)

// The sending rule. An engine has one account for each peer, and a connected QP sends a request packet, new
// or repeated, only on credit from it. A READ draws the credit for its response. ACKs need none: each answers
// a packet that had it.
//
// The account holds what the peer's receive ring and the way there can take (limit). A packet's credit comes back when
// it is answered, or when a later packet is, since it can then be in no queue. Time alone frees nothing. Only while the
// peer answers nothing is a little more given out, to find out which of its QPs are there (silence.go).
//
// The account knows nothing of the port, and costs nothing for each packet: it is settled after each turn.

// credit is an engine's accounts.
type credit struct {
	window, quantum int
	peers           *peers
	accounts        map[netip.Addr]*account
	shares          map[shareKey]*share
}

type account struct {
	engine  *Engine
	peer    *peer
	qps     int
	holders []*QP // that have some of its credit

	// RC QPs that are being answered draw on one pool, and those whose peer may have gone on another. Each is sure of half the limit.
	answered, doubtful pool
	// reserve is a little more, with which a QP that was idle can begin without waiting for the others.
	reserve   pool
	allowance transport.Allowance
	distance
	silence

	// Nothing answers UC. So its packets count only while RC has some in flight, until a later one of those is answered or overdue.
	unreliable      pool
	unreliableSent  int
	unreliableSince Time
}

type shareKey struct {
	client *Client
	addr   netip.Addr
}

// share is a client's place in an account. Its lines take turns with each other, and with those of other clients.
type share struct {
	shareKey
	account                                *account
	qps                                    int
	reserved                               int
	answered, untried, overdue, unreliable line
}

// creditState is a connected QP's part of its account.
type creditState struct {
	share   *share
	pool    *pool
	counted int // in that pool: what it has in flight, and what it was granted
	granted int // for its next turn
	holder  int // its index among the account's, while counted is not 0

	line              *line // nil unless it waits
	wants, needs      int   // as of then
	answered, overdue bool  // whichever it has last been, since it was idle
}

func (e *Engine) joinAccount(q *QP) {
	c, key := &e.credit, shareKey{q.client, q.to.Flow.Dst}
	a := c.accounts[key.addr]
	if a == nil {
		a = &account{engine: e, peer: c.peers.join(key.addr)}
		a.timer.owner, c.accounts[key.addr] = a, a
	}
	s := c.shares[key]
	if s == nil {
		s = &share{shareKey: key, account: a}
		s.answered, s.unreliable = line{share: s, pool: &a.answered}, line{share: s, pool: &a.unreliable}
		s.untried, s.overdue = line{share: s, pool: &a.doubtful}, line{share: s, pool: &a.doubtful}
		c.shares[key] = s
	}
	a.qps++
	s.qps++
	q.share = s
	q.pool = q.lineToJoin().pool
	q.transport.Share(&a.peer.path, &c.peers.held)
}

func (e *Engine) leaveAccount(q *QP) {
	c, s := &e.credit, q.share
	if s == nil {
		return
	}
	a := s.account
	q.transport.Share(nil, nil)
	q.leaveLine()
	a.count(q, q.pool, 0)
	q.creditState = creditState{}
	a.forget(q)
	a.grant()
	s.qps--
	if s.qps == 0 {
		delete(c.shares, s.shareKey)
	}
	a.qps--
	if a.qps == 0 {
		e.timers.remove(&a.timer)
		delete(c.accounts, s.addr)
		c.peers.leave(s.addr)
	}
}

// lineToJoin keeps a QP in the pool of the answered while its packets count there, so that being overdue frees nothing.
func (q *QP) lineToJoin() *line {
	switch s := q.share; {
	case !q.kind.Reliable():
		return &s.unreliable
	case q.answered, q.counted > 0 && q.pool == s.answered.pool:
		return &s.answered
	case q.overdue:
		return &s.overdue
	default:
		return &s.untried
	}
}

// count changes what a QP has of the account, and of which pool.
func (a *account) count(q *QP, p *pool, packets int) {
	q.pool.used -= q.counted
	p.used += packets
	if q.pool == &a.reserve {
		q.share.reserved -= q.counted
	}
	if p == &a.reserve {
		q.share.reserved += packets
	}
	held := q.counted > 0
	q.pool, q.counted = p, packets
	switch last := len(a.holders) - 1; {
	case held == (packets > 0):
	case held:
		a.holders[q.holder], a.holders[last].holder = a.holders[last], q.holder
		a.holders[last], a.holders = nil, a.holders[:last]
		if last == 0 {
			a.peer.active.Add(-1)
		}
	default:
		q.holder, a.holders = last+1, append(a.holders, q)
		if last < 0 {
			a.peer.active.Add(1)
		}
	}
}

// inFlight and waiting leave UC out.
func (a *account) inFlight() int { return a.answered.used + a.doubtful.used + a.reserve.used }
func (a *account) waiting() int  { return a.answered.waiting + a.doubtful.waiting }

// alone reports whether no RC QP but this one has or wants credit.
func (a *account) alone(q *QP) bool {
	return a.inFlight() == q.counted && (a.waiting() == 0 || a.waiting() == 1 && q.line != nil)
}

// capacity is the engine's part of a ring of so many packets, and what is between the hosts.
func (a *account) capacity(ring int) int {
	if others := int(a.peer.active.Load()) - min(len(a.holders), 1); others > 0 {
		ring = max(ring/(others+1), 1)
	}
	return ring + a.onPath
}

// limit is how many packets the RC QPs may have in flight together.
func (a *account) limit() int { return min(a.capacity(a.engine.credit.window), a.allowance.Size()) }

// room is how much more a QP may have of a pool.
func (a *account) room(q *QP, p *pool) int {
	switch c := &a.engine.credit; {
	case p == &a.unreliable:
		return a.capacity(c.window) - p.used
	case a.drainTo > 0:
		return 0
	case a.alone(q): // its own window follows the path, and it has room to repair that
		return a.capacity(c.window+c.quantum) - q.counted
	}
	limit := a.limit()
	return limit - p.used - min(a.answered.used+a.doubtful.used-p.used, limit/2)
}

// The reserve is this part of the limit, and one client may have half of it.
const reservePart = 4

// take returns a QP's credit for one turn. Settle must follow.
func (a *account) take(q *QP) int {
	granted, p := q.granted, q.lineToJoin().pool
	q.granted = 0
	if p.lines.Len() == 0 {
		if room := a.room(q, p); room > 0 {
			a.count(q, p, q.counted)
			return granted + room
		}
	}
	if p != &a.doubtful || q.counted > 0 || q.line != nil || q.overdue {
		return granted
	}
	q.pool = &a.reserve
	reserve := a.limit() / reservePart
	return max(min(reserve-a.reserve.used, reserve/2-q.share.reserved), 0)
}

// settle brings the account up to date with a QP, and grants what that frees.
func (a *account) settle(q *QP) {
	e, load, p := a.engine, q.transport.Load(), q.pool
	now, path := e.turn.Now, &a.peer.path
	switch {
	case !q.kind.Reliable():
		if a.unreliableSent == 0 {
			a.unreliableSince = now
		}
		a.unreliableSent += load.Delivered
		p.used += load.Delivered
	case q.transport.Unanswered():
		q.answered, q.overdue = false, true
	case load.Delivered > 0 || q.overdue:
		a.noteAnswer(q)
		q.answered, q.overdue, p = !q.transport.Done(), false, &a.answered
		a.follow(now, path, load.Delivered, a.inFlight())
		a.allowance.Delivered(path, load.Delivered, a.capacity(e.credit.window))
	case a.alone(q):
		a.allowance.Fit(load.Charged)
	}
	a.allowance.Repeated(load.Repeated)
	a.count(q, p, load.Charged+q.granted)
	a.grant()
}

// wait queues a QP that has run out of credit, unless it has yet to learn whether its first packets are answered.
func (a *account) wait(q *QP) {
	l := q.lineToJoin()
	if l == &q.share.untried && q.counted > 0 && q.transport.Outstanding() {
		return
	}
	needs, divisible := q.transport.Needs()
	if divisible && !q.answered {
		needs = 1
	}
	q.wants, q.needs = q.transport.Wants(a.engine.credit.quantum), needs
	if q.line != l {
		a.engine.counters[transport.CreditWaits]++
		if l == &q.share.untried {
			a.lastToArrive = q
		}
		l.add(q)
		a.grant()
	}
}

func (a *account) patience() Time { return cmp.Or(a.peer.path.Patience(), transport.ProbeInterval) }

// grant serves the QPs that wait, as far as the credit goes.
func (a *account) grant() {
	now, path := a.engine.turn.Now, &a.peer.path
	if a.inFlight() <= a.drainTo {
		a.drainTo = 0
	}
	if sent := a.unreliableSent; sent > 0 && (a.inFlight() == 0 || path.Overtaken(a.unreliableSince) || now-a.unreliableSince >= a.patience()) {
		a.unreliableSent, a.unreliable.used = 0, a.unreliable.used-sent
		a.follow(now, path, sent, a.inFlight())
	}
	for _, p := range [...]*pool{&a.answered, &a.doubtful, &a.unreliable} {
		if p.lines.Len() > 0 && !a.grantFrom(p) {
			a.setTimer()
		}
	}
}

// grantsInLimit keeps several turns in flight, however small the limit.
const grantsInLimit = 4

// grantFrom reports whether all that waited are served.
func (a *account) grantFrom(p *pool) bool {
	for q := p.first(); q != nil; q = p.first() {
		parts := grantsInLimit
		if p == &a.doubtful {
			parts = max(parts, p.waiting) // one packet shows whether a QP's peer is there
		}
		packets := max(min(q.wants, a.limit()/parts), 1)
		if packets > a.room(q, p) {
			if p != &a.unreliable && !a.alone(q) {
				a.allowance.Wanted()
			}
			return false
		}
		p.rotate()
		a.give(q, packets)
	}
	return true
}

// give sets credit aside for the next turn of a QP that waits, and returns how much.
func (a *account) give(q *QP, packets int) int {
	packets = max(packets, q.needs)
	q.granted += packets
	a.count(q, q.line.pool, q.counted+packets)
	q.leaveLine()
	a.engine.schedule(q)
	return packets
}

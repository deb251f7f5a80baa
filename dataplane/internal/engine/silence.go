package engine

import "github.com/roced/roced/dataplane/internal/transport"

// What an account does while QPs wait for credit that no answer brings back.

type silence struct {
	timer                      timer
	sentAt, sweptAt, toppedAt  Time
	doublings                  int // of the top-ups
	backoff                    int // top-ups since the peer was heard
	lastAnswered, lastToArrive *QP // the likeliest to be answered
}

const (
	maxDoublings = 20
	// A top-up serves at most this part of the QPs that wait, so each has one in every timeout; or at least this many.
	topUpPart = 4
)

// noteAnswer begins the top-ups anew if the answer is late, since the silence was then the peer's and not that of some QPs.
func (a *account) noteAnswer(q *QP) {
	a.lastAnswered, a.backoff = q, 0
	if q.overdue || a.waiting() == 0 {
		a.doublings = 0
	}
}

func (s *silence) forget(q *QP) {
	if s.lastAnswered == q {
		s.lastAnswered = nil
	}
	if s.lastToArrive == q {
		s.lastToArrive = nil
	}
}

func (a *account) setTimer() {
	now := a.engine.turn.Now
	sweepEvery := max(a.patience()/2, min((now-a.peer.path.HeardAt())/2, transport.ProbeInterval))
	a.engine.timers.noLaterThan(&a.timer, max(min(a.sweptAt+sweepEvery, a.topUpAt()), now+1))
}

func (a *account) expire() {
	a.sweep()
	if a.engine.turn.Now >= a.topUpAt() {
		a.topUp()
	}
	a.grant()
}

// sweep takes back the credit for packets that have been overtaken, and that which a stalled client cannot use.
func (a *account) sweep() {
	a.sweptAt = a.engine.turn.Now
	for i := len(a.holders) - 1; i >= 0; i-- {
		q := a.holders[i]
		q.transport.WriteOff(a.sweptAt)
		packets := q.transport.Charged()
		if !q.client.stalled() {
			packets += q.granted
		}
		a.count(q, q.pool, packets)
	}
}

// topUpAt backs off as a QP's probes do.
func (a *account) topUpAt() Time {
	if a.waiting() == 0 {
		return Never
	}
	wait := a.patience()
	return max(a.peer.path.SilentSince(), a.sentAt, a.toppedAt) + max(wait, min(wait<<a.backoff, transport.ProbeInterval))
}

// topUp lets QPs send a packet each although the account is used up, since a peer that has lost its core looks the same
// as one whose QPs have gone. It begins with one packet and doubles. So a peer that stalls for 100 ms gets a few hundred
// more, and yet each of 100,000 QPs has been tried before its retries could end.
func (a *account) topUp() {
	a.toppedAt = a.engine.turn.Now
	for _, q := range [...]*QP{a.lastAnswered, a.lastToArrive} {
		if q != nil && q.line != nil && !q.client.stalled() {
			a.give(q, 1)
		}
	}
	for _, p := range [...]*pool{&a.answered, &a.doubtful} {
		packets, qps := 1<<a.doublings, max(p.waiting/topUpPart, topUpPart)
		for q := p.first(); q != nil && packets > 0 && qps > 0; q = p.first() {
			if a.engine.lanes[q.lane()].full {
				return // the silence may be the link's doing
			}
			p.rotate()
			packets, qps = packets-a.give(q, 1), qps-1
		}
	}
	a.doublings, a.backoff = min(a.doublings+1, maxDoublings), min(a.backoff+1, maxDoublings)
}

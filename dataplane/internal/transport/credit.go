package transport

import (
	"cmp"

	"github.com/roced/roced/dataplane/internal/congestion"
)

// The QP's side of the sending rule, which the driver keeps for each peer. Every request packet, whether it is
// new, repeated or a probe, passes admit and is then given to spend. A READ stands for the packets of its response.

// charges are what the QP has spent of its peer's credit.
type charges struct {
	charged  int // packets that may be on their way
	repeated int // since the last answer
	refused  seq // an RNR NAK, and no loss, is why the packets before this are repeated
	needed   int // by the request that last found no credit
}

// admit returns how many of count packets the turn, the credit and the rate let go now. If none, it also says what to wait for.
func (q *QP) admit(t *Turn, count int) (int, Next) {
	r := &q.req
	switch {
	case t.Quota <= 0:
		return 0, NeedTurn
	case t.Credit <= 0:
		r.needed, t.LacksCredit = 1, true
		r.recovery.need(t.Now, true)
		return 0, Idle
	}
	count = min(count, t.Quota, t.Credit)
	if r.rtt.Long() {
		count = r.congestion.Pace(t.Now, count)
	}
	count = r.congestion.Allow(t.Now, congestion.Requests, count, q.mtu)
	if count == 0 {
		return 0, Idle
	}
	return count, progressed
}

// admitRequestFor is admit for one packet that asks for several. Those may overdraw the credit.
func (q *QP) admitRequestFor(t *Turn, packets int) Next {
	_, next := q.admit(t, 1)
	q.req.needed = packets
	return next
}

// spend accounts for packets that were sent or asked for, before the flight includes them.
func (q *QP) spend(t *Turn, from seq, packets, sentPackets, sentBytes int) {
	r, to := &q.req, from+seq(packets)
	if packets == 0 {
		return
	}
	t.Credit -= packets
	r.charged += packets
	r.recovery.sending(t.Now, from, to)
	r.congestion.Sent(t.Now, congestion.Requests, sentBytes, sentPackets)
	if r.rtt.Long() {
		r.congestion.Paced(packets)
	}
	if again := min(to, r.high) - from; again > 0 {
		q.stats.Retransmits += uint64(again)
		t.Counters[Retransmits] += uint64(again)
		if from >= r.refused {
			r.repeated += int(again)
		}
	}
}

// Load is what a QP puts on its path.
type Load struct {
	Charged   int // packets that may be on their way
	Delivered int // those that have left the path since the last call; on UC, those that have entered it
	Repeated  int // since the last call, or as soon as the peer has shown that it is there
}

// Load returns the QP's load. While the QP is Unanswered that only grows: going back takes nothing out of a queue.
func (q *QP) Load() (l Load) {
	r := &q.req
	switch {
	case !q.sending():
		r.charged = 0
	case !r.recovery.unanswered:
		inFlight := int(r.next-r.unacked) - r.departed
		if q.selective != nil {
			inFlight += q.selective.board.lostPackets // see sendRepairs
		}
		l.Delivered = max(r.charged-max(inFlight, 0), 0)
		l.Repeated, r.repeated = r.repeated, 0
	}
	r.charged -= l.Delivered
	l.Charged = r.charged
	return l
}

// Charged is Load's, also while the QP is Staged.
func (q *QP) Charged() int { return q.req.charged }

// Done reports whether all the requests that the QP has seen are complete.
func (q *QP) Done() bool { return q.req.head == q.req.posted }

// Outstanding reports whether an answer, or else a timer, is to come.
func (q *QP) Outstanding() bool { return q.req.next != q.req.unacked && !q.req.recovery.excused() }

// Unanswered reports whether a packet is overdue, and the peer's QP has said nothing since.
func (q *QP) Unanswered() bool { return q.req.recovery.unanswered }

// WriteOff takes the QP's packets out of its load if the peer has answered later ones, and they have had their time.
func (q *QP) WriteOff(now Time) {
	if g := &q.req.recovery; q.path.Overtaken(g.sentAt) && now-g.sentAt >= cmp.Or(q.path.Patience(), ProbeInterval) {
		q.req.charged = 0
	}
}

// Wants returns the credit that the QP could use in one turn, up to about limit.
func (q *QP) Wants(limit int) int {
	r := &q.req
	unsent := 0
	if r.sending != r.fetched {
		unsent = int(r.at(r.fetched-1).end - r.next)
	}
	for i := r.fetched; i != r.posted && unsent < limit; i++ {
		unsent += q.packetsFor(int(q.cfg.SQ.Slot(i).Send().Length))
	}
	if q.reliable() {
		unsent = min(unsent, r.room())
	}
	return max(min(int(r.probesDue)+max(unsent, 0), limit), 1)
}

// Needs is for a QP that lacks credit. It returns the credit that the next request takes, and whether that can begin with less.
func (q *QP) Needs() (packets int, divisible bool) { return q.req.needed, q.req.mayLead() }

// ForgetTiming is for a QP whose answers the driver holds up. They then measure nothing.
func (q *QP) ForgetTiming() { q.req.recovery.timed = noSeq }

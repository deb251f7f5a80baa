package transport

import (
	"slices"
	"time"

	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
)

// What a QP and a CQ can tell of work that does not move. Nothing here changes what they do.

// Oldest describes the request at the head of the send queue. Its Op is empty if there is none.
func (q *QP) Oldest(now Time) cause.Oldest {
	const longestRNRWait = time.Second
	r, since := &q.req, q.troubles.oldestSince
	if !q.sending() || r.head == r.fetched {
		return cause.Oldest{}
	}
	why := q.unanswered()
	if refused := q.troubles.refusedAt; refused >= since && now-refused < longestRNRWait {
		why = q.peerHasNoReceive()
	}
	w := r.at(r.head)
	return cause.Oldest{
		ID: q.cfg.SQ.Slot(r.head).Send().ID, Op: w.op().name, Length: w.length, Age: now - since, PSN: uint32(r.unacked.psn()), Cause: *why,
	}
}

// Dropped is work that a reset or the destruction of its QP has ended with no completion.
type Dropped struct {
	QP              uint32
	Sends, Receives int    // of the sends, only signalled ones count
	ID              uint64 // of the oldest send
	Destroyed       bool
	at              Time
}

// cqTroubles is what a CQ remembers in order to explain itself. Its lock guards it.
type cqTroubles struct {
	pushedAt Time
	consumer uint32 // at that time
	heldFrom Time   // the oldest completion at that time had lain since then, at least
	dropped  *Dropped
	// The program has polled at some time after polledAt. lookedAt is the latest call of Look.
	lookedAt, polledAt Time
}

// notePush is told of completions before they are published.
func (cq *CQ) notePush(now Time, consumer uint32, wcs []rdma.WC) {
	w := &cq.troubles
	if consumer != w.consumer || cq.ring.Distance(consumer, cq.head) == 0 {
		w.heldFrom = now
	}
	w.pushedAt, w.consumer = now, consumer
	if d := w.dropped; d != nil && slices.ContainsFunc(wcs, func(wc rdma.WC) bool { return d.Sends == 0 || wc.ID == d.ID }) {
		w.dropped = nil // the program has posted it again
	}
}

// NoteDropping is called before a QP is reset or destroyed. It reads only the rings, so any goroutine may call it.
func (cfg *Config) NoteDropping(now Time, destroyed bool) {
	const mostRead = 4096
	cq, sq := cfg.SendCQ, &cfg.SQ
	d := Dropped{QP: uint32(cfg.Number), Destroyed: destroyed, at: now}
	count := func(id uint64) {
		if d.Sends == 0 {
			d.ID = id
		}
		d.Sends++
	}
	cq.mu.Lock() // a request then has either its slot or its completion
	tail, ready := cq.ring.Peek()
	for i := range uint32(min(ready, mostRead)) {
		if wc := cq.ring.Slot(tail + i).WC(); wc.QPN == d.QP && wc.Opcode < rdma.WCRecv {
			count(wc.ID)
		}
	}
	tail, ready = sq.Peek()
	for i := range uint32(min(ready, mostRead)) {
		if e := sq.Slot(tail + i).Send(); cfg.SignalAll || e.Flags&rdma.SendSignaled != 0 {
			count(e.ID)
		}
	}
	if d.Sends > 0 {
		cq.troubles.dropped = &d
	}
	cq.mu.Unlock()
	if cfg.RQ.shared || cfg.RQ.ring.Len() == 0 {
		return
	}
	cq = cfg.RecvCQ
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if earlier := cq.troubles.dropped; earlier == nil || earlier.Sends == 0 {
		cq.troubles.dropped = &Dropped{QP: d.QP, Receives: cfg.RQ.ring.Len(), Destroyed: destroyed, at: now}
	}
}

// CQStatus is a snapshot of a CQ.
type CQStatus struct {
	Held   int
	Oldest rdma.WC
	// Still is how long the oldest completion has lain at least. If there is none, it is the time since the last one, or since the drop.
	Still                      Time
	Armed, ArmedForAny, Raised bool // Raised: a quiet event waits
	Dropped                    *Dropped
	Polled                     bool // the program still polls it, long after the drop; only a second look can tell
}

// Look returns a snapshot.
func (cq *CQ) Look(now Time) CQStatus {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	w, tail := &cq.troubles, cq.ring.Consumer()
	s := CQStatus{Held: cq.ring.Distance(tail, cq.head), Still: now - w.pushedAt, Raised: cq.arm.Fired(), Dropped: w.dropped}
	s.Armed, s.ArmedForAny = cq.arm.Armed()
	switch {
	case s.Held > 0:
		s.Oldest = *cq.ring.Slot(tail).WC()
		if tail == w.consumer {
			s.Still = now - w.heldFrom
		}
	case w.dropped != nil:
		const lately = 2 * time.Second
		if cq.arm.AskPolled() {
			w.polledAt = w.lookedAt
		}
		quietFrom := max(w.pushedAt, w.dropped.at)
		w.lookedAt, s.Still = now, now-quietFrom
		s.Polled = w.polledAt-quietFrom >= cause.Patience/2 && now-w.polledAt < lately
	}
	return s
}

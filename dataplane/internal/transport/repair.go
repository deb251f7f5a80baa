package transport

import (
	"math/bits"

	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// The QP's side of retransmission: it passes on what happens, carries out the repairs, and keeps the counters.

// progress moves the oldest unacknowledged packet forward.
func (r *requester) progress(now Time, unacked seq) {
	packets, inFlight := int(unacked-r.unacked), int(r.next-r.unacked)
	r.unacked, r.next, r.probes, r.probesDue = unacked, max(r.next, unacked), 0, 0
	r.recovery.acknowledged(now)
	r.congestion.Acknowledged(now, packets, inFlight)
	if r.empty() {
		r.unasked = 0
		r.acks.allAcknowledged()
	}
}

// rewind goes back to the oldest unacknowledged packet.
func (q *QP) rewind() {
	r := &q.req
	r.next, r.sending, r.probesDue, r.unasked = r.unacked, r.acking, 0, 0
	r.rdAtomics, r.innerParts = 0, 0
	q.forgetGaps()
}

func (q *QP) forgetGaps() {
	if q.selective != nil {
		q.selective.board.forget(q.req.unacked)
		q.req.departed = 0
	}
}

// goBack acts on a sure sign of loss.
func (q *QP) goBack(t *Turn) {
	r := &q.req
	t.Counters[SequenceNAKsReceived]++
	r.congestion.WentBack(t.Now, int64(r.unacked), int64(r.high))
	r.recovery.lost(t.Now, r.unacked, r.high)
	q.rewind()
}

func (q *QP) receiveRNR(t *Turn, syndrome wire.Syndrome, s seq) {
	r := &q.req
	q.stats.RNRsRcvd++
	t.Counters[RNRsReceived]++
	switch r.recovery.rnrNAK(t.Now, syndrome.RNRDelay()) {
	case goBack:
		q.noteRNR(t)
		r.refused = r.high
		q.rewind()
	case retryLimit:
		t.Counters[RNRRetriesExceeded]++
		q.abort(t, r.indexOf(s), rdma.WCRNRRetryExceeded, q.peerHasNoReceive())
	}
}

func (r *requester) deadline() Time { return r.recovery.deadline(r.acks.extraWait()) }

func (q *QP) expireRequests(t *Turn) {
	r := &q.req
	if late := t.Now - max(r.deadline(), r.recovery.sentAt); late > ProbeInterval {
		r.recovery.heldUp(t.Now, late)
	}
	if t.Now < r.deadline() {
		return
	}
	switch what := r.recovery.expire(t.Now); what {
	case probe, probeAgain:
		q.noteSilence(t)
		t.Counters[Probes]++
		r.acks.probed(t.Now)
		q.startProbe(what)
	case goBack:
		q.countTimeout(t)
		r.congestion.TimedOut(t.Now, int64(r.high))
		q.rewind()
	case retryLimit:
		q.countTimeout(t)
		if q.MayMigrate() {
			q.migrate(t)
			return
		}
		t.Counters[RetriesExceeded]++
		q.abort(t, r.indexOf(r.unacked), rdma.WCRetryExceeded, q.unanswered())
		q.completeSends(t)
	}
}

// cheapReplay is a flight that is small enough to be sent again at every probe.
const cheapReplay = 16

func (q *QP) startProbe(what repair) {
	r, s := &q.req, q.selective
	r.probes++
	switch {
	case q.agreed():
		q.survey()
	case s != nil && s.board.awaiting: // the peer is no roced, or the greeting was lost
		s.board.greetingDue = true
		if what == probeAgain {
			q.rewind()
		}
	case r.rdAtomics > 0 && r.next-r.unacked > cheapReplay && bits.OnesCount(r.probes) != 1:
		// Each probe has whole READs sent again, which may be what holds a slow peer up. So these keep backing off.
	case what == probeAgain && r.holder(r.unacked).op().mask.Has(wire.RdAtomic):
		q.rewind() // this asks for the whole response again, so the first probe leaves it out
	default:
		r.probesDue = 2
	}
}

func (q *QP) countTimeout(t *Turn) {
	q.stats.Timeouts++
	t.Counters[Timeouts]++
}

// sendProbes repeats the oldest and the newest packet. If the oldest was lost,
// it ends the responder's silence after its NAK; the newest then draws an ACK
// of everything, or a NAK of what is missing.
func (q *QP) sendProbes(t *Turn) Next {
	r := &q.req
	for ; r.probesDue > 0; r.probesDue-- {
		s, newest := r.unacked, r.probesDue == 1
		if newest {
			s = r.next - 1
		}
		index := r.indexOf(s)
		switch w := r.at(index); {
		case w.failed(), !newest && (s == r.next-1 || w.op().mask.Has(wire.RdAtomic)):
			continue
		case w.op().mask.Has(wire.RdAtomic):
			// Once Linux has repeated the end of a READ, it ignores requests for what lies before that.
			from := max(r.unacked, w.partStart(s))
			if next := q.admitRequestFor(t, int(s+1-from)); next != progressed {
				return next
			}
			q.sendRdAtomicRequest(t, index, from, int(s+1-from), int(s+1-from))
		default:
			if n, next := q.admit(t, 1); n == 0 {
				return next
			}
			if _, next := q.sendPackets(t, index, s, 1, 1); next == NeedLoad || next == NeedTurn {
				return next
			}
		}
	}
	return progressed
}

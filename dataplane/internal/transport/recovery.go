package transport

import (
	"fmt"
	"time"

	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// Loss is repaired by go-back-N, set off in three ways. A NAK, or a gap in the
// responses, acts at once. Silence for a few round trips sends a probe, which
// draws an ACK or a NAK. Only silence for the QP's whole timeout spends a retry.

const (
	// A software peer can be off its CPU for tens of milliseconds, so shorter timeouts are raised.
	minTimeoutCode = 14
	timeoutUnit    = 4096 * time.Nanosecond
	retryForever   = 7 // as an RNR retry count

	minProbeWait    = 2 * time.Millisecond
	firstProbeWait  = 100 * time.Millisecond // until a round trip has been measured
	maxProbeWait    = 2 * time.Second
	probesInTimeout = 4
)

type recovery struct {
	waitingSince Time // the last progress or timeout
	quietSince   Time // the last progress or packet sent
	askUntil     Time // until then, every message asks for its ACK
	rnrUntil     Time // 0 unless an RNR timer is running
	retries      uint8
	rnrRetries   uint8
	backoff      uint8 // of the probe timer
	probesDue    uint8
	probed       bool // a timer has fired since the last progress
	cautious     bool // after an RNR NAK: one packet at a time, until one is taken
	lastGap      seq  // the latest response seen beyond a gap
	timed        seq  // the packet whose round trip is being measured
	timedAt      Time
}

// room is how many more packets may be outstanding.
func (r *requester) room() int {
	size := r.window.size
	if r.cautious {
		size = 1
	}
	return size - int(r.sendSeq-r.unacked)
}

// startTiming measures a round trip, unless a timer has made it unclear which copy an ACK answers.
func (r *requester) startTiming(now Time, s seq) {
	if r.timed == noSeq && !r.probed {
		r.timed, r.timedAt = s, now
	}
}

// progress moves unacked forward.
func (r *requester) progress(now Time, unacked seq) {
	if r.timed != noSeq && unacked > r.timed {
		r.rtt.sample(now - r.timedAt)
		r.timed, r.backoff = noSeq, 0
	}
	if !r.rtt.bloated() || r.window.size < initialWindow {
		r.window.grow(int(unacked - r.unacked))
	}
	r.unacked, r.sendSeq = unacked, max(r.sendSeq, unacked)
	r.waitingSince, r.quietSince = now, now
	r.retries, r.rnrRetries, r.probesDue, r.probed, r.cautious = 0, 0, 0, false, false
}

// rewind goes back to the oldest unacknowledged packet.
func (r *requester) rewind() {
	r.sendSeq, r.next, r.answers, r.timed, r.probesDue = r.unacked, r.acking, 0, noSeq, 0
}

// lost acts on a sure sign of loss.
func (q *QP) lost(t *Turn) {
	r := &q.req
	t.Counters[SequenceNAKsReceived]++
	if r.rnrUntil == 0 {
		r.window.shrink(r.unacked, r.high, r.rtt.queueing())
		r.rewind()
	}
}

// responseGap acts on a response that lies beyond a missing one. Those that
// follow it say nothing new, until their numbers start over.
func (q *QP) responseGap(t *Turn, s seq) {
	r := &q.req
	if s < r.sendSeq && (r.lastGap == noSeq || s < r.lastGap) {
		q.lost(t)
	}
	r.lastGap = s
}

func (q *QP) notReady(t *Turn, syndrome wire.Syndrome, s seq) {
	r := &q.req
	q.stats.RNRsRcvd++
	t.Counters[RNRsReceived]++
	if r.rnrUntil != 0 {
		return
	}
	if q.attr.RNRRetry != retryForever {
		if r.rnrRetries >= q.attr.RNRRetry {
			t.Counters[RNRRetriesExceeded]++
			q.abort(t, r.indexOf(s), rdma.WCRNRRetryExceeded, fmt.Errorf("the peer had no receive posted, %d times", r.rnrRetries+1))
			return
		}
		r.rnrRetries++
	}
	r.rewind()
	r.rnrUntil, r.cautious, r.retries, r.probed = t.Now+syndrome.RNRDelay(), true, 0, false
}

func (q *QP) timeoutAt() Time {
	if q.attr.Timeout == 0 {
		return Never
	}
	return q.req.waitingSince + timeoutUnit<<max(q.attr.Timeout, minTimeoutCode)
}

// probeAt backs off, but leaves several probes in each timeout: on a very lossy
// path, one try for each of eight timeouts would too often all be lost.
func (q *QP) probeAt() Time {
	r := &q.req
	if r.sendSeq == r.unacked {
		return Never
	}
	longest := min(maxProbeWait, (q.timeoutAt()-r.waitingSince)/probesInTimeout)
	wait := min(firstProbeWait, longest)
	if r.rtt.smoothed != 0 {
		wait = max(minProbeWait, 2*r.rtt.smoothed+4*r.rtt.deviation)
	}
	return r.quietSince + max(wait, min(wait<<r.backoff, longest))
}

func (q *QP) requestDeadline() Time {
	switch r := &q.req; {
	case r.rnrUntil != 0:
		return r.rnrUntil
	case r.unacked == r.high:
		return Never
	default:
		return min(q.timeoutAt(), q.probeAt())
	}
}

func (q *QP) expireRequests(t *Turn) {
	r := &q.req
	switch {
	case t.Now < q.requestDeadline():
	case r.rnrUntil != 0:
		r.rnrUntil, r.waitingSince = 0, t.Now
	case t.Now >= q.timeoutAt():
		q.timedOut(t)
	default:
		t.Counters[Probes]++
		if r.sinceAckReq > 0 {
			r.askUntil = t.Now + askingTime
		}
		again := r.probed
		r.quietSince, r.backoff, r.probed, r.timed = t.Now, min(r.backoff+1, 10), true, noSeq
		r.lastGap, r.probesDue = noSeq, 2
		if again && r.holder(r.unacked).op().mask.Has(wire.Answered) {
			r.rewind() // its whole response is asked for again, so the first probe leaves it out
		}
	}
}

func (q *QP) timedOut(t *Turn) {
	r := &q.req
	q.stats.Timeouts++
	t.Counters[Timeouts]++
	if r.retries >= q.attr.RetryCount {
		t.Counters[RetriesExceeded]++
		q.abort(t, r.indexOf(r.unacked), rdma.WCRetryExceeded, fmt.Errorf("QP %#x at %v did not acknowledge PSN %#x in %d tries",
			q.attr.DestQP, q.attr.Address.Dst, r.unacked.psn(), r.retries+1))
		q.completeSends(t)
		return
	}
	r.retries++
	r.waitingSince, r.probed, r.lastGap = t.Now, true, noSeq
	r.window.collapse(r.high)
	r.rewind()
}

// sendProbes repeats the oldest and the newest packet. If the oldest was lost,
// it ends the responder's silence after its NAK; the newest then draws an ACK
// of everything, or a NAK of what is missing.
func (q *QP) sendProbes(t *Turn) Next {
	r := &q.req
	for ; r.probesDue > 0; r.probesDue-- {
		s, newest := r.unacked, r.probesDue == 1
		if newest {
			s = r.sendSeq - 1
		}
		index := r.indexOf(s)
		switch w := r.at(index); {
		case w.status != uint8(rdma.WCSuccess), !newest && (s == r.sendSeq-1 || w.op().mask.Has(wire.Answered)):
			continue
		case w.op().mask.Has(wire.Answered):
			// Once Linux has repeated the end of a READ, it ignores requests for what lies before that.
			from := max(r.unacked, q.partStart(w, s))
			q.askFor(t, index, from, int(s+1-from))
		default:
			if _, next := q.sendPackets(t, index, s, 1); next == NeedLoad {
				return next
			}
		}
		q.stats.Retransmits++
		t.Counters[Retransmits]++
	}
	return Idle
}

package transport

import (
	"cmp"
	"time"

	"github.com/roced/roced/dataplane/internal/congestion"
	"github.com/roced/roced/internal/rdma"
)

// repair is what a QP is to do about a sign of loss.
type repair uint8

const (
	noRepair   repair = iota
	goBack            // send everything again, from the oldest unacknowledged packet
	probe             // send the oldest and the newest packet again
	probeAgain        // the same, after a probe that drew nothing
	retryLimit        // give up
)

// retransmission decides when a requester sends again, and when it gives up. It is
// told what happens and the time, and answers with a repair, which the QP carries out.
//
// A NAK, or a gap in the responses, acts at once; selective repeat replaces that. A packet that is overdue
// by a few round trips draws a probe, and one that is overdue by the QP's whole timeout spends a retry.
//
// A packet is overdue only once it cannot be waiting in a queue: the peer has answered a later one, of any QP,
// or has answered nothing for that long. What has not been sent is never overdue. So neither a busy peer nor
// the wait for credit costs a retry.
type retransmission struct {
	attr   *rdma.QPAttr
	flight *flight
	rtt    *congestion.RTT
	path   **Path // the driver may change it

	neededSince  Time // it has had something to send since then, with or without the credit
	waitingSince Time // the last progress or timeout
	quietSince   Time // the last progress, probe or packet sent
	sentAt       Time // the latest packet
	triedAt      Time // the packet whose loss would spend the next retry; 0 if that is still to be sent
	refusedAt    Time // the latest answer, if it brought no progress
	rnrUntil     Time // 0 unless an RNR timer is running
	retries      uint8
	rnrRetries   uint8
	backoff      uint8 // of the probe timer
	expired      bool  // a timer has fired since the last progress
	unanswered   bool  // and since the last answer
	heard        bool  // an answer has come since the latest packet or timer
	blocked      bool  // its latest turn has ended for want of credit
	rnrRecovery  bool  // after an RNR NAK: one packet at a time, until one is taken
	doubtful     bool  // the answer to the timed packet may be to a repeat
	lastGap      seq   // the latest response seen beyond a gap
	timed        seq   // the packet whose round trip is being measured, or noSeq
	timedAt      Time
}

const (
	// A software peer can be off its CPU for tens of milliseconds, so shorter timeouts are raised.
	minTimeoutCode = 14
	timeoutUnit    = 4096 * time.Nanosecond
	retryForever   = 7 // as an RNR retry count

	firstProbeWait  = 100 * time.Millisecond // until a round trip has been measured
	maxProbeWait    = 2 * time.Second
	maxBackoff      = 10
	probesInTimeout = 4
	// A timeout lasts for so many round trips without their queues, and all the retries for so many with them.
	tripsInTimeout, tripsInRetries = 8, 4
	// While the peer is silent there is no repair to wait for, and a try takes only so many: the patience after a first sample.
	tripsInTry = 4

	// ProbeInterval is the longest wait between probes, with the shortest timeout.
	ProbeInterval = timeoutUnit << minTimeoutCode / probesInTimeout
)

// need is told that the QP has a packet to send, and whether it lacks the credit.
func (g *retransmission) need(now Time, blocked bool) {
	if g.flight.empty() && !g.blocked {
		g.neededSince = now
	}
	g.blocked = blocked
}

// excused reports that the peer has answered, and that it is for want of credit that the QP has not gone on. No timer runs then.
func (g *retransmission) excused() bool { return g.heard && g.blocked }

// sending is told of every request packet, before the flight includes it.
func (g *retransmission) sending(now Time, from, to seq) {
	if g.excused() {
		g.triedAt = now
	}
	g.need(now, false)
	if g.flight.empty() {
		g.waitingSince, g.triedAt = now, now
	}
	g.heard = false
	g.quietSince, g.sentAt, g.triedAt = now, now, cmp.Or(g.triedAt, now)
	g.doubtful = g.doubtful || g.unanswered || from <= g.timed && g.timed < min(to, g.flight.high)
}

// lost is told of packets that are known to be, whose ACK then measures nothing.
func (g *retransmission) lost(now Time, from, to seq) {
	if from <= g.timed && g.timed < to {
		g.timed = noSeq
	}
	g.quietSince = now
}

// askedForAck times only a packet's first copy, since an ACK does not say which one it answers.
func (g *retransmission) askedForAck(now Time, s seq) {
	if g.timed == noSeq && s >= g.flight.high {
		g.timed, g.timedAt, g.doubtful = s, now, false
	}
}

// timedPacketArrived may be called while the packet lies beyond a gap.
func (g *retransmission) timedPacketArrived(now Time) {
	path, took := *g.path, now-g.timedAt
	path.Answered(g.timedAt)
	g.timed = noSeq
	// A first sample that has outlasted a timer which never fired shows that this node had no core, and nothing would correct it.
	late := path.Smoothed() == 0 && !g.expired && took > g.patience(g.timeout())
	switch {
	case !g.doubtful && !late:
		g.rtt.Sample(path, now, took)
		g.backoff = 0
	case took >= g.longestProbeWait(): // else the backoff will outlast the next one
		path.Doubt(took)
	}
}

// answered is told of each answer to what is in flight, before it takes effect.
func (g *retransmission) answered(now Time) {
	(*g.path).Heard(now)
	g.refusedAt, g.heard, g.unanswered = now, true, false
}

// probeAnswered is told of an answer that can only be to the latest probe. If that was quick, the earlier ones were lost and not late.
func (g *retransmission) probeAnswered(now Time) {
	if now-g.sentAt < (*g.path).Patience() {
		g.backoff = 0
	}
}

// acknowledged is told when the flight's oldest packet has moved on.
func (g *retransmission) acknowledged(now Time) {
	if g.timed != noSeq && g.flight.unacked > g.timed {
		g.timedPacketArrived(now)
	}
	g.waitingSince, g.quietSince, g.triedAt, g.refusedAt = now, now, g.sentAt, 0
	if g.flight.next == g.flight.unacked {
		g.triedAt = 0
	}
	g.retries, g.rnrRetries = 0, 0
	g.expired, g.unanswered, g.blocked, g.rnrRecovery = false, false, false, false
}

func (g *retransmission) sequenceNAK() repair {
	if g.rnrUntil != 0 {
		return noRepair
	}
	return goBack
}

// responseGap acts on the first response beyond a missing one. Those that
// follow it say nothing new, until their numbers start over.
func (g *retransmission) responseGap(s seq) repair {
	first := g.lastGap == noSeq || s < g.lastGap
	g.lastGap = s
	if first && s < g.flight.next {
		return g.sequenceNAK()
	}
	return noRepair
}

// responded is told of a response that came in order.
func (g *retransmission) responded() { g.lastGap = noSeq }

func (g *retransmission) rnrNAK(now, delay Time) repair {
	if g.rnrUntil != 0 {
		return noRepair
	}
	if g.rnrRecovery {
		(*g.path).Answered(g.triedAt)
	}
	if g.attr.RNRRetry != retryForever {
		if g.rnrRetries >= g.attr.RNRRetry {
			return retryLimit
		}
		g.rnrRetries++
	}
	g.rnrUntil, g.rnrRecovery, g.retries, g.expired = now+delay, true, 0, false
	g.timed, g.triedAt = noSeq, 0
	return goBack
}

// timeout leaves time for a repair on a path that is too long for the QP's own. It is 0 if the QP never gives up.
func (g *retransmission) timeout() Time { return g.timeoutOf(tripsInTimeout) }

func (g *retransmission) timeoutOf(trips Time) Time {
	if g.attr.Timeout == 0 {
		return 0
	}
	path := *g.path
	return max(timeoutUnit<<max(g.attr.Timeout, minTimeoutCode), trips*path.Least(),
		tripsInRetries*path.Smoothed()/Time(g.attr.RetryCount+1))
}

func (g *retransmission) longestProbeWait() Time {
	if timeout := g.timeout(); timeout != 0 {
		return min(maxProbeWait, timeout/probesInTimeout)
	}
	return maxProbeWait
}

// patience is how long an answer may take. It leaves time for a last try.
func (g *retransmission) patience(timeout Time) Time {
	patience := (*g.path).Patience()
	if timeout == 0 {
		return cmp.Or(patience, firstProbeWait)
	}
	return min(cmp.Or(patience, min(firstProbeWait, timeout/probesInTimeout)), timeout*Time(max(g.attr.RetryCount, 1)))
}

// overdueFrom returns the time from which to count the wait for a packet: since, or silentSince while the packet may be in a queue.
func (g *retransmission) overdueFrom(since, silentSince, sentAt Time) Time {
	if g.refusedAt > sentAt || (*g.path).Overtaken(sentAt) {
		return since
	}
	return max(since, silentSince)
}

func (g *retransmission) timeoutAt(timeout, patience Time) Time {
	if timeout == 0 || g.triedAt == 0 {
		return Never
	}
	return max(g.overdueFrom(g.waitingSince, (*g.path).SilentSince(), g.triedAt)+timeout, g.triedAt+patience)
}

// peerDeadAt is when the peer will have answered nothing for as long as all the retries last. The QP then gives up
// although others have had the credit for most of its tries. But it waits out two timeouts of its own, so it is not failed unheard.
func (g *retransmission) peerDeadAt(timeout Time) Time {
	if timeout == 0 || g.retries == 0 {
		return Never
	}
	at := max(g.neededSince, (*g.path).SilentSince()) + g.timeoutOf(tripsInTry)*Time(g.attr.RetryCount+1)
	if g.retries == 1 {
		return max(at, g.waitingSince+timeout)
	}
	return at
}

// probeAt backs off, but leaves several probes in each timeout: on a very lossy
// path, one try for each of eight timeouts would too often all be lost.
func (g *retransmission) probeAt(wait Time) Time {
	if g.flight.next == g.flight.unacked || g.unanswered && g.blocked {
		return Never
	}
	if g.backoff > 0 {
		wait = max(wait, min(wait<<g.backoff, g.longestProbeWait()))
	}
	return g.overdueFrom(g.quietSince, (*g.path).HeardAt(), g.sentAt) + wait // a probe is too cheap to wait for the peer's data
}

// deadline is when expire is due. The ACK of the latest packet may take extraWait more than a round trip.
func (g *retransmission) deadline(extraWait Time) Time {
	switch {
	case g.rnrUntil != 0:
		return g.rnrUntil
	case g.flight.empty(), g.excused():
		return Never
	}
	timeout := g.timeout()
	patience := g.patience(timeout)
	return min(g.peerDeadAt(timeout), g.timeoutAt(timeout, patience), g.probeAt(patience+extraWait))
}

// heldUp is told that a timer has fired late. Whatever has kept this node from its core may have kept the peer too,
// so that time is no part of its silence, and it gets another timeout.
func (g *retransmission) heldUp(now, late Time) {
	g.neededSince = min(max(g.neededSince, (*g.path).SilentSince())+late+g.timeout(), now)
}

func (g *retransmission) expire(now Time) repair {
	if g.rnrUntil != 0 {
		g.rnrUntil, g.waitingSince, g.neededSince = 0, now, now
		return noRepair
	}
	again, timeout := g.expired, g.timeout()
	timedOut := now >= g.timeoutAt(timeout, g.patience(timeout))
	g.expired, g.unanswered, g.heard, g.blocked, g.lastGap = true, true, false, false, noSeq
	if (*g.path).Overdue() {
		g.timed = noSeq // its time would include that wait, and make the next one longer
	}
	switch {
	case now >= g.peerDeadAt(timeout), timedOut && g.retries >= g.attr.RetryCount:
		return retryLimit
	case timedOut:
		g.retries++
		g.waitingSince, g.triedAt = now, 0
		return goBack
	}
	g.quietSince, g.backoff = now, min(g.backoff+1, maxBackoff)
	if again {
		return probeAgain
	}
	return probe
}

// limit narrows a congestion window. It is 0 while nothing may be sent.
func (g *retransmission) limit(window int) int {
	switch {
	case g.rnrUntil != 0:
		return 0
	case g.rnrRecovery:
		return 1
	}
	return window
}

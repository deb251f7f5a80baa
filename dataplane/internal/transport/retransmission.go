package transport

import (
	"time"

	"github.com/roced/roced/dataplane/internal/congestion"
	"github.com/roced/roced/internal/rdma"
)

// retransmission decides when a requester sends again, and when it gives up. It is
// told what happens and the time, and answers with a repair, which the QP carries out.
type retransmission interface {
	// sending is told of packets before the flight includes them.
	sending(now Time)
	// repeating is told of packets that are sent again, whose ACK then measures nothing.
	repeating(now Time, from, to seq)
	// askedForAck is told of a packet whose ACK can measure the round trip.
	askedForAck(now Time, s seq)
	// acknowledged is told when the flight's oldest packet has moved on.
	acknowledged(now Time)
	// timedPacket is the one whose round trip is being measured, or noSeq. It may arrive beyond a gap.
	timedPacket() seq
	timedPacketArrived(now Time)

	// sequenceNAK, responseGap and rnrNAK are told of those signs from the peer.
	sequenceNAK() repair
	responseGap(s seq) repair
	rnrNAK(now, delay Time) repair
	// responded is told of a response that came in order.
	responded()

	// deadline is when expire is due. The ACK of the latest packet may take extraWait more than a round trip.
	deadline(extraWait Time) Time
	expire(now Time) repair

	// limit narrows a congestion window. It is 0 while nothing may be sent.
	limit(window int) int
	// unanswered reports that the peer has been silent for longer than it should.
	unanswered() bool
}

// repair is what a QP is to do about a sign of loss.
type repair uint8

const (
	noRepair   repair = iota
	goBack            // send everything again, from the oldest unacknowledged packet
	probe             // send the oldest and the newest packet again
	probeAgain        // the same, after a probe that drew nothing
	retryLimit        // give up
)

// goBackN is the specification's recovery, set off in three ways. A NAK, or a gap in
// the responses, acts at once. Silence for a few round trips sends a probe, which draws
// an ACK or a NAK. Only silence for the QP's whole timeout spends a retry.
// Selective repeat replaces the first, and keeps the timers.
type goBackN struct {
	attr   *rdma.QPAttr
	flight *flight
	rtt    *congestion.RTT
	path   **Path // the driver may change it

	waitingSince Time // the last progress or timeout
	quietSince   Time // the last progress or packet sent
	rnrUntil     Time // 0 unless an RNR timer is running
	retries      uint8
	rnrRetries   uint8
	backoff      uint8 // of the probe timer
	expired      bool  // a timer has fired since the last progress
	rnrRecovery  bool  // after an RNR NAK: one packet at a time, until one is taken
	lastGap      seq   // the latest response seen beyond a gap
	timed        seq   // the packet whose round trip is being measured
	timedAt      Time
	doubtful     bool // a timer has fired since, so the measurement may be too long
	overdue      Time // the previous measurement, if it was doubtful and longer than any probe waits; else 0
}

const (
	// A software peer can be off its CPU for tens of milliseconds, so shorter timeouts are raised.
	minTimeoutCode = 14
	timeoutUnit    = 4096 * time.Nanosecond
	retryForever   = 7 // as an RNR retry count

	minProbeWait    = 2 * time.Millisecond
	firstProbeWait  = 100 * time.Millisecond // until a round trip has been measured
	maxProbeWait    = 2 * time.Second
	maxBackoff      = 10
	probesInTimeout = 4
	tripsInTimeout  = 8
)

func newGoBackN(attr *rdma.QPAttr, f *flight, rtt *congestion.RTT, path **Path) *goBackN {
	return &goBackN{attr: attr, flight: f, rtt: rtt, path: path, lastGap: noSeq, timed: noSeq}
}

func (g *goBackN) sending(now Time) {
	if g.flight.empty() {
		g.waitingSince = now
	}
	g.quietSince = now
}

func (g *goBackN) repeating(now Time, from, to seq) {
	if from <= g.timed && g.timed < to {
		g.timed = noSeq
	}
	g.quietSince = now
}

// askedForAck times only a packet's first copy, since an ACK does not say which one it answers.
func (g *goBackN) askedForAck(now Time, s seq) {
	if g.timed == noSeq && s >= g.flight.high {
		g.timed, g.timedAt, g.doubtful = s, now, false
	}
}

func (g *goBackN) timedPacket() seq { return g.timed }

// timedPacketArrived goes by a doubtful measurement only if there is no other, or if it is the second in a
// row that outlasts every probe. The path may then be so long that there would never be a better one.
func (g *goBackN) timedPacketArrived(now Time) {
	took, overdue := now-g.timedAt, g.overdue
	g.timed, g.overdue = noSeq, 0
	switch {
	case !g.doubtful:
		g.rtt.Sample(*g.path, now, took)
		g.backoff = 0
	case g.rtt.Smoothed == 0:
		g.rtt.Assume(took)
	case took < g.longestProbeWait():
	case overdue == 0:
		g.overdue = took
	default:
		g.rtt.Assume(min(took, overdue))
	}
}

func (g *goBackN) acknowledged(now Time) {
	if g.timed != noSeq && g.flight.unacked > g.timed {
		g.timedPacketArrived(now)
	}
	g.waitingSince, g.quietSince = now, now
	g.retries, g.rnrRetries, g.expired, g.rnrRecovery = 0, 0, false, false
}

func (g *goBackN) sequenceNAK() repair {
	if g.rnrUntil != 0 {
		return noRepair
	}
	return goBack
}

// responseGap acts on the first response beyond a missing one. Those that
// follow it say nothing new, until their numbers start over.
func (g *goBackN) responseGap(s seq) repair {
	first := g.lastGap == noSeq || s < g.lastGap
	g.lastGap = s
	if first && s < g.flight.next {
		return g.sequenceNAK()
	}
	return noRepair
}

func (g *goBackN) responded() { g.lastGap = noSeq }

func (g *goBackN) rnrNAK(now, delay Time) repair {
	if g.rnrUntil != 0 {
		return noRepair
	}
	if g.attr.RNRRetry != retryForever {
		if g.rnrRetries >= g.attr.RNRRetry {
			return retryLimit
		}
		g.rnrRetries++
	}
	g.rnrUntil, g.rnrRecovery, g.retries, g.expired = now+delay, true, 0, false
	g.timed = noSeq
	return goBack
}

// timeoutAt leaves time for a repair on a path that is too long for the QP's timeout.
func (g *goBackN) timeoutAt() Time {
	if g.attr.Timeout == 0 {
		return Never
	}
	return g.waitingSince + max(timeoutUnit<<max(g.attr.Timeout, minTimeoutCode), tripsInTimeout*g.rtt.Smoothed)
}

func (g *goBackN) longestProbeWait() Time {
	return min(maxProbeWait, (g.timeoutAt()-g.waitingSince)/probesInTimeout)
}

// probeAt backs off, but leaves several probes in each timeout: on a very lossy
// path, one try for each of eight timeouts would too often all be lost.
func (g *goBackN) probeAt(extraWait Time) Time {
	if g.flight.next == g.flight.unacked {
		return Never
	}
	longest := g.longestProbeWait()
	wait := min(firstProbeWait, longest)
	if g.rtt.Smoothed != 0 {
		wait = max(minProbeWait, 2*g.rtt.Smoothed+4*g.rtt.Deviation) + extraWait
	}
	return g.quietSince + max(wait, min(wait<<g.backoff, longest))
}

func (g *goBackN) deadline(extraWait Time) Time {
	switch {
	case g.rnrUntil != 0:
		return g.rnrUntil
	case g.flight.empty():
		return Never
	}
	return min(g.timeoutAt(), g.probeAt(extraWait))
}

func (g *goBackN) expire(now Time) repair {
	if g.rnrUntil != 0 {
		g.rnrUntil, g.waitingSince = 0, now
		return noRepair
	}
	again := g.expired
	g.expired, g.doubtful, g.lastGap = true, true, noSeq
	if now >= g.timeoutAt() {
		if g.retries >= g.attr.RetryCount {
			return retryLimit
		}
		g.retries++
		g.waitingSince = now
		return goBack
	}
	g.quietSince, g.backoff = now, min(g.backoff+1, maxBackoff)
	if again {
		return probeAgain
	}
	return probe
}

func (g *goBackN) limit(window int) int {
	switch {
	case g.rnrUntil != 0:
		return 0
	case g.rnrRecovery:
		return 1
	}
	return window
}

func (g *goBackN) unanswered() bool { return g.expired }

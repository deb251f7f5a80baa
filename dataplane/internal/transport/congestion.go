package transport

import (
	"time"

	"github.com/roced/roced/internal/wire"
)

// rttEstimate follows the round trip time as TCP does.
type rttEstimate struct{ smoothed, deviation, least, latest Time }

func (e *rttEstimate) sample(rtt Time) {
	rtt = max(rtt, time.Microsecond)
	if e.smoothed == 0 {
		*e = rttEstimate{rtt, rtt / 2, rtt, rtt}
	}
	e.deviation += ((rtt - e.smoothed).Abs() - e.deviation) / 4
	e.smoothed += (rtt - e.smoothed) / 8
	e.least, e.latest = min(e.least, rtt), rtt
}

// queueing reports whether packets seem to wait in a queue, so that a loss is not by chance.
func (e *rttEstimate) queueing() bool { return min(e.latest, e.smoothed) > 300*time.Microsecond }

// bloated reports a queue so long that more in flight would only bring the ACK
// timeout nearer. A slow software peer queues without ever dropping.
func (e *rttEstimate) bloated() bool {
	return e.latest > 4*time.Millisecond+min(e.least, 16*time.Millisecond)
}

// window limits the packets in flight where the network drops instead of marking.
type window struct {
	size, limit int
	threshold   int // below it, the size doubles with each round trip
	acked       int
	congested   bool
	recovered   seq // losses before this packet have been answered already
}

const (
	minWindow     = 2
	initialWindow = 128
	// Go-back-N wastes a whole window at each loss. So behind a full queue the
	// window grows by no more than one for this many packets, which keeps losses rare.
	congestedGrowth = 128
)

func newWindow(limit int) window {
	limit = max(limit, minWindow)
	return window{size: min(initialWindow, limit), limit: limit, threshold: limit, recovered: noSeq}
}

// ackEvery keeps several ACKs on their way in each window.
func (w *window) ackEvery() int { return min(w.size/4+1, 128) }

func (w *window) grow(acked int) {
	if w.size < w.threshold {
		w.size = min(w.size+acked, w.threshold)
		return
	}
	step := w.size
	if w.congested {
		step = max(step, congestedGrowth)
	}
	if w.acked += acked; w.acked >= step {
		w.size, w.acked = min(w.size+1, w.limit), 0
	}
}

// shrink answers the loss of packet lost, once for all that were in flight with it.
func (w *window) shrink(lost, high seq, congested bool) {
	if lost < w.recovered && !congested {
		return
	}
	size := w.size * 3 / 4
	if congested {
		size = w.size * 5 / 8
	}
	w.size = max(size, minWindow)
	w.threshold, w.acked, w.congested, w.recovered = w.size, 0, congested, high
}

// collapse answers a timeout.
func (w *window) collapse(high seq) {
	if w.size > minWindow {
		w.threshold = max(w.size/2, minWindow)
	}
	w.size, w.recovered = minWindow, high
}

// rateLimiter is the reaction point of DCQCN. It costs nothing until the first
// CNP, and goes back to that once the rate has recovered.
//
// Its timers are longer than a NIC's and follow the round trip time, since a
// software sender's rates and feedback are slower by orders of magnitude.
type rateLimiter struct {
	rate, target float64 // bytes per nanosecond; rate is 0 while there is no limit
	alpha        float64 // the estimate of how congested the path is
	stage        int     // periods since the last cut
	period       Time
	periodAt     Time
	sendAt       Time // when the bytes sent so far are paid for
	waiting      bool
}

const (
	megabit      = 1e6 / 8 / 1e9
	minRate      = 1 * megabit
	startRate    = 10_000 * megabit // taken for the rate before a first CNP
	unlimited    = 100_000 * megabit
	additiveStep = 0.25 * megabit
	alphaGain    = 1.0 / 16
	fastRecovery = 5 // periods that only return toward the rate before the cut
	minPeriod    = time.Millisecond
	// maxBurst is how much unused time may be made up for, since timers fire late.
	maxBurst     = 250 * time.Microsecond
	wireOverhead = wire.EthernetLen + wire.IPv4Len + wire.UDPLen + wire.BTHLen + wire.ICRCLen
	cnpInterval  = 50 * time.Microsecond
)

// slowDown answers a CNP: it cuts the rate by at most half, at most once in a period.
func (l *rateLimiter) slowDown(now, rtt Time) {
	if l.recover(now); l.rate == 0 {
		*l = rateLimiter{rate: startRate, alpha: 1, sendAt: now}
	} else if l.stage == 0 {
		return
	}
	l.target = l.rate
	l.rate = max(l.rate*(1-l.alpha/2), minRate)
	l.alpha += alphaGain * (1 - l.alpha)
	l.stage, l.period, l.periodAt = 0, max(minPeriod, rtt), now
}

// recover raises the rate for each period that has passed without a CNP:
// first back toward the target, then past it, in steps that keep growing.
func (l *rateLimiter) recover(now Time) {
	for l.rate != 0 && now-l.periodAt >= l.period {
		l.periodAt += l.period
		if l.stage++; l.stage == 1 {
			continue // the cut has not had time to show
		}
		l.alpha *= 1 - alphaGain
		if l.stage > fastRecovery {
			l.target += additiveStep * float64(int(1)<<((l.stage-fastRecovery)/8))
		}
		if l.rate = (l.rate + l.target) / 2; l.rate > unlimited {
			*l = rateLimiter{}
		}
	}
}

// allow returns how many of count packets may go now. If none, it sets the deadline.
func (l *rateLimiter) allow(now Time, count, mtu int) int {
	if l.rate == 0 {
		return count
	}
	if l.recover(now); l.rate == 0 {
		return count
	}
	if l.waiting = now < l.sendAt; l.waiting {
		return 0
	}
	l.sendAt = max(l.sendAt, now-maxBurst)
	return min(count, 1+int(float64(now-l.sendAt)*l.rate)/(mtu+wireOverhead))
}

func (l *rateLimiter) spend(payloadBytes, packets int) {
	if l.rate != 0 {
		l.sendAt += Time(float64(payloadBytes+packets*wireOverhead) / l.rate)
	}
}

func (l *rateLimiter) deadline() Time {
	if l.waiting {
		return l.sendAt
	}
	return Never
}

func (l *rateLimiter) expire(now Time) { l.waiting = l.waiting && now < l.sendAt }

// Congested notes that a packet of this QP arrived with a CE mark. The QP's next turn tells the sender.
func (q *QP) Congested(t *Turn) {
	t.Counters[CEReceived]++
	if q.service != wire.UD && t.Now >= q.cnpAt {
		q.cnpDue, q.cnpAt = true, t.Now+cnpInterval
	}
}

var cnpPayload [wire.CNPPayloadLen]byte

func (q *QP) sendCNP(t *Turn) {
	q.cnpDue = false
	q.stats.CNPsSent++
	t.Counters[CNPsSent]++
	p := q.newPacket(t)
	p.Opcode, p.BECN, p.Payload = wire.OpCNP, true, cnpPayload[:]
	t.Out.Send(p)
}

package congestion

import (
	"time"

	"github.com/roced/roced/internal/wire"
)

// dcqcn is the reaction point of DCQCN. It costs nothing until the first
// CNP, and goes back to that once the rate has recovered.
//
// Its timers are longer than a NIC's and follow the round trip time, since a
// software sender's rates and feedback are slower by orders of magnitude.
type dcqcn struct {
	rtt          *RTT
	rate, target float64 // bytes per nanosecond; rate is 0 while there is no limit
	alpha        float64 // the estimate of how congested the path is
	stage        int     // periods since the last cut
	period       Time
	periodAt     Time
	sendAt       [2]Time // when the bytes that each Half has sent are paid for
	waiting      [2]bool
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
)

// Notified cuts the rate by at most half, at most once in a period.
func (l *dcqcn) Notified(now Time) {
	l.recover(now)
	if l.rate == 0 {
		*l = dcqcn{rtt: l.rtt, rate: startRate, alpha: 1, sendAt: [2]Time{now, now}}
	} else if l.stage == 0 {
		return
	}
	l.target = l.rate
	l.rate = max(l.rate*(1-l.alpha/2), minRate)
	l.alpha += alphaGain * (1 - l.alpha)
	l.stage, l.period, l.periodAt = 0, max(minPeriod, l.rtt.Smoothed), now
}

// recover raises the rate for each period that has passed without a CNP:
// first back toward the target, then past it, in steps that keep growing.
func (l *dcqcn) recover(now Time) {
	for l.rate != 0 && now-l.periodAt >= l.period {
		l.periodAt += l.period
		l.stage++
		if l.stage == 1 {
			continue // the cut has not had time to show
		}
		l.alpha *= 1 - alphaGain
		if l.stage > fastRecovery {
			l.target += additiveStep * float64(int(1)<<((l.stage-fastRecovery)/8))
		}
		l.rate = (l.rate + l.target) / 2
		if l.rate > unlimited {
			*l = dcqcn{rtt: l.rtt}
		}
	}
}

// rateOf halves the rate while the other Half is using it too.
func (l *dcqcn) rateOf(now Time, half Half) float64 {
	if l.sendAt[1-half] > now-maxBurst {
		return l.rate / 2
	}
	return l.rate
}

func (l *dcqcn) Allow(now Time, half Half, count, mtu int) int {
	l.recover(now)
	if l.rate == 0 {
		return count
	}
	l.waiting[half] = now < l.sendAt[half]
	if l.waiting[half] {
		return 0
	}
	l.sendAt[half] = max(l.sendAt[half], now-maxBurst)
	return min(count, 1+int(float64(now-l.sendAt[half])*l.rateOf(now, half))/(mtu+wireOverhead))
}

func (l *dcqcn) Sent(now Time, half Half, payloadBytes, packets int) {
	if l.rate != 0 {
		l.sendAt[half] += Time(float64(payloadBytes+packets*wireOverhead) / l.rateOf(now, half))
	}
}

func (l *dcqcn) Deadline() Time {
	at := Never
	for half, waiting := range l.waiting {
		if waiting {
			at = min(at, l.sendAt[half])
		}
	}
	return at
}

func (l *dcqcn) Expire(now Time) {
	for half := range l.waiting {
		l.waiting[half] = l.waiting[half] && now < l.sendAt[half]
	}
}

package congestion

import (
	"cmp"
	"sync"
	"sync/atomic"
	"time"
)

// Path is what all the QPs to one peer know of the way there, since one that starts beside others sees only their queue.
// Any goroutine may use it.
//
// Its least round trip is the time that packets spend on their way, and not in a queue. A route can get longer,
// so that is the least of the last two epochs. For a sender's own queue not to pass for distance, it has to let
// that queue drain when an epoch begins.
type Path struct {
	least, floor, smoothed instant // floor is the least of all epochs
	patience               instant
	heardAt, answered      instant
	epoch                  atomic.Uint32

	// The data that has come from the peer since its last answer.
	dataSince, dataAt, busyAt instant
	dataPackets               atomic.Int64

	mu                sync.Mutex
	current, previous Time // the least of each epoch
	endsAt            Time
	deviation         Time
	doubtful          Time // the latest measurement, if it was given to Doubt
	assumed           bool // patience rests on such measurements
}

type instant struct{ value atomic.Int64 }

func (i *instant) get() Time  { return Time(i.value.Load()) }
func (i *instant) set(t Time) { i.value.Store(int64(t)) }

func (i *instant) raise(t Time) {
	for old := i.value.Load(); old < int64(t) && !i.value.CompareAndSwap(old, int64(t)); {
		old = i.value.Load()
	}
}

const (
	// An epoch is long enough that draining a queue costs little.
	minEpoch     = time.Second
	tripsInEpoch = 50
	// hostTime is as much of a round trip as the two hosts may account for.
	hostTime    = 500 * time.Microsecond
	minPatience = 2 * time.Millisecond
)

// sample follows the round trip as TCP does (RFC 6298).
func (p *Path) sample(now, rtt Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if now >= p.endsAt {
		p.previous, p.current = cmp.Or(p.current, rtt), rtt
		p.endsAt = now + max(minEpoch, tripsInEpoch*min(p.previous, rtt))
		p.epoch.Add(1)
	}
	p.current = min(p.current, rtt)
	p.least.set(min(p.current, p.previous))
	p.floor.set(min(cmp.Or(p.floor.get(), rtt), rtt))
	smoothed := p.smoothed.get()
	if smoothed == 0 {
		smoothed, p.deviation = rtt, rtt/2
	}
	p.deviation += ((rtt - smoothed).Abs() - p.deviation) / 4
	p.smoothed.set(smoothed + (rtt-smoothed)/8)
	p.forgetDoubts()
}

func (p *Path) forgetDoubts() {
	var patience Time
	if smoothed := p.smoothed.get(); smoothed != 0 {
		patience = max(minPatience, 2*smoothed+4*p.deviation)
	}
	p.patience.set(patience)
	p.doubtful, p.assumed = 0, false
}

// Doubt takes the time from a packet's first copy to an answer that may be to a later one. That is no sample (Karn's rule).
// But the path may be so long that every packet is repeated. So if there is no sample, or this happens twice in a row,
// repeats wait that long, until one packet has been answered in that time or has not.
func (p *Path) Doubt(took Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.doubtful != 0 || p.smoothed.get() == 0 {
		p.patience.raise(max(minPatience, min(took, cmp.Or(p.doubtful, took))*5/4))
		p.assumed = true
	}
	p.doubtful = took
}

// Overdue says that a packet has outlasted the Patience. It reports whether that rested on Doubt, as it then no longer does.
func (p *Path) Overdue() (assumed bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	assumed = p.assumed
	if assumed {
		p.forgetDoubts()
	}
	return assumed
}

// Patience is how long an answer may take. It is 0 while nothing is known.
func (p *Path) Patience() Time { return p.patience.get() }

// Smoothed is the usual round trip of late, with its queues. It is 0 until the first sample.
func (p *Path) Smoothed() Time { return p.smoothed.get() }

// Least is 0 until the first sample.
func (p *Path) Least() Time { return p.least.get() }

// Distance is the part of the least round trip that is spent between the hosts. It is 0 on a short path.
func (p *Path) Distance() Time { return max(p.Least()-hostTime, 0) }

// Epoch changes when one begins.
func (p *Path) Epoch() uint32 { return p.epoch.Load() }

// Heard notes an answer from the peer.
func (p *Path) Heard(now Time) {
	p.heardAt.raise(now)
	if p.dataSince.get() != 0 {
		p.dataSince.set(0)
	}
}

const (
	// Answers can wait behind so much of the peer's data, and for so long, before its own account finds the queue.
	maxDataAhead, maxWaitBehindData = 2048, 2 * time.Second
	// maxDataGap is the time that the longest packet takes at 1 Mbit/s.
	maxDataGap = 34 * time.Millisecond
)

// Received notes full packets from the peer. While they keep coming, they may be what a slow link
// is busy with, and its answers are then behind them.
func (p *Path) Received(now Time, packets int) {
	since := p.dataSince.get()
	if since == 0 {
		p.dataSince.set(now)
		p.dataPackets.Store(0)
	} else if now-since > maxWaitBehindData || p.dataPackets.Load() > maxDataAhead {
		return
	}
	p.dataPackets.Add(int64(packets))
	if now-p.dataAt.get() <= maxDataGap {
		p.busyAt.raise(now)
	}
	p.dataAt.set(now)
}

// SilentSince is the time of the latest answer, or of the latest data behind which one may wait.
func (p *Path) SilentSince() Time { return max(p.heardAt.get(), p.busyAt.get()) }

// HeardAt is the time of the latest answer, or 0.
func (p *Path) HeardAt() Time { return p.heardAt.get() }

// Answered notes that the peer has answered a packet which was sent no earlier than that.
func (p *Path) Answered(sentAt Time) { p.answered.raise(sentAt) }

// Overtaken reports whether the peer has answered a packet that was sent later. If not, this one may still be in a queue.
func (p *Path) Overtaken(sentAt Time) bool { return p.answered.get() > sentAt }

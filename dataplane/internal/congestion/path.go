package congestion

import (
	"cmp"
	"sync"
	"sync/atomic"
	"time"
)

// Path is the least round trip to one peer: the time that packets spend on their way, and not in
// a queue. All the QPs to that peer share it, since one that starts beside others sees only their queue.
//
// A route can get longer, so the least is that of the last two epochs. For a sender's own queue not
// to pass for distance, it has to let that queue drain when an epoch begins.
type Path struct {
	least atomic.Int64
	epoch atomic.Uint32

	mu                sync.Mutex
	current, previous Time // the least of each epoch
	endsAt            Time
	floor             Time // the least of all epochs
}

const (
	// An epoch is long enough that draining a queue costs little.
	minEpoch     = time.Second
	tripsInEpoch = 50
	// hostTime is as much of a round trip as the two hosts may account for.
	hostTime = 500 * time.Microsecond
)

// sample returns the least round trip of late, and of all time.
func (p *Path) sample(now, rtt Time) (least, floor Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if now >= p.endsAt {
		p.previous, p.current = cmp.Or(p.current, rtt), rtt
		p.endsAt = now + max(minEpoch, tripsInEpoch*min(p.previous, rtt))
		p.epoch.Add(1)
	}
	p.current = min(p.current, rtt)
	least, p.floor = min(p.current, p.previous), min(cmp.Or(p.floor, rtt), rtt)
	p.least.Store(int64(least))
	return least, p.floor
}

// Least is 0 until the first sample.
func (p *Path) Least() Time { return Time(p.least.Load()) }

// Distance is the part of the least round trip that is spent between the hosts. It is 0 on a short path.
func (p *Path) Distance() Time { return max(p.Least()-hostTime, 0) }

// Epoch changes when one begins.
func (p *Path) Epoch() uint32 { return p.epoch.Load() }

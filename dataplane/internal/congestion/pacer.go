package congestion

import "time"

// pacer spreads a window over the round trip of a long path. No queue on the way could take it at once.
type pacer struct {
	tokens   float64 // packets that may go; a READ leaves a debt
	filledAt Time
	wakeAt   Time // Never unless the QP waits for tokens
}

const (
	// The pace is faster than the window, so that the window is what limits and can grow.
	startingGain, steadyGain = 2, 1.25
	// A QP that has waited sends at least pacedBatch's worth, and makes up for up to pacedLateness.
	pacedBatch, pacedLateness = 500 * time.Microsecond, 2 * time.Millisecond
	// unpacedBurst is a full train.
	unpacedBurst = 64
)

func (p *pacer) allow(now Time, count int, w *window) int {
	gain := steadyGain
	if w.starting() {
		gain = startingGain
	}
	rate := gain * float64(w.size) / float64(w.rtt.Smoothed)
	p.tokens = max(p.tokens, -float64(w.size)) // a READ that is longer than the window waits for one round trip
	p.tokens = min(p.tokens+rate*float64(now-p.filledAt), max(rate*float64(pacedLateness), unpacedBurst))
	p.filledAt = now
	batch := min(max(rate*float64(pacedBatch), 1), float64(min(count, unpacedBurst)))
	if p.tokens < batch {
		p.wakeAt = now + Time((batch-p.tokens)/rate) + 1
		return 0
	}
	return min(count, int(p.tokens))
}

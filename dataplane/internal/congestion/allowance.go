package congestion

import "time"

// Allowance is how many packets the QPs to one peer may have in flight together. Their own windows cannot
// find that out: there may be more QPs than the path holds packets, and most have too little to send.
//
// It changes once in a round, which is as many packets as it allows, and only if QPs had to wait for it.
type Allowance struct {
	size                int
	started             bool // it no longer doubles
	delivered, repeated int  // in this round
	wanted              bool
}

const (
	minAllowance = 8
	minRound     = 64
	// No cut cures random loss, and few packets in flight repair it slowly. So only a round
	// that repeats one packet in severeLoss takes the allowance below lossyAllowance.
	severeLoss, lossyAllowance = 3, 48
	// Behind a queue, a round may repeat one packet in so many. Without one, loss is put down to chance up to heavyLoss.
	lightLoss = 32
	// longQueue is a quarter of the time for which the usual retries last. The peer's ACKs wait in that queue too.
	longQueue = 134 * time.Millisecond
)

// Size is the allowance.
func (a *Allowance) Size() int {
	if a.size == 0 {
		return initialWindow
	}
	return a.size
}

// Fit raises the allowance to what one QP's window has proved.
func (a *Allowance) Fit(packets int) { a.size = max(a.Size(), packets) }

// Wanted says that a QP waits for others.
func (a *Allowance) Wanted() { a.wanted = true }

// Repeated counts packets that were sent again to a QP which answers.
func (a *Allowance) Repeated(packets int) { a.repeated += packets }

// Delivered counts packets that have left the path. The allowance can be of no use beyond most.
func (a *Allowance) Delivered(path *Path, packets, most int) {
	a.delivered += packets
	size := min(a.Size(), most)
	if a.delivered < max(size, minRound) {
		return
	}
	queue, floor := path.Smoothed()-2*path.Least(), path.floor.get()
	tolerated := a.delivered / heavyLoss
	if path.Smoothed()-floor > max(floor/4, minQueue) {
		tolerated = a.delivered / lightLoss
	}
	switch {
	case !a.wanted:
	case a.repeated > a.delivered/severeLoss:
		a.size, a.started = max(size/2, minAllowance), true
	case a.repeated > tolerated && size >= lossyAllowance:
		a.size, a.started = max(size-size*a.repeated/a.delivered-1, lossyAllowance), true
	case queue > longQueue:
		a.size, a.started = max(size*3/4, minAllowance), true
	case a.started || queue > longQueue/4:
		a.size = size + size/16 + 1
	default:
		a.size = 2 * size
	}
	a.delivered, a.repeated, a.wanted = 0, 0, false
}

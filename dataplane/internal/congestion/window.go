package congestion

import "math"

// window limits the packets in flight where the network drops instead of marking.
// It starts and grows as TCP's CUBIC does (RFC 9438), in bytes, so that the two share a bottleneck.
type window struct {
	rtt     *RTT
	limits  Limits
	segment float64 // a TCP segment, in packets
	growth
	fraction float64 // of a packet, by which it has grown beyond size

	// Losses among packets that were in flight together are one episode.
	recovered int64  // the first packet after the latest episode
	missed    int    // the losses of that episode
	before    growth // as the episode began
}

// growth is a window's size, and how it goes on from there.
type growth struct {
	size      int
	threshold int     // below it, the size doubles with each round trip
	perTrip   float64 // above it, the size grows by at least so much in each round trip
	congested bool    // the latest episode was put down to a full queue
	competing bool    // the queue is known to drop, so its length is no reason to stop growing
	// The cubic curve is flat where the window was before its last cut.
	plateau   float64
	plateauAt Time
}

const (
	minWindow     = 2
	initialWindow = 128
	// Go-back-N wastes a whole window at each loss. So behind a full queue the
	// window grows by no more than one for this many packets, which keeps losses rare.
	congestedGrowth = 128

	tcpSegment = 1448
	cubicC     = 0.4
	cubicBeta  = 0.7
	cubicAlpha = 3 * (1 - cubicBeta) / (1 + cubicBeta)
	// chanceBeta is the cut for a loss with no queue behind it. It still bounds the window where a queue is too short to show.
	chanceBeta = 15.0 / 16
	// An episode that loses more than one packet in so many is congestion, whatever the round trip says.
	heavyLoss = 8
)

func newWindow(limits Limits, mtu int, rtt *RTT) window {
	limits.Short = max(limits.Short, minWindow)
	return window{
		rtt: rtt, limits: limits, segment: tcpSegment / float64(mtu), recovered: math.MinInt64,
		growth: growth{size: min(initialWindow, limits.Short), threshold: math.MaxInt, perTrip: 1},
	}
}

func (w *window) Window() int { return w.size }

func (w *window) starting() bool { return w.size < w.threshold }

func (w *window) Acknowledged(now Time, packets, inFlight int) {
	limit := w.limits.Short
	if w.rtt.Long() {
		limit = w.limits.Long
	}
	switch {
	case w.size >= limit:
	case w.size >= initialWindow && w.rtt.Long() && inFlight < w.size/2: // what is not used has not been tried
	case w.size >= initialWindow && !w.competing && w.rtt.bloated():
	case w.starting() && w.rtt.filling():
		w.grow(float64(packets) / 4)
	case w.starting():
		w.size = min(w.size+packets, w.threshold)
	default:
		size, t := float64(w.size), (now + w.rtt.Smoothed - w.plateauAt).Seconds()
		cubic := w.plateau + cubicC*w.segment*t*t*t
		w.grow(float64(packets) / size * max(w.perTrip, min(cubic-size, size/2)))
	}
	w.size = min(w.size, limit)
}

func (w *window) grow(packets float64) {
	whole, fraction := math.Modf(w.fraction + packets)
	w.size, w.fraction = w.size+int(whole), fraction
}

// cut leaves a share of a size, and ends the doubling.
func (w *window) cut(now Time, from int, share float64) {
	left := max(float64(from)*share, minWindow)
	whole, fraction := math.Modf(left)
	w.size, w.threshold, w.fraction = int(whole), int(whole), fraction
	w.plateau = float64(from)
	w.plateauAt = now + Time(math.Cbrt((w.plateau-left)/(cubicC*w.segment))*1e9)
}

// WentBack shrinks the window once for each episode, unless its packets may be waiting in a queue.
func (w *window) WentBack(now Time, packet, next int64) {
	switch {
	case w.rtt.slow():
		w.cut(now, w.size, 5.0/8)
		w.perTrip = min(float64(w.size)/congestedGrowth, 1)
	case packet >= w.recovered:
		w.cut(now, w.size, 3.0/4)
		w.perTrip = 1
	default:
		return
	}
	w.fraction, w.recovered, w.before, w.congested = 0, next, w.growth, true
}

func (w *window) Missed(now Time, packet, next int64, count int) (first bool) {
	first = packet >= w.recovered
	if first {
		w.recovered, w.missed, w.before, w.congested = next, 0, w.growth, false
	}
	w.missed += count
	starting := w.before.size < w.before.threshold
	switch {
	case w.congested:
	case w.rtt.queueing() || w.missed > max(w.before.size/heavyLoss, 2):
		share := cubicBeta
		if starting {
			share = 0.5 // it has doubled since the lost packet left
		}
		w.cut(now, w.before.size, share)
		w.perTrip, w.congested, w.competing = cubicAlpha*w.segment, true, true
	case first && !starting:
		w.cut(now, w.size, chanceBeta)
		w.perTrip = max(w.segment, 1)
	}
	return first
}

func (w *window) Undo() {
	size := max(w.size, w.before.size)
	w.growth = w.before
	w.size, w.recovered = size, math.MinInt64
}

// TimedOut keeps the threshold until a round trip has been measured, since that may be longer than the timeout.
func (w *window) TimedOut(now Time, next int64) {
	if w.size > minWindow && w.rtt.Least != 0 {
		w.cut(now, w.size, 0.5)
	}
	w.size, w.recovered, w.congested = minWindow, next, true
	w.before = w.growth
}

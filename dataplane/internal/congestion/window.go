package congestion

import "math"

// window limits the packets in flight where the network drops instead of marking.
type window struct {
	rtt         *RTT
	size, limit int
	threshold   int // below it, the size doubles with each round trip
	acked       int
	congested   bool
	recovered   int64 // the window has already shrunk for losses before this packet
}

const (
	minWindow     = 2
	initialWindow = 128
	// Go-back-N wastes a whole window at each loss. So behind a full queue the
	// window grows by no more than one for this many packets, which keeps losses rare.
	congestedGrowth = 128
)

func newWindow(limit int, rtt *RTT) window {
	limit = max(limit, minWindow)
	return window{rtt: rtt, size: min(initialWindow, limit), limit: limit, threshold: limit, recovered: math.MinInt64}
}

func (w *window) Window() int { return w.size }

func (w *window) Acknowledged(packets int) {
	if w.size >= initialWindow && w.rtt.bloated() {
		return
	}
	if w.size < w.threshold {
		w.size = min(w.size+packets, w.threshold)
		return
	}
	step := w.size
	if w.congested {
		step = max(step, congestedGrowth)
	}
	w.acked += packets
	if w.acked >= step {
		w.size, w.acked = min(w.size+1, w.limit), 0
	}
}

// Lost shrinks the window once for all that were in flight together, unless they wait in a queue.
func (w *window) Lost(packet, next int64) {
	congested := w.rtt.queueing()
	if packet < w.recovered && !congested {
		return
	}
	size := w.size * 3 / 4
	if congested {
		size = w.size * 5 / 8
	}
	w.size = max(size, minWindow)
	w.threshold, w.acked, w.congested, w.recovered = w.size, 0, congested, next
}

func (w *window) TimedOut(next int64) {
	if w.size > minWindow {
		w.threshold = max(w.size/2, minWindow)
	}
	w.size, w.recovered = minWindow, next
}

package congestion

import "time"

// RTT follows the round trip time as TCP does (RFC 6298). Smoothed is 0 until the first sample.
type RTT struct {
	Smoothed, Deviation Time
	least, latest       Time
}

// Sample takes one measured round trip.
func (e *RTT) Sample(rtt Time) {
	rtt = max(rtt, time.Microsecond)
	if e.Smoothed == 0 {
		*e = RTT{rtt, rtt / 2, rtt, rtt}
	}
	e.Deviation += ((rtt - e.Smoothed).Abs() - e.Deviation) / 4
	e.Smoothed += (rtt - e.Smoothed) / 8
	e.least, e.latest = min(e.least, rtt), rtt
}

// queueing reports whether packets seem to wait in a queue, so that a loss is not by chance.
func (e *RTT) queueing() bool { return min(e.latest, e.Smoothed) > 300*time.Microsecond }

// bloated reports a queue so long that more in flight would only bring the ACK
// timeout nearer. A slow software peer queues without ever dropping.
func (e *RTT) bloated() bool {
	return e.latest > 4*time.Millisecond+min(e.least, 16*time.Millisecond)
}

package congestion

import (
	"cmp"
	"time"
)

// RTT follows one QP's round trip time, for its window. Its times are 0 until the first sample.
type RTT struct {
	Smoothed      Time
	Least         Time // of the path, as of the latest sample
	floor, latest Time
	earlier       [2]Time
}

// Sample takes one measured round trip on a path.
func (e *RTT) Sample(path *Path, now, rtt Time) {
	rtt = max(rtt, time.Microsecond)
	path.sample(now, rtt)
	e.Smoothed = cmp.Or(e.Smoothed, rtt)
	e.Smoothed += (rtt - e.Smoothed) / 8
	e.earlier = [...]Time{cmp.Or(e.latest, rtt), cmp.Or(e.earlier[0], rtt)}
	e.Least, e.floor, e.latest = path.Least(), path.floor.get(), rtt
}

// Long reports whether the path holds packets that no queue does.
func (e *RTT) Long() bool { return e.Least > hostTime }

// minQueue is the least delay that tells a queue from the hosts' own unevenness.
const minQueue = 300 * time.Microsecond

// slow reports a round trip that could hide a queue.
func (e *RTT) slow() bool { return min(e.latest, e.Smoothed) > minQueue }

// queueing reports whether packets seem to wait in a queue, so that a loss is not by chance.
// A queue lasts, and a busy host's delays come and go, so it goes by the least of the last samples.
// Other senders' queue may never drain, so it holds those against the least that the path has ever had.
func (e *RTT) queueing() bool {
	return min(e.latest, e.earlier[0], e.earlier[1])-e.floor > min(max(e.floor/4, minQueue), time.Millisecond)
}

// filling reports that a long path has begun to queue, by the measure of RFC 9406.
func (e *RTT) filling() bool {
	return e.Long() && e.latest-e.Least > min(max(e.Least/8, 4*time.Millisecond), 16*time.Millisecond)
}

// bloated reports a queue so long that more in flight would only bring the ACK
// timeout nearer. A slow software peer queues without ever dropping.
func (e *RTT) bloated() bool { return max(e.latest, e.Smoothed) > 4*time.Millisecond+2*e.Least }

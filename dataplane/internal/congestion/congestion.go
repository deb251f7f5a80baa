// Package congestion decides how much a QP may have in flight, and how fast it may send.
// It does no I/O and reads no clock.
package congestion

import (
	"math"
	"time"
)

// Time is a reading of a monotonic clock.
type Time = time.Duration

// Never is the deadline of whatever waits for nothing.
const Never Time = math.MaxInt64

// Controller is the congestion control of one QP. Its packets are numbered without wrapping.
type Controller interface {
	// Window is how many request packets may be unacknowledged.
	Window() int
	// Acknowledged counts packets that have arrived.
	Acknowledged(packets int)
	// Lost is a sure sign that a packet is lost, when those before next have been sent.
	Lost(packet, next int64)
	// TimedOut says that nothing was acknowledged for a whole ACK timeout.
	TimedOut(next int64)
	// Notified says that a CNP has arrived.
	Notified(now Time)

	// Allow returns how many of count packets, requests or responses, may go now.
	// If none, Deadline says when to ask again.
	Allow(now Time, count, mtu int) int
	// Sent counts what went.
	Sent(payloadBytes, packets int)
	Deadline() Time
	// Expire is called at or after the deadline, and at other times too.
	Expire(now Time)
}

// New returns the controller that QPs have: a window of up to limit packets
// for networks that drop, and DCQCN for those that mark.
func New(limit int, rtt *RTT) Controller {
	return &struct {
		window
		dcqcn
	}{newWindow(limit, rtt), dcqcn{rtt: rtt}}
}

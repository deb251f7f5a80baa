// Package congestion decides how much a QP, and all the QPs to a peer, may have in flight, and how fast a QP may send.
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
	// Window is how many packets, of requests or of the responses that they ask for, may be in flight.
	Window() int
	// Acknowledged counts packets that have arrived, of those that were in flight.
	Acknowledged(now Time, packets, inFlight int)
	// WentBack says that all from a lost packet on is sent again, when those before next have been sent.
	WentBack(now Time, packet, next int64)
	// Missed says that count packets from one on are lost, and that only they are sent again.
	// It reports whether they begin an episode: the losses among packets that were in flight together.
	Missed(now Time, packet, next int64, count int) (first bool)
	// Undo says that all which the latest episode missed has arrived after all.
	Undo()
	// TimedOut says that nothing was acknowledged for a whole ACK timeout.
	TimedOut(now Time, next int64)
	// Notified says that a CNP has arrived.
	Notified(now Time)

	// Pace returns how many of count packets may join the flight now, and Paced counts those that did.
	// They are only for a path that is long.
	Pace(now Time, count int) int
	Paced(packets int)
	// Allow returns how many of count packets the rate lets go now, and Sent counts those that did.
	Allow(now Time, half Half, count, mtu int) int
	Sent(now Time, half Half, payloadBytes, packets int)
	// Deadline is when to ask again, if Pace or Allow gave nothing.
	Deadline() Time
	// Expire is called at or after the deadline, and at other times too.
	Expire(now Time)
}

// Half is one of the two kinds of packets that a QP sends at its rate.
type Half uint8

// While both have packets to send, each has half of the rate.
const (
	Requests Half = iota
	Responses
)

// Limits are the largest windows, in packets, on a short path and on a long one.
type Limits struct{ Short, Long int }

// controller has a paced window for networks that drop, and DCQCN for those that mark.
type controller struct {
	window
	dcqcn
	pacer pacer
}

// New returns the controller that QPs have.
func New(limits Limits, mtu int, rtt *RTT) Controller {
	return &controller{newWindow(limits, mtu, rtt), dcqcn{rtt: rtt}, pacer{wakeAt: Never}}
}

func (c *controller) Pace(now Time, count int) int { return c.pacer.allow(now, count, &c.window) }

func (c *controller) Paced(packets int) { c.pacer.tokens -= float64(packets) }

func (c *controller) Deadline() Time { return min(c.dcqcn.Deadline(), c.pacer.wakeAt) }

func (c *controller) Expire(now Time) {
	c.dcqcn.Expire(now)
	if now >= c.pacer.wakeAt {
		c.pacer.wakeAt = Never
	}
}

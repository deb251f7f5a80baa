package transport

import "time"

// ackNeed is what the requester knows of a packet's ACK.
type ackNeed uint8

const (
	ackCovered   ackNeed = iota // more packets follow in the same burst
	ackOptional                 // nothing waits for it: see needOfAck
	ackNecessary                // a completion, the window or the send queue waits for it
)

// ackPolicy decides which of a QP's requests ask for an ACK, and when the QP acknowledges a message that did not ask.
//
// It lets one ACK serve a run of small unsignalled messages: in request and reply,
// an ACK for each would double the frames. Only every 16th message of a run asks. When the run
// ends, a roced responder acknowledges the rest by itself. Other responders never do, so
// a probe has to draw that ACK. If the run has saved fewer packets than that costs, every message asks for a while.
type ackPolicy struct {
	unasked  int // packets since the last that asked
	sentAt   Time
	interval Time // between the last two messages sent, if the last did not ask; else 0
	saved    int  // ACKs, since the last probe
	askUntil Time
	askFor   Time

	receivedAt Time
}

const (
	maxUnasked = 15
	// Messages that are further apart than this are no run.
	maxRunInterval = 4 * time.Millisecond
	// A run has ended when nothing has come for twice its last interval, and at least this long.
	minAckDelay = 500 * time.Microsecond
	// A roced that is held up draws a probe too, so the asking starts short, and doubles if it recurs.
	minAskFor, maxAskFor = 20 * time.Millisecond, 10 * time.Second
	// probeCost is the packets of a probe and of its answers.
	probeCost = 4
	// acksInWindow keeps several ACKs of a long message on their way.
	acksInWindow, maxAckSpacing = 4, 128
)

// cover stands for calls of ask with ackCovered, as many of most as would report false. It returns how many.
func (d *ackPolicy) cover(most, window int) int {
	n := max(min(most, min(window/acksInWindow, maxAckSpacing-1)-d.unasked), 0)
	d.unasked += n
	return n
}

// ask reports whether a packet of a SEND or WRITE sets AckReq.
func (d *ackPolicy) ask(now Time, need ackNeed, window int) bool {
	if need == ackCovered && d.cover(1, window) == 1 {
		return false
	}
	d.unasked++
	d.interval, d.sentAt = max(now-d.sentAt, 1), now
	if need == ackOptional && d.unasked <= maxUnasked && d.interval < maxRunInterval && now >= d.askUntil {
		d.saved++
		return false
	}
	d.unasked, d.interval = 0, 0
	return true
}

// extraWait is how much longer than a round trip the latest packet's ACK may take. It allows for a responder that has seen a longer interval than the requester.
func (d *ackPolicy) extraWait() Time { return 3 * d.interval }

func (d *ackPolicy) allAcknowledged() {
	if d.interval != 0 {
		d.askFor = 0 // the peer did so unasked
	}
	d.unasked, d.interval = 0, 0
}

// probed says that an ACK was overdue.
func (d *ackPolicy) probed(now Time) {
	if d.interval != 0 && d.saved < probeCost {
		d.askFor = min(max(2*d.askFor, minAskFor), maxAskFor)
		d.askUntil = now + d.askFor
	}
	d.interval, d.saved = 0, 0
}

// ackDeadline is told of each message that arrives, and returns when to acknowledge it if it did not ask.
func (d *ackPolicy) ackDeadline(now Time) Time {
	interval := now - d.receivedAt
	d.receivedAt = now
	if interval >= maxRunInterval {
		interval = 0
	}
	return now + max(2*interval, minAckDelay)
}

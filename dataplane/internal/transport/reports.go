package transport

import "github.com/roced/roced/internal/wire"

// reporter is the responder's side of selective repeat.
type reporter struct {
	due        bool // the next ACK is a report
	sent       uint32
	greeting   uint32
	duplicates uint32
	horizon    wire.PSN // one past the furthest packet that has arrived
}

func (q *QP) receiveGreeting(number uint32) {
	s := q.needSelective()
	if !s.agreed || int32(number-s.reporter.greeting) > 0 {
		s.reporter.greeting = number
	}
	s.agreed, s.reporter.due = true, true
}

// receiveEarlyRequest keeps a request that is beyond a gap.
func (q *QP) receiveEarlyRequest(t *Turn, p *wire.Packet) {
	s := q.needSelective()
	horizon := q.horizon()
	if s.agreed && p.PSN.Sub(horizon) > 0 {
		t.Counters[OutOfSequenceRequests]++
	}
	if p.PSN.Sub(horizon) >= 0 {
		s.reporter.horizon = p.PSN.Add(1)
	}
	if q.hold(t, &s.requests, p, q.resp.expected) {
		t.Counters[DuplicateRequests]++
		s.reporter.duplicates++
	}
	s.reporter.due = true
}

// horizon disregards a packet that is further ahead than any flight reaches.
func (q *QP) horizon() wire.PSN {
	horizon := q.selective.reporter.horizon
	if ahead := horizon.Sub(q.resp.expected); ahead < 0 || ahead > 2*maxFlightPackets {
		return q.resp.expected
	}
	return horizon
}

// noteReportDue follows each request, since one that has a response of its own cancels the pending ACK.
func (q *QP) noteReportDue() {
	r, s := &q.resp, q.selective
	s.reporter.horizon = q.horizon()
	if s.agreed && s.reporter.due && (r.pendingAck == 0 || r.pendingAck == wire.NAKSequence) {
		r.pendingAck = wire.AckNoCredits
	}
}

// reporting says whether the pending ACK has more to tell than a standard one can.
func (q *QP) reporting() bool {
	s := q.selective
	return s != nil && s.agreed && q.resp.fault == noFault && (s.reporter.due || s.requests.count > 0)
}

// reportWords is the longest bitmap that fits a packet.
func (q *QP) reportWords() int { return (q.mtu - wire.ReportHeaderLen) / 8 }

// sendReport tells of as many held packets as one packet can.
func (q *QP) sendReport(t *Turn) {
	r, s := &q.resp, q.selective
	s.reporter.due = false
	s.reporter.sent++
	t.report = wire.Report{
		Number: s.reporter.sent, Greeting: s.reporter.greeting, Duplicates: s.reporter.duplicates,
		Horizon: q.horizon(), Held: s.requests.appendBitmap(t.report.Held[:0], q.reportWords()),
	}
	p := q.newPacket(t)
	p.Opcode, p.PSN, p.Syndrome, p.MSN = q.service+wire.OpAck, r.expected.Add(-1), wire.AckSelective, r.msn
	p.Payload = t.report.Append(t.gathered[:0])
	t.Counters[SelectiveAcksSent]++
	q.send(t, p)
}

package transport

import (
	"fmt"

	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// answer is the response to a READ, an atomic, an ATOMIC_WRITE or a FLUSH. It
// is kept after it is sent, because the request may be repeated.
type answer struct {
	psn     wire.PSN // of the original request
	packets uint32
	msn     uint32
	atomic  bool
	fresh   bool // never sent to its end

	// What is left to send.
	due      bool
	started  bool
	next     wire.PSN
	rkey     uint32
	length   uint32
	addr     uint64
	original uint64
}

// answerQueue holds the latest answers, oldest first.
type answerQueue struct {
	slots *[MaxRdAtomic]answer // made on first use, since most QPs have none
	count uint64
	due   uint64 // none before this one has anything to send
}

func (aq *answerQueue) at(i uint64) *answer { return &aq.slots[i%MaxRdAtomic] }
func (aq *answerQueue) newest() *answer     { return aq.at(aq.count - 1) }
func (aq *answerQueue) oldest() uint64      { return aq.count - min(aq.count, MaxRdAtomic) }
func (aq *answerQueue) full() bool          { return aq.slots != nil && aq.at(aq.count).fresh }

func (r *responder) answering() bool { return r.answers.due < r.answers.count }

// dropAnswers gives up the answers to the expected request and those after it.
func (r *responder) dropAnswers() {
	aq := &r.answers
	for i := aq.count; i > aq.oldest() && aq.at(i-1).psn.Sub(r.expected) >= 0; i-- {
		aq.at(i - 1).due = false
	}
}

func (q *QP) queueAnswer(p *wire.Packet, m wire.Mask) *answer {
	aq := &q.resp.answers
	if aq.slots == nil {
		aq.slots = new([MaxRdAtomic]answer)
	}
	aq.count++
	aq.due = max(aq.due, aq.oldest())
	a := aq.newest()
	*a = answer{psn: p.PSN, packets: 1, msn: q.resp.msn + 1, atomic: m.Has(wire.Atomic), fresh: true, due: true, next: p.PSN}
	if m.Has(wire.Read) {
		a.packets, a.addr, a.rkey, a.length = uint32(q.packetsFor(int(p.Length))), p.Addr, p.RKey, p.Length
	}
	return a
}

// receiveDuplicate answers a request again without carrying it out again. A READ is read anew.
func (q *QP) receiveDuplicate(t *Turn, p *wire.Packet, m wire.Mask) {
	r := &q.resp
	t.Counters[DuplicateRequests]++
	if !m.Has(wire.Answered) {
		if r.owed == 0 {
			r.owed = wire.AckNoCredits
		}
		return
	}
	aq := &r.answers
	for i := aq.count; i > aq.oldest(); i-- {
		a := aq.at(i - 1)
		skip, packets := p.PSN.Sub(a.psn), 1
		if skip < 0 {
			continue
		}
		if m.Has(wire.Read) {
			packets = q.packetsFor(int(p.Length))
		}
		if skip+packets > int(a.packets) || a.atomic != m.Has(wire.Atomic) || accessFor(p, m)&^q.attr.Access != 0 {
			return
		}
		if a.due && p.PSN.Sub(a.next) >= 0 && a.fresh {
			return // it is about to be sent anyway
		}
		a.due, a.started, a.next, a.length = true, false, p.PSN, 0
		if m.Has(wire.Read) {
			a.addr, a.rkey, a.length = p.Addr, p.RKey, p.Length
		}
		aq.due = min(aq.due, i-1)
		return
	}
}

// sendResponses sends the answers in order, and only then the ACK or NAK,
// which would otherwise tell the requester that they were lost.
func (q *QP) sendResponses(t *Turn) Next {
	r := &q.resp
	if q.cnpDue {
		q.sendCNP(t)
	}
	for aq := &r.answers; aq.due < aq.count; aq.due++ {
		for a := aq.at(aq.due); a.due; {
			if t.Quota <= 0 {
				return NeedTurn
			}
			if next := q.sendAnswer(t, a); next != progressed {
				return next
			}
		}
	}
	q.sendOwed(t)
	if r.fault != noFault {
		q.failResponder(t)
	}
	return Idle
}

// Acknowledge sends any ACK or NAK that is still to come. Call it before a QP
// is stopped, since the program may have seen the completion.
func (q *QP) Acknowledge(t *Turn) {
	q.resp.oweAck()
	q.sendOwed(t)
}

// sendOwed sends the ACK or NAK that is owed, if it is next in order.
func (q *QP) sendOwed(t *Turn) {
	r := &q.resp
	if r.owed == 0 || r.answering() || !q.receiving() {
		return
	}
	p := q.newPacket(t)
	p.Opcode, p.PSN, p.Syndrome, p.MSN = wire.OpAck, r.expected, r.owed, r.msn
	switch {
	case r.owed.IsAck():
		p.PSN = r.expected.Add(-1)
	case r.owed.IsRNR():
		q.stats.RNRsSent++
		t.Counters[RNRsSent]++
	default:
		q.stats.NAKsSent++
	}
	r.owed, r.ackAt = 0, 0
	q.send(t, p)
}

var readResponse = operation{
	first: wire.OpReadResponseFirst, middle: wire.OpReadResponseMiddle, last: wire.OpReadResponseLast, only: wire.OpReadResponseOnly,
}

// sendAnswer sends at least one packet of an answer, or says why not.
func (q *QP) sendAnswer(t *Turn, a *answer) Next {
	count := q.rate.allow(t.Now, min(t.Quota, q.packetsFor(int(a.length))), q.mtu)
	if count == 0 {
		return Idle
	}
	var data []byte
	if a.length > 0 {
		span, err := q.cfg.Memory.Remote(q.cfg.PD, uint32(q.cfg.Number), a.rkey, a.addr, min(int(a.length), count*q.mtu), rdma.AccessRemoteRead)
		if err == nil {
			data, err = view(t, span, min(span.Len, q.mtu), false)
		}
		if err != nil {
			q.unreadable(t, a, err)
			return progressed
		}
		if data == nil {
			return NeedLoad
		}
	}
	p := q.newPacket(t)
	p.Syndrome, p.MSN, p.Original = wire.AckNoCredits, a.msn, a.original
	for n := min(q.mtu, int(a.length)); a.due && len(data) >= n; n = min(q.mtu, int(a.length)) {
		a.addr, a.length = a.addr+uint64(n), a.length-uint32(n)
		p.Opcode = readResponse.position(!a.started, a.length == 0)
		if a.atomic {
			p.Opcode = wire.OpAtomicAck
		}
		p.PSN, p.Payload, data = a.next, data[:n], data[n:]
		a.next, a.started, a.due = a.next.Add(1), true, a.length > 0
		q.rate.spend(n, 1)
		q.send(t, p)
	}
	if !a.due {
		a.fresh = false
		if int(a.packets)*q.mtu > wire.MaxPathMTU {
			t.Stage.Reset() // read-ahead is for small messages
		}
	}
	return progressed
}

// unreadable ends a READ whose memory went away after its request was accepted.
// A replay is just dropped: the requester may long have what it asked for twice.
func (q *QP) unreadable(t *Turn, a *answer, err error) {
	r := &q.resp
	a.due = false
	if a.fresh {
		r.expected, r.cause = a.next, fmt.Errorf("READ at %#x with R_Key %#x: %w", a.addr, a.rkey, err)
		r.dropAnswers()
		q.stop(t, faultRemoteAccess)
	}
}

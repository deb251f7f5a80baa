package fault

import (
	"sync"
	"time"

	"github.com/roced/roced/internal/wire"
)

// QP is what decides a QP's packets and requests. It belongs to the QP's worker.
//
// QP numbers and PSNs differ from run to run. So a QP is known by how many its program made before it,
// and a packet by its distance from the QP's first PSN. A packet that is sent again is another occasion.
type QP struct {
	Subject
	identity            uint64
	requests, responses stream
	others, receives    uint64
}

// stream is the requests or the responses of a QP.
type stream struct {
	psn     wire.PSN // the highest so far
	offset  uint64   // of that
	repeats uint64
}

// NewQP names a QP for the faults that the node has or will have.
func (s *Set) NewQP(who Subject) QP {
	qp := QP{Subject: who}
	if s != nil {
		name := hashText(who.Program)
		qp.identity = mix(name, s.qps[name%uint64(len(s.qps))].Add(1))
	}
	return qp
}

// StartRequests gives the PSN of the first request that the QP sends.
func (qp *QP) StartRequests(psn wire.PSN) { qp.requests = stream{psn: (psn - 1) & wire.Mask24} }

// StartResponses gives the PSN of the first request that it answers.
func (qp *QP) StartResponses(psn wire.PSN) { qp.responses = stream{psn: (psn - 1) & wire.Mask24} }

func (s *stream) occasion(psn wire.PSN) uint64 {
	ahead := psn.Sub(s.psn)
	if ahead <= 0 {
		s.repeats++
		return ^s.repeats
	}
	s.psn, s.offset = psn, s.offset+uint64(ahead)
	return s.offset
}

func (qp *QP) occasion(p *wire.Packet) uint64 {
	switch mask := p.Mask(); {
	case mask.Has(wire.Request) && p.DestQP != wire.GSI:
		return mix(qp.identity, 1, qp.requests.occasion(p.PSN))
	case mask.Has(wire.Response):
		return mix(qp.identity, 2, qp.responses.occasion(p.PSN))
	}
	qp.others++
	return mix(qp.identity, 3, qp.others)
}

// Fate is what becomes of a packet.
type Fate struct {
	Lost      bool
	Delay     time.Duration // it keeps its place among the packets that have a Delay
	Overtaken time.Duration // later packets pass it for so much longer
	Duplicate bool
	Marked    bool
	Corrupt   bool
	Bit       uint64 // a number that chooses the bit to invert
}

// overtakenFor is how long a reordered packet is held back.
const overtakenFor = 200 * time.Microsecond

// Packet decides a packet that a QP sends to its Peer. One that is local stays within the host.
func (a *Active) Packet(qp *QP, p *wire.Packet, local bool, now time.Duration) (fate Fate) {
	op, occasion := opcodeOfPacket(p), qp.occasion(p)
	if !local && a.Cut(&qp.Subject) {
		return Fate{Lost: true}
	}
	for _, f := range a.all() {
		if rules[f.kind].opcodes != packetOpcodes || !f.coversOpcode(op) || !f.covers(&qp.Subject) || !f.strikes(occasion) {
			continue
		}
		switch f.kind {
		case Loss:
			fate.Lost = true
		case Delay:
			fate.Delay += f.time
		case Jitter:
			fate.Delay += time.Duration(f.draw(occasion) * float64(f.time))
		case Reorder:
			fate.Overtaken = overtakenFor
		case Duplicate:
			fate.Duplicate = true
		case Corrupt:
			fate.Corrupt, fate.Bit = true, mix(f.key, occasion, 1)
		case Rate:
			f.queue.enter(p.Size(), f.rate, now, &fate)
		}
	}
	return fate
}

// Cut reports whether no packet passes between a subject and its Peer, which is another host.
func (a *Active) Cut(who *Subject) bool {
	for _, f := range a.all() {
		if f.kind == PowerOff || f.kind == Freeze || f.kind == PortDown && f.covers(who) || f.kind == Partition && f.covers(who) && f.strikes(0) {
			return true
		}
	}
	return false
}

// bottleneck is a switch's queue before a slow link.
type bottleneck struct {
	mu      sync.Mutex
	emptyAt time.Duration
}

const (
	// headerBytes are those of Ethernet, IPv4 and UDP.
	headerBytes = wire.EthernetLen + wire.IPv4Len + wire.UDPLen
	// The queue marks packets from markBytes on, and drops them from queueBytes on.
	markBytes, queueBytes = 64 << 10, 4 << 20
)

func (b *bottleneck) enter(size int, rate float64, now time.Duration, fate *Fate) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.emptyAt = max(b.emptyAt, now)
	queued := (b.emptyAt - now).Seconds() * rate / 8
	if queued > queueBytes {
		fate.Lost = true
		return
	}
	b.emptyAt += time.Duration(float64(8*(size+headerBytes)) / rate * float64(time.Second))
	fate.Delay, fate.Marked = fate.Delay+b.emptyAt-now, fate.Marked || queued > markBytes
}

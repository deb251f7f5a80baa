package engine

import (
	"bytes"
	"net/netip"

	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/fault"
	"github.com/roced/roced/internal/wire"
)

// The faults of the network act between the transport and the port, on one packet at a time.

// faults is an engine's part in them.
type faults struct {
	cm        faultState // of QP 1
	held      timers
	heldBytes int
	holds     uint64
}

// faultState is a QP's part.
type faultState struct {
	fault.QP
	heldUntil Time // its last packet that is to keep its place
}

// maxHeldBytes bounds what an engine keeps back. It is 100 ms at 10 Gbit/s, and further packets are dropped.
const maxHeldBytes, heldOverhead = 128 << 20, 256

// Identify says whose QPs a client has. Call it before the client makes any.
func (c *Client) Identify(pid int, program string) { c.who.PID, c.who.Program = pid, program }

// sendFaulty sends a packet, or does to it what the faults say.
func (e *Engine) sendFaulty(state *faultState, out outgoing, p *wire.Packet) {
	state.Peer = out.to.flow.Dst
	fate := e.turn.Faults.Packet(&state.QP, p, out.to.hop.Local, e.turn.Now)
	if fate.Lost {
		e.counters[transport.FaultDrops]++
		return
	}
	if fate.Marked {
		out.to = out.to.withMark()
	}
	due := e.turn.Now
	if fate.Delay > 0 {
		due = max(due+fate.Delay, state.heldUntil)
		state.heldUntil = due
	}
	due += fate.Overtaken
	if fate.Duplicate {
		e.sendAt(due, out, p)
	}
	out.corrupt, out.bit = fate.Corrupt, fate.Bit
	e.sendAt(due, out, p)
}

func (e *Engine) sendAt(due Time, out outgoing, p *wire.Packet) {
	switch f := &e.faults; {
	case due == e.turn.Now:
		e.emit(&out, p)
	case f.heldBytes > maxHeldBytes:
		e.counters[transport.FaultDrops]++
	default:
		f.holds++
		f.heldBytes += heldOverhead + len(p.Payload)
		held := &heldPacket{out, *p}
		held.packet.Payload = bytes.Clone(p.Payload)
		f.held.noLaterThan(&timer{order: f.holds, owner: held}, due)
	}
}

// sendHeld sends the packets whose time has come, ahead of the QPs' new ones.
func (e *Engine) sendHeld() {
	f := &e.faults
	for left := e.credit.quantum; left > 0 && f.held.next() <= e.turn.Now; left-- {
		if l := e.laneOfHeld(); l.room(e.turn.Now) == 0 {
			l.full = true
			return
		}
		held := f.held.pop().(*heldPacket)
		f.heldBytes -= heldOverhead + len(held.packet.Payload)
		e.emit(&held.outgoing, &held.packet)
		e.busy = true
	}
}

// laneOfHeld is the way of the first packet that is held.
func (e *Engine) laneOfHeld() *lane { return e.laneTo(e.faults.held[0].owner.(*heldPacket).to) }

// heldDeadline is when sendHeld is next due. While the link is full, its lane says when to look again.
func (e *Engine) heldDeadline() Time {
	if held := e.faults.held; len(held) > 0 && !e.laneOfHeld().full {
		return held.next()
	}
	return Never
}

// corrupt inverts a bit that the ICRC covers. It leaves the BTH alone, so that the packet
// reaches its QP, and goes on until no IPv4 ID would make the ICRC right.
func corrupt(packet []byte, bit uint64, headers wire.IPUDP) {
	seed, covered := headers.Seed(len(packet)), packet[wire.BTHLen:]
	for passes := true; passes; bit++ {
		covered[bit/8%uint64(len(covered))] ^= 1 << (bit % 8)
		_, passes = seed.SolveID(packet)
	}
}

// cutOff reports whether a fault stops a datagram from another host. The QP is nil for QP 1.
func (e *Engine) cutOff(q *QP, from netip.Addr) bool {
	who := e.faults.cm.Subject
	if q != nil {
		who = q.faults.Subject
	}
	who.Peer = from
	if !e.turn.Faults.Cut(&who) {
		return false
	}
	e.counters[transport.FaultDrops]++
	return true
}

// withMark returns the template with Congestion Experienced, if it is ECN-capable.
func (t *template) withMark() *template {
	const ecnBits = 3
	if t.flow.TrafficClass&ecnBits == 0 {
		return t
	}
	if t.marked.Load() == nil {
		flow := t.flow
		flow.TrafficClass |= ecnBits
		t.marked.Store(newTemplate(flow, t.hop))
	}
	return t.marked.Load()
}

type heldPacket struct {
	outgoing
	packet wire.Packet
}

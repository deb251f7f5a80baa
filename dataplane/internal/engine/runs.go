package engine

import (
	"github.com/roced/roced/dataplane/internal/memory"
	"github.com/roced/roced/dataplane/internal/port"
	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/wire"
)

// The engine's part in the short way for a wire.Run. Faults and captures need single packets.

// SendRun is part of transport.Output.
func (o *output) SendRun(p *wire.Packet, run wire.Run) {
	e := o.engine
	extender, _ := e.laneTo(o.to).sender.(port.Extender)
	if e.turn.Faults != nil || e.link.Tap.Load() != nil {
		extender = nil
	}
	for p.AckReq = false; run.Count > 0; run = run.Skip(1) {
		if extender != nil {
			n := extender.Extend(o.to.path, run)
			e.counters[transport.SentPackets] += uint64(n)
			e.counters[transport.SentBytes] += uint64(n * run.MTU)
			p.PSN, run = p.PSN.Add(n), run.Skip(n)
		}
		if run.Count == 0 {
			return
		}
		p.PSN, p.Payload = p.PSN.Add(1), run.Payload(0)
		o.Send(p)
	}
}

// receiveRun gives a QP the run after the packet that it has just had, which is the first of
// a train of packets of that size. It returns how many packets the run has.
func (e *Engine) receiveRun(q *QP, d *port.Datagram, train []byte, size int) int {
	p, c := &e.receiver.packet, &e.receiver.icrc
	room := q.transport.RunRoom(p)
	run := wire.Run{Data: train[size+wire.BTHLen:], MTU: len(p.Payload), Stride: size}
	for left := room.Len - run.MTU; left >= 0 && len(train) >= 2*size; left -= run.MTU {
		if next := train[size:][:size]; !wire.Follows(next, train) || !c.checkNext(d, next) {
			break
		}
		run.Count, train = run.Count+1, train[size:]
	}
	if run.Count > 0 {
		e.deliverRun(q, p, room, run)
	}
	return run.Count
}

func (e *Engine) deliverRun(q *QP, after *wire.Packet, room memory.Span, run wire.Run) {
	e.counters[transport.ReceivedPackets] += uint64(run.Count)
	e.counters[transport.RunPacketsReceived] += uint64(run.Count)
	e.counters[transport.ReceivedBytes] += uint64(run.Count * run.MTU)
	q.transport.ReceiveRun(&e.turn, after, room, run)
}

package engine

import (
	"github.com/roced/roced/dataplane/internal/port"
	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/wire"
)

// output takes the packets of the QP whose turn it is.
type output struct {
	engine *Engine
	qp     *QP // nil for QP 1
	to     *template
	mtu    int
}

func (o *output) serve(q *QP) {
	o.qp, o.to, o.mtu = q, nil, q.mtu
	if q.to != nil {
		o.to = q.to.current()
	}
}

// Address is part of transport.Output.
func (o *output) Address(handle uint32) int {
	ah := o.qp.client.ahs.Get(handle)
	if ah == nil || *ah == nil || (*ah).PD != o.qp.pd {
		return 0
	}
	o.to, o.mtu = (*ah).To.current(), int(o.engine.link.PathMTU.Load())
	return o.mtu
}

// Send is part of transport.Output.
func (o *output) Send(p *wire.Packet) { o.send(p, false) }

// SendRxeFlush is part of transport.Output.
func (o *output) SendRxeFlush(p *wire.Packet) { o.send(p, true) }

// outgoing is how a packet is to leave.
type outgoing struct {
	to       *template
	mtu      int
	from     wire.QPN
	rxeFlush bool
	corrupt  bool
	bit      uint64
}

func (o *output) send(p *wire.Packet, rxeFlush bool) {
	e := o.engine
	out, state := outgoing{to: o.to, mtu: o.mtu, from: wire.GSI, rxeFlush: rxeFlush}, &e.faults.cm
	if o.qp != nil {
		out.from, state = o.qp.number, &o.qp.faults
	}
	if e.turn.Faults != nil {
		e.sendFaulty(state, out, p)
		return
	}
	e.emit(&out, p)
}

func (e *Engine) laneTo(to *template) *lane {
	if to.hop.Local {
		return &e.lanes[toSelf]
	}
	return &e.lanes[toLink]
}

func (e *Engine) emit(out *outgoing, p *wire.Packet) {
	to := out.to
	if to.multicast && !to.hop.Local && len(e.link.members(to.path.IPUDP())) > 0 {
		e.lanes[toSelf].use().Send(to.path, p, out.mtu) // a group's members on this link hear it too
	}
	e.counters[transport.SentPackets]++
	e.counters[transport.SentBytes] += uint64(len(p.Payload))
	packet, id, sealed := encodeAndSend(e.laneTo(to).use(), out, p)
	if tap := e.link.Tap.Load(); tap != nil && packet != nil {
		(*tap)(Tapped{out.from, true, to.path.Link(), to.path.IPUDP(), id, packet, !sealed})
	}
}

// encodeAndSend returns the packet's bytes, if it has been encoded, their IPv4 ID, and whether they have an ICRC.
func encodeAndSend(sender port.Sender, out *outgoing, p *wire.Packet) (packet []byte, id uint16, sealed bool) {
	path := out.to.path
	if direct, stays := sender.(*direct); stays {
		if out.corrupt {
			return direct.sendCorrupt(path, p, out.bit), 0, true
		}
		packet, id = direct.Send(path, p, out.mtu)
		return packet, id, false
	}
	if out.corrupt {
		// It leaves by itself, because a receiver gives up a whole train whose first packet is damaged.
		sender.Flush()
		defer sender.Flush()
	}
	packet, id = sender.Send(path, p, out.mtu)
	if packet != nil && out.rxeFlush {
		wire.ResealRxeFlush(packet)
	}
	if packet != nil && out.corrupt {
		corrupt(packet, out.bit, path.IPUDP())
	}
	return packet, id, true
}

// members returns the QPs that are attached to a datagram's destination.
func (l *Link) members(headers wire.IPUDP) []*QP {
	_, group := headers.Addrs()
	return (*l.Groups.Load())[group]
}

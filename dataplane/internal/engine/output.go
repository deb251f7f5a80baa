package engine

import (
	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/wire"
)

// output takes the packets of the QP whose turn it is.
type output struct {
	engine *Engine
	qp     *QP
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

func (o *output) send(p *wire.Packet, rxeFlush bool) {
	e, to := o.engine, o.to
	lane := &e.lanes[toLink]
	if to.hop.Local {
		lane = &e.lanes[toSelf]
	} else if to.multicast && len(e.link.members(to.path.IPUDP())) > 0 {
		e.lanes[toSelf].use().Send(to.path, p, o.mtu) // a group's members on this link hear it too
	}
	e.counters[transport.SentPackets]++
	e.counters[transport.SentBytes] += uint64(len(p.Payload))
	packet, id := lane.use().Send(to.path, p, o.mtu)
	if packet == nil {
		return
	}
	if rxeFlush && !to.hop.Local {
		wire.ResealRxeFlush(packet)
	}
	if tap := e.link.Tap.Load(); tap != nil {
		qpn := p.SrcQP
		if p.Opcode.Service() != wire.UD {
			qpn = o.qp.number
		}
		(*tap)(Tapped{qpn, true, to.path.Link(), to.path.IPUDP(), id, packet, to.hop.Local})
	}
}

// members returns the QPs that are attached to a datagram's destination.
func (l *Link) members(headers wire.IPUDP) []*QP {
	_, group := headers.Addrs()
	return (*l.Groups.Load())[group]
}

package engine

import (
	"bytes"
	"net/netip"
	"time"

	"github.com/roced/roced/dataplane/internal/fifo"
	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/wire"
)

// MAD is a management datagram that arrived for QP 1. The receiver owns Data.
type MAD struct {
	Src, Dst netip.Addr
	Data     []byte
}

// mads is an engine's side of QP 1.
type mads struct {
	paidAt  Time // when the rate will have allowed those that arrived so far
	waiting fifo.Queue[outgoingMAD]
}

type outgoingMAD struct {
	to   *template
	data []byte
}

const maxWaitingMADs = 4096

// receiveMAD hands a packet for QP 1 on, if the rate allows: a second's worth may come at once.
func (e *Engine) receiveMAD(headers wire.IPUDP, p *wire.Packet) {
	switch {
	case p.Opcode != wire.UD+wire.OpSendOnly || len(p.Payload) > wire.MaxPathMTU:
		e.counters[transport.DroppedService]++
		return
	case !p.InDefaultPartition():
		e.counters[transport.BadPKey]++
		return
	case p.QKey != wire.GSIQKey:
		e.counters[transport.BadQKey]++
		return
	}
	m, now := &e.mads, e.turn.Now
	m.paidAt = max(m.paidAt, now-time.Second)
	if m.paidAt < now {
		m.paidAt += time.Second / time.Duration(e.link.MADRate)
		src, dst := headers.Addrs()
		if e.link.OnMAD(MAD{src, dst, bytes.Clone(p.Payload)}) {
			return
		}
	}
	e.counters[transport.DroppedMADs]++
}

// SendMADs sends from QP 1 to QP 1, ahead of the QPs' data.
func (c Control) SendMADs(flow wire.Flow, hop *Hop, mads [][]byte) {
	e, to := c.engine, newTemplate(flow, hop)
	for _, data := range mads {
		if e.mads.waiting.Len() == maxWaitingMADs {
			e.counters[transport.SendErrors]++
			continue
		}
		e.mads.waiting.Push(outgoingMAD{to, data})
	}
}

func (e *Engine) sendMADs() {
	for l := &e.lanes[toLink]; e.mads.waiting.Len() > 0; {
		if _, room := l.use().Room(); room == 0 && l.room(e.turn.Now) == 0 {
			l.full = true
			return
		}
		mad := e.mads.waiting.Pop()
		e.out.qp, e.out.to, e.out.mtu = nil, mad.to, wire.MaxPathMTU
		e.out.Send(&wire.Packet{
			Opcode: wire.UD + wire.OpSendOnly, PKey: wire.DefaultPKey, DestQP: wire.GSI, QKey: wire.GSIQKey, SrcQP: wire.GSI,
			PSN: wire.PSN(e.link.madPSN.Add(1)), Payload: mad.data,
		})
	}
}

package transport

import (
	"math/bits"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// slIPv4 in a completion's service level tells UCX that the GRH holds an IPv4 header.
const slIPv4 = 2

// receiveDatagram delivers a UD packet, after the 40 bytes that hold its IP header.
func (q *QP) receiveDatagram(t *Turn, p *wire.Packet, ipHeader []byte) {
	r := &q.resp
	switch {
	case r.fault != noFault:
		return
	case p.QKey != q.attr.QKey:
		t.Counters[BadQKey]++
		q.noteWrongQKey(p, ipHeader)
		return
	case len(p.Payload) > wire.MaxPathMTU:
		t.Counters[Malformed]++
		return
	}
	// Anyone can send a datagram, so one that is too long costs neither the QP nor the receive.
	length := wire.GRHLen + len(p.Payload)
	switch f := q.checkResources(t, p.Mask(), length); {
	case f == faultNotReady && q.isEcho(p, ipHeader): // no fault of a member that only sends
		t.Counters[DroppedUnreliable]++
		return
	case f != noFault:
		q.reject(t, f)
		return
	}
	grh, is4 := t.gathered[:wire.GRHLen], wire.IPUDP(ipHeader).Is4()
	if is4 {
		clear(grh)
		copy(grh[wire.GRHLen-wire.IPv4Len:], ipHeader)
	} else {
		copy(grh, ipHeader)
	}
	head := min(len(p.Payload), abi.MaxInlineReceive) // so that a short datagram is placed in one piece, and a long one is not copied twice
	r.cause = q.placeReceived(t, p, 0, append(grh, p.Payload[:head]...))
	if r.cause == nil {
		r.cause = q.scatter(t, q.cfg.RQ.pd, r.recv.sges, wire.GRHLen+head, p.Payload[head:], q.tag(p.PSN, 0))
	}
	if r.cause != nil {
		q.stop(t, faultReceiveMemory)
		return
	}
	wc := q.finishReceive(t, p, length)
	wc.Flags |= rdma.WCGRH
	wc.SrcQP = uint32(p.SrcQP)
	if is4 {
		wc.SL = slIPv4
	}
	if q.cfg.Tracer != nil {
		src, _ := wire.IPUDP(ipHeader).Addrs()
		q.traceArrival(p, src, p.SrcQP, len(p.Payload))
	}
}

// isEcho reports whether the QP itself has sent p to a group that it is in.
func (q *QP) isEcho(p *wire.Packet, ipHeader []byte) bool {
	_, dst := wire.IPUDP(ipHeader).Addrs()
	return p.SrcQP == q.cfg.Number && dst.IsMulticast()
}

var errNoAH = cause.Errorf(cause.BadAddress, 0, "its address handle was destroyed, or belongs to another protection domain than the QP")

func (q *QP) sendDatagram(t *Turn, w *sendWQE) Next {
	r := &q.req
	e := q.cfg.SQ.Slot(r.sending).Send()
	to, length := *e.Args.UD(), int(w.length)
	switch mtu := t.Out.Address(to.AH); {
	case mtu == 0:
		q.failSend(t, r.sending, rdma.WCLocalQPOp, errNoAH)
		return Idle
	case length > mtu:
		q.failSend(t, r.sending, rdma.WCLocalLength, tooLong(length, "datagram MTU", mtu))
		return Idle
	}
	p := q.newPacket(t)
	if length > 0 {
		data, next := q.payload(t, r.sending, 0, length, length, t.Quota)
		if data == nil {
			return next
		}
		p.Payload = data[:length]
	}
	p.Opcode, p.PSN, p.Solicited = wire.UD+w.op().only, r.next.psn(), w.has(rdma.SendSolicited)
	p.DestQP, p.SrcQP, p.QKey, p.Imm = wire.QPN(to.QPN&wire.Mask24), q.cfg.Number, to.QKey, bits.ReverseBytes32(e.Imm)
	if to.QKey >= rdma.PrivilegedQKey {
		p.QKey = q.attr.QKey
	}
	q.send(t, p)
	q.advance(1)
	return progressed
}

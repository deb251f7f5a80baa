package transport

import (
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
		return
	case len(p.Payload) > wire.MaxPathMTU:
		t.Counters[Malformed]++
		return
	}
	if f := q.checkResources(p.Mask()); f != noFault {
		q.reject(t, f)
		return
	}
	length := wire.GRHLen + len(p.Payload)
	if length > r.recv.room {
		// Anyone can send a datagram, so this costs a receive but not the QP.
		t.Counters[DroppedUnreliable]++
		q.failReceive(t, rdma.WCLocalLength)
		return
	}
	grh, is4 := t.gathered[:wire.GRHLen], wire.Envelope(ipHeader).Is4()
	if is4 {
		clear(grh)
		copy(grh[wire.GRHLen-wire.IPv4Len:], ipHeader)
	} else {
		copy(grh, ipHeader)
	}
	tag := t.tag(p.PSN, 0)
	if r.cause = q.scatter(t, q.cfg.RQ.pd, r.recv.sges, 0, grh, tag); r.cause == nil {
		r.cause = q.scatter(t, q.cfg.RQ.pd, r.recv.sges, wire.GRHLen, p.Payload, tag)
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
}

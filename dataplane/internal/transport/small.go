package transport

import (
	"math/bits"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// prefetchRun is how many send queue entries are brought into the cache together.
const prefetchRun = 16

// sendSmall is the short way for a run of new SENDs and WRITEs of one packet
// and one piece of memory each, which set the message rate. At anything else,
// and at anything wrong, it leaves the entry untouched for the general way.
func (q *QP) sendSmall(t *Turn) {
	r := &q.req
	if q.service != wire.RC || q.attr.State != rdma.QPRTS || q.rate.rate != 0 {
		return
	}
	count := min(int(r.posted-r.fetched), t.Quota, t.Credit, r.room())
	p, sent := q.newPacket(t), 0
	lone := r.posted-r.fetched == 1
	for ; sent < count; sent++ {
		if sent%prefetchRun == 1 {
			q.prefetch(t, min(count-sent, prefetchRun))
		}
		slot := q.cfg.SQ.Slot(r.fetched)
		e := slot.Send()
		opcode, flags, length := e.Opcode, e.Flags, e.Length
		if opcode > rdma.WRSendImm || flags&rdma.SendFence != 0 || length > min(uint32(q.mtu), q.cfg.MaxMessage) {
			break
		}
		if p.Payload = q.smallPayload(t, slot, flags, int(length)); p.Payload == nil {
			break
		}
		s := r.sendSeq + seq(sent)
		r.makeRoom()
		*r.at(r.fetched) = sendWQE{start: s, end: s + 1, length: length, opcode: uint8(opcode), flags: uint8(flags), sges: 1}
		r.fetched++
		p.Opcode, p.PSN, p.Imm = operations[opcode].only, s.psn(), bits.ReverseBytes32(e.Imm)
		p.Addr, p.RKey, p.Length = e.Args.RDMA().Addr, e.Args.RDMA().RKey, length
		p.Solicited = flags&rdma.SendSolicited != 0 && opcode != rdma.WRWrite
		p.AckReq = !lone || !q.needsNoAck(t, flags)
		q.send(t, p)
	}
	if sent == 0 {
		return
	}
	r.next = r.fetched
	if r.sinceAckReq++; p.AckReq {
		r.sinceAckReq = 0
		r.startTiming(t.Now, r.sendSeq)
	}
	q.advance(t, sent)
}

// smallPayload returns a message that is inline, or is all of one SGE and at hand; else nil.
func (q *QP) smallPayload(t *Turn, slot abi.Slot, flags rdma.SendFlags, length int) []byte {
	if flags&rdma.SendInline != 0 {
		if length > q.cfg.MaxInline {
			return nil
		}
		return slot.Inline()[:length]
	}
	sge := slot.SendSGEs()[0]
	if slot.Send().NumSGE != 1 || int(sge.Length) != length {
		return nil
	}
	span, err := q.cfg.Memory.Local(q.cfg.PD, sge.LKey, sge.Addr, length, 0)
	if err != nil {
		return nil
	}
	return t.Stage.AtHand(span, length)
}

// prefetch touches the next entries. The client wrote them on another core,
// and this way the cache misses overlap.
func (q *QP) prefetch(t *Turn, count int) {
	var sum uint32
	for n := range uint32(count) {
		e := q.cfg.SQ.Slot(q.req.fetched + n).Send()
		sum += uint32(e.Opcode) + e.Length + e.NumSGE
	}
	t.touched = sum
}

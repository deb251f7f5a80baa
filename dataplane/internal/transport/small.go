package transport

import (
	"math/bits"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
)

// sendSmall is the short way for a run of new SENDs and WRITEs of one packet
// and one piece of memory each, which set the message rate. At anything else,
// and at anything wrong, it leaves the entry untouched for the general way.
func (q *QP) sendSmall(t *Turn) {
	r := &q.req
	if !q.reliable() || q.attr.State != rdma.QPRTS || t.Faults != nil {
		return
	}
	count := min(int(r.posted-r.fetched), r.room())
	if count <= 0 {
		return
	}
	count, _ = q.admit(t, count) // the general way says what to wait for
	bytes, lone := q.stats.SentBytes, r.posted-r.fetched == 1
	p, sent := q.newPacket(t), 0
	for ; sent < count; sent++ {
		slot := q.cfg.SQ.Slot(r.fetched)
		e := slot.Send()
		opcode, flags, length := e.Opcode, e.Flags, e.Length
		if opcode > rdma.WRSendImm || flags&rdma.SendFence != 0 || length > min(uint32(q.mtu), q.cfg.MaxMessage) {
			break
		}
		p.Payload = q.smallPayload(slot, flags, int(length))
		if p.Payload == nil {
			break
		}
		s := r.next + seq(sent)
		r.makeRoom()
		*r.at(r.fetched) = sendWQE{start: s, end: s + 1, length: length, opcode: uint8(opcode), flags: uint8(flags), sges: 1, copied: q.isCopied(slot, flags, 1, length)}
		if r.at(r.fetched).copied {
			t.Counters[CopiedSends]++
		}
		r.fetched++
		p.Opcode, p.PSN, p.Imm, p.SRQ = q.service+operations[opcode].only, s.psn(), bits.ReverseBytes32(e.Imm), e.SRQ
		p.Addr, p.RKey, p.Length = e.Args.RDMA().Addr, e.Args.RDMA().RKey, length
		p.Solicited = flags&rdma.SendSolicited != 0 && opcode != rdma.WRWrite
		p.AckReq = !lone || r.asksForAck(t, s, q.needOfAck(t, r.fetched-1, s), 0)
		q.send(t, p)
	}
	if sent == 0 {
		return
	}
	r.sending = r.fetched
	if !lone {
		r.asksForAck(t, r.next, ackNecessary, 0)
	}
	t.Counters[SmallPathPackets] += uint64(sent)
	q.spend(t, r.next, sent, sent, int(q.stats.SentBytes-bytes))
	q.advance(sent)
}

// smallPayload returns a message that is inline, or is all of one SGE and at hand; else nil.
func (q *QP) smallPayload(slot abi.Slot, flags rdma.SendFlags, length int) []byte {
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
	if q.isCopied(slot, flags, 1, sge.Length) {
		return slot.Inline()[abi.SGEBytes:][:length]
	}
	data, _ := q.stage.View(span, length) // the general way reports a failure
	return data
}

package transport

import (
	"github.com/roced/roced/dataplane/internal/memory"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// The short way for the middle of a long message, which sets the bandwidth: see wire.Run.
// At anything unusual there is no run, and the general way takes the packets one by one.

// sendRun sends the packets that follow p, which has just been sent, and returns the rest of data.
func (q *QP) sendRun(t *Turn, p *wire.Packet, data []byte, count int) []byte {
	if count > 0 {
		q.stats.SentPackets += uint64(count)
		q.stats.SentBytes += uint64(count * q.mtu)
		t.Quota -= count
		t.Counters[RunPacketsSent] += uint64(count)
		t.Out.SendRun(p, wire.Run{Data: data, Count: count, MTU: q.mtu, Stride: q.mtu})
	}
	return data[count*q.mtu:]
}

// RunRoom returns the memory for a run after p, a MIDDLE packet that the QP has just been given. It may be empty.
func (q *QP) RunRoom(p *wire.Packet) (room memory.Span) {
	m := p.Mask()
	switch {
	case !q.receiving() || q.selective != nil || len(p.Payload) != q.mtu || p.Opcode.Service() != q.service || !p.InDefaultPartition():
	case m.Has(wire.Request):
		room = q.roomForRequests(p, m)
	case q.sending():
		room = q.roomForResponses(p)
	}
	return room
}

func (q *QP) roomForRequests(p *wire.Packet, m wire.Mask) (room memory.Span) {
	switch r := &q.resp; {
	case r.expected != p.PSN.Add(1) || !m.Has(r.currentOp) || r.fault != noFault || r.nakSent != 0:
	case q.xrc != nil && (q.srqClosed() || q.xrc.srq.Number != p.SRQ):
	case m.Has(wire.Send):
		room = q.pieceAt(q.cfg.RQ.pd, r.recv.sges, r.offset, int(q.cfg.MaxMessage)-r.offset)
	case q.attr.Access&rdma.AccessRemoteWrite != 0:
		span, err := q.cfg.Memory.Remote(q.cfg.PD, uint32(q.cfg.Number), r.rkey, r.addr+uint64(r.offset), r.length-r.offset, rdma.AccessRemoteWrite)
		if err == nil {
			room = span
			room.Len-- // the last byte is a LAST packet's
		}
	}
	return room
}

func (q *QP) roomForResponses(p *wire.Packet) (room memory.Span) {
	r := &q.req
	if r.aborted || r.empty() || r.seqOf(p.PSN)+1 != r.unacked {
		return room
	}
	if w := r.holder(r.unacked); w.op().mask.Has(wire.Read) {
		packets := min(w.partEnd(r.unacked)-1, r.high) - r.unacked
		room = q.pieceAt(q.cfg.PD, q.cfg.SQ.Slot(r.acking).SendSGEs()[:w.sges], int(r.unacked-w.start)*q.mtu, int(packets)*q.mtu)
	}
	return room
}

// pieceAt returns up to most bytes from an offset of a list, as far as they lie together and may be written.
func (q *QP) pieceAt(pd uint32, sges []rdma.SGE, offset, most int) memory.Span {
	for _, sge := range sges {
		if offset < int(sge.Length) {
			span, err := q.cfg.Memory.Local(pd, sge.LKey, sge.Addr+uint64(offset), min(int(sge.Length)-offset, most), rdma.AccessLocalWrite)
			if err != nil {
				break
			}
			return span
		}
		offset -= int(sge.Length)
	}
	return memory.Span{}
}

// ReceiveRun takes a run after p, with good ICRCs, that fits the room which RunRoom has just given.
func (q *QP) ReceiveRun(t *Turn, p *wire.Packet, room memory.Span, run wire.Run) {
	m, kind := p.Mask(), tagResponse
	room.Len = run.Count * q.mtu
	q.stats.RcvdPackets += uint64(run.Count)
	q.stats.RcvdBytes += uint64(room.Len)
	if m.Has(wire.Request) {
		kind = 0
		q.resp.offset += room.Len
		q.resp.expected = q.resp.expected.Add(run.Count)
	} else {
		q.req.recovery.responded()
		q.req.progress(t.Now, q.req.unacked+seq(run.Count))
	}
	if m.Has(wire.Write) {
		kind = tagRemote
		t.Counters[KeyChecks] += uint64(run.Count)
	}
	q.stage.StorePieces(t.Batch, room, run.Data, run.MTU, run.Stride, uint64(q.tag(p.PSN.Add(1), kind)))
}

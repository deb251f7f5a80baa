package transport

import (
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
)

var errShortList = cause.Errorf(cause.BadLength, 0, "the SGEs hold less than the message")

// checkList checks that a list holds length bytes of registered memory.
func (q *QP) checkList(sges []rdma.SGE, length int) (rdma.WCStatus, error) {
	for _, sge := range sges {
		if sge.Length == 0 {
			continue
		}
		if _, err := q.cfg.Memory.Local(q.cfg.PD, sge.LKey, sge.Addr, int(sge.Length), 0); err != nil {
			return rdma.WCLocalProtection, q.keyError(sge, err)
		}
		length -= int(sge.Length)
	}
	if length > 0 {
		return rdma.WCLocalLength, errShortList
	}
	return rdma.WCSuccess, nil
}

// payload returns between need and want bytes of a request, or nil and what to do instead.
// If they have to be loaded, it loads those of up to ahead packets with them.
func (q *QP) payload(t *Turn, index uint32, offset, need, want, ahead int) ([]byte, Next) {
	w, slot := q.req.at(index), q.cfg.SQ.Slot(index)
	switch {
	case w.has(rdma.SendInline):
		return slot.Inline()[offset:w.length], progressed
	case w.copied:
		return slot.Inline()[abi.SGEBytes:][offset:w.length], progressed
	}
	sges := slot.SendSGEs()[:w.sges]
	data, err := q.gather(t, sges, offset, need, want)
	switch {
	case err != nil:
		q.failSend(t, index, rdma.WCLocalProtection, err)
		return nil, Idle
	case data != nil:
		return data, progressed
	case t.loaded:
		return nil, NeedTurn
	}
	q.loadList(t, sges, offset, want)
	if offset+want == int(w.length) {
		q.loadAhead(t, index+1, ahead-q.packetsFor(want))
	}
	return nil, NeedLoad
}

// gather returns at least need bytes from an offset of a list, and up to want
// if they lie together. It returns nil, without an error, if some are not loaded.
func (q *QP) gather(t *Turn, sges []rdma.SGE, offset, need, want int) ([]byte, error) {
	pieces := t.gathered[:0]
	for _, sge := range sges {
		if offset >= int(sge.Length) {
			offset -= int(sge.Length)
			continue
		}
		missing := need - len(pieces)
		span, err := q.cfg.Memory.Local(q.cfg.PD, sge.LKey, sge.Addr+uint64(offset), min(int(sge.Length)-offset, want-len(pieces)), 0)
		if err != nil {
			return nil, q.keyError(sge, err)
		}
		b, err := q.stage.View(span, min(missing, span.Len))
		switch {
		case err != nil:
			return nil, q.keyError(sge, err)
		case b == nil || len(b) >= need && len(pieces) == 0:
			return b, nil
		}
		pieces = append(pieces, b[:min(missing, len(b))]...)
		if len(pieces) == need {
			return pieces, nil
		}
		offset = 0
	}
	return nil, errShortList
}

// loadList stages the loads of length bytes from an offset of a list. It leaves what is wrong for gather to report.
func (q *QP) loadList(t *Turn, sges []rdma.SGE, offset, length int) {
	for _, sge := range sges {
		n := min(int(sge.Length)-offset, length)
		if n > 0 {
			span, err := q.cfg.Memory.Local(q.cfg.PD, sge.LKey, sge.Addr+uint64(offset), n, 0)
			if err != nil {
				return
			}
			q.stage.Load(t.Batch, span)
			length -= n
		}
		offset = max(offset-int(sge.Length), 0)
	}
}

// loadAhead stages the loads of the next SENDs and WRITEs, so that one system call serves the turn.
// The entries are not checked yet, and a load that turns out needless does no harm.
func (q *QP) loadAhead(t *Turn, index uint32, packets int) {
	for ; index != q.req.posted && packets > 0; index++ {
		slot := q.cfg.SQ.Slot(index)
		e := slot.Send()
		opcode, flags, sges := e.Opcode, e.Flags, int(e.NumSGE)
		if opcode > rdma.WRSendImm || flags&rdma.SendFence != 0 {
			return
		}
		length := min(int(e.Length), packets*q.mtu)
		if flags&(rdma.SendInline|abi.SendCopied) == 0 && sges <= q.cfg.MaxSendSGE {
			q.loadList(t, slot.SendSGEs()[:sges], 0, length)
		}
		packets -= q.packetsFor(length)
	}
}

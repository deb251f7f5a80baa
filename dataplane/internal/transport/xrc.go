package transport

import (
	"sync/atomic"

	"github.com/roced/roced/dataplane/internal/memory"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/wire"
)

// XRC is RC in one direction, where each request names an SRQ of the receive QP's domain. That SRQ gives the request
// what an RC QP has of its own: the receives, their CQ, and the memory and PD of its keys. So the QP takes those into its
// Config for as long as requests name that SRQ, and the responder does not know the difference.

// XRCSRQ is an SRQ of an XRC domain. It may be any client's.
type XRCSRQ struct {
	Number uint32
	Queue  *RecvQueue
	CQ     *CQ
	Memory *memory.Space
	Client any // the driver's name for its owner

	closed atomic.Bool
}

// XRCSRQs are those of one domain, by number.
type XRCSRQs interface{ Get(number uint32) **XRCSRQ }

// Close may be called at any time. No call on a QP that begins afterwards touches the SRQ's rings, or stages an access to its memory.
func (s *XRCSRQ) Close() { s.closed.Store(true) }

// xrcTarget is the state of a receive QP.
type xrcTarget struct {
	home *memory.Space // of its own client, which has no keys
	srq  *XRCSRQ       // the one that is in its Config; nil before the first request
	left []visit       // the SRQs that it has used since it was settled, before that one
}

// A visit is a run of requests for one SRQ.
type visit struct {
	srq                *XRCSRQ
	received, inline   int // where its part of those lists ends
	solicited, written bool
}

// srqClosed reports whether the queues and the memory in the QP's Config may have gone.
func (q *QP) srqClosed() bool { return q.xrc != nil && q.xrc.srq != nil && q.xrc.srq.closed.Load() }

// LatestSRQ returns the SRQ that an XRC receive QP's last request was for, or nil.
func (q *QP) LatestSRQ() *XRCSRQ {
	if q.xrc == nil {
		return nil
	}
	return q.xrc.srq
}

// enterSRQ turns the QP to the SRQ that a request names.
func (q *QP) enterSRQ(p *wire.Packet) fault {
	x := q.xrc
	if x.srq != nil && x.srq.Number == p.SRQ && !q.srqClosed() {
		return noFault
	}
	found := q.cfg.SRQs.Get(p.SRQ)
	if found == nil || *found == nil || (*found).closed.Load() {
		return q.refuse(faultInvalid, func() error {
			return cause.Errorf(cause.BadArgument, 0, "%v names SRQ %d, which the QP's XRC domain does not have", p.Opcode, p.SRQ)
		})
	}
	if q.resp.currentOp != 0 {
		return q.refuse(faultInvalid, func() error { return &cause.Cause{Kind: cause.OutOfOrder, Op: p.Opcode.String()} })
	}
	q.endVisit()
	x.srq = *found
	q.cfg.RQ, q.cfg.RecvCQ, q.cfg.Memory, q.cfg.PD = x.srq.Queue, x.srq.CQ, x.srq.Memory, x.srq.Queue.pd
	return noFault
}

func (q *QP) endVisit() {
	if x := q.xrc; x.srq != nil && (len(q.received) > 0 || q.written) {
		x.left = append(x.left, visit{x.srq, len(q.received), len(q.inline), q.solicited, q.written})
	}
	q.solicited, q.written = false, false
}

// completeVisits is completeReceives for a receive QP. A completion has its SRQ's number in the place of a source QP.
func (q *QP) completeVisits(t *Turn) {
	q.endVisit()
	x, wcs, inline := q.xrc, q.received, q.inline
	q.received, q.inline = nil, nil
	var from visit
	var full *CQ
	for _, v := range x.left {
		part, messages := wcs[from.received:v.received], inline[from.inline:v.inline]
		from = v
		if v.srq.closed.Load() {
			continue
		}
		if v.written {
			t.notifications.addNews(v.srq.CQ.waiters)
		}
		for i := range part {
			part[i].SrcQP = v.srq.Number
		}
		if len(part) > 0 && !v.srq.CQ.push(t, part, nilIfEmpty(messages), v.solicited, func(ticket uint32) { v.srq.Queue.release(part, ticket) }) {
			full = v.srq.CQ
		}
	}
	clear(x.left)
	x.left = x.left[:0]
	t.takeBack(wcs, inline)
	if full != nil {
		q.overflowed(t, cause.ReceiveQueue, full)
	}
}

func nilIfEmpty(messages []abi.InlineReceive) []abi.InlineReceive {
	if len(messages) == 0 {
		return nil
	}
	return messages
}

// memoryOf returns where a READ's key is looked up. Later requests may have turned the QP to another SRQ.
func (q *QP) memoryOf(res *resource) (space *memory.Space, pd uint32) {
	switch {
	case res.srq == nil:
		return q.cfg.Memory, q.cfg.PD
	case res.srq.closed.Load():
		return q.xrc.home, 0
	}
	return res.srq.Memory, res.srq.Queue.pd
}

package transport

import (
	"net/netip"
	"time"

	"github.com/roced/roced/dataplane/internal/memory"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// The causes of what goes wrong, and what a QP tells its watcher of them. Nothing here changes what the QP does.

const (
	// dropPatience is less than the half second after which most requesters give up.
	dropPatience = 300 * time.Millisecond
	waitPatience = 500 * time.Millisecond
	// With a shorter timeout than this, 268 ms, a QP fails about as soon as it would count as stalled.
	longTimeoutCode = 16
)

// troubles is what a QP remembers in order to explain itself.
type troubles struct {
	sending, receiving     stall
	oldestSince, refusedAt Time // when the oldest request became that; the latest RNR NAK
	peerExpects            wire.PSN
	peerDiffers            bool // it has answered the first packets with peerExpects
}

// stall times one trouble at one PSN.
type stall struct {
	kind  cause.Kind
	since Time
	psn   wire.PSN
	told  bool
}

// lasts reports true once, when the trouble has gone on for that long.
func (s *stall) lasts(now Time, kind cause.Kind, psn wire.PSN, patience Time) bool {
	if s.kind != kind || s.psn != psn {
		*s = stall{kind: kind, since: now, psn: psn}
	}
	if s.told || now-s.since < patience {
		return false
	}
	s.told = true
	return true
}

func (q *QP) watched() bool { return q.cfg.Watcher != nil }

func (q *QP) note(incident cause.Incident) {
	if incident.Outcome == cause.Failed {
		failure := incident.Cause
		q.failure = &failure
	}
	if q.watched() && !q.stage.Ended() {
		incident.QP = uint32(q.cfg.Number)
		q.cfg.Watcher.Note(incident)
	}
}

func (q *QP) noteSend(outcome cause.Outcome, index uint32, status rdma.WCStatus, err error) {
	q.note(cause.Incident{
		Outcome: outcome, Cause: cause.Of(err),
		Queue: cause.SendQueue, ID: q.cfg.SQ.Slot(index).Send().ID, Slot: index, Status: uint32(status),
	})
}

// noteRequest tells of a request from the peer, and of the receive that it has taken.
func (q *QP) noteRequest(outcome cause.Outcome, status rdma.WCStatus, err error) {
	incident := cause.Incident{Outcome: outcome, Cause: cause.Of(err)}
	if w := &q.resp.recv; w.taken && status != rdma.WCSuccess {
		incident.Queue, incident.ID, incident.Slot, incident.Status = cause.ReceiveQueue, w.id, w.slot, uint32(status)
	}
	q.note(incident)
}

// noteDropped tells of a UC or UD packet that is refused.
func (q *QP) noteDropped(f fault) {
	switch {
	case !q.watched():
	case f == faultNotReady:
		q.note(cause.Incident{Outcome: cause.Dropped, Cause: cause.Cause{Kind: cause.NoReceive}})
	case f == faultDatagramLength:
		w := &q.resp.recv
		q.note(cause.Incident{Outcome: cause.Dropped, Cause: cause.Of(q.resp.cause), Queue: cause.ReceiveQueue, ID: w.id, Slot: w.slot})
	case cause.Of(q.resp.cause).Kind != cause.OutOfOrder: // as is the rest of any message that has lost a packet
		q.noteRequest(cause.Dropped, rdma.WCSuccess, q.resp.cause)
	}
}

// noteUnserved tells of packets that the responder keeps turning away.
func (q *QP) noteUnserved(t *Turn, c cause.Cause, patience Time) {
	if q.watched() && q.troubles.receiving.lasts(t.Now, c.Kind, q.resp.expected, patience) {
		q.note(cause.Incident{Outcome: cause.Stalled, Cause: c})
	}
}

func (q *QP) noteNotReceiving(t *Turn) {
	switch c := (cause.Cause{Kind: cause.NotReady, From: q.attr.State.String()}); {
	case !q.watched() || q.attr.State >= rdma.QPRTR:
	case q.reliable():
		q.noteUnserved(t, c, dropPatience)
	default: // nothing sends it again
		q.note(cause.Incident{Outcome: cause.Dropped, Cause: c})
	}
}

// noteReceiveList is told of a receive that has been filled. roced checks only the bytes that it stores.
func (q *QP) noteReceiveList() {
	w := &q.resp.recv
	for _, sge := range w.sges {
		if _, err := q.cfg.Memory.Local(q.cfg.RQ.pd, sge.LKey, sge.Addr, int(sge.Length), rdma.AccessLocalWrite); err != nil && sge.Length > 0 {
			q.note(cause.Incident{Outcome: cause.Tolerated, Cause: cause.Of(q.keyError(sge, err)), Queue: cause.ReceiveQueue, ID: w.id, Slot: w.slot})
			return
		}
	}
}

func (q *QP) noteWrongService(t *Turn, p *wire.Packet) {
	if q.watched() {
		q.noteUnserved(t, cause.Cause{Kind: cause.WrongService, Op: p.Opcode.String()}, 0)
	}
}

// Stray is told of a datagram for this QP that was not between its addresses.
func (q *QP) Stray(t *Turn, src, dst netip.Addr) {
	if !q.established {
		q.noteUnserved(t, cause.Cause{Kind: cause.WrongGID, Peer: src, Local: dst}, 0)
	}
}

// noteOutOfSequence suspects the PSNs while the QP has yet to take a packet. A loss can put a
// packet ahead for a while, but nothing can put it behind.
func (q *QP) noteOutOfSequence(t *Turn, p *wire.Packet) {
	r := &q.resp
	if !q.watched() || r.msn != 0 || r.currentOp != 0 || r.nakSent.IsRNR() {
		return
	}
	c := cause.Cause{Kind: cause.PSNMismatch, Got: uint64(p.PSN), Limit: uint64(r.expected)}
	if p.PSN.Sub(r.expected) < 0 {
		q.noteUnserved(t, c, 0)
	} else {
		q.noteUnserved(t, c, dropPatience)
	}
}

func (q *QP) noteWrongQKey(p *wire.Packet, ipHeader []byte) {
	if q.watched() {
		src, _ := wire.IPUDP(ipHeader).Addrs()
		q.note(cause.Incident{Outcome: cause.Dropped, Cause: cause.Cause{
			Kind: cause.WrongQKey, Got: uint64(p.QKey), Limit: uint64(q.attr.QKey), Peer: src, PeerQP: uint32(p.SrcQP),
		}})
	}
}

// noteAccess looks for what roced allows a remote access, and a NIC would not.
func (q *QP) noteAccess(p *wire.Packet, span memory.Span) {
	m := p.Mask()
	if m.Has(wire.First) && q.cfg.Watcher.Lost(span.Place()) {
		c := remoteAccess(p.Opcode, q.resp.rkey, q.resp.addr, span.Len)
		key, _ := span.Place()
		c.Kind, c.Got = cause.StaleMemory, uint64(key)
		q.note(cause.Incident{Outcome: cause.Tolerated, Cause: c})
	}
	if !m.Has(wire.RdAtomic) {
		return
	}
	// Of the parts in which roced asks for one long READ, only the last counts.
	depth, resources := 1, &q.resp.resources
	for i := resources.due; i < resources.count && depth <= int(q.attr.MaxDestRdAtomic); i++ {
		if res := resources.at(i); res.fresh && !q.mayBePart(int(res.packets)) {
			depth++
		}
	}
	if depth > int(q.attr.MaxDestRdAtomic) {
		q.note(cause.Incident{Outcome: cause.Tolerated, Cause: *q.tooDeep(depth)})
	}
}

// noteStrayResponse learns from an answer to nothing that was sent which PSN the peer began with.
func (q *QP) noteStrayResponse(p *wire.Packet) {
	switch w := &q.troubles; {
	case q.req.unacked != seq(q.attr.SQPSN) || q.req.empty() || !p.Mask().Has(wire.Ack):
	case p.Syndrome == wire.NAKSequence:
		w.peerExpects, w.peerDiffers = p.PSN, true
	case p.Syndrome.IsAck():
		w.peerExpects, w.peerDiffers = p.PSN.Add(1), p.PSN.Add(1) != q.attr.SQPSN
	}
}

// noteWaiting tells of the oldest request, once it has been held up for a while.
func (q *QP) noteWaiting(t *Turn, c *cause.Cause) {
	if r := &q.req; q.troubles.sending.lasts(t.Now, c.Kind, r.unacked.psn(), waitPatience) {
		q.noteSend(cause.Stalled, r.indexOf(r.unacked), rdma.WCSuccess, c)
	}
}

func (q *QP) noteRNR(t *Turn) {
	q.troubles.refusedAt = t.Now
	if q.cfg.Tracer != nil {
		q.traceRNR()
	}
	if q.watched() {
		q.noteWaiting(t, q.peerHasNoReceive())
	}
}

// noteSilence is called when a probe or a retry is due.
func (q *QP) noteSilence(t *Turn) {
	if q.watched() && (q.attr.Timeout == 0 || q.attr.Timeout >= longTimeoutCode) {
		q.noteWaiting(t, q.unanswered())
	}
}

func (q *QP) peerHasNoReceive() *cause.Cause {
	return &cause.Cause{Kind: cause.PeerNoReceive, Peer: q.attr.Address.Dst, PeerQP: uint32(q.attr.DestQP)}
}

func (q *QP) unanswered() *cause.Cause {
	c := &cause.Cause{Kind: cause.NoAnswer, Peer: q.attr.Address.Dst, PeerQP: uint32(q.attr.DestQP), Got: uint64(q.req.unacked.psn())}
	if q.troubles.peerDiffers && q.req.unacked == seq(q.attr.SQPSN) {
		c.Kind, c.Limit = cause.PSNMismatch, uint64(q.troubles.peerExpects)
	}
	return c
}

func (q *QP) tooDeep(depth int) *cause.Cause {
	return &cause.Cause{Kind: cause.ReadDepth, Got: uint64(depth), Limit: uint64(q.attr.MaxDestRdAtomic)}
}

func tooShort(need, room int) error {
	return &cause.Cause{Kind: cause.ReceiveTooShort, Got: uint64(need), Limit: uint64(room)}
}

func tooLong(length int, limitName string, limit int) error {
	return &cause.Cause{Kind: cause.MessageTooLong, Got: uint64(length), Names: limitName, Limit: uint64(limit)}
}

// wrongLength returns the usual cause of a packet of the wrong length if it applies, and else err.
func (q *QP) wrongLength(p *wire.Packet, err error) error {
	n := len(p.Payload)
	if p.Mask().Has(wire.HasPayload) && (n > q.mtu || n != q.mtu && !p.Mask().Has(wire.Last)) {
		return &cause.Cause{Kind: cause.MTUMismatch, Got: uint64(n), Limit: uint64(q.mtu)}
	}
	return err
}

func remoteAccess(op wire.Opcode, key uint32, addr uint64, length int) cause.Cause {
	return cause.Cause{Op: op.String(), Key: key, Remote: true, Range: cause.Range{Start: addr, Length: uint64(length)}}
}

// keyError explains why an SGE was refused.
func (q *QP) keyError(sge rdma.SGE, err error) error {
	access := cause.Cause{Op: "an SGE", Key: sge.LKey, Range: cause.Range{Start: sge.Addr, Length: uint64(sge.Length)}}
	return q.cfg.Memory.Explain(err, access, rdma.AccessLocalWrite)
}

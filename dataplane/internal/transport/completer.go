package transport

import (
	"encoding/binary"

	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// receiveResponse is the requester's side of an ACK, a NAK or a response with data.
func (q *QP) receiveResponse(t *Turn, p *wire.Packet) {
	r := &q.req
	s := r.seqOf(p.PSN)
	switch m := p.Mask(); {
	case r.aborted:
	case p.IsReport():
		q.receiveReport(t, p)
	case s < r.unacked && !m.Has(wire.Ack): // a response has come twice, and later ones may be queued behind it
		q.path.Heard(t.Now)
		if q.agreed() {
			q.noteDuplicates(t, 1)
		}
	case s < r.unacked || s >= r.high: // stale, or for nothing that was sent
		q.noteStrayResponse(p)
	default:
		q.receiveAnswer(t, p, s)
	}
	if r.rtt.Long() && q.selective == nil {
		q.greetEarly(p)
	}
}

// receiveAnswer takes the answer to a packet of the flight.
func (q *QP) receiveAnswer(t *Turn, p *wire.Packet, s seq) {
	q.req.recovery.answered(t.Now)
	switch m := p.Mask(); {
	case m.Has(wire.HasAETH) && !p.Syndrome.IsAck():
		q.acknowledge(t, s)
		q.receiveNAK(t, p, s)
	case m.Has(wire.Ack):
		if !q.acknowledge(t, s+1) {
			q.receiveEarlyResponse(t, p, s)
		}
	case q.acknowledge(t, s):
		q.receiveData(t, p, s)
	default:
		q.receiveEarlyResponse(t, p, s)
	}
}

// acknowledge accepts that the peer has carried out everything before end. It
// stops, and reports false, at a request whose own response has not arrived.
func (q *QP) acknowledge(t *Turn, end seq) bool {
	r := &q.req
	reached := r.unacked
	for reached < end {
		w := r.holder(reached)
		if w.op().mask.Has(wire.RdAtomic) {
			break
		}
		reached = min(end, w.end)
	}
	if reached > r.unacked {
		r.progress(t.Now, reached)
	}
	return reached == end
}

// holder moves acking to the entry that holds a packet that was sent, and returns it.
func (r *requester) holder(s seq) *sendWQE {
	for r.at(r.acking).end <= s {
		r.acking++
	}
	return r.at(r.acking)
}

// receiveData takes the response that is next in order.
func (q *QP) receiveData(t *Turn, p *wire.Packet, s seq) {
	r := &q.req
	w := r.holder(s)
	op := w.op()
	offset, data, want := int(s-w.start)*q.mtu, p.Payload, 0
	if op.mask.Has(wire.Read) {
		want = min(q.mtu, int(w.length)-offset)
	}
	// The position in the opcode is not checked: Linux replays a READ from a MIDDLE packet.
	if !op.mask.Has(wire.RdAtomic) || op.mask.Has(wire.Atomic) != p.Mask().Has(wire.Atomic) || len(data) != want {
		q.abort(t, r.acking, rdma.WCBadResponse,
			q.wrongLength(p, cause.Errorf(cause.BadLength, 0, "%v of %d bytes does not answer this %s", p.Opcode, len(data), op.name)))
		return
	}
	if op.mask.Has(wire.Atomic) {
		data = binary.NativeEndian.AppendUint64(t.gathered[:0], p.Original)
	}
	if err := q.scatter(t, q.cfg.PD, q.cfg.SQ.Slot(r.acking).SendSGEs()[:w.sges], offset, data, q.tag(p.PSN, tagResponse)); err != nil {
		q.abort(t, r.acking, rdma.WCLocalProtection, err)
		return
	}
	if s < r.next && s+1 == w.partEnd(s) {
		r.rdAtomics--
		if w.endsInnerPart(s + 1) {
			r.innerParts--
		}
	}
	r.recovery.responded()
	r.progress(t.Now, s+1)
}

var nakStatus = map[wire.Syndrome]rdma.WCStatus{
	wire.NAKInvalidRequest:  rdma.WCRemoteInvalid,
	wire.NAKRemoteAccess:    rdma.WCRemoteAccess,
	wire.NAKRemoteOperation: rdma.WCRemoteOp,
}

func (q *QP) receiveNAK(t *Turn, p *wire.Packet, s seq) {
	syndrome := p.Syndrome
	if syndrome.IsRNR() {
		q.receiveRNR(t, syndrome, s)
		return
	}
	q.stats.NAKsRcvd++
	if syndrome == wire.NAKSequence {
		if q.req.recovery.sequenceNAK() == goBack && !q.tryGreeting(p) {
			q.goBack(t)
		}
	} else if status, known := nakStatus[syndrome]; known {
		index := q.req.indexOf(s)
		q.abort(t, index, status, &cause.Cause{Kind: cause.PeerRefused, Op: q.req.at(index).op().name, Names: syndrome.String()})
	} else {
		t.Counters[Malformed]++
	}
}

// abort fails a request and the QP, without waiting for the requests before it.
func (q *QP) abort(t *Turn, index uint32, status rdma.WCStatus, err error) {
	q.failSend(t, index, status, err)
	q.req.aborted = true
}

// distrustResponses keeps requests that were answered in this turn from completing with success.
func (q *QP) distrustResponses() {
	r := &q.req
	defer q.forgetGaps()
	for i := r.head; i != r.fetched; i++ {
		if w := r.at(i); w.op().mask.Has(wire.RdAtomic) {
			r.unacked, r.acking = min(r.unacked, w.start), r.head
			return
		}
	}
}

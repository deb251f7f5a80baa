package transport

import (
	"cmp"
	"slices"

	"github.com/roced/roced/dataplane/internal/congestion"
	"github.com/roced/roced/dataplane/internal/memory"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// resource is a responder resource: the response to a READ, an atomic, an ATOMIC_WRITE
// or a FLUSH. It is kept after it is sent, because the request may be repeated.
type resource struct {
	psn     wire.PSN // of the original request
	packets uint32
	msn     uint32
	atomic  bool
	fresh   bool // never sent to its end

	// A receive has completed whose ACK waits behind this response. Requests that were posted
	// after that could be the reply, and must not overtake the ACK.
	holdsRequests bool
	postedBefore  uint32

	// What is left to send.
	due      bool
	started  bool
	next     wire.PSN
	rkey     uint32
	length   uint32
	addr     uint64
	original uint64
	srq      *XRCSRQ // that an XRC request has named
}

// resourceQueue holds the latest resources, oldest first.
type resourceQueue struct {
	slots *[MaxRdAtomic]resource // made on first use, since most QPs have none
	count uint64
	due   uint64 // none before this one has anything to send
}

func (resources *resourceQueue) at(i uint64) *resource { return &resources.slots[i%MaxRdAtomic] }
func (resources *resourceQueue) newest() *resource     { return resources.at(resources.count - 1) }
func (resources *resourceQueue) oldest() uint64 {
	return resources.count - min(resources.count, MaxRdAtomic)
}
func (resources *resourceQueue) full() bool {
	return resources.slots != nil && resources.at(resources.count).fresh
}

// replay is a part of a response that selective repeat has asked for again. Replays and
// first responses leave in the order of their requests, so that neither starves the other.
type replay struct {
	resource
	after uint64 // how many resources there were when it was asked for
}

// maxReplays bounds what a peer can have waiting. It asks again for those that were dropped.
const maxReplays = 1024

func (r *responder) responding() bool {
	return r.resources.due < r.resources.count || r.replays.Len() > 0
}

// waitingResponses yields them in the order of sending.
func (r *responder) waitingResponses(yield func(*resource) bool) {
	for i, replays := r.resources.due, r.replays.All(); i < r.resources.count || len(replays) > 0; {
		var res *resource
		if len(replays) > 0 && replays[0].after <= i {
			res, replays = &replays[0].resource, replays[1:]
		} else {
			res = r.resources.at(i)
			i++
		}
		if res.due && !yield(res) {
			return
		}
	}
}

// dropResponses gives up the responses to the expected request and those after it.
func (r *responder) dropResponses() {
	resources := &r.resources
	for i := resources.count; i > resources.oldest() && resources.at(i-1).psn.Sub(r.expected) >= 0; i-- {
		resources.at(i - 1).due = false
	}
}

func (q *QP) addResource(p *wire.Packet, m wire.Mask) *resource {
	resources := &q.resp.resources
	if resources.slots == nil {
		resources.slots = new([MaxRdAtomic]resource)
	}
	resources.count++
	resources.due = max(resources.due, resources.oldest())
	res := resources.newest()
	*res = resource{psn: p.PSN, packets: 1, msn: q.resp.msn + 1, atomic: m.Has(wire.Atomic), fresh: true, due: true, next: p.PSN, srq: q.LatestSRQ()}
	if m.Has(wire.Read) {
		res.packets, res.addr, res.rkey, res.length = uint32(q.packetsFor(int(p.Length))), p.Addr, p.RKey, p.Length
	}
	return res
}

// receiveDuplicate answers a request again without carrying it out again. A READ is read anew.
func (q *QP) receiveDuplicate(t *Turn, p *wire.Packet, m wire.Mask) {
	r := &q.resp
	t.Counters[DuplicateRequests]++
	if !m.Has(wire.RdAtomic) {
		if q.agreed() {
			q.selective.reporter.duplicates++
			q.selective.reporter.due = true
		}
		if r.pendingAck == 0 {
			r.pendingAck = wire.AckNoCredits
		}
		return
	}
	resources := &r.resources
	for i := resources.count; i > resources.oldest(); i-- {
		res := resources.at(i - 1)
		skip, packets := p.PSN.Sub(res.psn), 1
		if skip < 0 {
			continue
		}
		if m.Has(wire.Read) {
			packets = q.packetsFor(int(p.Length))
		}
		if skip+packets > int(res.packets) || res.atomic != m.Has(wire.Atomic) || accessFor(p, m)&^q.attr.Access != 0 {
			return
		}
		if res.due && p.PSN.Sub(res.next) >= 0 && res.fresh {
			return // it is about to be sent anyway
		}
		switch {
		case !q.agreed():
			res.restart(p)
			resources.due = min(resources.due, i-1)
		case r.replays.Len() < maxReplays && !q.willReplay(p.PSN, packets):
			again := replay{*res, resources.count}
			again.fresh = false
			again.restart(p)
			r.replays.Push(again)
		}
		return
	}
}

// willReplay reports whether a waiting replay has those packets still to send. On a slow link, repeated
// requests would otherwise pile up, and hold later ones back until the requester has spent its retries.
func (q *QP) willReplay(psn wire.PSN, packets int) bool {
	return slices.ContainsFunc(q.resp.replays.All(), func(waiting replay) bool {
		skip := psn.Sub(waiting.next)
		return skip >= 0 && skip+packets <= q.packetsFor(int(waiting.length))
	})
}

// restart makes the response due from where a repeated request asks for it.
func (res *resource) restart(p *wire.Packet) {
	res.due, res.started, res.next, res.length = true, false, p.PSN, 0
	if p.Opcode.Is(wire.OpReadRequest) {
		res.addr, res.rkey, res.length = p.Addr, p.RKey, p.Length
	}
}

// holdReplies is called before receives complete, while responses delay their ACK.
func (q *QP) holdReplies() {
	if res := q.resp.resources.newest(); !res.holdsRequests {
		res.holdsRequests, res.postedBefore = true, q.cfg.SQ.Producer()
	}
}

// firstHeldRequest returns the send queue index from which requests wait for an ACK, if any do.
func (r *responder) firstHeldRequest() (index uint32, held bool) {
	for i := r.resources.due; i < r.resources.count; i++ {
		if res := r.resources.at(i); res.holdsRequests {
			return res.postedBefore, true
		}
	}
	return 0, false
}

// sendResponses sends the responses in order, and only then the ACK or NAK,
// which would otherwise tell the requester that they were lost.
func (q *QP) sendResponses(t *Turn) Next {
	after := Idle
	for resources, replays := &q.resp.resources, &q.resp.replays; q.resp.responding(); {
		if replays.Len() > 0 && replays.Front().after <= resources.due {
			if next := q.sendWholeResponse(t, &replays.Front().resource); next != progressed {
				return max(next, after)
			}
			replays.Pop()
			continue
		}
		res := resources.at(resources.due)
		if next := q.sendWholeResponse(t, res); next != progressed {
			return max(next, after)
		}
		resources.due++
		if res.holdsRequests {
			res.holdsRequests, after = false, NeedTurn
			if later := resources.at(resources.due); resources.due < resources.count && later.due {
				q.sendAck(t, wire.AckNoCredits, later.psn.Add(-1), later.msn-1)
			}
		}
	}
	q.sendPendingAck(t)
	return after
}

func (q *QP) sendWholeResponse(t *Turn, res *resource) Next {
	for res.due {
		if t.Quota <= 0 {
			return NeedTurn
		}
		if next := q.sendResponse(t, res); next != progressed {
			return next
		}
	}
	return progressed
}

// acknowledgeCompleted is for a QP that stops, since its program may have seen completions whose ACK is still
// to come. It acknowledges all before the first request that is not placed, or lacks its response.
func (q *QP) acknowledgeCompleted(t *Turn) {
	r := &q.resp
	owed, end, msn := r.settled.unacked, r.settled.expected, r.settled.msn
	for res := range r.waitingResponses {
		if res.fresh && res.psn.Sub(end) < 0 {
			owed, end, msn = true, res.psn, res.msn-1
		}
	}
	if owed && q.receiving() {
		r.settled.unacked = false
		q.sendAck(t, wire.AckNoCredits, end.Add(-1), msn)
	}
}

// endAckDelay makes an ACK that nobody asked for due now.
func (r *responder) endAckDelay() {
	if r.ackAt != 0 && r.pendingAck == 0 {
		r.pendingAck = wire.AckNoCredits
	}
	r.ackAt = 0
}

// OwesAck reports whether an ACK or NAK waits to be sent.
func (q *QP) OwesAck() bool { return q.resp.pendingAck != 0 }

func (r *responder) deadline() Time { return cmp.Or(r.ackAt, Never) }

// sendPendingAck sends the ACK or NAK that is due, if no response has to go first.
func (q *QP) sendPendingAck(t *Turn) {
	r := &q.resp
	if r.pendingAck == 0 || r.responding() || !q.receiving() {
		return
	}
	switch {
	case r.pendingAck.IsAck() && q.reporting():
		q.sendReport(t)
	case r.pendingAck.IsAck():
		q.sendAck(t, r.pendingAck, r.expected.Add(-1), r.msn)
	case r.pendingAck.IsRNR():
		q.stats.RNRsSent++
		t.Counters[RNRsSent]++
		q.sendAck(t, r.pendingAck, r.expected, r.msn)
	default:
		q.stats.NAKsSent++
		q.sendAck(t, r.pendingAck, r.expected, r.msn)
	}
	r.pendingAck, r.ackAt, r.settled.unacked = 0, 0, false
}

func (q *QP) sendAck(t *Turn, syndrome wire.Syndrome, psn wire.PSN, msn uint32) {
	p := q.newPacket(t)
	p.Opcode, p.PSN, p.Syndrome, p.MSN = q.service+wire.OpAck, psn, syndrome, msn
	q.send(t, p)
}

var readResponse = operation{
	first: wire.OpReadResponseFirst, middle: wire.OpReadResponseMiddle, last: wire.OpReadResponseLast, only: wire.OpReadResponseOnly,
}

// sendResponse sends at least one packet of a response, or says why not.
func (q *QP) sendResponse(t *Turn, res *resource) Next {
	count := q.req.congestion.Allow(t.Now, congestion.Responses, min(t.Quota, q.packetsFor(int(res.length))), q.mtu)
	if count == 0 {
		return Idle
	}
	var data []byte
	if res.length > 0 {
		span, err := q.readSpan(res, count)
		if err == nil {
			data, err = q.stage.View(span, min(span.Len, q.mtu))
		}
		switch {
		case err != nil:
			q.unreadable(t, res, err)
			return progressed
		case data == nil && t.loaded:
			return NeedTurn
		case data == nil:
			q.loadResponses(t, res, count)
			return NeedLoad
		}
	}
	p := q.newPacket(t)
	p.Syndrome, p.MSN, p.Original = wire.AckNoCredits, res.msn, res.original
	for n := min(q.mtu, int(res.length)); res.due && len(data) >= n; n = min(q.mtu, int(res.length)) {
		res.addr, res.length = res.addr+uint64(n), res.length-uint32(n)
		p.Opcode = q.service + readResponse.position(!res.started, res.length == 0)
		if res.atomic {
			p.Opcode = q.service + wire.OpAtomicAck
		}
		p.PSN, p.Payload, data = res.next, data[:n], data[n:]
		res.next, res.started, res.due = res.next.Add(1), true, res.length > 0
		q.send(t, p)
		run := 0
		if p.IsMiddle() {
			run = min(len(data), int(res.length)-1) / q.mtu
			data = q.sendRun(t, p, data, run)
			res.addr, res.length, res.next = res.addr+uint64(run*n), res.length-uint32(run*n), res.next.Add(run)
		}
		q.req.congestion.Sent(t.Now, congestion.Responses, (1+run)*n, 1+run)
	}
	res.fresh = res.fresh && res.due
	return progressed
}

// readSpan checks the memory of the next packets of a READ's response.
func (q *QP) readSpan(res *resource, packets int) (memory.Span, error) {
	space, pd := q.memoryOf(res)
	return space.Remote(pd, uint32(q.cfg.Number), res.rkey, res.addr, min(int(res.length), packets*q.mtu), rdma.AccessRemoteRead)
}

// loadResponses stages the loads of some packets of the first response. If those
// are all that it has, it goes on with the next ones, as far as the turn reaches.
func (q *QP) loadResponses(t *Turn, first *resource, count int) {
	packets := t.Quota
	if count < q.packetsFor(int(first.length)) {
		packets = count
	}
	for res := range q.resp.waitingResponses {
		if span, err := q.readSpan(res, packets); err == nil {
			q.stage.Load(t.Batch, span)
			packets -= q.packetsFor(span.Len)
		}
		if packets <= 0 {
			return
		}
	}
}

// unreadable ends a READ whose memory went away after its request was accepted.
// A replay is just dropped: the requester may long have what it asked for twice.
func (q *QP) unreadable(t *Turn, res *resource, err error) {
	r := &q.resp
	res.due = false
	if res.fresh {
		space, _ := q.memoryOf(res)
		r.expected, r.cause = res.next, space.Explain(err, remoteAccess(q.service+wire.OpReadRequest, res.rkey, res.addr, int(res.length)), rdma.AccessRemoteRead)
		r.dropResponses()
		q.stop(t, faultRemoteAccess)
	}
}

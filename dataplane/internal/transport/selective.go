package transport

import (
	"github.com/roced/roced/dataplane/internal/congestion"
	"github.com/roced/roced/internal/wire"
)

// Selective repeat. A QP starts with go-back-N and the standard wire, and stays so until something
// is lost or reordered, or the path proves long. If its peer could be a roced, it then keeps the packets
// that come early, and its requester greets the peer (wire.SetGreeting). A greeting or a report proves
// the peer to be one. From then on
//
//	the responder reports what it holds in place of a NAK (reports.go),
//	the requester sends, or asks for, only what is missing (scoreboard.go),
//	and both take the packets that they hold when their turn comes (this file).
//
// Until then what is held is never used, so any other peer sees go-back-N.

// Path is what the QPs to one peer know of the way there.
type Path = congestion.Path

// Allowance is what they may have in flight together.
type Allowance = congestion.Allowance

// selective is a QP's state of selective repeat. Most QPs never have one.
type selective struct {
	agreed              bool
	requests, responses reorderBuffer
	allowance           int // held packets that may still be taken before the QP is settled
	reporter            reporter
	board               scoreboard
}

// takenAtOnce keeps a filled gap from making one long copy of all that waited behind it.
const takenAtOnce = 256

// Share gives a connected QP the path and the budget that it has in common with others.
// A QP that is destroyed must be given nil, to return the memory that it holds.
func (q *QP) Share(path *Path, held *HeldBytes) {
	q.releaseHeld()
	q.path, q.heldBytes = path, held
	if s := q.selective; s != nil {
		s.requests.budget, s.responses.budget = held, held
	}
}

// mayBeRoced reports whether a packet's sender may have selective repeat.
// Linux's rxe does not set MigReq, and so is greeted only by a QP that may migrate.
func (q *QP) mayBeRoced(p *wire.Packet) bool { return p.MigReq || q.agreed() || q.MayMigrate() }

func (q *QP) agreed() bool { return q.selective != nil && q.selective.agreed }

func (q *QP) needSelective() *selective {
	if q.selective == nil {
		buffer := reorderBuffer{mtu: q.mtu, budget: q.heldBytes}
		q.selective = &selective{requests: buffer, responses: buffer, allowance: takenAtOnce, reporter: reporter{horizon: q.resp.expected}}
	}
	return q.selective
}

func (q *QP) releaseHeld() {
	if s := q.selective; s != nil {
		s.requests.release()
		s.responses.release()
	}
}

// hold keeps a packet that is ahead of the expected one. It reports whether that had arrived before.
func (q *QP) hold(t *Turn, b *reorderBuffer, p *wire.Packet, expected wire.PSN) (duplicate bool) {
	if b.has(p.PSN) {
		return true
	}
	if b.hold(t.Now, p, expected) {
		t.Counters[HeldPackets]++
		q.selective.allowance++ // so that a backlog shrinks, however fast packets come
	}
	return false
}

// Backlogged reports whether the QP holds packets whose turn has come. It then needs Resume.
func (q *QP) Backlogged() bool {
	s := q.selective
	return s != nil && s.agreed && (q.takesRequests() && s.requests.has(q.resp.expected) ||
		q.takesResponses() && s.responses.has(q.req.unacked.psn()))
}

func (q *QP) takesRequests() bool {
	return q.receiving() && q.resp.fault == noFault && !q.resp.nakSent.IsRNR()
}

func (q *QP) takesResponses() bool { return q.sending() && !q.req.aborted }

// Resume takes held packets whose turn has come. It counts as a call of Receive.
func (q *QP) Resume(t *Turn) {
	if q.selective != nil {
		q.resumeRequests(t)
		q.resumeResponses(t)
	}
}

func (q *QP) resumeRequests(t *Turn) {
	r, s := &q.resp, q.selective
	for q.takesRequests() {
		p := s.requests.next(r.expected)
		if p == nil || !s.agreed || s.allowance <= 0 {
			q.noteReportDue()
			return
		}
		s.allowance--
		q.receiveRequest(t, p)
	}
	// After an RNR NAK the requester goes back.
	s.requests.release()
	s.reporter.horizon = r.expected
	q.noteReportDue()
}

func (q *QP) resumeResponses(t *Turn) {
	r, s := &q.req, q.selective
	for q.takesResponses() {
		if s.agreed {
			q.acknowledge(t, s.board.answered)
		}
		p := s.responses.next(r.unacked.psn())
		if p == nil || !s.agreed || s.allowance <= 0 {
			q.takeStock(t)
			return
		}
		s.allowance--
		q.receiveData(t, p, r.unacked)
	}
}

func (q *QP) selectiveDeadline() Time {
	s := q.selective
	if s == nil {
		return Never
	}
	at := min(s.requests.deadline(), s.responses.deadline())
	if q.takesResponses() {
		at = min(at, s.board.deadline(&q.req.rtt))
	}
	return at
}

func (q *QP) expireSelective(t *Turn) {
	q.selective.requests.expire(t.Now)
	q.selective.responses.expire(t.Now)
	if q.takesResponses() {
		q.judgeSuspects(t)
	}
}

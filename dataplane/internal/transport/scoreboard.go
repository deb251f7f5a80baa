package transport

import (
	"cmp"
	"math"
	"math/bits"
	"time"

	"github.com/roced/roced/dataplane/internal/congestion"
	"github.com/roced/roced/dataplane/internal/fifo"
	"github.com/roced/roced/internal/wire"
)

// scoreboard is the requester's side of selective repeat. A gap passes through three queues:
//
//	suspects  something that was sent later has arrived, but the gap may only be reordering
//	lost      it has lasted too long for that, and is to be sent or asked for again
//	repeated  that was done; it is a suspect anew once a later packet, or else a greeting, has arrived
//
// Each step looks again at what is still missing, so nothing has to be taken out of a queue.
type scoreboard struct {
	answered seq // the peer has carried out all before this, and has sent the responses
	horizon  seq // no request before this is still on its way
	noted    seq // the gaps in the requests before this have been noted

	// The latest report.
	report     uint32
	greeted    uint32
	duplicates uint32
	held       []uint64
	heldBase   seq
	reach      seq // where its bitmap had to end; gaps beyond that are noted when a later one reaches them

	suspects, lost, repeated fifo.Queue[gap]
	lostPackets              int

	greetings   uint32 // sent
	greetingDue bool
	awaiting    bool // an answer, before going back
	waited      bool // that is done only for the first loss

	// Duplicates show that what was sent again was only late.
	unproven  int  // packets of this episode that were sent again, less the duplicates
	mistaken  bool // there was one in this episode
	slack     Time // how much longer a suspect is given since then
	widenedAt Time
}

// gap is a run of packets that may be missing.
type gap struct {
	from, to  seq
	responses bool // else requests
	at        Time // when it became a suspect
	// The first new packet and the first greeting that follow its repetition.
	later    seq
	greeting uint32
}

func (g gap) empty() bool { return g.from == g.to }

const (
	// maxGreetings is how often a peer that does not answer is greeted.
	maxGreetings = 8

	unknownRTT         = 16 * time.Millisecond
	minSlack, maxSlack = 250 * time.Microsecond, 10 * time.Millisecond
)

// deadline gives a suspect a quarter of a round trip, as TCP does (RFC 8985), and what the path has proved to need.
func (b *scoreboard) deadline(rtt *congestion.RTT) Time {
	if b.suspects.Len() == 0 {
		return Never
	}
	return b.suspects.Front().at + cmp.Or(rtt.Least, unknownRTT)/4 + b.slack
}

// forget is for a requester that goes back.
func (b *scoreboard) forget(unacked seq) {
	b.answered, b.horizon, b.noted, b.held = unacked, unacked, unacked, b.held[:0]
	b.suspects.Clear()
	b.lost.Clear()
	b.repeated.Clear()
	b.lostPackets, b.unproven, b.awaiting = 0, 0, false
}

func (b *scoreboard) holds(s seq) bool {
	i := s - b.heldBase
	return i >= 0 && int(i/blockPackets) < len(b.held) && b.held[i/blockPackets]>>(i%blockPackets)&1 != 0
}

// heldFrom counts the requests that the peer holds, from one on.
func (b *scoreboard) heldFrom(s seq) (count int) {
	for i, word := range b.held {
		count += bits.OnesCount64(word >> max(s-b.heldBase-seq(i*blockPackets), 0))
	}
	return count
}

// greetEarly does not wait for a loss on a long path, once going back would be dear, or a READ is held up by its parts.
func (q *QP) greetEarly(p *wire.Packet) {
	if r := &q.req; q.mayBeRoced(p) && (int(r.high-r.unacked) > q.cfg.MaxWindow+maxReadPackets || r.innerParts > 0) {
		q.needSelective().board.greetingDue = true
	}
}

// tryGreeting is told of a sign of loss in a packet. It reports whether going back is needless, or can wait.
func (q *QP) tryGreeting(p *wire.Packet) bool {
	if !q.mayBeRoced(p) {
		return false
	}
	s := q.needSelective()
	b := &s.board
	if !s.agreed && !b.waited {
		b.waited, b.awaiting, b.greetingDue = true, true, true
	}
	b.greetingDue = b.greetingDue || s.agreed || !b.awaiting && b.greetings < maxGreetings
	return s.agreed || b.awaiting
}

// receiveEarlyResponse takes a response, or an ACK, that is beyond a missing response.
func (q *QP) receiveEarlyResponse(t *Turn, p *wire.Packet, s seq) {
	r := &q.req
	if q.mayBeRoced(p) && !p.Opcode.Is(wire.OpAck) && q.hold(t, &q.needSelective().responses, p, r.unacked.psn()) {
		q.noteDuplicates(t, 1)
	}
	if q.agreed() {
		q.noteAnswered(t, s+1)
	} else if r.recovery.responseGap(s) == goBack && !q.tryGreeting(p) {
		q.goBack(t)
	}
}

func (q *QP) receiveReport(t *Turn, p *wire.Packet) {
	r, report := &q.req, &t.report
	answered := r.seqOf(p.PSN) + 1
	if report.Parse(p.Payload) != nil || answered > r.high || len(p.Payload) > q.mtu || !q.mayBeRoced(p) {
		t.Counters[Malformed]++
		return
	}
	s := q.needSelective()
	b := &s.board
	if b.report != 0 && int32(report.Number-b.report) <= 0 {
		return // a later one has overtaken it
	}
	r.recovery.answered(t.Now)
	if report.Greeting == b.greetings && b.greeted != b.greetings {
		r.recovery.probeAnswered(t.Now)
	}
	s.agreed, b.awaiting, b.report, b.greeted = true, false, report.Number, report.Greeting
	b.held, b.heldBase = append(b.held[:0], report.Held...), answered&^(blockPackets-1)
	b.reach = b.heldBase + seq(q.reportWords()*blockPackets)
	q.noteDuplicates(t, int(report.Duplicates-b.duplicates))
	b.duplicates = report.Duplicates
	q.acknowledge(t, answered)
	q.noteAnswered(t, answered)
	b.horizon = max(b.horizon, min(r.seqOf(report.Horizon), r.next))
	if end := min(b.horizon, b.reach); end > b.noted {
		q.suspect(t, gap{from: b.noted, to: end})
		b.noted = end
	}
	q.recheckRepeated(t, b.horizon)
}

// recheckRepeated is told that the peer has answered a packet which is just before horizon.
func (q *QP) recheckRepeated(t *Turn, horizon seq) {
	b := &q.selective.board
	for b.repeated.Len() > 0 && (horizon > b.repeated.Front().later || int32(b.greeted-b.repeated.Front().greeting) >= 0) {
		g := b.repeated.Pop()
		if !g.responses && g.to > b.reach {
			b.horizon, b.noted = max(b.horizon, g.to), min(b.noted, max(b.reach, g.from))
			g.to = b.reach
		}
		q.suspect(t, g)
	}
}

func (q *QP) noteAnswered(t *Turn, end seq) {
	b := &q.selective.board
	if from := b.answered; end > from {
		b.answered = end
		q.suspect(t, gap{from: from, to: end, responses: true})
		q.recheckRepeated(t, end)
	}
}

func (q *QP) suspect(t *Turn, g gap) {
	g.at = t.Now
	for run := q.firstMissing(g); !run.empty(); run = q.firstMissing(g) {
		q.selective.board.suspects.Push(run)
		g.from = run.to
	}
}

// firstMissing returns the first run of a gap that one burst or one request can repair. It is empty if there is none.
func (q *QP) firstMissing(g gap) gap {
	r, s := &q.req, q.selective
	from, to := max(g.from, r.unacked), min(g.to, r.next)
	if g.responses {
		to = min(to, s.board.answered)
	} else {
		from = max(from, s.board.answered)
	}
	arrived := func(at seq) bool {
		if g.responses {
			return s.responses.has(at.psn())
		}
		return s.board.holds(at)
	}
	for from < to {
		if arrived(from) {
			from++
			continue
		}
		w := r.at(r.indexOf(from))
		end, hasResponse := w.end, w.op().mask.Has(wire.RdAtomic)
		if hasResponse {
			end = w.partEnd(from)
		}
		switch {
		case hasResponse == g.responses:
			g.from, g.to = from, from+1
			for g.to < min(to, end) && !arrived(g.to) {
				g.to++
			}
			return g
		case hasResponse && from == w.partStart(from): // the request is one packet
			g.from, g.to = from, from+1
			return g
		}
		from = end
	}
	return gap{}
}

// judgeSuspects takes those that have had their time for lost.
func (q *QP) judgeSuspects(t *Turn) {
	r, b := &q.req, &q.selective.board
	for t.Now >= b.deadline(&r.rtt) {
		g := b.suspects.Pop()
		for run := q.firstMissing(g); !run.empty(); run = q.firstMissing(g) {
			count := int(run.to - run.from)
			if r.congestion.Missed(t.Now, int64(run.from), int64(r.high), count) {
				b.beginEpisode()
			}
			t.Counters[SequenceNAKsReceived]++
			b.lost.Push(run)
			b.lostPackets += count
			b.unproven += count
			g.from = run.to
		}
	}
	q.takeStock(t)
}

func (b *scoreboard) beginEpisode() {
	if !b.mistaken {
		b.slack -= b.slack / 8
	}
	b.unproven, b.mistaken = 0, false
}

// noteDuplicates learns from packets that were taken for lost and were not.
func (q *QP) noteDuplicates(t *Turn, count int) {
	r, b := &q.req, &q.selective.board
	if count == 0 || b.unproven <= 0 {
		return
	}
	if t.Now-b.widenedAt > r.rtt.Smoothed {
		b.slack, b.widenedAt = min(max(2*b.slack, minSlack), max(r.rtt.Smoothed, maxSlack)), t.Now
	}
	b.mistaken = true
	b.unproven -= count
	if b.unproven <= 0 {
		r.congestion.Undo()
	}
}

// takeStock tells the window and the round-trip timer what has arrived beyond the oldest gap.
func (q *QP) takeStock(t *Turn) {
	r, s := &q.req, q.selective
	b := &s.board
	if !s.agreed {
		return
	}
	from := max(b.answered, r.unacked)
	if from >= b.heldBase+seq(len(b.held)*blockPackets) {
		b.held = b.held[:0]
	}
	if r.empty() {
		b.lostPackets = 0
		b.suspects.Clear()
		b.lost.Clear()
		b.repeated.Clear()
	}
	for b.suspects.Len() > 0 && q.firstMissing(*b.suspects.Front()).empty() {
		b.suspects.Pop() // it needs no timer
	}
	if timed := r.recovery.timed; timed != noSeq && (timed < b.answered || b.holds(timed)) {
		r.recovery.timedPacketArrived(t.Now)
	}
	r.departed = 0
	if r.next == r.high {
		unreported := int(max(b.horizon-max(b.reach, from), 0))
		r.departed = min(b.heldFrom(from)+unreported+s.responses.count+b.lostPackets, int(r.next-r.unacked))
	}
}

// survey is the probe of selective repeat. It sends no data: the answer to one greeting shows all that is missing.
func (q *QP) survey() {
	r, b := &q.req, &q.selective.board
	b.greetingDue = true
	if b.suspects.Len()+b.lost.Len() > 0 {
		return
	}
	b.repeated.Clear()
	b.repeated.Push(gap{from: r.unacked, to: b.answered, responses: true, later: r.next, greeting: b.greetings + 1})
	b.repeated.Push(gap{from: r.unacked, to: r.next, later: r.next, greeting: b.greetings + 1})
	b.noted = r.next
}

// sendRepairs sends what is lost, as far as the window allows, and then the greeting that is due.
//
// Lost packets keep their credit for this, and an answer from the peer passes its own to the greeting.
// If those had to wait, the credit might all be with packets that wait behind the gap.
func (q *QP) sendRepairs(t *Turn) Next {
	b := &q.selective.board
	if b.lost.Len() > 0 || q.req.recovery.heard {
		defer func(credit int) { t.Credit = credit }(t.Credit)
		t.Credit = math.MaxInt
	}
	next := progressed
	for next == progressed && b.lost.Len() > 0 {
		next = q.repairFirst(t)
		q.takeStock(t)
	}
	if b.greetingDue && next != NeedLoad && next != NeedTurn {
		if n, wait := q.admit(t, 1); n == 0 {
			return wait
		}
		b.greetingDue = false
		b.greetings++
		p := q.newPacket(t)
		p.SetGreeting(b.greetings, q.req.unacked.psn())
		p.Opcode += q.service
		q.send(t, p)
		q.spend(t, q.req.high, 1, 1, 0)
	}
	return next
}

// repairFirst deals with the start of the first lost gap.
func (q *QP) repairFirst(t *Turn) Next {
	r, b := &q.req, &q.selective.board
	g := b.lost.Front()
	run, next := q.firstMissing(*g), progressed
	if run.empty() {
		run.from, run.to = g.to, g.to
	}
	late := int(run.from - g.from)
	b.lostPackets -= late
	g.from = run.from
	q.noteDuplicates(t, late)
	if !run.empty() {
		run.to, next = q.repeat(t, run)
	}
	if sent := int(run.to - run.from); sent > 0 {
		run.later, run.greeting, b.greetingDue = r.next, b.greetings+1, true
		b.repeated.Push(run)
		b.lostPackets -= sent
		g.from = run.to
		r.recovery.lost(t.Now, run.from, run.to)
	}
	if g.empty() {
		b.lost.Pop()
	}
	return next
}

// repeat sends or asks for the start of a run, and returns where that ends.
func (q *QP) repeat(t *Turn, run gap) (seq, Next) {
	r := &q.req
	count := min(int(run.to-run.from), r.windowRoom())
	if q.selective.board.repeated.Len() == 0 {
		count = max(count, 1) // what is in flight may all be waiting for this
	}
	index := r.indexOf(run.from)
	w := r.at(index)
	if count <= 0 || w.failed() {
		return run.from, Idle
	}
	admitted, next := q.admit(t, count)
	switch {
	case admitted == 0:
		return run.from, next
	case run.responses:
		q.sendRdAtomicRequest(t, index, run.from, count, count)
		return run.from + seq(count), progressed
	case w.op().mask.Has(wire.RdAtomic):
		q.sendRdAtomicRequest(t, index, run.from, int(w.partEnd(run.from)-run.from), 1) // the response was never sent
		return run.to, progressed
	}
	sent, next := q.sendPackets(t, index, run.from, admitted, admitted)
	return run.from + seq(sent), next
}

package dataplane

import (
	"net/netip"

	"github.com/roced/roced/dataplane/internal/port"
	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/wire"
)

// The way out: QPs with work take turns of one quantum each, so that a bulk QP
// holds up a small message for no longer than that. A step ends with one flush.

const (
	frameQuantum, frameWindow = 32, 256
	trainQuantum, trainWindow = 128, 1024
	maxWindowBytes            = 1 << 20
	maxTurnsInStep            = 256
)

// scheduling is a QP's place in its worker's queues.
type scheduling struct {
	scheduled  bool
	timerIndex int
	timerAt    transport.Time

	peer    *peer
	charged int  // to the peer
	waiting bool // for the peer's credit
	granted bool // a quantum of it
}

func (w *worker) schedule(q *QP) {
	if !q.scheduled {
		q.scheduled = true
		w.ready.push(q)
	}
}

// transmit reports whether there was anything to do.
func (w *worker) transmit() bool {
	w.takeDoorbells()
	for w.timers.next() <= w.turn.Now {
		w.expire(w.timers.pop())
	}
	turns := min(w.ready.len(), maxTurnsInStep)
	limit := w.counters[transport.SentPackets] + uint64(w.quantum)
	for n := turns; n > 0 && w.counters[transport.SentPackets] < limit; n-- {
		w.serve(w.ready.pop())
	}
	w.flush()
	return turns > 0 || !w.flushed
}

func (w *worker) flush() {
	w.flushed = w.out.link.Flush()
	w.out.loopback.Flush()
}

func (w *worker) expire(q *QP) {
	if q.member.job == nil && q.transport.Deadline() <= w.turn.Now {
		q.transport.Expire(w.turn)
	}
	w.schedule(q)
}

// serve gives a QP its turn.
func (w *worker) serve(q *QP) {
	if q.member.job != nil && !q.gone {
		q.member.delayed = append(q.member.delayed, q) // it stays marked as scheduled
		w.charge(q, 0)
		return
	}
	if q.scheduled = false; q.gone {
		return
	}
	t := w.turn
	t.Quota, t.Credit = min(w.quantum, w.out.link.Room()), w.creditFor(q)
	if t.Quota == 0 {
		// The link is stalled or down. What the QP sends is dropped, and it times out.
		t.Quota = 1
	}
	q.transport.Begin(t)
	w.continueTurn(q)
}

func (w *worker) continueTurn(q *QP) {
	w.out.serve(q)
	next := q.transport.Transmit(w.turn)
	for ; next == transport.NeedLoad; next = q.transport.Transmit(w.turn) {
		if !w.runStage(q, true) {
			return
		}
	}
	w.turn.Stage.Reset()
	if next == transport.NeedTurn {
		w.schedule(q)
	} else if next == transport.NeedCredit && !q.waiting {
		q.waiting = true
		q.peer.waiting.push(q)
	}
	w.account(q)
}

// account brings the timers and the peer's credit up to date with a QP.
func (w *worker) account(q *QP) {
	w.timers.noLaterThan(q, q.transport.Deadline())
	w.charge(q, q.transport.InFlight())
}

// peer is an address that QPs of one worker send to. Together they keep no more
// in flight than its receive ring can hold, and take turns at what is free.
type peer struct {
	addr    netip.Addr
	qps     int
	used    int // packets in flight, and quanta granted
	waiting queue[*QP]
}

func (w *worker) peerLimit() int { return w.window + w.quantum }

func (w *worker) joinPeer(q *QP, addr netip.Addr) {
	if q.peer = w.peers[addr]; q.peer == nil {
		q.peer = &peer{addr: addr}
		w.peers[addr] = q.peer
	}
	q.peer.qps++
}

func (w *worker) leavePeer(q *QP) {
	p := q.peer
	w.takeGrant(q)
	q.waiting = false // its entry in the queue is passed over
	w.charge(q, 0)
	if p.qps--; p.qps == 0 {
		delete(w.peers, p.addr)
	}
	q.peer = nil
}

// takeGrant turns a quantum that was set aside for the QP back into free credit.
func (w *worker) takeGrant(q *QP) (had bool) {
	if had, q.granted = q.granted, false; had {
		q.peer.used -= w.quantum
	}
	return had
}

func (w *worker) creditFor(q *QP) int {
	p := q.peer
	switch {
	case p == nil:
		return 0
	case w.takeGrant(q):
		return w.quantum
	case p.waiting.len() > 0:
		return 0
	}
	return w.peerLimit() - p.used
}

// charge records what a QP has in flight, and grants what is free to those that wait.
func (w *worker) charge(q *QP, inFlight int) {
	p := q.peer
	if p == nil {
		return
	}
	if inFlight == 1 {
		inFlight = 0 // a lone packet needs no credit
	}
	p.used, q.charged = p.used+inFlight-q.charged, inFlight
	for p.waiting.len() > 0 && p.used+w.quantum <= w.peerLimit() {
		if next := p.waiting.pop(); next.waiting && next.peer == p {
			next.waiting = false
			if !next.granted {
				next.granted, p.used = true, p.used+w.quantum
			}
			w.schedule(next)
		}
	}
}

// output takes the packets of the QP whose turn it is.
type output struct {
	worker         *worker
	link, loopback port.Sender
	qp             *QP
	to             *template
	mtu            int
}

func (o *output) serve(q *QP) {
	o.qp, o.to, o.mtu = q, nil, q.mtu
	if q.to != nil {
		o.to = q.to.current()
	}
}

// Address is part of transport.Output.
func (o *output) Address(handle uint32) int {
	ah := o.qp.member.client.ahs.Get(handle)
	if ah == nil || *ah == nil || (*ah).pd != o.qp.pd {
		return 0
	}
	o.to, o.mtu = (*ah).to.current(), int(o.worker.dev.pathMTU.Load())
	return o.mtu
}

// Send is part of transport.Output. A group's members on this link hear its datagrams too.
func (o *output) Send(p *wire.Packet) {
	w, to, sender := o.worker, o.to, o.link
	if to.hop.local {
		sender = o.loopback
	} else if to.multicast && w.dev.hasMembers(to.path) {
		o.loopback.Send(to.path, p, o.mtu)
	}
	w.counters[transport.SentPackets]++
	w.counters[transport.SentBytes] += uint64(len(p.Payload))
	packet, id := sender.Send(to.path, p, o.mtu)
	if w.dev.taps.Load() != nil && packet != nil {
		qpn := p.SrcQP
		if p.Opcode.Service() != wire.UD {
			qpn = o.qp.number
		}
		w.dev.capture(qpn, true, to.path.Link(), to.path.Envelope(), id, packet)
	}
}

func (d *Device) hasMembers(path *port.Path) bool {
	_, group := path.Envelope().Addrs()
	return len((*d.groups.Load())[group]) > 0
}

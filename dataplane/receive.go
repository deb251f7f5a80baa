package dataplane

import (
	"time"

	"github.com/roced/roced/dataplane/internal/port"
	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// The way in: a datagram is led to the worker of its QP, cut into packets if
// it is a train, and each packet is checked and given to the transport. The
// QP is settled after each run of its datagrams.

// receive takes one batch from each source, and reports whether any had one.
func (w *worker) receive() (busy bool) {
	for w.resumed.len() > 0 {
		w.continueBlocked(w.resumed.pop())
		busy = true
	}
	if w.turn.Now < w.nextLook {
		return true
	}
	for i, r := range w.receivers {
		w.batch, w.delivered = r.Receive(w.batch[:0]), 0
		if len(w.batch) == 0 {
			continue
		}
		if i > 0 { // the first is the inbox
			w.counters[transport.ReceivedFrames] += uint64(len(w.batch))
		}
		w.deliverBatch()
		busy = true
		if len(w.batch) < fewFrames && !w.dev.info.Trains {
			w.nextLook = w.turn.Now + min(transport.Time(w.inMessage), longestPause)
		}
	}
	return busy
}

// A worker that takes each frame as it comes pulls the rings' cache lines away
// from the core that fills them. So in the middle of a message it lets frames
// gather, for a nanosecond for each byte that has come so far.
const (
	fewFrames    = 16
	longestPause = 20 * time.Microsecond
)

// deliverBatch keeps its place in the worker, since another goroutine may have to go on from any settle.
func (w *worker) deliverBatch() {
	for w.delivered < len(w.batch) {
		d := &w.batch[w.delivered]
		q := w.dispatch(d)
		if q != nil && (q != w.unsettled || w.turn.Stage.Full()) {
			w.settle()
		}
		w.delivered++
		switch {
		case q == nil:
		case q.member.job != nil:
			w.hold(q.member, d)
		default:
			w.unsettled = q
			w.deliver(q, d)
		}
	}
	w.settle()
}

func (w *worker) settle() {
	q := w.unsettled
	if q == nil {
		return
	}
	w.unsettled = nil
	if !w.turn.Stage.Pending() || w.runStage(q, false) {
		q.transport.Settle(w.turn)
		w.schedule(q)
	}
}

// dispatch returns a datagram's QP if that is this worker's, and otherwise deals with the datagram.
func (w *worker) dispatch(d *port.Datagram) *QP {
	if len(d.Payload) < wire.BTHLen+wire.ICRCLen {
		w.counters[transport.Malformed]++
		return nil
	}
	qpn := wire.DestQPOf(d.Payload)
	switch {
	case d.For != 0:
		qpn = d.For
	case qpn == wire.GSI:
		w.deliver(nil, d)
		return nil
	case qpn == wire.Multicast:
		w.fanOut(d)
		return nil
	}
	q := w.dev.lookUp(qpn)
	switch {
	case q != nil && q.member.worker != w:
		w.handOver(q.member.worker, d)
	case q == nil || q.gone:
		w.counters[transport.UnknownQP]++
	default:
		return q
	}
	return nil
}

func (d *Device) lookUp(qpn wire.QPN) *QP {
	if q := d.qps.Get(uint32(qpn)); q != nil {
		return *q
	}
	return nil
}

func (w *worker) handOver(to *worker, d *port.Datagram) {
	if !to.inbox.add(d) {
		w.counters[transport.DroppedBacklog]++
	}
	to.wake()
}

// fanOut copies a multicast datagram for each attached QP.
func (w *worker) fanOut(d *port.Datagram) {
	_, group := d.Envelope.Addrs()
	members := (*w.dev.groups.Load())[group]
	if len(members) == 0 {
		w.counters[transport.UnknownQP]++
	}
	for _, q := range members {
		d.For = q.number
		w.handOver(q.member.worker, d)
	}
}

// loopBack takes a datagram that this link sent to itself.
func (w *worker) loopBack(d *port.Datagram) {
	to := w
	if q := w.dev.lookUp(wire.DestQPOf(d.Payload)); q != nil {
		to = q.member.worker
	}
	w.handOver(to, d)
}

// deliver gives a datagram's packets to their QP, or to QP 1 if q is nil.
func (w *worker) deliver(q *QP, d *port.Datagram) {
	e, qpn, size := d.Envelope, wire.GSI, d.Segment
	if q != nil {
		if !w.admit(q, e) {
			return
		}
		if qpn = q.number; size == 0 && q.to != nil {
			size = wire.SegmentSize(d.Payload, q.mtu)
		}
	}
	if size == 0 || size > len(d.Payload) {
		size = len(d.Payload)
	}
	var c icrcChecker
	destQP, tapped := wire.DestQPOf(d.Payload), w.dev.taps.Load() != nil
	for rest := d.Payload; len(rest) > 0; rest = rest[min(size, len(rest)):] {
		packet := rest[:min(size, len(rest))]
		if len(packet) < wire.BTHLen+wire.ICRCLen {
			w.counters[transport.Malformed]++
			return
		}
		good := c.check(d, packet)
		if !good && len(rest) == len(d.Payload) && d.Segment == 0 && q != nil && q.to != nil {
			if misfit := findMisfit(d); misfit != nil {
				packet, size, good = misfit, len(rest), true
			}
		}
		if tapped {
			w.dev.capture(qpn, false, d.Link, e, c.id, packet)
		}
		switch p := &w.packet; {
		case !good:
			w.counters[transport.ICRCErrors]++
			if d.Segment == 0 && len(rest) == len(d.Payload) {
				return // the headers that gave the boundaries cannot be trusted
			}
		case p.Parse(packet) != nil || p.DestQP != destQP:
			w.counters[transport.Malformed]++
		default:
			w.counters[transport.ReceivedPackets]++
			w.counters[transport.ReceivedBytes] += uint64(len(p.Payload))
			if w.inMessage += len(p.Payload); p.Mask().Has(wire.Last) {
				w.inMessage = 0
			}
			if q == nil {
				w.receiveMAD(e, p)
			} else {
				q.transport.Receive(w.turn, p, e.IP())
			}
		}
	}
}

// admit lets a datagram reach a connected QP only from its peer.
func (w *worker) admit(q *QP, e wire.Envelope) bool {
	if q.to == nil {
		return true // UD, or not yet in a state to receive
	}
	if src, dst := e.Addrs(); src != q.to.flow.Dst || dst != q.to.flow.Src {
		w.counters[transport.WrongSource]++
		return false
	}
	if e.Congested() {
		q.transport.Congested(w.turn)
	}
	return true
}

// icrcChecker checks the packets of one datagram, whose IPv4 IDs count up from the envelope's.
type icrcChecker struct {
	seed wire.Seed // for size, under the envelope's own ID
	size int
	id   uint16 // of the last packet
}

func (c *icrcChecker) check(d *port.Datagram, packet []byte) bool {
	e := d.Envelope
	if c.size == 0 {
		c.id = e.ID()
	} else if e.Is4() {
		c.id++
	}
	if c.size != len(packet) {
		c.seed, c.size = e.Seed(len(packet)), len(packet)
	}
	good := c.seed.WithID(e.ID(), c.id).Check(packet)
	if !good && d.UnknownID {
		if id, solved := c.seed.SolveID(packet); solved {
			c.id, good = id, true
		}
	}
	if !good {
		id, solved := c.seed.WithID(e.ID(), c.id).SolveRxeFlush(packet)
		return solved && (id == 0 || d.UnknownID)
	}
	return true
}

// findMisfit explains a first packet that fails its ICRC by a sender with
// another path MTU, or one whose packet is longer than its headers say. What it
// returns has a length that the transport refuses, and names; so although this
// searches for a boundary, a forged one can deliver nothing.
func findMisfit(d *port.Datagram) []byte {
	for mtu := rdma.MTU256; mtu <= rdma.MTU4096+1; mtu++ {
		size := len(d.Payload)
		if mtu <= rdma.MTU4096 {
			size = wire.SegmentSize(d.Payload, mtu.Bytes())
		}
		if size > 0 && size <= len(d.Payload) && d.Envelope.Seed(size).Check(d.Payload[:size]) {
			return d.Payload[:size]
		}
	}
	return nil
}

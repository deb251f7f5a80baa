package engine

import (
	"github.com/roced/roced/dataplane/internal/fifo"
	"github.com/roced/roced/dataplane/internal/port"
	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/wire"
)

// The way in. A datagram is led to the engine of its QP and cut into packets if it is a
// train, and each packet is checked and given to the transport. The QPs are settled when
// the whole batch is through and its data is placed.

type receiver struct {
	queues    []port.Receiver
	inbox     inbox               // from this process: other engines, other links, and this link to itself
	resumed   fifo.Queue[*Client] // those with postponed datagrams that can be delivered
	backlog   fifo.Queue[*QP]     // those that hold packets whose turn has come
	batch     []port.Datagram
	packet    wire.Packet
	icrc      icrcChecker
	unsettled []*QP
	// For a packet that has come without being encoded: its IP and UDP headers, and its bytes for a capture.
	headers wire.IPUDP
	encoded []byte
}

func (r *receiver) pending() bool { return r.resumed.Len()+r.backlog.Len() > 0 || !r.inbox.empty() }

// receive takes one batch from each source, and reports whether any had one.
func (e *Engine) receive() (busy bool) {
	r := &e.receiver
	for range r.resumed.Len() {
		e.receivePostponed(r.resumed.Pop())
		busy = true
	}
	for range r.backlog.Len() {
		e.receiveBacklog(r.backlog.Pop())
		busy = true
	}
	if !r.inbox.empty() {
		e.receiveFrom(&r.inbox, false)
		busy = true
	}
	for _, queue := range r.queues {
		frames := e.receiveFrom(queue, true)
		e.counters[transport.ReceivedFrames] += uint64(frames)
		busy = busy || frames > 0
	}
	for _, q := range r.unsettled {
		q.unsettled = false
		if q.copying == notCopying {
			e.settle(q)
		}
	}
	clear(r.unsettled)
	r.unsettled = r.unsettled[:0]
	return busy
}

func (e *Engine) receiveFrom(source port.Receiver, isQueue bool) int {
	r := &e.receiver
	r.batch = source.Receive(r.batch[:0])
	for i := range r.batch {
		d := &r.batch[i]
		switch q := e.dispatch(d, isQueue); {
		case q == nil:
		case q.client.stalled() || q.client.postponed != nil:
			e.postpone(q.client, d)
		default:
			e.deliver(q, d)
		}
	}
	return len(r.batch)
}

func (e *Engine) postpone(c *Client, d *port.Datagram) {
	if c.postponed == nil {
		c.postponed = new(inbox)
	}
	if !c.postponed.add(d) {
		e.counters[transport.DroppedBacklog]++
	}
}

// resumeReceiving has a client's postponed datagrams delivered, unless something holds them up again.
func (e *Engine) resumeReceiving(c *Client) {
	if c.postponed != nil && !c.resuming {
		c.resuming = true
		e.receiver.resumed.Push(c)
	}
}

func (e *Engine) receivePostponed(c *Client) {
	c.resuming = false
	if c.postponed == nil || c.stalled() || c.awaited > 0 {
		return
	}
	r := &e.receiver
	r.batch = c.postponed.Receive(r.batch[:0])
	for i := range r.batch {
		if q := e.dispatch(&r.batch[i], false); q != nil {
			e.deliver(q, &r.batch[i])
		}
	}
	if c.postponed.empty() {
		c.postponed = nil
	}
	e.resumeReceiving(c)
}

// settle completes and acknowledges what a QP has received and placed.
func (e *Engine) settle(q *QP) {
	e.turn.Quota = 0
	if q.transport.OwesAck() {
		_, e.turn.Quota = e.lanes[q.lane()].use().Room()
	}
	e.out.serve(q)
	q.transport.Settle(&e.turn)
	if srq := q.transport.LatestSRQ(); srq != nil {
		e.watchOwner(srq)
	}
	e.account(q)
	e.schedule(q)
}

// dispatch returns a datagram's QP if that is this engine's, and otherwise deals with the datagram.
func (e *Engine) dispatch(d *port.Datagram, fromQueue bool) *QP {
	var qpn wire.QPN
	switch {
	case d.Packet != nil:
		qpn = d.Packet.DestQP
	case len(d.Payload) < wire.BTHLen+wire.ICRCLen:
		e.counters[transport.Malformed]++
		return nil
	default:
		qpn = wire.DestQPOf(d.Payload)
	}
	switch {
	case d.For != 0:
		qpn = d.For
	case qpn == wire.GSI:
		e.split(nil, d)
		return nil
	case qpn == wire.Multicast:
		e.fanOut(d)
		return nil
	}
	q := e.link.lookUp(qpn)
	switch {
	case q == nil || q.destroyed.Load():
		e.counters[transport.UnknownQP]++
	case !e.owns(q):
		if client := e.attract(q, fromQueue); client != nil {
			e.postpone(client, d)
		} else {
			e.handOver(q.owner.Load(), d)
		}
	default:
		return q
	}
	return nil
}

func (l *Link) lookUp(qpn wire.QPN) *QP {
	if q := l.QPs.Get(uint32(qpn)); q != nil {
		return *q
	}
	return nil
}

func (e *Engine) handOver(to *Engine, d *port.Datagram) {
	e.counters[transport.HandedOver]++
	if !to.receiver.inbox.add(d) {
		e.counters[transport.DroppedBacklog]++
	}
	to.wake()
}

// fanOut copies a multicast datagram for each attached QP.
func (e *Engine) fanOut(d *port.Datagram) {
	members := e.link.members(d.IPUDP)
	if len(members) == 0 {
		e.counters[transport.UnknownQP]++
	}
	for _, q := range members {
		d.For = q.number
		e.handOver(q.owner.Load(), d)
	}
}

func (e *Engine) beginReceiving(q *QP) {
	if !q.unsettled {
		q.unsettled = true
		e.Watch(q.client, e.turn.Now)
		e.receiver.unsettled = append(e.receiver.unsettled, q)
	}
	e.batchFor(q.client)
}

// receiveBacklog lets a QP take some of the packets that waited behind a gap. A QP that
// cannot now has a turn to come, after which it is queued again.
func (e *Engine) receiveBacklog(q *QP) {
	if !e.owns(q) || q.destroyed.Load() {
		return
	}
	q.backlogged = false
	if q.client.stalled() {
		e.schedule(q)
		return
	}
	e.beginReceiving(q)
	q.transport.Resume(&e.turn)
	e.noteStaged(q, placing)
}

// deliver gives a datagram to its QP. A connected QP takes only those from its peer.
func (e *Engine) deliver(q *QP, d *port.Datagram) {
	if src, dst := d.IPUDP.Addrs(); q.to != nil && !q.to.isFrom(src, dst) && (!q.transport.MayMigrate() || !q.alternate.isFrom(src, dst)) {
		e.counters[transport.WrongSource]++
		q.transport.Stray(&e.turn, src, dst)
		return
	}
	e.beginReceiving(q)
	if good := e.split(q, d); good && q.to != nil && d.IPUDP.Congested() {
		q.transport.Congested(&e.turn)
	}
	e.followMigration(q)
	e.noteStaged(q, placing)
}

// split gives a datagram's packets to their QP, or to QP 1 if q is nil. It reports whether any was good.
func (e *Engine) split(q *QP, d *port.Datagram) (anyGood bool) {
	if e.turn.Faults != nil && !d.Local {
		if src, _ := d.IPUDP.Addrs(); e.cutOff(q, src) {
			return false
		}
	}
	if d.Packet != nil {
		e.takePacket(q, d)
		return true
	}
	size, connected := d.Segment, q != nil && q.to != nil
	if size == 0 && connected {
		size = wire.SegmentSize(d.Payload, q.mtu)
	}
	if size == 0 || size > len(d.Payload) {
		size = len(d.Payload)
	}
	c := &e.receiver.icrc
	c.start(d)
	destQP, tap := wire.DestQPOf(d.Payload), e.link.Tap.Load()
	for rest := d.Payload; len(rest) > 0; rest = rest[min(size, len(rest)):] {
		packet := rest[:min(size, len(rest))]
		if len(packet) < wire.BTHLen+wire.ICRCLen {
			e.counters[transport.Malformed]++
			break
		}
		good, gaveSize := c.check(d, packet), d.Segment == 0 && len(rest) == len(d.Payload)
		if !good && gaveSize && connected {
			if misfit := diagnoseMTU(d); misfit != nil {
				packet, size, good = misfit, len(rest), true
			}
		}
		if tap != nil {
			(*tap)(Tapped{q.numberOrGSI(), false, d.Link, d.IPUDP, c.id, packet, false})
		}
		switch p := &e.receiver.packet; {
		case !good:
			e.counters[transport.ICRCErrors]++
			if gaveSize {
				return false // the headers that gave the boundaries cannot be trusted
			}
		case p.Parse(packet) != nil || p.DestQP != destQP:
			e.counters[transport.Malformed]++
		default:
			anyGood = true
			e.receivePacket(q, p, d.IPUDP)
			if connected && len(rest) >= 2*size && p.IsMiddle() && tap == nil {
				rest = rest[size*e.receiveRun(q, d, rest, size):]
			}
		}
	}
	return anyGood
}

// receivePacket gives a good packet to its QP, or to QP 1 if q is nil.
func (e *Engine) receivePacket(q *QP, p *wire.Packet, headers wire.IPUDP) {
	e.counters[transport.ReceivedPackets]++
	e.counters[transport.ReceivedBytes] += uint64(len(p.Payload))
	if q == nil {
		e.receiveMAD(headers, p)
	} else {
		q.transport.Receive(&e.turn, p, headers.IP())
	}
}

func (q *QP) numberOrGSI() wire.QPN {
	if q == nil {
		return wire.GSI
	}
	return q.number
}

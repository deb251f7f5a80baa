package check

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/roced/roced/cmd/rocectl/internal/why"
	"github.com/roced/roced/internal/cause"
	inject "github.com/roced/roced/internal/fault"
	"github.com/roced/roced/internal/wire"
)

// Hangs, and the faults that are to blame for failures.

// lookEvery is how often the checker asks the nodes what stands still.
const lookEvery = 250 * time.Millisecond

// lookAtWaits reports each wait once.
func (c *Checker) lookAtWaits() {
	for _, n := range c.nodes {
		if !slices.ContainsFunc(c.connected, func(p *process) bool { return p.node == n }) {
			continue
		}
		waits, _ := n.admin.Waits(context.Background()) // a daemon that has gone has none
		told := map[cause.Wait]bool{}
		for _, w := range waits {
			key := w
			key.Age, key.Text = 0, ""
			told[key] = n.told[key] || c.reportWait(n, w)
		}
		n.told = told
	}
}

// reportWait reports whether it did. A CQ that is not polled counts only while the program sleeps on its channel.
func (c *Checker) reportWait(n *node, w cause.Wait) bool {
	f := warning(w.Kind, "for %.1f s, %s", w.Age.Seconds(), w.Text)
	if id := n.ids[w.ID]; id != nil && w.QP == 0 && w.Kind != cause.EventNotAcked { // of which the process tells by itself
		c.blame(f, c.troubleOf(id.user, w.Kind, w.Local.Addr(), w.Peer.Addr(), time.Now().Add(-w.Age)))
		c.report.add(id.user, f.at(id.site, id.what))
		return true
	}
	q := c.qps.on(n, w.QP)
	if q == nil {
		return false
	}
	d := q.device
	switch sleep := why.DoesNotWait; {
	case w.Kind == cause.WorkDropped && q.destroyed:
		f.at(q.ended, "destroyed")
	case w.Kind == cause.WorkDropped:
		f.at(q.reset, "reset")
	default:
		if w.Channel != 0 {
			sleep = why.SleepOn(d.user.pid, w.Channel)
		}
		if sleep == why.DoesNotWait || w.Empty && sleep != why.Reads {
			return false
		}
		f.Message = "the program waits for a completion event, but " + f.Message
		f.at(d.reading, "ibv_get_cq_event was last called")
	}
	if cq := d.objects[objectID{nounCQ, w.CQ}]; cq != nil {
		f.at(cq.made, "the CQ was made")
	}
	c.report.add(d.user, f)
	return true
}

func (p *process) party(local, peer netip.Addr) why.Party {
	const commBytes = 15
	return why.Party{Admin: p.node.admin, Subject: inject.Subject{
		Link: p.node.netdevOf(local), PID: p.pid, Program: p.name[:min(len(p.name), commBytes)], Peer: peer,
	}}
}

// troubleOf describes one between a process and an address. Either address may be unknown.
func (c *Checker) troubleOf(p *process, kind cause.Kind, local, remote netip.Addr, since time.Time) why.Trouble {
	t := why.Trouble{Kind: kind, Since: since, Own: p.party(local, remote)}
	if far := c.nodeWith(remote); far != nil {
		t.Peer = why.Party{Admin: far.admin, Subject: inject.Subject{Link: far.netdevOf(remote), Peer: local}}
	}
	return t
}

// troubleOn describes one of a QP, with what is known of its peer.
func (c *Checker) troubleOn(q *qp, kind cause.Kind) why.Trouble {
	source := q.source()
	t := c.troubleOf(q.device.owner, kind, source, q.attr.Address.Dst, q.begunAt)
	t.Own.Subject.QP = wire.QPN(q.number)
	switch p := c.peerOf(q); {
	case p.qp != nil:
		t.Peer.Subject, t.PeerHasReceives = why.SubjectOf(p.qp), p.qp.Detail.RecvQueued > 0
	case p.model != nil:
		t.Peer = p.model.device.owner.party(p.address, source)
		t.Peer.Subject.QP = wire.QPN(p.number)
	}
	return t
}

// blame makes a finding a fault's, if one has caused the trouble.
func (c *Checker) blame(f *finding, t why.Trouble) {
	if faults := t.Blame(context.Background()); faults != "" {
		f.Kind, f.Severity, f.Message = cause.Injected, severityWarning, why.Blamed(f.Message, faults)
	}
}

// nameFault adds to the finding of an injected refusal which fault it was.
func (c *Checker) nameFault(f *finding, p *process, device string, q *qp) {
	if f.Kind != cause.Injected {
		return
	}
	t := why.Trouble{Kind: cause.Injected, Since: time.Now().Add(-patience), Own: p.party(netip.Addr{}, netip.Addr{})}
	for _, link := range p.node.refreshed().links {
		if link.Name == device {
			t.Own.Subject.Link = link.Netdev
		}
	}
	if q != nil {
		t.Own.Subject.QP, t.Own.Subject.Peer = wire.QPN(q.number), q.attr.Address.Dst
	}
	c.blame(f, t)
}

// datagramPosted looks at where a datagram goes, since nothing tells its sender if it is dropped there.
func (c *Checker) datagramPosted(q *qp, at *site, sent datagram) {
	ah := q.device.ahs[sent.AH]
	if ah == nil || ah.address.IsMulticast() {
		return
	}
	if known := c.qps.on(c.nodeWith(ah.address), sent.QPN); known != nil && known.takesDatagrams() {
		return
	}
	p := c.lookUp(ah.address, sent.QPN)
	e := new(explanation)
	switch {
	case p.node == nil || sent.QPN == uint32(wire.GSI):
	case p.qp == nil:
		e = p.absence(e)
	default:
		e.kind, e.text = why.Mismatch(q.asListed(), p.qp, p.String())
		if p.model != nil {
			e.at(p.model.made, "that QP was made")
		}
	}
	if e.kind == "" || e.kind == cause.MTUMismatch {
		return
	}
	f := warning(e.kind, "the datagram with wr_id %d on %v is dropped: %s", sent.ID, q, e.text).at(at, "posted")
	for _, p := range e.places {
		f.at(p.site, p.What)
	}
	c.report.add(q.device.user, f.at(ah.made, fmt.Sprintf("the address handle for %v was made", ah.address)))
}

package check

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
)

// node is a daemon, as its admin API shows it.
type node struct {
	runDir fileID
	admin  *admin.Client
	links  []admin.Link // as last seen
}

// fileID tells run directories apart, which their paths do not: in a lab, each host has its own at one path.
type fileID struct{ device, inode uint64 }

func (c *Checker) nodeAt(runDir string, id fileID) *node {
	i := slices.IndexFunc(c.nodes, func(n *node) bool { return n.runDir == id })
	if i < 0 {
		i, c.nodes = len(c.nodes), append(c.nodes, &node{runDir: id, admin: admin.NewClient(runDir)})
	}
	return c.nodes[i]
}

func (n *node) refresh() {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	if links, err := n.admin.Links(ctx); err == nil {
		n.links = links
	}
}

func (n *node) has(address netip.Addr) bool {
	return slices.ContainsFunc(n.links, func(l admin.Link) bool {
		return slices.ContainsFunc(l.GIDs, func(g admin.GID) bool { return g.Addr == address })
	})
}

// qp returns one that roced serves, or nil.
func (n *node) qp(number uint32) *admin.QP {
	if number == 0 {
		return nil // as a filter it would match all
	}
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	qps, _ := n.admin.QPs(ctx, admin.Filter{QPN: number})
	if i := slices.IndexFunc(qps, func(q admin.QP) bool { return q.Detail != nil }); i >= 0 {
		return &qps[i]
	}
	return nil
}

// source returns the address that a connected QP sends from.
func (q *qp) source() netip.Addr {
	if live := q.device.owner.node.qp(q.number); live != nil {
		return live.Detail.Src
	}
	return netip.Addr{}
}

// peer is the QP of a number at an address. The last three fields are nil as far as it is unknown.
type peer struct {
	address netip.Addr
	number  uint32
	node    *node
	qp      *admin.QP
	model   *qp // it may be gone
}

func (p peer) String() string { return fmt.Sprintf("QP %d at %v", p.number, p.address) }

func (c *Checker) peerOf(q *qp) peer { return c.lookUp(q.attr.Address.Dst, uint32(q.attr.DestQP)) }

func (c *Checker) lookUp(address netip.Addr, number uint32) peer {
	p := peer{address: address, number: number}
	i := slices.IndexFunc(c.nodes, func(n *node) bool { return n.has(address) })
	if i < 0 {
		i = slices.IndexFunc(c.nodes, func(n *node) bool { n.refresh(); return n.has(address) })
	}
	if i < 0 {
		return p
	}
	p.node = c.nodes[i]
	p.qp = p.node.qp(number)
	c.catchUp()
	for _, q := range c.qps.byNumber[number] {
		if q.device.owner.node == p.node {
			p.model = q
		}
	}
	return p
}

func (n *node) refreshed() *node {
	if n.links == nil {
		n.refresh()
	}
	return n
}

// failureOf returns why a peer went to the error state, or nil.
func (c *Checker) failureOf(p peer) *explanation {
	if p.model != nil {
		c.settle(p.model.device)
		if p.model.failure != nil {
			return p.model.failure
		}
	}
	if p.qp == nil || p.qp.Detail.LastCause == nil {
		return nil
	}
	why := p.qp.Detail.LastCause
	return &explanation{kind: kindOf(why), text: why.Error(), cause: *why}
}

// refusalReason gives a NAK the cause that the responder had.
func (c *Checker) refusalReason(q *qp, e *explanation) *explanation {
	p := c.peerOf(q)
	theirs := c.failureOf(p)
	if theirs == nil {
		return e
	}
	e.cause, e.places = theirs.cause, slices.Clone(theirs.places)
	return e.because(theirs.kind, "%v refused it: %s", p, theirs.text)
}

// addSender names the latest request of the QP that sent a datagram.
func (c *Checker) addSender(e *explanation, why cause.Cause) *explanation {
	if sender := c.lookUp(why.Peer, why.PeerQP).model; sender != nil {
		if sent := sender.device.user.requests(sender.tracks[cause.SendQueue]); len(sent) > 0 {
			e.at(sent[0].site, "the sender last posted")
		}
	}
	return e
}

// silenceReason tells apart the reasons for which a peer does not acknowledge.
func (c *Checker) silenceReason(q *qp, e *explanation) *explanation {
	p := c.peerOf(q)
	e.peerLeft = p.qp == nil && (p.model != nil || p.node == nil) || p.qp != nil && p.qp.State == rdma.QPError.String()
	if p.qp == nil {
		return c.absenceReason(q, p, e)
	}
	theirs, source := p.qp.Detail, q.source()
	var made, connected *site
	if p.model != nil {
		c.settle(p.model.device)
		made, connected = p.model.made, p.model.connected
	}
	switch {
	case p.qp.State == rdma.QPReset.String() || p.qp.State == rdma.QPInit.String():
		return e.because(cause.NotReady, "%v is in %s, not yet in RTR", p, p.qp.State).at(made, "that QP was made")
	case p.qp.Type != q.kind.String():
		return e.because(cause.WrongService, "%v is of type %s, and this QP of type %v", p, p.qp.Type, q.kind).at(made, "that QP was made")
	case source.IsValid() && (theirs.Dst != source || theirs.Src != p.address):
		e.because(cause.WrongGID, "this QP sends from %v to %v, and QP %d takes packets only from %v to %v", source, p.address, p.number, theirs.Dst, theirs.Src)
	case p.qp.RQPN != q.number:
		e.because(wrongPeer, "%v is connected to QP %d, and answers there", p, p.qp.RQPN)
	case e.kind == cause.PSNMismatch:
		return e.at(q.started, "sq_psn was set").at(connected, "the peer's rq_psn was set")
	case p.qp.State == rdma.QPError.String():
		e.because(peerFailed, "%v is in the error state", p)
		if failure := c.failureOf(p); failure != nil {
			e.text += ", because " + failure.text
		}
		return e.at(made, "that QP was made")
	case p.model != nil && p.model.wasNotReady && theirs.Counters.RcvdPackets == 0:
		return e.because(cause.NotReady, "%v reached RTR too late", p).at(connected, "that QP was connected")
	case theirs.PathMTU != q.attr.PathMTU.Bytes():
		e.because(cause.MTUMismatch, "this QP has a path MTU of %d, and %v of %d", q.attr.PathMTU.Bytes(), p, theirs.PathMTU)
	default:
		e.text += fmt.Sprintf("; that QP is set up to match and has received %d packets, so the network loses them or their answers", theirs.Counters.RcvdPackets)
		return e
	}
	return e.at(q.connected, "this QP was connected").at(connected, "that QP was connected")
}

// absenceReason is for a peer that no known node has at its address.
func (c *Checker) absenceReason(q *qp, p peer, e *explanation) *explanation {
	switch gone := p.model; {
	case gone == nil:
	case gone.destroyed:
		return e.because(noSuchQP, "%v was destroyed", p).at(gone.ended, "destroyed")
	default:
		return e.because(noSuchQP, "%v is gone: %v has ended, or closed its device", p, gone.device.owner).at(gone.device.closed, "closed")
	}
	for _, n := range c.nodes {
		other := n.qp(p.number)
		if other != nil && (other.RQPN == q.number || !other.Detail.Src.IsValid()) {
			return e.because(cause.WrongGID, "this QP sends to %v, but QP %d is at %v", p.address, p.number, n.addressOf(other)).at(q.connected, "this QP was connected")
		}
	}
	switch {
	case p.node != nil:
		e.because(noSuchQP, "%v has no QP %d", p.address, p.number)
	case e.kind == cause.PSNMismatch:
		return e.at(q.started, "sq_psn was set")
	default:
		e.text += "; nothing came back, and no node that the checker knows has that address"
	}
	return e.at(q.connected, "this QP was connected")
}

// addressOf gives the QP's own address, or else all that it could have.
func (n *node) addressOf(q *admin.QP) any {
	if q.Detail.Src.IsValid() {
		return q.Detail.Src
	}
	var all []netip.Addr
	for _, link := range n.refreshed().links {
		for _, gid := range link.GIDs {
			if link.Name == q.Link {
				all = append(all, gid.Addr)
			}
		}
	}
	return all
}

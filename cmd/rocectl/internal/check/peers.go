package check

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"github.com/roced/roced/cmd/rocectl/internal/why"
	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
)

// node is a daemon, as its admin API shows it.
type node struct {
	runDir fileID
	admin  *admin.Client
	links  []admin.Link // as last seen
	ids    map[uint32]*cmID
	told   map[cause.Wait]bool // those of the last look that have been reported
}

// fileID tells run directories apart, which their paths do not: in a lab, each host has its own at one path.
type fileID struct{ device, inode uint64 }

func (c *Checker) nodeAt(runDir string, id fileID) *node {
	i := slices.IndexFunc(c.nodes, func(n *node) bool { return n.runDir == id })
	if i < 0 {
		i, c.nodes = len(c.nodes), append(c.nodes, &node{runDir: id, admin: admin.NewClient(runDir), ids: map[uint32]*cmID{}})
		c.nodes[i].admin.Timeout = patience
	}
	return c.nodes[i]
}

func (n *node) refresh() {
	if links, err := n.admin.Links(context.Background()); err == nil {
		n.links = links
	}
}

func (n *node) netdevOf(address netip.Addr) string {
	return admin.LinkWith(n.refreshed().links, address).Netdev
}

// nodeWith returns the node that has an address, or nil.
func (c *Checker) nodeWith(address netip.Addr) *node {
	if !address.IsValid() {
		return nil
	}
	i := slices.IndexFunc(c.nodes, func(n *node) bool { return n.netdevOf(address) != "" })
	if i < 0 {
		i = slices.IndexFunc(c.nodes, func(n *node) bool { n.refresh(); return n.netdevOf(address) != "" })
	}
	if i < 0 {
		return nil
	}
	return c.nodes[i]
}

// qp returns one that roced serves, or nil.
func (n *node) qp(number uint32) *admin.QP {
	if number == 0 {
		return nil // as a filter it would match all
	}
	qps, _ := n.admin.QPs(context.Background(), admin.Filter{QPN: number})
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

// asListed describes the QP as the admin API would, also if it is gone.
func (q *qp) asListed() *admin.QP {
	return &admin.QP{LQPN: q.number, Type: q.kind.String(), Detail: &admin.QPDetail{Src: q.source(), Dst: q.attr.Address.Dst, PathMTU: q.attr.PathMTU.Bytes()}}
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
	p := peer{address: address, number: number, node: c.nodeWith(address)}
	if p.node != nil {
		p.qp = p.node.qp(number)
		c.catchUp()
		p.model = c.qps.on(p.node, number)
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
	last := p.qp.Detail.LastCause
	return &explanation{kind: kindOf(last), text: last.Error(), cause: *last}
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
func (c *Checker) addSender(e *explanation) *explanation {
	if sender := c.lookUp(e.cause.Peer, e.cause.PeerQP).model; sender != nil {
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
	failure := c.failureOf(p)
	if e.peerLeft && failure != nil && failure.kind == cause.Injected && p.model != nil {
		return e.because(cause.Injected, "%v failed first: %s", p, failure.text)
	}
	if p.qp == nil {
		return c.absenceReason(q, p, e)
	}
	var made, connected *site
	if p.model != nil {
		made, connected = p.model.made, p.model.connected
	}
	received := p.qp.Detail.Counters.RcvdPackets
	switch kind, text := why.Mismatch(q.asListed(), p.qp, p.String()); {
	case kind == cause.WrongGID || kind == cause.WrongPeer:
		e.because(kind, "%s", text)
	case kind != cause.NotReady && kind != cause.WrongService && e.kind == cause.PSNMismatch:
		return e.at(q.started, "sq_psn was set").at(connected, "the peer's rq_psn was set")
	case kind != "" && kind != cause.MTUMismatch:
		return e.because(kind, "%s", text).at(made, "that QP was made")
	case p.model != nil && p.model.wasNotReady && received == 0:
		return e.because(cause.NotReady, "%v reached RTR too late", p).at(connected, "that QP was connected")
	case kind != "":
		e.because(kind, "%s", text)
	default:
		e.text += fmt.Sprintf("; that QP is set up to match and has received %d packets, so the network loses them or their answers", received)
		return e
	}
	return e.at(q.connected, "this QP was connected").at(connected, "that QP was connected")
}

// absence says what has become of a peer that its node does not have.
func (p peer) absence(e *explanation) *explanation {
	switch gone := p.model; {
	case gone == nil:
		return e.because(cause.NoSuchQP, "%v has no QP %d", p.address, p.number)
	case gone.destroyed:
		return e.because(cause.NoSuchQP, "%v was destroyed", p).at(gone.ended, "destroyed")
	default:
		return e.because(cause.NoSuchQP, "%v is gone: %v has ended, or closed its device", p, gone.device.owner).at(gone.device.closed, "closed")
	}
}

// absenceReason is for a peer that no known node has at its address.
func (c *Checker) absenceReason(q *qp, p peer, e *explanation) *explanation {
	if p.model != nil {
		return p.absence(e)
	}
	for _, n := range c.nodes {
		other := n.qp(p.number)
		if other != nil && (other.RQPN == q.number || !other.Detail.Src.IsValid()) {
			return e.because(cause.WrongGID, "this QP sends to %v, but QP %d is at %v", p.address, p.number, n.addressOf(other)).at(q.connected, "this QP was connected")
		}
	}
	switch {
	case p.node != nil:
		p.absence(e)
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

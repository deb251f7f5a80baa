package why

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/fault"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// xrcPeers has the types whose peer is of another type.
var xrcPeers = map[string]string{
	rdma.QPTypeXRCSend.String(): rdma.QPTypeXRCRecv.String(), rdma.QPTypeXRCRecv.String(): rdma.QPTypeXRCSend.String(),
}

// Mismatch says why a peer of that name cannot answer a QP. The kind is empty if the two fit together.
func Mismatch(own, peer *admin.QP, name string) (cause.Kind, string) {
	ours, theirs := own.Detail, peer.Detail
	switch {
	case peer.State == rdma.QPReset.String() || peer.State == rdma.QPInit.String():
		return cause.NotReady, fmt.Sprintf("%s is in %s, not yet in RTR", name, peer.State)
	case peer.Type != cmp.Or(xrcPeers[own.Type], own.Type):
		return cause.WrongService, fmt.Sprintf("%s is of type %s, and this QP of type %s", name, peer.Type, own.Type)
	case !theirs.Dst.IsValid(): // it is not connected
	case ours.Src.IsValid() && (theirs.Dst != ours.Src || theirs.Src != ours.Dst):
		return cause.WrongGID, fmt.Sprintf("this QP sends from %v to %v, and QP %d takes packets only from %v to %v", ours.Src, ours.Dst, peer.LQPN, theirs.Dst, theirs.Src)
	case peer.RQPN != own.LQPN:
		return cause.WrongPeer, fmt.Sprintf("%s is connected to QP %d, and answers there", name, peer.RQPN)
	}
	switch {
	case peer.State == rdma.QPError.String() && theirs.LastCause != nil:
		return cause.PeerFailed, fmt.Sprintf("%s is in the error state, because %v", name, theirs.LastCause)
	case peer.State == rdma.QPError.String():
		return cause.PeerFailed, name + " is in the error state"
	case theirs.PathMTU != ours.PathMTU:
		return cause.MTUMismatch, fmt.Sprintf("this QP has a path MTU of %d, and %s of %d", ours.PathMTU, name, theirs.PathMTU)
	}
	return "", ""
}

// Party is one end of a trouble, as its node's faults know it. Admin is nil if the node is unknown.
type Party struct {
	Admin   *admin.Client
	Subject fault.Subject
}

// SubjectOf names a QP for the faults.
func SubjectOf(qp *admin.QP) fault.Subject {
	return fault.Subject{Link: qp.Netdev, PID: qp.PID, Program: qp.Command, QP: wire.QPN(qp.LQPN), Peer: qp.Detail.Dst}
}

// Trouble is a failure or a stall that a fault may have caused.
type Trouble struct {
	Kind            cause.Kind // as it seems, were there no faults
	Since           time.Time  // a fault that ended before is not to blame
	Own, Peer       Party
	PeerHasReceives bool
}

// suspects returns the effects of faults, at either end, that lead to the trouble. Nothing excuses a mistake such as a wrong key.
func (t Trouble) suspects() (own, peer []fault.Effect) {
	network := []fault.Effect{fault.Cuts, fault.Hinders}
	switch t.Kind {
	case cause.Injected:
		return []fault.Effect{fault.Fails, fault.Cuts}, []fault.Effect{fault.Fails, fault.Cuts} // a loss of power fails QPs too
	case cause.NoAnswer:
		return network, network
	case cause.CMNoAnswer:
		return append(network, fault.Declines), network
	case cause.CMRejected:
		return []fault.Effect{fault.Declines}, []fault.Effect{fault.Fails}
	case cause.NoSuchQP, cause.PeerFailed, cause.NotReady: // the peer has given up, or could not get ready
		return []fault.Effect{fault.Cuts}, []fault.Effect{fault.Cuts, fault.Fails}
	case cause.BadAddress:
		return []fault.Effect{fault.Cuts}, []fault.Effect{fault.Cuts}
	case cause.NoReceive:
		return []fault.Effect{fault.Starves}, nil
	case cause.PeerNoReceive:
		if t.PeerHasReceives {
			return nil, []fault.Effect{fault.Starves}
		}
		return nil, []fault.Effect{fault.Fails} // as of ibv_post_recv
	}
	return nil, nil
}

// MayBeInjected reports whether any fault can cause a kind of trouble.
func MayBeInjected(kind cause.Kind) bool {
	own, peer := Trouble{Kind: kind}.suspects()
	return own != nil || peer != nil
}

// Blame returns the faults that have caused the trouble, or nothing.
func (t Trouble) Blame(ctx context.Context) string {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var found []fault.Episode
	search := func(p Party, effects []fault.Effect) {
		if p.Admin == nil || effects == nil {
			return
		}
		episodes, _ := p.Admin.FaultHistory(ctx, &p.Subject) // a node that has gone accuses nobody
		found = append(found, slices.DeleteFunc(episodes, func(e fault.Episode) bool {
			return e.Hits == 0 || !slices.Contains(effects, e.Effect) || !e.Ended.IsZero() && e.Ended.Before(t.Since)
		})...)
	}
	own, peer := t.suspects()
	search(t.Own, own)
	search(t.Peer, peer)
	unlikely := func(e fault.Episode) bool {
		return e.Effect == fault.Hinders || e.Effect == fault.Cuts && t.Kind == cause.Injected
	}
	if likelier := slices.DeleteFunc(slices.Clone(found), unlikely); len(likelier) > 0 {
		found = likelier
	}
	var names []string
	for _, e := range found {
		names = append(names, e.Fault)
	}
	slices.Sort(names)
	return strings.Join(slices.Compact(names), " and ")
}

// Blamed adds to an explanation the faults that Blame has returned.
func Blamed(explanation, faults string) string {
	const lead = "; the cause is the injected fault "
	if strings.Contains(explanation, lead) { // it quotes the peer's
		return explanation
	}
	return explanation + lead + faults
}

package uverbs

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/session"
	"github.com/roced/roced/dataplane"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// All of a node's users send from the same addresses, so a peer cannot tell them
// apart. The node therefore keeps each user away from the far end of another's connection.

// target is the QP that a connected QP sends to, and the source address that this QP expects.
type target struct {
	src, dst netip.Addr
	qpn      wire.QPN
}

// modify changes a QP's attributes, unless that would aim it at the target of another user's QP.
func (qp *queuePair) modify(attr rdma.QPAttr, mask rdma.AttrMask) (err error) {
	if qp.shared != nil {
		qp = qp.shared.main
	}
	qp.modifying.Lock()
	defer qp.modifying.Unlock()
	old, peer := qp.targets, attr.DestQP
	if mask&rdma.AttrDestQP == 0 && len(old) > 0 {
		peer = old[0].qpn
	}
	// Until the outcome is known, the QP holds the old targets and the new.
	for _, a := range attr.Addresses(mask) {
		if t := (target{a.Src, a.Dst, peer}); err == nil && !slices.Contains(qp.targets, t) {
			qp.targets, err = append(qp.targets, t), qp.owner.link.addTarget(qp, t)
		}
	}
	if err == nil {
		err = qp.Modify(attr, mask)
	}
	switch {
	case err != nil:
		qp.keepTargets(func(t target) bool { return slices.Contains(old, t) })
	case mask&rdma.AttrState != 0 && attr.State == rdma.QPReset:
		qp.dropTargets()
	case len(qp.targets) > 1: // a migration only ever takes a path away
		now := qp.Status().Attr
		qp.keepTargets(func(t target) bool {
			return t == target{now.Address.Src, now.Address.Dst, peer} || t == target{now.AltAddress.Src, now.AltAddress.Dst, peer}
		})
	}
	return err
}

func (qp *queuePair) keepTargets(keep func(target) bool) {
	var kept []target
	for _, t := range qp.targets {
		if keep(t) {
			kept = append(kept, t)
		} else {
			qp.owner.link.removeTarget(qp, t)
		}
	}
	qp.targets = kept
}

func (qp *queuePair) dropTargets() { qp.keepTargets(func(target) bool { return false }) }

func (l *Link) addTarget(qp *queuePair, t target) error {
	l.targetsMu.Lock()
	defer l.targetsMu.Unlock()
	for other := range l.targets[t] {
		// A QP that has failed sends no more, and its peer's number may have been given out again.
		if !other.creator.SameUser(qp.creator.Process) && other.Status().Attr.State != rdma.QPError {
			return abi.Errorf(unix.EPERM, "QP %d of %v is connected to another user's QP", uint32(t.qpn), t.dst)
		}
	}
	if l.targets[t] == nil {
		l.targets[t] = map[*queuePair]bool{}
	}
	l.targets[t][qp] = true
	return nil
}

func (l *Link) removeTarget(qp *queuePair, t target) {
	l.targetsMu.Lock()
	defer l.targetsMu.Unlock()
	delete(l.targets[t], qp)
	if len(l.targets[t]) == 0 {
		delete(l.targets, t)
	}
}

// createListed makes a QP and enters it in the link's index. It passes over the
// numbers that clients have given the CM without having such a QP. The QP is
// listed before that check, so the CM either finds it or has reserved its number first.
func (c *context) createListed(qp *queuePair, create func(dataplane.QPSpec) (*dataplane.QP, error), spec dataplane.QPSpec) (err error) {
	for {
		qp.QP, err = create(spec)
		if err != nil {
			return err
		}
		c.list(qp)
		if !c.link.config.Reserved(qp.Number()) {
			return nil
		}
		c.discard(qp)
	}
}

// discard undoes createListed.
func (c *context) discard(qp *queuePair) {
	c.unlist(qp)
	_ = qp.Destroy() // a new QP has no copy to wait for
}

// QPOwner returns the process that has a QP, if the QP exists.
func (s *Server) QPOwner(link string, qpn wire.QPN) (owner session.Process, exists bool) {
	if qp := s.findQP(link, qpn); qp != nil {
		return qp.creator.Process, true
	}
	return owner, false
}

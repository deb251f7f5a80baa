package ucm

import (
	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/wire"
)

// A request or a reply names the sender's QP by number, and the peer believes it:
// if an older connection has that number, the peer ends that one as stale. So a
// number may stand in the connections of only one process at a time. Programs also
// give numbers that no QP has, or whose QP is gone; no new QP gets those meanwhile.

// claim is a QP number that connections of one process carry.
type claim struct {
	qpn   wire.QPN
	owner Owner
	ids   int
}

// Reserved reports whether a connection carries a QP number, so that a new QP must not get it.
func (l *Link) Reserved(qpn wire.QPN) bool {
	l.s.mu.Lock()
	defer l.s.mu.Unlock()
	return l.claims[qpn] != nil
}

// claimQP checks the QP number that a process gives for a request or a reply, and returns
// the one to send. The ID holds that until releaseQP.
func (id *id) claimQP(by Owner, qpn wire.QPN) (wire.QPN, error) {
	l := id.link
	// A forked child may use its parent's contexts, so the QP need only be the same user's.
	owner, exists := l.config.QPOwner(qpn)
	if exists && !owner.SameUser(by) {
		return 0, abi.Errorf(unix.EPERM, "QP %d belongs to another user", uint32(qpn))
	}
	if id.datagram() { // a lookup leaves no state at the peer
		return qpn, nil
	}
	if held := l.claims[qpn]; held != nil && !held.owner.Is(by) {
		if exists {
			return 0, abi.Errorf(unix.EPERM, "QP %d is in a connection of another process", uint32(qpn))
		}
		qpn = l.unusedQPN() // the number leads to no QP, so any other serves as well
	}
	if l.claims[qpn] == nil {
		l.claims[qpn] = &claim{qpn: qpn, owner: by}
	}
	id.claim = l.claims[qpn]
	id.claim.ids++
	return qpn, nil
}

func (id *id) releaseQP() {
	if id.claim == nil {
		return
	}
	id.claim.ids--
	if id.claim.ids == 0 {
		delete(id.link.claims, id.claim.qpn)
	}
	id.claim = nil
}

// unusedQPN returns a number that neither a QP nor a connection has.
func (l *Link) unusedQPN() wire.QPN {
	for {
		qpn := wire.GSI + 1 + wire.QPN(l.s.rand.Uint32N(uint32(wire.Multicast-wire.GSI-1)))
		if _, exists := l.config.QPOwner(qpn); !exists && l.claims[qpn] == nil {
			return qpn
		}
	}
}

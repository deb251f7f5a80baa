package transport

import (
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// Path migration. A QP that may move to its alternate path clears MigReq in its packets. It moves when its retries run out, when
// its program says so, or when a packet with MigReq comes by that path. The driver follows by asking HasAlternate.

// HasAlternate reports whether the QP has an alternate path that it has not yet moved to.
func (q *QP) HasAlternate() bool { return q.attr.AltAddress.Dst.IsValid() }

// MayMigrate reports whether the QP takes packets that come by its alternate path.
func (q *QP) MayMigrate() bool { return q.attr.MigState != rdma.Migrated }

func (q *QP) checkMigration(a rdma.QPAttr, mask rdma.AttrMask) error {
	if mask&rdma.AttrPathMigState != 0 && a.MigState != rdma.Migrated && mask&rdma.AttrAltPath == 0 && !q.HasAlternate() {
		return invalid("a QP with no alternate path cannot be in the migration state %v", a.MigState)
	}
	return nil
}

func (q *QP) modifyPaths(t *Turn, a rdma.QPAttr, mask rdma.AttrMask) {
	setIf(mask, rdma.AttrAltPath, &q.attr.AltAddress, a.AltAddress)
	setIf(mask, rdma.AttrAltPath, &q.attr.AltTimeout, a.AltTimeout)
	switch {
	case mask&rdma.AttrPathMigState == 0:
	case a.MigState == rdma.Migrated && q.MayMigrate():
		q.migrate(t)
	default:
		q.attr.MigState, q.toldOfWrongPath = a.MigState, false
	}
}

// migrate makes the alternate path the only one. What is in flight is sent again, with all its retries.
func (q *QP) migrate(t *Turn) {
	c, r := &q.attr, &q.req
	c.Address, c.Timeout = c.AltAddress, c.AltTimeout
	c.AltAddress, c.AltTimeout, c.MigState = rdma.Address{}, 0, rdma.Migrated
	if q.sending() && !r.empty() && !r.aborted {
		r.recovery = retransmission{
			attr: c, flight: &r.flight, rtt: &r.rtt, path: &q.path, lastGap: noSeq, timed: noSeq,
			neededSince: t.Now, waitingSince: t.Now, quietSince: t.Now,
		}
		r.charged, r.probes, r.refused = 0, 0, r.high
		q.rewind()
	}
	q.cfg.OnEvent(rdma.EventPathMigrated)
}

// followPeer acts on the MigReq of a packet for a QP that MayMigrate, and reports whether the packet is to be taken.
// The two paths may have the same addresses, and differ only in their routes.
func (q *QP) followPeer(t *Turn, p *wire.Packet, ipHeader []byte) bool {
	c := &q.attr
	src, dst := wire.IPUDP(ipHeader).Addrs()
	byPrimary, byAlternate := src == c.Address.Dst && dst == c.Address.Src, src == c.AltAddress.Dst && dst == c.AltAddress.Src
	switch {
	case !p.MigReq && byPrimary:
		c.MigState = rdma.Armed
	case p.MigReq && byAlternate && (c.MigState == rdma.Armed || !byPrimary):
		q.migrate(t)
	case c.MigState == rdma.Armed || !byPrimary:
		t.Counters[WrongSource]++
		if !q.toldOfWrongPath {
			q.toldOfWrongPath = true
			q.cfg.OnEvent(rdma.EventPathMigrationError)
		}
		return false
	}
	return true
}

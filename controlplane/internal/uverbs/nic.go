package uverbs

import (
	"cmp"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/nic"
	"github.com/roced/roced/internal/rdma"
)

// A device that stands in for a real NIC reports, grants and accepts no more than that would.

func (c *context) nic() nic.Profile { return c.link.config.NIC }

// requireIf refuses a feature that the NIC lacks, if a command uses it.
func (c *context) requireIf(used bool, f nic.Feature) error {
	if !used {
		return nil
	}
	return c.nic().Require(f)
}

var capsOfFeatures = map[nic.Feature]uint64{
	nic.SRQResize: capSRQResize, nic.Windows: capMemWindow | capMemWindow2B, nic.Flush: capFlushGlobal, nic.AtomicWrite: capAtomicWrite,
	nic.XRC: capXRC, nic.AlternatePaths: capAutoPathMig,
}

// capabilities are the device's flags. Only the extended query has room for those past the first 32.
func (l *Link) capabilities() uint64 {
	caps := uint64(deviceCaps)
	for _, f := range l.config.NIC.Lacks {
		caps &^= capsOfFeatures[f]
	}
	return caps
}

func narrowAttributes(p nic.Profile, r *abi.QueryDeviceResp) {
	for limit, attribute := range map[nic.Limit]*uint32{
		nic.Requests: &r.MaxQPWR, nic.SGEs: &r.MaxSGE, nic.ReadSGEs: &r.MaxSGERd, nic.CQEs: &r.MaxCQE,
		nic.SRQRequests: &r.MaxSRQWR, nic.SRQSGEs: &r.MaxSRQSGE, nic.ReadsIn: &r.MaxQPRdAtom, nic.ReadsOut: &r.MaxQPInitRdAtom,
	} {
		*attribute = p.Clip(limit, *attribute)
	}
	for feature, attributes := range map[nic.Feature][]*uint32{
		nic.SRQ: {&r.MaxSRQ, &r.MaxSRQWR, &r.MaxSRQSGE}, nic.Windows: {&r.MaxMW}, nic.Atomics: {&r.AtomicCap},
		nic.Multicast: {&r.MaxMcastGrp, &r.MaxMcastQPAttach, &r.MaxTotalMcastQPAttach},
	} {
		for _, attribute := range attributes {
			if !p.Has(feature) {
				*attribute = 0
			}
		}
	}
}

// admitQP refuses a QP that the NIC would, and cuts what that would cut.
func (c *context) admitQP(p *abi.QPParams) error {
	n, kind := c.nic(), rdma.QPType(p.QPType)
	err := cmp.Or(
		c.requireIf(kind == rdma.QPTypeUC, nic.UC), c.requireIf(kind == rdma.QPTypeUD, nic.UD), c.requireIf(kind.XRC(), nic.XRC),
		n.Check(nic.Requests, "max_send_wr", p.MaxSendWR), n.Check(nic.SGEs, "max_send_sge", p.MaxSendSGE),
		n.Check(nic.Inline, "max_inline_data", p.MaxInlineData),
	)
	if p.IsSRQ == 0 {
		err = cmp.Or(err, n.Check(nic.Receives, "max_recv_wr", p.MaxRecvWR), n.Check(nic.SGEs, "max_recv_sge", p.MaxRecvSGE))
	}
	p.MaxInlineData = n.Clip(nic.Inline, p.MaxInlineData)
	return err
}

// Caps returns the sizes that the QP was granted. Its rings may have room for more.
func (qp *queuePair) Caps() rdma.QPCaps {
	caps, n := qp.QP.Caps(), qp.owner.nic()
	clip := func(l nic.Limit, size int) int { return int(n.Clip(l, uint32(size))) }
	caps.MaxSendWR, caps.MaxRecvWR = clip(nic.Requests, caps.MaxSendWR), clip(nic.Receives, caps.MaxRecvWR)
	caps.MaxInline = clip(nic.Inline, caps.MaxInline)
	switch rdma.QPType(qp.params.QPType) {
	case rdma.QPTypeXRCRecv:
		return rdma.QPCaps{}
	case rdma.QPTypeXRCSend:
		caps.MaxRecvWR = 0
	}
	return caps
}

func (c *context) admitReads(attr rdma.QPAttr, mask rdma.AttrMask) (err error) {
	if mask&rdma.AttrMaxRdAtomic != 0 {
		err = c.nic().Check(nic.ReadsOut, "max_rd_atomic", uint32(attr.MaxRdAtomic))
	}
	if mask&rdma.AttrMaxDestRdAtomic != 0 {
		err = cmp.Or(err, c.nic().Check(nic.ReadsIn, "max_dest_rd_atomic", uint32(attr.MaxDestRdAtomic)))
	}
	return err
}

func (c *context) admitSRQ(cmd abi.CreateSRQCmd) error {
	n := c.nic()
	return cmp.Or(n.Require(nic.SRQ), n.Check(nic.SRQRequests, "max_wr", cmd.MaxWR), n.Check(nic.SRQSGEs, "max_sge", cmd.MaxSGE))
}

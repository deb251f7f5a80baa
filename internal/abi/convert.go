package abi

import (
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// This file turns the kernel's layouts into the types of package rdma, and back.

const portNumber = 1

// Bit is a bool as the layouts hold it.
func Bit(b bool) uint8 {
	if b {
		return 1
	}
	return 0
}

// NewQPSizes is the inverse of Caps.
func NewQPSizes(c rdma.QPCaps) QPSizes {
	return QPSizes{uint32(c.MaxSendWR), uint32(c.MaxRecvWR), uint32(c.MaxSendSGE), uint32(c.MaxRecvSGE), uint32(c.MaxInline)}
}

// Caps returns the sizes.
func (s QPSizes) Caps() rdma.QPCaps {
	return rdma.QPCaps{
		MaxSendWR: int(s.MaxSendWR), MaxRecvWR: int(s.MaxRecvWR),
		MaxSendSGE: int(s.MaxSendSGE), MaxRecvSGE: int(s.MaxRecvSGE), MaxInline: int(s.MaxInlineData),
	}
}

// Address returns the path. Only the GID table can give its source.
func (d QPDest) Address() rdma.Address {
	return rdma.Address{
		Dst: rdma.GID(d.DGID).Addr(), GIDIndex: d.SGIDIndex, TrafficClass: d.TrafficClass, HopLimit: d.HopLimit, ServiceLevel: d.SL, FlowLabel: d.FlowLabel,
	}
}

// NewQPDest is the inverse of Address.
func NewQPDest(a rdma.Address) QPDest {
	if !a.Dst.IsValid() {
		return QPDest{}
	}
	return QPDest{
		DGID: a.Dst.As16(), SGIDIndex: a.GIDIndex, TrafficClass: a.TrafficClass, HopLimit: a.HopLimit, SL: a.ServiceLevel, FlowLabel: a.FlowLabel,
		IsGlobal: 1, PortNum: portNumber,
	}
}

// Address is like that of a QPDest.
func (a UCMAHAttr) Address() rdma.Address {
	return QPDest{DGID: a.DGID, SGIDIndex: a.SGIDIndex, TrafficClass: a.TrafficClass, HopLimit: a.HopLimit, FlowLabel: a.FlowLabel}.Address()
}

// NewModifyQPCmd is the inverse of Attr.
func NewModifyQPCmd(handle uint32, a *rdma.QPAttr, mask rdma.AttrMask) ModifyQPCmd {
	return ModifyQPCmd{
		QPHandle: handle, AttrMask: uint32(mask), QPState: uint8(a.State), EnSQDAsyncNotify: Bit(a.NotifyDrained),
		PortNum: portNumber, QPAccessFlags: uint32(a.Access), QKey: a.QKey,
		PathMTU: uint8(a.PathMTU), DestQPNum: uint32(a.DestQP), RQPSN: uint32(a.RQPSN), SQPSN: uint32(a.SQPSN),
		Timeout: a.Timeout, RetryCnt: a.RetryCount, RNRRetry: a.RNRRetry, MinRNRTimer: a.MinRNRTimer,
		MaxRdAtomic: a.MaxRdAtomic, MaxDestRdAtomic: a.MaxDestRdAtomic,
		Dest: NewQPDest(a.Address),
	}
}

// Attr returns the attributes, but for the addresses. Programs pass 32 random bits as a PSN, and the kernel keeps 24.
func (c *ModifyQPCmd) Attr() rdma.QPAttr {
	return rdma.QPAttr{
		State: rdma.QPState(c.QPState), CurState: rdma.QPState(c.CurQPState), NotifyDrained: c.EnSQDAsyncNotify != 0,
		Access: rdma.Access(c.QPAccessFlags), QKey: c.QKey, PKeyIndex: c.PKeyIndex, Port: c.PortNum,
		PathMTU: rdma.MTU(c.PathMTU), DestQP: wire.QPN(c.DestQPNum & wire.Mask24),
		RQPSN: wire.PSN(c.RQPSN & wire.Mask24), SQPSN: wire.PSN(c.SQPSN & wire.Mask24),
		Timeout: c.Timeout, RetryCount: c.RetryCnt, RNRRetry: c.RNRRetry, MinRNRTimer: c.MinRNRTimer,
		MaxRdAtomic: c.MaxRdAtomic, MaxDestRdAtomic: c.MaxDestRdAtomic, AltTimeout: c.AltTimeout, MigState: rdma.MigState(c.PathMigState),
	}
}

// Attr returns the attributes.
func (r *QueryQPResp) Attr() rdma.QPAttr {
	return rdma.QPAttr{
		State: rdma.QPState(r.QPState), Draining: r.SQDraining != 0, Access: rdma.Access(r.QPAccessFlags), QKey: r.QKey,
		Address: r.Dest.Address(), PathMTU: rdma.MTU(r.PathMTU), DestQP: wire.QPN(r.DestQPNum),
		RQPSN: wire.PSN(r.RQPSN), SQPSN: wire.PSN(r.SQPSN),
		Timeout: r.Timeout, RetryCount: r.RetryCnt, RNRRetry: r.RNRRetry, MinRNRTimer: r.MinRNRTimer,
		MaxRdAtomic: r.MaxRdAtomic, MaxDestRdAtomic: r.MaxDestRdAtomic,
	}
}

// Attr returns the attributes.
func (r *UCMQPAttrResp) Attr() rdma.QPAttr {
	return rdma.QPAttr{
		State: rdma.QPState(r.State), Access: r.Access, QKey: r.QKey,
		Address: r.AH.Address(), PathMTU: rdma.MTU(r.PathMTU), DestQP: wire.QPN(r.DestQPN),
		RQPSN: wire.PSN(r.RQPSN), SQPSN: wire.PSN(r.SQPSN),
		Timeout: r.Timeout, RetryCount: r.RetryCount, RNRRetry: r.RNRRetry, MinRNRTimer: r.MinRNRTimer,
		MaxRdAtomic: r.MaxRdAtomic, MaxDestRdAtomic: r.MaxDestRdAtomic,
	}
}

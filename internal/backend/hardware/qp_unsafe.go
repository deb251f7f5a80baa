package hardware

import (
	"unsafe"

	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

type qp struct {
	object
	recvQueue
	number   uint32
	datagram bool
	caps     rdma.QPCaps
	groups   map[rdma.GID]int // the socket that holds each membership

	sends    chain[cSendWR]
	inline   []byte
	outgrown [][]byte
	span     [1]rdma.SGE
}

func (p *pd) CreateQP(spec backend.QPSpec) (backend.QP, error) {
	d, caps := p.dev, spec.Caps
	q := &qp{datagram: spec.Type == rdma.QPTypeUD}
	init := cQPInit{
		sendCQ: spec.SendCQ.(*cq).ptr, recvCQ: spec.RecvCQ.(*cq).ptr, typ: uint32(spec.Type),
		maxSendWR: uint32(caps.MaxSendWR), maxRecvWR: uint32(caps.MaxRecvWR),
		maxSendSGE: uint32(caps.MaxSendSGE), maxRecvSGE: uint32(caps.MaxRecvSGE), maxInline: uint32(caps.MaxInline),
	}
	if spec.SRQ != nil {
		init.srq = spec.SRQ.(*srq).ptr
	}
	ptr, err := ibv.createQP.create(p.ptr, uintptr(unsafe.Pointer(&init)))
	if err != nil {
		return nil, err
	}
	d.listeners.Add(uint64(ptr), spec.OnEvent)
	q.object, q.number = object{d, ptr, ibv.destroyQP}, at[cQP](ptr).number
	q.caps = rdma.QPCaps{
		MaxSendWR: int(init.maxSendWR), MaxRecvWR: int(init.maxRecvWR),
		MaxSendSGE: int(init.maxSendSGE), MaxRecvSGE: int(init.maxRecvSGE), MaxInline: int(init.maxInline),
	}
	q.sends = chain[cSendWR]{dev: d, post: d.ops.postSend, queue: ptr}
	q.chain = chain[cWR]{dev: d, post: d.ops.postRecv, queue: ptr}
	return q, nil
}

func (q *qp) Number() uint32 { return q.number }

func (q *qp) Caps() rdma.QPCaps { return q.caps }

func (q *qp) Modify(a *rdma.QPAttr, mask rdma.AttrMask) error {
	c := cQPAttr{
		state: uint32(a.State), port: port, access: uint32(a.Access), qkey: a.QKey, address: ahAttr(a.Address), notifyDrained: a.NotifyDrained,
		pathMTU: uint32(a.PathMTU), destQP: uint32(a.DestQP), recvPSN: uint32(a.RQPSN), sendPSN: uint32(a.SQPSN),
		timeout: a.Timeout, retryCount: a.RetryCount, rnrRetry: a.RNRRetry, minRNRTimer: a.MinRNRTimer,
		maxReads: a.MaxRdAtomic, maxPeerReads: a.MaxDestRdAtomic,
	}
	return ibv.modifyQP.do(q.ptr, uintptr(unsafe.Pointer(&c)), uintptr(mask))
}

func (q *qp) Query() (rdma.QPAttr, error) {
	var (
		c    cQPAttr
		init cQPInit
	)
	err := ibv.queryQP.do(q.ptr, uintptr(unsafe.Pointer(&c)), uintptr(rdma.AttrDestQP<<1-1), uintptr(unsafe.Pointer(&init)))
	return c.attr(), err
}

func (c *cQPAttr) attr() rdma.QPAttr {
	return rdma.QPAttr{
		State: rdma.QPState(c.state), Draining: c.draining, Access: rdma.Access(c.access), QKey: c.qkey, Address: c.address.address(),
		PathMTU: rdma.MTU(c.pathMTU), DestQP: wire.QPN(c.destQP), RQPSN: wire.PSN(c.recvPSN), SQPSN: wire.PSN(c.sendPSN),
		Timeout: c.timeout, RetryCount: c.retryCount, RNRRetry: c.rnrRetry, MinRNRTimer: c.minRNRTimer,
		MaxRdAtomic: c.maxReads, MaxDestRdAtomic: c.maxPeerReads,
	}
}

func (*qp) Failure() error { return nil }

func (*qp) Linger() (bool, error) { return false, nil }

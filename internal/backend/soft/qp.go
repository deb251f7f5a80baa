package soft

import (
	"encoding/binary"
	"errors"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/rdma"
)

type qp struct {
	recvQueue
	sq             workQueue
	handle, number uint32
	userHandle     uint64
	datagram       bool
	caps           rdma.QPCaps
	missingOpcodes uint32
}

func (p *pd) CreateQP(spec backend.QPSpec) (backend.QP, error) {
	d := p.dev
	q := &qp{datagram: spec.Type == rdma.QPTypeUD, userHandle: d.listen(spec.OnEvent)}
	q.dev, q.sq.dev, q.verb, q.sq.verb = d, d, abi.VerbPostRecv, abi.VerbPostSend
	params := abi.QPParams{
		UserHandle: q.userHandle, PDHandle: p.handle, SendCQHandle: spec.SendCQ.(*cq).handle, RecvCQHandle: spec.RecvCQ.(*cq).handle,
		QPType: uint8(spec.Type), QPSizes: abi.NewQPSizes(spec.Caps),
	}
	if spec.SRQ != nil {
		params.IsSRQ, params.SRQHandle = 1, spec.SRQ.(*srq).handle
	}
	var (
		resp abi.CreateQPResp
		rxe  abi.RxeCreateQPResp
	)
	if err := d.call(abi.CmdCreateQP, abi.CreateQPCmd{QPParams: params}, &resp, &rxe); err != nil {
		d.listeners.Remove(q.userHandle)
		return nil, err
	}
	q.handle, q.number, q.maxSGE = resp.QPHandle, resp.QPN, int(resp.MaxRecvSGE)
	q.caps, q.owner, q.sq.owner = resp.Caps(), q.handle, q.handle
	q.missingOpcodes = resp.MissingOpcodes
	var err error
	if spec.SRQ == nil {
		err = d.openRing(&q.Ring, rxe.RQ)
	}
	if err == nil {
		err = d.openRing(&q.sq.Ring, rxe.SQ)
	}
	if err != nil {
		return nil, errors.Join(err, q.Close())
	}
	return q, nil
}

func (q *qp) Number() uint32 { return q.number }

func (q *qp) Caps() rdma.QPCaps { return q.caps }

func (q *qp) StageSend(wr *backend.SendWR) error {
	if q.missingOpcodes>>wr.Opcode&1 != 0 {
		return abi.Errorf(unix.EOPNOTSUPP, "the NIC that the device stands in for lacks the operation")
	}
	slot, err := q.sq.next()
	if err != nil {
		return err
	}
	wqe := slot.Send()
	wqe.ID, wqe.Opcode, wqe.Flags, wqe.Imm = wr.ID, wr.Opcode, wr.Flags, wr.Imm
	wqe.NumSGE = uint32(len(wr.SGL))
	if wr.Flags&rdma.SendInline != 0 {
		wqe.Length = uint32(copy(slot.Inline(), wr.Inline))
	} else {
		wqe.Length = copySpans(slot.SendSGEs(), wr.SGL)
	}
	*wqe.Args.RDMA() = abi.RDMAArgs{Addr: wr.RemoteAddr, RKey: wr.RKey}
	switch wqe.Opcode {
	case rdma.WRSendImm, rdma.WRWriteImm:
		wqe.Imm = rdma.NetworkOrder(wr.Imm)
	case rdma.WRCompareSwap, rdma.WRFetchAdd:
		*wqe.Args.Atomic() = abi.AtomicArgs{Addr: wr.RemoteAddr, CompareAdd: wr.CompareAdd, Swap: wr.Swap, RKey: wr.RKey}
	case rdma.WRAtomicWrite:
		binary.NativeEndian.PutUint64(slot.Inline(), wr.Swap)
		wqe.Length = 8
	case rdma.WRFlush:
		*wqe.Args.Flush() = abi.FlushArgs{Addr: wr.RemoteAddr, Length: wr.Flush.Length, RKey: wr.RKey, Placement: wr.Flush.Type, Level: wr.Flush.Level}
		wqe.Length = wr.Flush.Length
	case rdma.WRBindMW:
		b := &wr.Bind
		lkey, _ := b.Region.Keys()
		*wqe.Args.Bind() = abi.BindArgs{Addr: b.Addr, Length: b.Length, RegionKey: lkey, WindowKey: b.Key, NewKey: wr.RKey, Access: b.Access}
	}
	if q.datagram {
		*wqe.Args.UD() = abi.UDArgs{QPN: wr.DestQP, QKey: wr.QKey, AH: wr.AH.(*ah).number}
	}
	q.sq.staged++
	return nil
}

func (q *qp) CommitSend() (int, error) {
	n := q.sq.publish()
	if n > 0 {
		q.dev.ring(q.sq.Handle(q.handle))
	}
	return n, nil
}

func (q *qp) CommitRecv() (int, error) {
	n := q.publish()
	if n > 0 && q.Flushing() {
		q.dev.ring(q.sq.Handle(q.handle))
	}
	return n, nil
}

func (q *qp) Modify(a *rdma.QPAttr, mask rdma.AttrMask) error {
	return q.dev.call(abi.CmdModifyQP, abi.NewModifyQPCmd(q.handle, a, mask))
}

func (q *qp) Query() (rdma.QPAttr, error) {
	var r abi.QueryQPResp
	err := q.dev.call(abi.CmdQueryQP, abi.QueryQPCmd{QPHandle: q.handle, AttrMask: uint32(rdma.AttrDestQP<<1 - 1)}, &r)
	return r.Attr(), err
}

func (q *qp) Failure() error {
	return q.dev.call(abi.CmdQPFailure, abi.HandleCmd{Handle: q.handle})
}

func (q *qp) Linger() (bool, error) {
	return q.dev.outlived, q.dev.call(abi.CmdLinger, abi.HandleCmd{Handle: q.handle})
}

func (q *qp) Attach(group rdma.GID) error {
	return q.dev.call(abi.CmdAttachMcast, abi.McastCmd{GID: group, QPHandle: q.handle})
}

func (q *qp) Detach(group rdma.GID) error {
	return q.dev.call(abi.CmdDetachMcast, abi.McastCmd{GID: group, QPHandle: q.handle})
}

func (q *qp) Close() error {
	return q.dev.destroyQueue(abi.CmdDestroyQP, q.handle, q.userHandle, new(abi.DestroyResp))
}

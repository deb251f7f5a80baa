package soft

import (
	"errors"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/rdma"
)

type srq struct {
	recvQueue
	handle     uint32
	userHandle uint64
}

func (p *pd) CreateSRQ(attr rdma.SRQAttr, onEvent func(rdma.EventType)) (backend.SRQ, error) {
	d := p.dev
	s := &srq{userHandle: d.listen(onEvent)}
	var (
		resp abi.CreateSRQResp
		rxe  abi.RxeCreateSRQResp
	)
	cmd := abi.CreateSRQCmd{UserHandle: s.userHandle, PDHandle: p.handle, MaxWR: uint32(attr.MaxWR), MaxSGE: uint32(attr.MaxSGE)}
	if err := d.call(abi.CmdCreateSRQ, cmd, &resp, &rxe); err != nil {
		d.listeners.Remove(s.userHandle)
		return nil, err
	}
	s.dev, s.handle, s.maxSGE = d, resp.SRQHandle, int(resp.MaxSGE)
	s.verb, s.owner = abi.VerbPostSRQRecv, s.handle
	if err := d.openRing(&s.Ring, rxe.MMInfo); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func (s *srq) Query() (rdma.SRQAttr, error) {
	var resp abi.QuerySRQResp
	err := s.dev.call(abi.CmdQuerySRQ, abi.ObjectCmd{Handle: s.handle}, &resp)
	return rdma.SRQAttr{MaxWR: int(resp.MaxWR), MaxSGE: int(resp.MaxSGE), Limit: int(resp.SRQLimit)}, err
}

func (s *srq) Resize(maxWR int) error {
	var at abi.MMInfo
	if err := s.dev.call(abi.CmdModifySRQ, abi.ModifySRQCmd{SRQHandle: s.handle, AttrMask: abi.SRQAttrMaxWR, MaxWR: uint32(maxWR)}, &at); err != nil {
		return err
	}
	return s.dev.followRing(&s.Ring, at)
}

func (s *srq) SetLimit(limit int) error {
	return s.dev.call(abi.CmdModifySRQ, abi.ModifySRQCmd{SRQHandle: s.handle, AttrMask: abi.SRQAttrLimit, SRQLimit: uint32(limit)})
}

func (s *srq) Close() error {
	return s.dev.destroyQueue(abi.CmdDestroySRQ, s.handle, s.userHandle, new(abi.DestroyResp))
}

package hardware

import (
	"errors"
	"fmt"
	"syscall"
	"unsafe"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/rdma"
)

// An object is a C object, and the function that frees it.
type object struct {
	dev  *device
	ptr  uintptr
	free function
}

func (o *object) Close() error { return o.dev.destroy(o.free, o.ptr) }

type pd struct{ object }

func (d *device) AllocPD() (backend.PD, error) {
	ptr, err := ibv.allocPD.create(d.context)
	return &pd{object{d, ptr, ibv.deallocPD}}, err
}

type region struct {
	object
	lkey, rkey uint32
}

func (p *pd) Alloc(size int, access rdma.Access) (backend.Region, []byte, error) {
	mem := backend.Pages(size)
	r, err := p.Register(backend.AddressOf(mem), uint64(size), access)
	return r, mem, err
}

func (p *pd) Register(addr, length uint64, access rdma.Access) (backend.Region, error) {
	ptr, err := ibv.regMR.create(p.ptr, uintptr(addr), uintptr(length), uintptr(access))
	if errors.Is(err, syscall.ENOMEM) {
		return nil, fmt.Errorf("pin %d bytes (see ulimit -l): %w", length, err)
	} else if err != nil {
		return nil, err
	}
	mr := at[cMR](ptr)
	return &region{object{p.dev, ptr, ibv.deregMR}, mr.lkey, mr.rkey}, nil
}

func (r *region) Keys() (local, remote uint32) { return r.lkey, r.rkey }

type window struct {
	object
	typ int
}

func (p *pd) AllocWindow(typ int) (backend.Window, error) {
	ops := &p.dev.ops
	if ops.allocMW == 0 {
		return nil, syscall.EOPNOTSUPP
	}
	ptr, err := ops.allocMW.create(p.ptr, uintptr(typ))
	return &window{object{p.dev, ptr, ops.deallocMW}, typ}, err
}

func (w *window) Key() uint32 { return at[cMW](w.ptr).rkey }

type ah struct{ object }

func ahAttr(a rdma.Address) cAHAttr {
	return cAHAttr{
		gid: a.Dst.As16(), flowLabel: a.FlowLabel, gidIndex: a.GIDIndex,
		hopLimit: a.HopLimit, trafficClass: a.TrafficClass, sl: a.ServiceLevel, global: 1, port: port,
	}
}

func (a cAHAttr) address() rdma.Address {
	return rdma.Address{
		Dst: rdma.GID(a.gid).Addr(), FlowLabel: a.flowLabel, GIDIndex: a.gidIndex,
		HopLimit: a.hopLimit, TrafficClass: a.trafficClass, ServiceLevel: a.sl,
	}
}

func (p *pd) CreateAH(a rdma.Address) (backend.AH, error) {
	attr := ahAttr(a)
	ptr, err := ibv.createAH.create(p.ptr, uintptr(unsafe.Pointer(&attr)))
	return &ah{object{p.dev, ptr, ibv.destroyAH}}, err
}

type srq struct {
	object
	recvQueue
}

func (p *pd) CreateSRQ(attr rdma.SRQAttr, onEvent func(rdma.EventType)) (backend.SRQ, error) {
	init := cSRQInit{attr: cSRQAttr{maxWR: uint32(attr.MaxWR), maxSGE: uint32(attr.MaxSGE)}}
	ptr, err := ibv.createSRQ.create(p.ptr, uintptr(unsafe.Pointer(&init)))
	if err != nil {
		return nil, err
	}
	p.dev.listeners.Add(uint64(ptr), onEvent)
	return &srq{object{p.dev, ptr, ibv.destroySRQ}, recvQueue{chain[cWR]{dev: p.dev, post: p.dev.ops.postSRQRecv, queue: ptr}}}, nil
}

func (s *srq) Query() (rdma.SRQAttr, error) {
	var a cSRQAttr
	err := ibv.querySRQ.do(s.ptr, uintptr(unsafe.Pointer(&a)))
	return rdma.SRQAttr{MaxWR: int(a.maxWR), MaxSGE: int(a.maxSGE), Limit: int(a.limit)}, err
}

func (s *srq) Resize(maxWR int) error {
	return ibv.modifySRQ.do(s.ptr, uintptr(unsafe.Pointer(&cSRQAttr{maxWR: uint32(maxWR)})), abi.SRQAttrMaxWR)
}

func (s *srq) SetLimit(limit int) error {
	return ibv.modifySRQ.do(s.ptr, uintptr(unsafe.Pointer(&cSRQAttr{limit: uint32(limit)})), abi.SRQAttrLimit)
}

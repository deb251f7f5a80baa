package soft

import (
	"errors"
	"fmt"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/rdma"
)

// An object is a handle, and the command that frees it.
type object struct {
	dev    *device
	handle uint32
	free   abi.Command
}

func (o *object) Close() error { return o.dev.destroy(o.free, abi.HandleCmd{Handle: o.handle}) }

type pd struct{ object }

func (d *device) AllocPD() (backend.PD, error) {
	var resp abi.HandleResp
	err := d.call(abi.CmdAllocPD, abi.ResponseCmd{}, &resp)
	return &pd{object{d, resp.Handle, abi.CmdDeallocPD}}, err
}

type region struct {
	object
	lkey, rkey uint32
	shared     []byte // the pages that Alloc shares with the daemon
}

func (p *pd) region(resp abi.RegMRResp, shared []byte) *region {
	return &region{object{p.dev, resp.MRHandle, abi.CmdDeregMR}, resp.LKey, resp.RKey, shared}
}

func (p *pd) regMR(addr, length uint64, access rdma.Access) abi.RegMRCmd {
	return abi.RegMRCmd{Start: addr, Length: length, HCAVA: addr, PDHandle: p.handle, AccessFlags: uint32(access)}
}

func (p *pd) Alloc(size int, access rdma.Access) (backend.Region, []byte, error) {
	mem := backend.Pages(size)
	pages := mem[:cap(mem)]
	file, err := share(pages)
	if err != nil {
		return nil, nil, err
	}
	defer file.Close()
	addr := backend.AddressOf(mem)
	cmd := abi.RegSharedMRCmd{RegMRCmd: p.regMR(addr, uint64(size), access), SharedPages: abi.SharedPages{SharedAddr: addr, SharedLength: uint64(len(pages))}}
	var resp abi.RegMRResp
	if _, err := p.dev.conn.CallFDs(abi.CmdRegSharedMR, []int{int(file.Fd())}, cmd, &resp); err != nil {
		return nil, nil, errors.Join(p.dev.checked(err), unshare(pages))
	}
	return p.region(resp, pages), mem, nil
}

func (p *pd) Register(addr, length uint64, access rdma.Access) (backend.Region, error) {
	if err := p.dev.noMemory; err != nil {
		return nil, fmt.Errorf("roced cannot reach the memory of a process that is not dumpable, "+
			"such as one that has changed its user; use Alloc, or open the device first: %w", err)
	}
	if access&rdma.AccessOnDemand == 0 && !faultIn(addr, length, access) {
		access |= abi.AccessUnbacked
	}
	var resp abi.RegMRResp
	err := p.dev.call(abi.CmdRegMR, p.regMR(addr, length, access), &resp)
	return p.region(resp, nil), err
}

func (r *region) Keys() (local, remote uint32) { return r.lkey, r.rkey }

func (r *region) Close() error {
	if err := r.object.Close(); err != nil || r.shared == nil {
		return err
	}
	return unshare(r.shared)
}

type window struct {
	object
	key uint32
}

func (p *pd) AllocWindow(typ int) (backend.Window, error) {
	var resp abi.AllocMWResp
	err := p.dev.call(abi.CmdAllocMW, abi.AllocMWCmd{PDHandle: p.handle, MWType: uint8(typ)}, &resp)
	return &window{object{p.dev, resp.MWHandle, abi.CmdDeallocMW}, resp.RKey}, err
}

func (w *window) Key() uint32 { return w.key }

type ah struct {
	object
	number uint32
}

func (p *pd) CreateAH(a rdma.Address) (backend.AH, error) {
	var (
		resp abi.HandleResp
		rxe  abi.AHNumberResp
	)
	err := p.dev.call(abi.CmdCreateAH, abi.CreateAHCmd{
		PDHandle: p.handle, DGID: a.Dst.As16(), FlowLabel: a.FlowLabel, SGIDIndex: a.GIDIndex,
		HopLimit: a.HopLimit, TrafficClass: a.TrafficClass, IsGlobal: 1, PortNum: 1,
	}, &resp, &rxe)
	return &ah{object{p.dev, resp.Handle, abi.CmdDestroyAH}, rxe.Number}, err
}

package uverbs

import (
	"cmp"
	"errors"
	"math"
	"os"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/quota"
	"github.com/roced/roced/controlplane/internal/session"
	"github.com/roced/roced/dataplane"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/nic"
	"github.com/roced/roced/internal/rdma"
)

type region struct {
	*dataplane.Region
	pd        *domain
	dm        *deviceMemory // nil unless it is of such
	spec      dataplane.RegionSpec
	footprint quota.Footprint
}

type window struct {
	*dataplane.Window
	pd *domain
}

func (c *context) regMR(cmd abi.RegMRCmd) (abi.RegMRResp, error) { return c.register(cmd, new(region)) }

func (c *context) regSharedMR(cmd abi.RegSharedMRCmd) (abi.RegMRResp, error) {
	if n := len(c.call.Received); n != 1 {
		return abi.RegMRResp{}, abi.Errorf(unix.EBADF, "a shared region comes with one memfd, not %d", n)
	}
	f := os.NewFile(uintptr(c.call.Received[0]), "shared region")
	c.call.Received = nil
	defer f.Close()
	mr := &region{footprint: quota.Footprint{Mappings: 1, Bytes: int64(min(cmd.SharedLength, quota.AddressSpace))}}
	mr.spec.Shared = &dataplane.SharedPages{File: f, Offset: cmd.SharedOffset, Addr: cmd.SharedAddr, Length: cmd.SharedLength}
	return c.register(cmd.RegMRCmd, mr)
}

// register completes a region, which has only what is special about its memory.
func (c *context) register(cmd abi.RegMRCmd, mr *region) (resp abi.RegMRResp, err error) {
	mr.spec.Addr, mr.spec.Length, mr.spec.IOVA, mr.spec.ForkedChild = cmd.Start, cmd.Length, cmd.HCAVA, c.caller.memory
	mr.spec.Access, mr.spec.Unbacked = rdma.Access(cmd.AccessFlags&^abi.AccessUnbacked), cmd.AccessFlags&abi.AccessUnbacked != 0
	mr.pd, err = c.pds.get(cmd.PDHandle)
	if err := cmp.Or(err, c.requireIf(mr.spec.Access&rdma.AccessOnDemand != 0, nic.OnDemand)); err != nil {
		return resp, err
	}
	if cmd.Length == 0 && cmd.Start%uint64(os.Getpagesize()) == 0 && mr.dm == nil {
		return resp, abi.Errorf(unix.EINVAL, "0 bytes at %#x touch no page, and a region needs one", cmd.Start)
	}
	mr.spec.PD = mr.pd.number
	mr.Region, err = createWithFootprint(c, quota.MemoryKeys, mr.footprint, func() (*dataplane.Region, error) { return c.client.Register(mr.spec) })
	if err != nil {
		return resp, err
	}
	mr.spec.Shared, mr.spec.Dmabuf = nil, nil
	mr.holdParts(1)
	c.byKey[mr.Key()] = mr
	c.Account.Adjust(quota.RegionBytes, mr.size())
	return abi.RegMRResp{MRHandle: c.regions.add(mr), LKey: mr.Key(), RKey: mr.Key()}, nil
}

func (mr *region) holdParts(n int) {
	mr.pd.users += n
	if mr.dm != nil {
		mr.dm.users += n
	}
}

// reregMR keeps the region's handle and key.
func (c *context) reregMR(cmd abi.ReregMRCmd) (resp abi.ReregMRResp, err error) {
	if cmd.Flags == 0 {
		return resp, abi.Errorf(unix.EINVAL, "the flags name nothing to change")
	}
	if unknown := cmd.Flags &^ (abi.ReregTranslation | abi.ReregPD | abi.ReregAccess); unknown != 0 {
		return resp, abi.Errorf(unix.EOPNOTSUPP, "unknown flags %#x", unknown)
	}
	mr, err := c.regions.get(cmd.MRHandle)
	if err != nil {
		return resp, err
	}
	spec := mr.spec
	spec.SameRange, spec.Unbacked = cmd.Flags&abi.ReregTranslation == 0, cmd.AccessFlags&abi.AccessUnbacked != 0
	if !spec.SameRange {
		spec.Addr, spec.Length, spec.IOVA, spec.ForkedChild = cmd.Start, cmd.Length, cmd.HCAVA, c.caller.memory
	}
	if cmd.Flags&abi.ReregAccess != 0 {
		spec.Access = rdma.Access(cmd.AccessFlags &^ abi.AccessUnbacked)
	}
	pd := mr.pd
	if cmd.Flags&abi.ReregPD != 0 {
		pd, err = c.pds.get(cmd.PDHandle)
		if err != nil {
			return resp, err
		}
		spec.PD = pd.number
	}
	pd.users++
	err = c.regions.waitWith(c.call, mr, func() error { return mr.Reregister(spec) })
	pd.users--
	if err != nil && !errors.Is(err, unix.ETIMEDOUT) {
		return resp, err
	}
	mr.pd.users--
	pd.users++
	c.Account.Adjust(quota.RegionBytes, -mr.size())
	c.Account.ReleaseFootprint(mr.footprint)
	c.regions.mu.Lock() // for rdma resource
	mr.pd, mr.spec, mr.footprint = pd, spec, quota.Footprint{}
	c.regions.mu.Unlock()
	c.Account.Adjust(quota.RegionBytes, mr.size())
	return abi.ReregMRResp{LKey: mr.Key(), RKey: mr.Key()}, err
}

// size is what a region adds to its owner's registered memory. An on-demand
// region may name far more than exists, and adds nothing.
func (mr *region) size() int64 {
	if mr.spec.Access&rdma.AccessOnDemand != 0 {
		return 0
	}
	return int64(min(mr.spec.Length, math.MaxInt64))
}

func (c *context) deregMR(cmd abi.HandleCmd) error {
	mr, err := c.regions.get(cmd.Handle)
	if err != nil {
		return err
	}
	key := mr.Key()
	if err := c.regions.waitWith(c.call, mr, mr.Deregister); err != nil {
		return err
	}
	mr.holdParts(-1)
	delete(c.byKey, key)
	c.regions.remove(cmd.Handle)
	c.Account.Adjust(quota.MemoryKeys, -1)
	c.Account.Adjust(quota.RegionBytes, -mr.size())
	c.Account.ReleaseFootprint(mr.footprint)
	return nil
}

func (c *context) writeRegion(cmd abi.WriteRegionCmd) error {
	mr := c.byKey[cmd.LKey]
	switch {
	case mr == nil || int(cmd.Length) > len(cmd.Data):
		return abi.Errorf(unix.EINVAL, "cannot write %d bytes under L_Key %#x", cmd.Length, cmd.LKey)
	case c.regions.busy[mr]:
		return session.ErrRepeat
	}
	pd := mr.spec.PD
	return c.regions.waitWith(c.call, mr, func() error { return c.client.Write(pd, cmd.LKey, cmd.Addr, cmd.Data[:cmd.Length]) })
}

// locateRange checks one entry of a prefetch. The client faults the pages in itself.
func (c *context) locateRange(cmd abi.LocateRangeCmd) (resp abi.LocateRangeResp, err error) {
	mr := c.byKey[cmd.LKey]
	if mr == nil {
		return resp, abi.Errorf(unix.ENOENT, "no memory region has L_Key %#x", cmd.LKey)
	}
	spec, access := mr.spec, rdma.Access(cmd.Access)
	offset := cmd.Addr - spec.IOVA
	switch pd := c.pds.objects[cmd.PDHandle]; {
	case pd == nil || pd.number != spec.PD:
		return resp, abi.Errorf(unix.EPERM, "L_Key %#x belongs to another PD", cmd.LKey)
	case spec.Access&rdma.AccessOnDemand == 0:
		return resp, abi.Errorf(unix.EINVAL, "L_Key %#x is not of an on-demand region", cmd.LKey)
	case spec.Access&access != access:
		return resp, abi.Errorf(unix.EPERM, "the region of L_Key %#x lacks %v access", cmd.LKey, access)
	case cmd.Addr < spec.IOVA || offset > spec.Length || uint64(cmd.Length) > spec.Length-offset:
		return resp, abi.Errorf(unix.EFAULT, "%d bytes at %#x lie outside the region of L_Key %#x", cmd.Length, cmd.Addr, cmd.LKey)
	}
	return abi.LocateRangeResp{Addr: spec.Addr + offset}, nil
}

func (c *context) allocMW(cmd abi.AllocMWCmd) (resp abi.AllocMWResp, err error) {
	mw := new(window)
	mw.pd, err = c.pds.get(cmd.PDHandle)
	if err := cmp.Or(err, c.nic().Require(nic.Windows)); err != nil {
		return resp, err
	}
	mw.Window, err = create(c, quota.MemoryKeys, func() (*dataplane.Window, error) { return c.client.AllocWindow(mw.pd.number, int(cmd.MWType)) })
	if err != nil {
		return resp, err
	}
	mw.pd.users++
	c.Account.Adjust(quota.Windows, 1)
	return abi.AllocMWResp{MWHandle: c.windows.add(mw), RKey: mw.Key()}, nil
}

func (c *context) deallocMW(cmd abi.HandleCmd) error {
	mw, err := c.windows.get(cmd.Handle)
	if err != nil {
		return err
	}
	if err := c.windows.waitWith(c.call, mw, mw.Dealloc); err != nil {
		return err
	}
	mw.pd.users--
	c.windows.remove(cmd.Handle)
	c.Account.Adjust(quota.MemoryKeys, -1)
	c.Account.Adjust(quota.Windows, -1)
	return nil
}

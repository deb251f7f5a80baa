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
	resource // its PD is the last of its parts
	*dataplane.Region
	ofDevice bool // it is of device memory
	spec     dataplane.RegionSpec
}

type window struct {
	resource
	*dataplane.Window
}

// mappingCost is that of pages which the daemon maps.
func mappingCost(bytes uint64) quota.Usage {
	return quota.Usage{quota.Mappings: 1, quota.MappedBytes: int64(min(bytes, quota.AddressSpace))}
}

// regionCost counts a region's size as registered memory, unless it is on demand and so may name far more than exists.
func regionCost(spec dataplane.RegionSpec) quota.Usage {
	cost := quota.Usage{quota.MemoryKeys: 1}
	if spec.Access&rdma.AccessOnDemand == 0 {
		cost[quota.RegionBytes] = int64(min(spec.Length, math.MaxInt64))
	}
	return cost
}

func (c *context) regMR(cmd abi.RegMRCmd) (abi.RegMRResp, error) { return c.register(cmd, new(region)) }

func (c *context) regSharedMR(cmd abi.RegSharedMRCmd) (abi.RegMRResp, error) {
	if n := len(c.call.Received); n != 1 {
		return abi.RegMRResp{}, abi.Errorf(unix.EBADF, "a shared region comes with one memfd, not %d", n)
	}
	f := os.NewFile(uintptr(c.call.Received[0]), "shared region")
	c.call.Received = nil
	defer f.Close()
	mr := &region{resource: resource{cost: mappingCost(cmd.SharedLength)}}
	mr.spec.Shared = &dataplane.SharedPages{File: f, Offset: cmd.SharedOffset, Addr: cmd.SharedAddr, Length: cmd.SharedLength}
	return c.register(cmd.RegMRCmd, mr)
}

// register completes a region, which has only what is special about its memory, and the cost of that.
func (c *context) register(cmd abi.RegMRCmd, mr *region) (resp abi.RegMRResp, err error) {
	mr.spec.Addr, mr.spec.Length, mr.spec.IOVA, mr.spec.ForkedChild = cmd.Start, cmd.Length, cmd.HCAVA, c.caller.memory
	mr.spec.Access, mr.spec.Unbacked = rdma.Access(cmd.AccessFlags&^abi.AccessUnbacked), cmd.AccessFlags&abi.AccessUnbacked != 0
	pd, err := c.pds.getPart(&mr.resource, cmd.PDHandle)
	if err := cmp.Or(err, c.requireIf(mr.spec.Access&rdma.AccessOnDemand != 0, nic.OnDemand)); err != nil {
		return resp, err
	}
	if cmd.Length == 0 && cmd.Start%uint64(os.Getpagesize()) == 0 && !mr.ofDevice {
		return resp, abi.Errorf(unix.EINVAL, "0 bytes at %#x touch no page, and a region needs one", cmd.Start)
	}
	mr.spec.PD = pd.number
	mr.cost.Add(regionCost(mr.spec))
	added, err := add(c, &c.regions, mr, mr.cost, func() (err error) {
		mr.Region, err = c.client.Register(mr.spec)
		mr.spec.Shared, mr.spec.Dmabuf = nil, nil
		return err
	})
	if err != nil {
		return resp, err
	}
	c.byKey[mr.Key()] = mr
	return abi.RegMRResp{MRHandle: added.Handle, LKey: mr.Key(), RKey: mr.Key()}, nil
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
	last := len(mr.parts) - 1
	pd := mr.parts[last]
	if cmd.Flags&abi.ReregPD != 0 {
		other, err := c.pds.get(cmd.PDHandle)
		if err != nil {
			return resp, err
		}
		pd, spec.PD = &other.resource, other.number
	}
	pd.users.Add(1)
	err = c.waitWith(&mr.resource, func() error { return mr.Reregister(spec) })
	if err != nil && !errors.Is(err, unix.ETIMEDOUT) {
		pd.users.Add(-1)
		return resp, err
	}
	mr.parts[last].users.Add(-1)
	c.Account.Replace(mr.cost, regionCost(spec))
	c.regions.mu.Lock() // for rdma resource
	mr.parts[last], mr.spec, mr.cost = pd, spec, regionCost(spec)
	c.regions.mu.Unlock()
	return abi.ReregMRResp{LKey: mr.Key(), RKey: mr.Key()}, err
}

func (c *context) deregMR(cmd abi.HandleCmd) error {
	return destroy(c, &c.regions, cmd.Handle, func(mr *region) error {
		key := mr.Key()
		err := c.waitWith(&mr.resource, mr.Deregister)
		if err == nil {
			delete(c.byKey, key)
		}
		return err
	})
}

func (c *context) writeRegion(cmd abi.WriteRegionCmd) error {
	mr := c.byKey[cmd.LKey]
	switch {
	case mr == nil || int(cmd.Length) > len(cmd.Data):
		return abi.Errorf(unix.EINVAL, "cannot write %d bytes under L_Key %#x", cmd.Length, cmd.LKey)
	case mr.waiting:
		return session.ErrRepeat
	}
	pd := mr.spec.PD
	return c.waitWith(&mr.resource, func() error { return c.client.Write(pd, cmd.LKey, cmd.Addr, cmd.Data[:cmd.Length]) })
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
	pd, err := c.pds.getPart(&mw.resource, cmd.PDHandle)
	if err := cmp.Or(err, c.nic().Require(nic.Windows)); err != nil {
		return resp, err
	}
	added, err := add(c, &c.windows, mw, quota.Usage{quota.MemoryKeys: 1, quota.Windows: 1}, func() (err error) {
		mw.Window, err = c.client.AllocWindow(pd.number, int(cmd.MWType))
		return err
	})
	if err != nil {
		return resp, err
	}
	return abi.AllocMWResp{MWHandle: added.Handle, RKey: mw.Key()}, nil
}

func (c *context) deallocMW(cmd abi.HandleCmd) error {
	return destroy(c, &c.windows, cmd.Handle, func(mw *window) error { return c.waitWith(&mw.resource, mw.Dealloc) })
}

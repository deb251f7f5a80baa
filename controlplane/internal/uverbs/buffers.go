package uverbs

import (
	"cmp"
	"os"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/quota"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/nic"
	"github.com/roced/roced/internal/rdma"
)

// Device memory and dma-bufs: memory that a program names by an offset, and not by an address.

// maxDeviceBytes is the device memory of each context.
const maxDeviceBytes = 256 << 10

// bufferAccess is what a region of either kind may allow.
const bufferAccess = rdma.AccessLocalWrite | rdma.AccessRemoteWrite | rdma.AccessRemoteRead | rdma.AccessRemoteAtomic | rdma.AccessOptional | abi.AccessUnbacked

type deviceMemory struct {
	resource
	length uint64
}

func (c *context) deviceBytes() uint64 {
	if !c.nic().Has(nic.DeviceMemory) {
		return 0
	}
	return uint64(c.nic().Clip(nic.DeviceBytes, maxDeviceBytes))
}

func (c *context) allocDM(cmd abi.AllocDMCmd) (resp abi.HandleResp, err error) {
	if err := c.nic().Require(nic.DeviceMemory); err != nil {
		return resp, err
	}
	all := c.deviceBytes()
	switch left := all - uint64(c.Account.Used()[quota.DeviceBytes]); {
	case cmd.CompMask != 0:
		return resp, abi.Errorf(unix.EINVAL, "unknown comp_mask %#x", cmd.CompMask)
	case cmd.Length == 0 || cmd.Length > all:
		return resp, abi.Errorf(unix.EINVAL, "the length must be from 1 to max_dm_size, which is %d, and is %d", all, cmd.Length)
	case cmd.Length > left:
		return resp, abi.Errorf(unix.ENOMEM, "only %d of the %d bytes of device memory are free", left, all)
	}
	dm := &deviceMemory{length: cmd.Length}
	return add(c, &c.dms, dm, quota.Usage{quota.DeviceBytes: int64(dm.length)}, nil)
}

func (c *context) freeDM(cmd abi.HandleCmd) error { return destroy(c, &c.dms, cmd.Handle, nil) }

func checkBuffer(what string, region abi.RegMRCmd, allowed rdma.Access, offset, size uint64) error {
	if extra := rdma.Access(region.AccessFlags) &^ allowed; extra != 0 {
		return cause.Errorf(cause.BadAccess, unix.EINVAL, "a region of %s cannot have %v", what, extra)
	}
	if offset > size || region.Length > size-offset {
		return abi.Errorf(unix.EINVAL, "%d bytes at offset %d lie outside %s, which has %d", region.Length, offset, what, size)
	}
	return nil
}

func (c *context) regDMMR(cmd abi.RegDMMRCmd) (resp abi.RegMRResp, err error) {
	mr := &region{ofDevice: true}
	dm, err := c.dms.getPart(&mr.resource, cmd.DMHandle)
	if err != nil {
		return resp, err
	}
	if rdma.Access(cmd.Region.AccessFlags)&rdma.AccessZeroBased == 0 {
		return resp, cause.Errorf(cause.BadAccess, unix.EINVAL, "a region of device memory needs ZERO_BASED")
	}
	if err := checkBuffer("the device memory", cmd.Region, bufferAccess|rdma.AccessZeroBased, cmd.Offset, dm.length); err != nil {
		return resp, err
	}
	return c.register(cmd.Region, mr)
}

func (c *context) regDmabufMR(cmd abi.RegDmabufMRCmd) (resp abi.RegMRResp, err error) {
	errno := unix.Errno(cmd.MapErrno)
	switch err := cmp.Or(c.nic().Require(nic.Dmabuf), checkBuffer("the buffer", cmd.Region, bufferAccess, cmd.Offset, cmd.Size)); {
	case err != nil:
		return resp, err
	case errno == unix.EBADF: // by which libraries learn that a device has the verb
		return resp, cause.Errorf(cause.Other, errno, "the buffer's descriptor is not open")
	case cmd.Region.Length == 0:
		return resp, abi.Errorf(unix.EINVAL, "a region of a buffer cannot be empty")
	case errno != 0:
		return resp, cause.Errorf(cause.Unsupported, errno, "roced reaches a buffer by mapping it, and this one cannot be mapped: %v", errno)
	}
	mr := new(region)
	if len(c.call.Received) == 1 {
		mr.spec.Dmabuf = os.NewFile(uintptr(c.call.Received[0]), "dma-buf")
		c.call.Received = nil
		defer mr.spec.Dmabuf.Close()
		mr.cost = mappingCost(cmd.Region.Length)
	}
	return c.register(cmd.Region, mr)
}

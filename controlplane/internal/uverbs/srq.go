package uverbs

import (
	"cmp"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/quota"
	"github.com/roced/roced/dataplane"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/nic"
)

const srqTypeBasic = 0

type sharedQueue struct {
	resource
	*dataplane.SRQ
	async eventSource
	xrc   atomic.Bool // it has joined an XRC domain
}

type createSRQResp = both[abi.CreateSRQResp, abi.RxeCreateSRQResp]

func (c *context) createSRQ(cmd abi.CreateSRQCmd) (createSRQResp, error) {
	return c.addSRQ(new(sharedQueue), cmd)
}

func (c *context) addSRQ(srq *sharedQueue, cmd abi.CreateSRQCmd) (resp createSRQResp, err error) {
	srq.async = eventSource{queue: c.async, element: cmd.UserHandle}
	pd, err := c.pds.getPart(&srq.resource, cmd.PDHandle)
	if err := cmp.Or(err, c.admitSRQ(cmd)); err != nil {
		return resp, err
	}
	added, err := add(c, &c.srqs, srq, quota.Usage{quota.SharedQueues: 1}, func() (err error) {
		srq.SRQ, err = c.client.CreateSRQ(dataplane.SRQSpec{PD: pd.number, MaxWR: int(cmd.MaxWR), MaxSGE: int(cmd.MaxSGE), OnEvent: srq.async.raise})
		if err != nil {
			return err
		}
		return c.chargeRings(srq.Destroy)
	})
	if err != nil {
		return resp, err
	}
	// The manual calls the limit irrelevant here, so programs may leave it unset. rxe arms it.
	_ = srq.SetLimit(int(cmd.SRQLimit))
	resp.Core = abi.CreateSRQResp{SRQHandle: added.Handle, MaxWR: c.nic().Clip(nic.SRQRequests, uint32(srq.Attr().MaxWR)), MaxSGE: uint32(srq.Attr().MaxSGE)}
	resp.Driver = abi.RxeCreateSRQResp{MMInfo: mmInfo(srq.Mapping()), SRQNum: added.Handle}
	return resp, nil
}

func (c *context) createXSRQ(cmd abi.CreateXSRQCmd) (createSRQResp, error) {
	basic := abi.CreateSRQCmd{UserHandle: cmd.UserHandle, PDHandle: cmd.PDHandle, MaxWR: cmd.MaxWR, MaxSGE: cmd.MaxSGE, SRQLimit: cmd.SRQLimit}
	switch cmd.SRQType {
	case srqTypeBasic:
		return c.createSRQ(basic)
	case abi.SRQTypeXRC:
		return c.createXRCSRQ(cmd, basic)
	}
	return createSRQResp{}, abi.Errorf(unix.EOPNOTSUPP, "tag-matching SRQs are not supported")
}

// modifySRQ answers a resize with the new ring, although the command leaves no
// room for a response: rxe returns it through a pointer of its own.
func (c *context) modifySRQ(r abi.Request) ([]byte, error) {
	var cmd abi.ModifySRQCmd
	if err := abi.Unmarshal(r.Body, &cmd); err != nil {
		return nil, err
	}
	srq, err := c.srqs.get(cmd.SRQHandle)
	if err := cmp.Or(err, c.requireIf(cmd.AttrMask&abi.SRQAttrMaxWR != 0, nic.SRQResize)); err != nil {
		return nil, err
	}
	if cmd.AttrMask&^(abi.SRQAttrMaxWR|abi.SRQAttrLimit) != 0 {
		return nil, abi.Errorf(unix.EINVAL, "unknown SRQ attributes in mask %#x", cmd.AttrMask)
	}
	setLimit := cmd.AttrMask&abi.SRQAttrLimit != 0
	if cmd.AttrMask&abi.SRQAttrMaxWR == 0 {
		if setLimit {
			err = srq.SetLimit(int(cmd.SRQLimit))
		}
		return nil, err
	}

	// After a resize nothing may fail, or the client would keep the old ring.
	if setLimit && cmd.SRQLimit > cmd.MaxWR {
		return nil, abi.Errorf(unix.EINVAL, "SRQ limit %d is above max_wr %d", cmd.SRQLimit, cmd.MaxWR)
	}
	depth := int(cmd.MaxWR)
	if err := c.resizeRing(srq.Mapping().Size, srq.Attr().MaxWR, min(depth, dataplane.MaxWR), func() error { return srq.Resize(depth) }); err != nil {
		return nil, err
	}
	if setLimit {
		_ = srq.SetLimit(int(cmd.SRQLimit)) // checked above
	}
	return abi.Marshal(mmInfo(srq.Mapping())), nil
}

func (c *context) querySRQ(cmd abi.ObjectCmd) (abi.QuerySRQResp, error) {
	srq, err := c.srqs.get(cmd.Handle)
	if err != nil {
		return abi.QuerySRQResp{}, err
	}
	attr := srq.Attr()
	return abi.QuerySRQResp{MaxWR: c.nic().Clip(nic.SRQRequests, uint32(attr.MaxWR)), MaxSGE: uint32(attr.MaxSGE), SRQLimit: uint32(attr.Limit)}, nil
}

func (c *context) destroySRQ(cmd abi.ObjectCmd) (resp abi.DestroyResp, err error) {
	err = destroy(c, &c.srqs, cmd.Handle, func(srq *sharedQueue) error {
		if srq.xrc.Load() {
			if err := c.waitWith(&srq.resource, func() error { return c.client.LeaveXRC(srq.SRQ) }); err != nil {
				return err
			}
		}
		srq.Destroy()
		c.settleRings()
		resp.EventsReported = srq.async.withdraw()
		return nil
	})
	return resp, err
}

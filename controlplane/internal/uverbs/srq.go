package uverbs

import (
	"cmp"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/quota"
	"github.com/roced/roced/dataplane"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/nic"
)

const srqTypeBasic = 0

type sharedQueue struct {
	*dataplane.SRQ
	async eventSource
	pd    *domain
	users int
	xrcd  *xrcHandle       // nil unless it is an XRC SRQ
	cq    *completionQueue // likewise
}

// holdParts counts the SRQ among the users of the objects that it names.
func (srq *sharedQueue) holdParts(n int) {
	srq.pd.users += n
	if srq.xrcd != nil {
		srq.xrcd.users += n
		srq.cq.users += n
	}
}

type createSRQResp = both[abi.CreateSRQResp, abi.RxeCreateSRQResp]

func (c *context) createSRQ(cmd abi.CreateSRQCmd) (createSRQResp, error) {
	return c.addSRQ(new(sharedQueue), cmd)
}

func (c *context) addSRQ(srq *sharedQueue, cmd abi.CreateSRQCmd) (resp createSRQResp, err error) {
	srq.async = eventSource{queue: c.async, element: cmd.UserHandle}
	srq.pd, err = c.pds.get(cmd.PDHandle)
	if err := cmp.Or(err, c.admitSRQ(cmd)); err != nil {
		return resp, err
	}
	srq.SRQ, err = createRings(c, quota.SharedQueues, func() (*dataplane.SRQ, error) {
		return c.client.CreateSRQ(dataplane.SRQSpec{
			PD: srq.pd.number, MaxWR: int(cmd.MaxWR), MaxSGE: int(cmd.MaxSGE), OnEvent: srq.async.raise,
		})
	}, (*dataplane.SRQ).Destroy)
	if err != nil {
		return resp, err
	}
	// The manual calls the limit irrelevant here, so programs may leave it unset. rxe arms it.
	_ = srq.SetLimit(int(cmd.SRQLimit))
	srq.holdParts(1)
	handle := c.srqs.add(srq)
	resp.Core = abi.CreateSRQResp{SRQHandle: handle, MaxWR: c.nic().Clip(nic.SRQRequests, uint32(srq.Attr().MaxWR)), MaxSGE: uint32(srq.Attr().MaxSGE)}
	resp.Driver = abi.RxeCreateSRQResp{MMInfo: mmInfo(srq.Mapping()), SRQNum: handle}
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
	srq, err := c.srqs.get(cmd.Handle)
	if err != nil {
		return resp, err
	}
	if srq.users > 0 {
		return resp, cause.Busy("SRQ", "QPs", srq.users)
	}
	if srq.xrcd != nil {
		if err := c.srqs.waitWith(c.call, srq, func() error { return c.client.LeaveXRC(srq.SRQ) }); err != nil {
			return resp, err
		}
	}
	c.removeSRQ(cmd.Handle, srq)
	return abi.DestroyResp{EventsReported: srq.async.withdraw()}, nil
}

func (c *context) removeSRQ(handle uint32, srq *sharedQueue) {
	srq.Destroy()
	srq.holdParts(-1)
	c.srqs.remove(handle)
	c.Account.Adjust(quota.SharedQueues, -1)
	c.settleRings()
}

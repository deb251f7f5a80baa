package uverbs

import (
	"cmp"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/quota"
	"github.com/roced/roced/dataplane"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/nic"
)

type completionChannel struct {
	resource
	events *eventQueue
}

type completionQueue struct {
	resource
	*dataplane.CQ
	async       eventSource
	channel     *completionChannel // nil if it has none
	completions eventSource
	made        time.Time
}

func (c *context) createChannel(abi.ResponseCmd) (abi.HandleResp, error) {
	channel := new(completionChannel)
	// An event queue has two descriptors, and a third while it has a backlog.
	return add(c, &c.channels, channel, quota.Usage{quota.Channels: 1, quota.Descriptors: 3}, func() (err error) {
		channel.events, err = newEventQueue(false)
		if err == nil {
			c.call.Sending = []int{channel.events.Theirs}
		}
		return err
	})
}

func (c *context) destroyChannel(cmd abi.HandleCmd) error {
	return destroy(c, &c.channels, cmd.Handle, func(channel *completionChannel) error {
		channel.events.close()
		return nil
	})
}

func (c *context) createCQ(cmd abi.CreateCQCmd) (both[abi.CreateCQResp, abi.MMInfo], error) {
	return c.newCQ(cmd.CQParams, cmd.Reserved)
}

func (c *context) createCQEx(cmd abi.ExCreateCQCmd) (resp both[abi.ExCreateCQResp, abi.MMInfo], err error) {
	if cmd.CompMask != 0 {
		return resp, abi.Errorf(unix.EINVAL, "unknown comp_mask %#x", cmd.CompMask)
	}
	if others := cmd.Flags &^ (abi.CQTimestamps | abi.CQIgnoreOverrun | abi.CQInlineReceives); others != 0 {
		return resp, abi.Errorf(unix.EOPNOTSUPP, "CQ flags %#x are not supported", others)
	}
	made, err := c.newCQ(cmd.CQParams, cmd.Flags)
	resp.Core = abi.ExCreateCQResp{CreateCQResp: made.Core, ExResp: exResp[abi.ExCreateCQResp]()}
	resp.Driver = made.Driver
	return resp, err
}

func (c *context) newCQ(p abi.CQParams, flags uint32) (resp both[abi.CreateCQResp, abi.MMInfo], err error) {
	if p.CompVector >= compVectors {
		return resp, abi.Errorf(unix.EINVAL, "there is no completion vector %d; the device has %d", p.CompVector, compVectors)
	}
	if err := cmp.Or(c.nic().Check(nic.CQEs, "the CQ's depth", p.CQE), c.requireIf(flags&abi.CQTimestamps != 0, nic.Timestamps),
		c.requireIf(flags&abi.CQIgnoreOverrun != 0, nic.IgnoreOverrun)); err != nil {
		return resp, err
	}
	cq := &completionQueue{async: eventSource{queue: c.async, element: p.UserHandle}, made: time.Now()}
	spec := dataplane.CQSpec{
		Depth: int(p.CQE), Timestamps: flags&abi.CQTimestamps != 0, InlineReceives: flags&abi.CQInlineReceives != 0, OnEvent: cq.async.raise,
		IgnoreOverrun: flags&abi.CQIgnoreOverrun != 0,
	}
	if p.CompChannel >= 0 {
		cq.channel, err = c.channels.getPart(&cq.resource, uint32(p.CompChannel))
		if err != nil {
			return resp, abi.Errorf(unix.EBADF, "the completion channel is not one of this context")
		}
		cq.completions = eventSource{queue: cq.channel.events, element: p.UserHandle}
		spec.OnCompletion = func() { cq.completions.raise(0) }
	}
	err = c.acquire(&cq.resource, quota.Usage{quota.CompletionQueues: 1}, func() (err error) {
		cq.CQ, err = c.client.CreateCQ(spec)
		if err != nil {
			return err
		}
		return c.chargeRings(cq.Destroy)
	})
	if err != nil {
		return resp, err
	}
	c.cqs.set(cq.Handle(), cq)
	resp.Core = abi.CreateCQResp{CQHandle: cq.Handle(), CQE: c.nic().Clip(nic.CQEs, uint32(cq.Depth()))}
	resp.Driver = mmInfo(cq.Mapping())
	return resp, nil
}

func (c *context) resizeCQ(cmd abi.ResizeCQCmd) (resp both[abi.ResizeCQResp, abi.MMInfo], err error) {
	cq, err := c.cqs.get(cmd.CQHandle)
	if err := cmp.Or(err, c.nic().Require(nic.CQResize), c.nic().Check(nic.CQEs, "the CQ's depth", cmd.CQE)); err != nil {
		return resp, err
	}
	depth := int(cmd.CQE)
	if err := c.resizeRing(cq.Mapping().Size, cq.Depth(), min(depth, dataplane.MaxCQE), func() error { return cq.Resize(depth) }); err != nil {
		return resp, err
	}
	resp.Core.CQE = c.nic().Clip(nic.CQEs, uint32(cq.Depth()))
	resp.Driver = mmInfo(cq.Mapping())
	return resp, nil
}

// maxModerationPeriod, in microseconds, is that of mlx5.
const maxModerationPeriod = 4095

func (c *context) moderateCQ(cmd abi.ModerateCQCmd) error {
	const attrModerate = 1
	cq, err := c.cqs.get(cmd.CQHandle)
	if err := cmp.Or(err, c.nic().Require(nic.CQModeration), cause.CheckSize("cq_period", int(cmd.Period), 0, maxModerationPeriod)); err != nil {
		return err
	}
	if cmd.AttrMask != attrModerate {
		return abi.Errorf(unix.EINVAL, "attr_mask must be IBV_CQ_ATTR_MODERATE, and is %#x", cmd.AttrMask)
	}
	cq.Moderate(int(cmd.Count), time.Duration(cmd.Period)*time.Microsecond)
	return nil
}

func (c *context) destroyCQ(cmd abi.ObjectCmd) (resp abi.DestroyCQResp, err error) {
	err = destroy(c, &c.cqs, cmd.Handle, func(cq *completionQueue) error {
		cq.Destroy()
		c.settleRings()
		if cq.channel != nil {
			resp.CompEventsReported = cq.completions.withdraw()
		}
		resp.AsyncEventsReported = cq.async.withdraw()
		return nil
	})
	return resp, err
}

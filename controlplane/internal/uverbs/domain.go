package uverbs

import (
	"cmp"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/quota"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/nic"
)

// domain is a protection domain, or a parent domain, which stands for one.
type domain struct {
	number uint32 // by which the dataplane knows it: the protection domain's handle
	users  int
	under  *domain       // of a parent domain
	thread *threadDomain // of a parent domain, if it has one
}

// A threadDomain is a promise that one thread at a time uses some queues. Those work the same without it.
type threadDomain struct{ users int }

func (c *context) allocPD(abi.ResponseCmd) (abi.HandleResp, error) {
	return create(c, quota.Domains, func() (abi.HandleResp, error) {
		pd := new(domain)
		pd.number = c.pds.add(pd)
		return abi.HandleResp{Handle: pd.number}, nil
	})
}

func (c *context) allocParentDomain(cmd abi.ParentDomainCmd) (resp abi.HandleResp, err error) {
	parent := new(domain)
	parent.under, err = c.pds.get(cmd.PDHandle)
	if err := cmp.Or(err, c.nic().Require(nic.ThreadDomains), c.requireIf(cmd.CompMask != 0, nic.Allocators)); err != nil {
		return resp, err
	}
	if cmd.CompMask&^(abi.ParentAllocators|abi.ParentContext) != 0 {
		return resp, abi.Errorf(unix.EINVAL, "unknown comp_mask %#x", cmd.CompMask)
	}
	if cmd.TDHandle != 0 {
		parent.thread, err = c.tds.get(cmd.TDHandle)
		if err != nil {
			return resp, err
		}
	}
	return create(c, quota.Domains, func() (abi.HandleResp, error) {
		parent.number = parent.under.number
		parent.holdParts(1)
		return abi.HandleResp{Handle: c.pds.add(parent)}, nil
	})
}

func (pd *domain) holdParts(n int) {
	if pd.under != nil {
		pd.under.users += n
	}
	if pd.thread != nil {
		pd.thread.users += n
	}
}

func (c *context) deallocPD(cmd abi.HandleCmd) error {
	pd, err := c.pds.get(cmd.Handle)
	if err != nil {
		return err
	}
	if pd.users > 0 {
		return cause.Busy("PD", "QPs, SRQs, regions, windows, address handles or parent domains", pd.users)
	}
	pd.holdParts(-1)
	c.pds.remove(cmd.Handle)
	c.Account.Adjust(quota.Domains, -1)
	return nil
}

func (c *context) allocTD(abi.ResponseCmd) (abi.HandleResp, error) {
	return create(c, quota.ThreadDomains, func() (resp abi.HandleResp, err error) {
		if err := c.nic().Require(nic.ThreadDomains); err != nil {
			return resp, err
		}
		return abi.HandleResp{Handle: c.tds.add(new(threadDomain))}, nil
	})
}

func (c *context) deallocTD(cmd abi.HandleCmd) error {
	td, err := c.tds.get(cmd.Handle)
	if err != nil {
		return err
	}
	if td.users > 0 {
		return cause.Busy("thread domain", "parent domains", td.users)
	}
	c.tds.remove(cmd.Handle)
	c.Account.Adjust(quota.ThreadDomains, -1)
	return nil
}

package uverbs

import (
	"cmp"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/quota"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/nic"
)

// domain is a protection domain, or a parent domain, which stands for one.
type domain struct {
	resource
	number uint32 // by which the dataplane knows it: the protection domain's handle
}

// A threadDomain is a promise that one thread at a time uses some queues. Those work the same without it.
type threadDomain struct{ resource }

func (c *context) allocPD(abi.ResponseCmd) (abi.HandleResp, error) {
	pd := new(domain)
	resp, err := add(c, &c.pds, pd, quota.Usage{quota.Domains: 1}, nil)
	pd.number = resp.Handle
	return resp, err
}

func (c *context) allocParentDomain(cmd abi.ParentDomainCmd) (resp abi.HandleResp, err error) {
	parent := new(domain)
	pd, err := c.pds.getPart(&parent.resource, cmd.PDHandle)
	if err := cmp.Or(err, c.nic().Require(nic.ThreadDomains), c.requireIf(cmd.CompMask != 0, nic.Allocators)); err != nil {
		return resp, err
	}
	if cmd.CompMask&^(abi.ParentAllocators|abi.ParentContext) != 0 {
		return resp, abi.Errorf(unix.EINVAL, "unknown comp_mask %#x", cmd.CompMask)
	}
	if cmd.TDHandle != 0 {
		if _, err := c.tds.getPart(&parent.resource, cmd.TDHandle); err != nil {
			return resp, err
		}
	}
	parent.number = pd.number
	return add(c, &c.pds, parent, quota.Usage{quota.Domains: 1}, nil)
}

func (c *context) deallocPD(cmd abi.HandleCmd) error { return destroy(c, &c.pds, cmd.Handle, nil) }

func (c *context) allocTD(abi.ResponseCmd) (resp abi.HandleResp, err error) {
	if err := c.nic().Require(nic.ThreadDomains); err != nil {
		return resp, err
	}
	return add(c, &c.tds, new(threadDomain), quota.Usage{quota.ThreadDomains: 1}, nil)
}

func (c *context) deallocTD(cmd abi.HandleCmd) error { return destroy(c, &c.tds, cmd.Handle, nil) }

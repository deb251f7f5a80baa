package uverbs

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/quota"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
)

func (c *context) attachMulticast(cmd abi.McastCmd) error {
	qp, err := c.qps.get(cmd.QPHandle)
	group := netip.AddrFrom16(cmd.GID).Unmap()
	switch {
	case err != nil:
		return err
	case rdma.QPType(qp.params.QPType) != rdma.QPTypeUD:
		return abi.Errorf(unix.EINVAL, "only a UD QP can join a multicast group")
	case !group.IsMulticast():
		return abi.Errorf(unix.EINVAL, "%s is not a multicast address", group)
	case qp.groups[group]:
		return nil
	}
	if qp.groups == nil {
		qp.groups = map[netip.Addr]bool{}
	}
	if err := c.join(group); err != nil {
		return err
	}
	if err := qp.Attach(group); err != nil {
		c.leaveGroup(group)
		return err
	}
	qp.groups[group] = true
	return nil
}

func (c *context) detachMulticast(cmd abi.McastCmd) error {
	qp, err := c.qps.get(cmd.QPHandle)
	if err != nil {
		return err
	}
	group := netip.AddrFrom16(cmd.GID).Unmap()
	if !qp.groups[group] {
		return abi.Errorf(unix.EINVAL, "QP %d is not attached to %s", qp.Number(), group)
	}
	if err := qp.Detach(group); err != nil {
		return err
	}
	delete(qp.groups, group)
	c.leaveGroup(group)
	return nil
}

// attachmentCost is that of one more attachment. The context's first to a group pays for the group's
// sockets: one for the kernel's membership, and without XDP one to receive on.
func (c *context) attachmentCost(group netip.Addr) quota.Usage {
	cost := quota.Usage{quota.Attachments: 1}
	if c.groups[group] == 0 {
		cost[quota.Descriptors] = 2
	}
	return cost
}

// join counts an attachment.
func (c *context) join(group netip.Addr) error {
	if err := c.Account.Charge(c.attachmentCost(group)); err != nil {
		return err
	}
	if c.groups[group] == 0 {
		if err := c.link.join(group); err != nil {
			c.Account.Release(c.attachmentCost(group))
			return err
		}
	}
	c.groups[group]++
	return nil
}

func (c *context) leaveGroup(group netip.Addr) {
	c.groups[group]--
	c.Account.Release(c.attachmentCost(group))
	if c.groups[group] == 0 {
		delete(c.groups, group)
		c.link.leave(group)
	}
}

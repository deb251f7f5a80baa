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
	_, err = create(c, quota.Attachments, func() (none struct{}, err error) {
		if err := c.join(group); err != nil {
			return none, err
		}
		if err := qp.Attach(group); err != nil {
			c.leaveGroup(group)
			return none, err
		}
		qp.groups[group] = true
		return none, nil
	})
	return err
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
	c.Account.Adjust(quota.Attachments, -1)
	return nil
}

// join counts an attachment. The context's first to a group pays for the group's sockets.
func (c *context) join(group netip.Addr) error {
	if c.groups[group] == 0 {
		if err := c.Account.ChargeFootprint(groupFootprint); err != nil {
			return err
		}
		if err := c.link.join(group); err != nil {
			c.Account.ReleaseFootprint(groupFootprint)
			return err
		}
	}
	c.groups[group]++
	return nil
}

func (c *context) leaveGroup(group netip.Addr) {
	c.groups[group]--
	if c.groups[group] == 0 {
		delete(c.groups, group)
		c.link.leave(group)
		c.Account.ReleaseFootprint(groupFootprint)
	}
}

package dataplane

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/dataplane/internal/engine"
	"github.com/roced/roced/internal/rdma"
)

// Attach delivers a group's datagrams to a UD QP. The caller has the kernel join the group.
func (q *QP) Attach(group netip.Addr) error {
	if q.kind != rdma.QPTypeUD || !group.IsMulticast() {
		return fmt.Errorf("attaching needs a UD QP and a multicast address, not %v and %v: %w", q.kind, group, unix.EINVAL)
	}
	d := q.client.dev
	d.mu.Lock()
	defer d.mu.Unlock()
	members := (*d.link.Groups.Load())[group]
	if slices.Contains(members, q.onEngine) {
		return nil
	}
	err := d.setGroup(group, append(slices.Clone(members), q.onEngine))
	if err != nil {
		_ = d.setGroup(group, members) // the first error names the cause
	}
	return err
}

// Detach undoes Attach.
func (q *QP) Detach(group netip.Addr) error {
	d := q.client.dev
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.detach(q, group)
}

func (d *Device) detach(q *QP, group netip.Addr) error {
	members := (*d.link.Groups.Load())[group]
	i := slices.Index(members, q.onEngine)
	if i < 0 {
		return fmt.Errorf("the QP is not attached to %v: %w", group, unix.EINVAL)
	}
	return d.setGroup(group, slices.Concat(members[:i], members[i+1:]))
}

func (d *Device) detachAll(q *QP) {
	if q.kind != rdma.QPTypeUD {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	for group, members := range *d.link.Groups.Load() {
		if slices.Contains(members, q.onEngine) {
			_ = d.detach(q, group) // at worst the group stays steered here, and its packets are dropped
		}
	}
}

// setGroup publishes a new table, which workers read without a lock. It is called with mu held.
func (d *Device) setGroup(group netip.Addr, members []*engine.QP) error {
	old := *d.link.Groups.Load()
	groups := maps.Clone(old)
	groups[group] = members
	if len(members) == 0 {
		delete(groups, group)
	}
	d.link.Groups.Store(&groups)
	if len(groups) == len(old) {
		return nil
	}
	return d.steerAddresses()
}

package ucm

import (
	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// group is an ID's membership of a multicast group. On Ethernet a join only
// yields the group's address vector; attaching a QP makes the host join.
type group struct {
	id       *id
	handle   uint32
	uid      uint64
	unread   *event
	reported uint32
}

func (ch *Channel) join(cmd *abi.UCMJoinCmd) (any, error) {
	id, err := ch.findFor("rdma_join_multicast", cmd.ID)
	if err != nil {
		return nil, err
	}
	if id.link == nil || id.state != bound && id.state != addrResolved || !id.datagram() {
		return nil, abi.Errorf(unix.EINVAL, "only a datagram ID that is bound to a device can join a group")
	}
	addr, _, err := address(cmd.Addr)
	if err != nil {
		return nil, err
	}
	if ip := addr.Addr(); !ip.IsMulticast() || ip.Is4() != id.service.Local.Is4() {
		return nil, abi.Errorf(unix.EINVAL, "%v is not a multicast group of the same family as %v", ip, id.service.Local)
	}
	ud := abi.UCMUDParam{QPN: uint32(wire.Multicast), QKey: abi.UCMQKey}
	ud.AH, err = id.addressVector(addr.Addr())
	if err != nil {
		return nil, err
	}
	handle, err := ch.s.newHandle(id.client)
	if err != nil {
		return nil, err
	}
	g := &group{id: id, handle: handle, uid: cmd.UID}
	if id.groups == nil {
		id.groups = map[*group]struct{}{}
	}
	id.groups[g], ch.s.groups[handle] = struct{}{}, g
	g.unread = &event{group: g, resp: abi.UCMEventResp{Type: rdma.CMMulticastJoin}}
	copy(g.unread.resp.Param[:], abi.Marshal(&ud))
	id.post(g.unread)
	return abi.HandleResp{Handle: handle}, nil
}

func (ch *Channel) leave(cmd *abi.UCMIDCmd) (any, error) {
	g := ch.s.groups[cmd.ID]
	if g == nil || g.id.channel != ch {
		return nil, abi.Errorf(unix.ENOENT, "this channel has no membership %d", cmd.ID)
	}
	if err := ch.inject("rdma_leave_multicast", g.id, g.id.service.Remote); err != nil {
		return nil, err
	}
	g.leave()
	return abi.DestroyResp{EventsReported: g.reported}, nil
}

func (g *group) leave() {
	if g.unread != nil {
		g.unread.withdraw()
	}
	delete(g.id.groups, g)
	delete(g.id.s.groups, g.handle)
	g.id.client.objects--
}

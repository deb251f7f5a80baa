package hardware

import (
	"cmp"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/rdma"
)

// join makes the host a member of a group for as long as the socket is open.
// ibv_attach_mcast only steers what arrives; a switch sends nothing until the host joins.
func (d *device) join(group rdma.GID) (socket int, err error) {
	_, rows, err := d.queryPort()
	if err != nil || len(rows) == 0 {
		return -1, cmp.Or(err, error(unix.EADDRNOTAVAIL))
	}
	addr, family := group.Addr(), unix.AF_INET6
	if addr.Is4() {
		family = unix.AF_INET
	}
	socket, err = unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	if addr.Is4() {
		err = unix.SetsockoptIPMreqn(socket, unix.IPPROTO_IP, unix.IP_ADD_MEMBERSHIP, &unix.IPMreqn{Multiaddr: addr.As4(), Ifindex: int32(rows[0].netdev)})
	} else {
		err = unix.SetsockoptIPv6Mreq(socket, unix.IPPROTO_IPV6, unix.IPV6_JOIN_GROUP, &unix.IPv6Mreq{Multiaddr: group, Interface: rows[0].netdev})
	}
	if err != nil {
		unix.Close(socket)
		return -1, fmt.Errorf("join the group: %w", err)
	}
	return socket, nil
}

func (q *qp) Attach(group rdma.GID) error {
	socket, err := q.dev.join(group)
	if err != nil {
		return err
	}
	if err := ibv.attach.do(q.ptr, uintptr(unsafe.Pointer(&group)), 0); err != nil {
		unix.Close(socket)
		return err
	}
	if q.groups == nil {
		q.groups = map[rdma.GID]int{}
	}
	q.groups[group] = socket
	return nil
}

func (q *qp) Detach(group rdma.GID) error {
	if err := ibv.detach.do(q.ptr, uintptr(unsafe.Pointer(&group)), 0); err != nil && q.dev.Err() == nil {
		return err
	}
	unix.Close(q.groups[group])
	delete(q.groups, group)
	return nil
}

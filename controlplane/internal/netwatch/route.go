package netwatch

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Route is the kernel's way to a destination.
type Route struct {
	Index   int        // the interface that it leaves by
	Src     netip.Addr // the source that the kernel prefers
	Gateway netip.Addr // zero if the destination is on the link
	// These are zero unless the route has its own.
	MTU, HopLimit int
}

// Route looks dst up, as "ip route get" does. src may be the zero Addr, and
// index, which confines the route to one interface, may be 0.
func (h *Host) Route(src, dst netip.Addr, index int) (Route, error) {
	if h.fixed != nil {
		return h.fixedRoute(dst)
	}
	options := &netlink.RouteGetOptions{SrcAddr: src.AsSlice(), OifIndex: index}
	route, err := h.routeGet(dst, options)
	if err == nil && index != 0 && route.LinkIndex != index && dst.Is6() {
		// IPv6 keeps strictly to the interface only if it is given no source.
		route, err = h.routeGet(dst, &netlink.RouteGetOptions{OifIndex: index})
	}
	if err == nil && index != 0 && dst.Is4() && !dst.IsMulticast() && route.Gw == nil && route.Via == nil {
		// Given an interface, IPv4 takes a destination with no route to be on the link.
		options.FIBMatch = true
		_, err = h.routeGet(dst, options)
		if err != nil {
			err = unix.ENETUNREACH
		}
	}
	if errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EACCES) { // a blackhole or prohibit route
		err = unix.ENETUNREACH
	}
	if err != nil {
		return Route{}, fmt.Errorf("no route to %s: %w", dst, err)
	}
	r := Route{Index: route.LinkIndex, Src: fromIP(route.Src), Gateway: fromIP(route.Gw), MTU: route.MTU, HopLimit: route.Hoplimit}
	if via, ok := route.Via.(*netlink.Via); ok {
		r.Gateway = fromIP(via.Addr)
	}
	return r, nil
}

func (h *Host) routeGet(dst netip.Addr, options *netlink.RouteGetOptions) (netlink.Route, error) {
	routes, err := h.handle.RouteGetWithOptions(dst.AsSlice(), options)
	if err != nil {
		return netlink.Route{}, err
	}
	if len(routes) == 0 {
		return netlink.Route{}, unix.ENETUNREACH
	}
	return routes[0], nil
}

// hopLimit is the route's own, or else the host's default.
func (h *Host) hopLimit(route Route, dev *Interface, dst netip.Addr) uint8 {
	const usual = 64
	limit, file := route.HopLimit, "/proc/sys/net/ipv4/ip_default_ttl"
	if dst.Is6() {
		file = "/proc/sys/net/ipv6/conf/" + dev.Name + "/hop_limit"
	}
	if limit == 0 {
		_ = h.Do(func() error { // a sandbox may hide the file
			text, err := os.ReadFile(file)
			limit, _ = strconv.Atoi(strings.TrimSpace(string(text)))
			return err
		})
	}
	return uint8(cmp.Or(limit, usual))
}

// neighbour is the key of the kernel's neighbour table.
type neighbour struct {
	index int
	addr  netip.Addr
}

func (n neighbour) family() uint8 {
	if n.addr.Is4() {
		return unix.AF_INET
	}
	return unix.AF_INET6
}

func (h *Host) neighbourRequest(command, flags int, n neighbour, entryFlags uint8) ([][]byte, error) {
	req := nl.NewNetlinkRequest(command, flags)
	req.Sockets = h.raw
	req.AddData(&netlink.Ndmsg{Family: n.family(), Index: uint32(n.index), Flags: entryFlags})
	req.AddData(nl.NewRtAttr(netlink.NDA_DST, n.addr.AsSlice()))
	return req.Execute(unix.NETLINK_ROUTE, 0)
}

// neighbourMAC returns n's link address, if the kernel has one. It also has
// the kernel ask for an address that is missing or stale: AF_XDP frames pass
// the neighbour table by, so nothing else would.
func (h *Host) neighbourMAC(n neighbour) (mac [6]byte, known bool, err error) {
	entry := &netlink.Neigh{}
	replies, err := h.neighbourRequest(unix.RTM_GETNEIGH, 0, n, 0)
	if err == nil && len(replies) > 0 {
		entry, err = netlink.NeighDeserialize(replies[0])
	}
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return mac, false, fmt.Errorf("looking up neighbour %s: %w", n.addr, err)
	}
	const unconfirmed = unix.NUD_STALE | unix.NUD_FAILED
	if entry.State == unix.NUD_NONE || entry.State&unconfirmed != 0 {
		err = h.solicit(n)
	}
	// The kernel reports a link address only in the states where it is valid.
	if len(entry.HardwareAddr) == len(mac) {
		return [6]byte(entry.HardwareAddr), true, nil
	}
	if err != nil {
		return mac, false, fmt.Errorf("asking for neighbour %s: %w", n.addr, err)
	}
	return mac, false, nil
}

// solicit starts ARP or neighbour discovery for n.
func (h *Host) solicit(n neighbour) error {
	_, err := h.neighbourRequest(unix.RTM_NEWNEIGH, unix.NLM_F_CREATE|unix.NLM_F_ACK, n, unix.NTF_USE)
	if !errors.Is(err, unix.EPERM) {
		return err
	}
	// Without CAP_NET_ADMIN, an empty datagram to the discard port has the same effect.
	fd, err := h.udpSocket(int(n.family()))
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, n.index); err != nil {
		return err
	}
	const discard = 9
	if n.addr.Is4() {
		return unix.Sendto(fd, nil, unix.MSG_DONTWAIT, &unix.SockaddrInet4{Port: discard, Addr: n.addr.As4()})
	}
	return unix.Sendto(fd, nil, unix.MSG_DONTWAIT, &unix.SockaddrInet6{Port: discard, Addr: n.addr.As16()})
}

func (h *Host) udpSocket(family int) (fd int, err error) {
	err = h.Do(func() error {
		fd, err = unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		return err
	})
	return fd, err
}

// Join makes the kernel join a multicast group on an interface, so that it
// answers IGMP or MLD and the NIC lets the group's frames in, until leave is
// called. It needs no privilege.
func (h *Host) Join(index int, group netip.Addr) (leave func(), err error) {
	if h.fixed != nil {
		return func() {}, nil
	}
	// A socket has few memberships (igmp_max_memberships is 20), so each gets its own.
	fd, err := h.udpSocket(int(neighbour{addr: group}.family()))
	if err != nil {
		return nil, fmt.Errorf("joining %s: %w", group, err)
	}
	if group.Is4() {
		err = unix.SetsockoptIPMreqn(fd, unix.IPPROTO_IP, unix.IP_ADD_MEMBERSHIP, &unix.IPMreqn{Multiaddr: group.As4(), Ifindex: int32(index)})
	} else {
		err = unix.SetsockoptIPv6Mreq(fd, unix.IPPROTO_IPV6, unix.IPV6_JOIN_GROUP, &unix.IPv6Mreq{Multiaddr: group.As16(), Interface: uint32(index)})
	}
	leave = func() { _ = unix.Close(fd) }
	if err != nil {
		leave()
		return nil, fmt.Errorf("joining %s: %w", group, err)
	}
	return leave, nil
}

// multicastMAC maps a group to its Ethernet address (RFC 1112, RFC 2464).
func multicastMAC(group netip.Addr) [6]byte {
	b := group.As16()
	if group.Is4() {
		return [6]byte{0x01, 0x00, 0x5e, b[13] & 0x7f, b[14], b[15]}
	}
	return [6]byte{0x33, 0x33, b[12], b[13], b[14], b[15]}
}

// HardwareAddr formats the interface's MAC address; it is empty off Ethernet.
func (i *Interface) HardwareAddr() string {
	if !i.Ethernet {
		return ""
	}
	return net.HardwareAddr(i.MAC[:]).String()
}

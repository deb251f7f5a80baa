package ucm

import (
	"net/netip"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
)

// The ports, as Linux divides them by default.
const (
	firstUnprivileged = 1024
	firstEphemeral    = 32768
	ephemeralPorts    = 61000 - firstEphemeral
)

type portKey struct{ space, port uint16 }

// address splits a client's address into one that can be compared with a
// packet's, and the interface that a link-local one names.
func address(s abi.UCMSockaddr) (a netip.AddrPort, index int, err error) {
	a = s.AddrPort()
	if s.Family == unix.AF_IB {
		return a, 0, abi.Errorf(unix.EAFNOSUPPORT, "roced has no AF_IB addresses; give the IPv4 or IPv6 address")
	}
	if !a.IsValid() {
		return a, 0, abi.Errorf(unix.EINVAL, "address family %d is neither IPv4 nor IPv6", s.Family)
	}
	if needsZone(a.Addr()) {
		index = int(s.Scope)
	}
	return netip.AddrPortFrom(a.Addr().WithZone("").Unmap(), a.Port()), index, nil
}

func needsZone(ip netip.Addr) bool {
	return ip.Is6() && (ip.IsLinkLocalUnicast() || ip.IsLinkLocalMulticast())
}

// sockaddr is the inverse of address.
func sockaddr(a netip.AddrPort, index int) abi.UCMSockaddr {
	if needsZone(a.Addr()) {
		a = netip.AddrPortFrom(a.Addr().WithZone(strconv.Itoa(index)), a.Port())
	}
	return abi.NewUCMSockaddr(a)
}

func wildcard(family netip.Addr) netip.AddrPort {
	if family.Is4() {
		return netip.AddrPortFrom(netip.IPv4Unspecified(), 0)
	}
	return netip.AddrPortFrom(netip.IPv6Unspecified(), 0)
}

func (ch *Channel) bindIP(cmd *abi.UCMBindCmd) (any, error) {
	id, err := ch.findFor("rdma_bind_addr", cmd.ID)
	if err != nil {
		return nil, err
	}
	local, index, err := address(cmd.Addr)
	if err != nil {
		return nil, err
	}
	return nil, id.bind(local, index)
}

func (id *id) bind(local netip.AddrPort, index int) error {
	if id.state != idle {
		return id.wrongState("bind")
	}
	var link *Link
	var own Address
	if ip := local.Addr(); !ip.IsUnspecified() && !ip.IsLoopback() {
		link, own = id.s.findAddress(ip, index)
		switch {
		case needsZone(ip) && index == 0:
			return abi.Errorf(unix.EINVAL, "the link-local address %v needs its interface, as in %[1]v%%eth0", ip)
		case link == nil && !id.s.config.HasAddress(ip):
			return abi.Errorf(unix.EADDRNOTAVAIL, "%v is not an address of this host", ip)
		case link == nil:
			return abi.Errorf(unix.ENODEV, "no interface of roced has the address %v; see rocectl link", ip)
		}
	}
	port, err := id.choosePort(local)
	if err != nil {
		return err
	}
	key := portKey{id.space, port}
	if id.s.ports[key] == nil {
		id.s.ports[key] = idSet{}
	}
	id.s.ports[key][id] = struct{}{}
	id.state, id.holdsPort, id.local = bound, true, netip.AddrPortFrom(local.Addr(), port)
	id.link, id.index, id.service.Local = link, own.Index, own.IP
	return nil
}

type idSet = map[*id]struct{}

func (id *id) choosePort(local netip.AddrPort) (uint16, error) {
	port := local.Port()
	if port == 0 {
		start := id.s.rand.IntN(ephemeralPorts)
		for i := range ephemeralPorts {
			port := uint16(firstEphemeral + (start+i)%ephemeralPorts)
			if id.s.ports[portKey{id.space, port}] == nil {
				return port, nil
			}
		}
		return 0, abi.Errorf(unix.EADDRNOTAVAIL, "all %d ephemeral ports are in use; close connections, or bind a port", ephemeralPorts)
	}
	if port < firstUnprivileged && !id.client.owner.Privileged {
		return 0, abi.Errorf(unix.EACCES, "port %d needs CAP_NET_BIND_SERVICE; use one from %d up", port, firstUnprivileged)
	}
	return port, id.checkPort(local, id.reuseAddr)
}

// checkPort fails if the ID cannot have local beside the port's other holders.
// Those that all allow reuse may share it, until one listens.
func (id *id) checkPort(local netip.AddrPort, reuse bool) error {
	for other := range id.s.ports[portKey{id.space, local.Port()}] {
		if other == id || reuse && other.reuseAddr && other.state != listening {
			continue
		}
		if covers(local.Addr(), id.afOnly, other.local.Addr()) || other.covers(local.Addr()) {
			errno := unix.EADDRINUSE
			if local.Addr().IsUnspecified() || other.local.Addr().IsUnspecified() {
				errno = unix.EADDRNOTAVAIL
			}
			return abi.Errorf(errno, "%s port %d is in use on %v; see rocectl cm", spaceNames[id.space], local.Port(), other.local.Addr())
		}
	}
	return nil
}

// covers reports whether a binding takes in ip. The IPv6 wildcard takes IPv4 too, unless afOnly.
func covers(binding netip.Addr, afOnly bool, ip netip.Addr) bool {
	if binding.IsUnspecified() {
		return binding.Is4() == ip.Is4() || binding.Is6() && !afOnly
	}
	return binding == ip
}

func (id *id) covers(ip netip.Addr) bool { return covers(id.local.Addr(), id.afOnly, ip) }

func (id *id) releasePort() {
	if !id.holdsPort {
		return
	}
	id.holdsPort = false
	key := portKey{id.space, id.local.Port()}
	delete(id.s.ports[key], id)
	if len(id.s.ports[key]) == 0 {
		delete(id.s.ports, key)
	}
}

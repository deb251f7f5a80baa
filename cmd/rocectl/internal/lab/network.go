package lab

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	netdev = "eth0"
	// DefaultMTU has room for RoCE's largest packets, which carry 4096 bytes.
	DefaultMTU = 4200
	// MinMTU is the least that IPv6 allows, and MaxMTU the most that a veth does.
	MinMTU, MaxMTU = 1280, 65535
	// firstPort is the index of the switch's first port. The kernel acts on a veth's carrier at once only
	// if its two ends have different indexes, and may otherwise take a second.
	firstPort      = 1000
	carrierTimeout = 10 * time.Second
)

// wire makes the switch, a bridge in the keeper's own network namespace, and plugs each host into it.
func (k *keeper) wire() error {
	// The bridge must neither speak nor judge the packets that it forwards.
	setSysctl("ipv6/conf/default/disable_ipv6", "1")
	setSysctl("bridge/bridge-nf-call-iptables", "0")
	setSysctl("bridge/bridge-nf-call-ip6tables", "0")
	bridge := &netlink.Bridge{LinkAttrs: netlink.NewLinkAttrs(), MulticastSnooping: new(false)}
	bridge.Name, bridge.Flags = "switch", net.FlagUp
	if err := netlink.LinkAdd(bridge); err != nil {
		return fmt.Errorf("make the switch, for which the kernel needs its bridge module: %w", err)
	}
	for i, s := range k.hosts {
		port := netlink.NewVeth(netlink.NewLinkAttrs())
		port.Name, port.Index, port.MasterIndex, port.Flags = s.Name, firstPort+i, bridge.Index, net.FlagUp
		port.PeerName, port.PeerHardwareAddr, port.MTU = netdev, s.mac(), k.MTU
		_ = s.do(func() error {
			port.PeerNamespace = netlink.NsPid(unix.Gettid())
			return nil
		})
		if err := netlink.LinkAdd(port); err != nil {
			return fmt.Errorf("plug in %s, for which the kernel needs its veth module: %w", s.Name, err)
		}
		if err := s.do(func() error { return k.configure(s.Host) }); err != nil {
			return fmt.Errorf("set up %s of %s: %w", netdev, s.Name, err)
		}
	}
	for _, s := range k.hosts {
		if err := errors.Join(awaitCarrier(s.Name), s.do(func() error { return awaitCarrier(netdev) })); err != nil {
			return err
		}
	}
	return nil
}

// setSysctl makes a setting that the lab can do without: the kernel may lack it, and a container may forbid it.
func setSysctl(name, value string) { _ = os.WriteFile("/proc/sys/net/"+name, []byte(value), 0) }

// configure runs in the host's namespace.
func (k *keeper) configure(h Host) error {
	nl, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer nl.Close()
	link, err := nl.LinkByName(netdev)
	if err != nil {
		return err
	}
	// The user may ping.
	setSysctl("ipv4/ping_group_range", fmt.Sprint(os.Getegid(), os.Getegid()))
	// The link-local address comes before the kernel's own, which would be unusable for a second.
	for _, prefix := range []netip.Prefix{netip.PrefixFrom(h.Addr, 24), netip.PrefixFrom(h.linkLocal(), 64), netip.PrefixFrom(h.addr6(), 64)} {
		err := nl.AddrAdd(link, &netlink.Addr{IPNet: ipNet(prefix), Flags: unix.IFA_F_NODAD})
		if noIPv6 := errors.Is(err, unix.EACCES) || errors.Is(err, unix.EOPNOTSUPP); err != nil && (prefix.Addr().Is4() || !noIPv6) {
			return fmt.Errorf("add %v: %w", prefix, err)
		}
	}
	index := link.Attrs().Index
	err = errors.Join(
		nl.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}}),
		nl.LinkSetUp(link),
		nl.RouteAdd(&netlink.Route{LinkIndex: index, Scope: netlink.SCOPE_LINK, Dst: ipNet(netip.MustParsePrefix("224.0.0.0/4"))}),
	)
	// All namespaces share a limit, usually 1,024, on neighbours that ARP has found. 33 hosts would pass it.
	for _, peer := range k.hosts {
		if err == nil && peer.Host != h {
			err = nl.NeighAdd(&netlink.Neigh{LinkIndex: index, State: netlink.NUD_PERMANENT, IP: peer.Addr.AsSlice(), HardwareAddr: peer.mac()})
		}
	}
	return err
}

func ipNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}

// awaitCarrier waits until the kernel passes packets through an interface of the calling thread's namespace.
func awaitCarrier(name string) error {
	for start := time.Now(); time.Since(start) < carrierTimeout; time.Sleep(time.Millisecond) {
		link, err := netlink.LinkByName(name)
		if err != nil || link.Attrs().OperState == netlink.OperUp {
			return err
		}
	}
	return fmt.Errorf("%s has no carrier after %v", name, carrierTimeout)
}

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
	// DefaultMTU has room for RoCE's largest packets, which carry 4096 bytes.
	DefaultMTU = 4200
	// MinMTU is the least that IPv6 allows.
	MinMTU = 1280
	// MaxMTU is the most that a veth allows.
	MaxMTU = 65535
	// firstPort is the index of the switch's first port. The kernel acts on a veth's carrier at once only
	// if its two ends have different indexes, and may otherwise take a second.
	firstPort = 1000
	// patience bounds a wait for the kernel.
	patience = 10 * time.Second
)

// switchMAC is the switch's own address. What is sent there goes no further.
var switchMAC = net.HardwareAddr{2, 0, 0, 0, 0xff, 0}

const switchIndex = firstPort - 1

// onSwitch is the port's other end.
func (p port) onSwitch() *netlink.Device {
	return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: p.name(), Index: firstPort + int(p.host)*MaxDevices + int(p.rail)}}
}

// wire makes the switch, a bridge in the keeper's own network namespace, and plugs each host into it.
func (k *keeper) wire() error {
	// The bridge must neither speak nor judge the packets that it forwards.
	setSysctl("ipv6/conf/default/disable_ipv6", "1")
	setSysctl("bridge/bridge-nf-call-iptables", "0")
	setSysctl("bridge/bridge-nf-call-ip6tables", "0")
	bridge := &netlink.Bridge{LinkAttrs: netlink.NewLinkAttrs(), MulticastSnooping: new(false)}
	bridge.Name, bridge.Index, bridge.HardwareAddr, bridge.Flags = "switch", switchIndex, switchMAC, net.FlagUp
	if err := netlink.LinkAdd(bridge); err != nil {
		return fmt.Errorf("make the switch, for which the kernel needs its bridge module: %w", err)
	}
	for _, s := range k.hosts {
		for _, p := range k.ports(s.Host) {
			veth := netlink.NewVeth(netlink.NewLinkAttrs())
			veth.Name, veth.Index, veth.MasterIndex, veth.Flags = p.name(), p.onSwitch().Index, switchIndex, net.FlagUp
			veth.PeerName, veth.PeerHardwareAddr, veth.PeerNamespace, veth.MTU = p.netdev(), p.mac(), netlink.NsPid(s.thread), k.MTU
			if err := netlink.LinkAdd(veth); err != nil {
				return fmt.Errorf("plug in %s, for which the kernel needs its veth module: %w", s.Name, err)
			}
		}
	}
	err := k.onEachHost(k.configure)
	for _, s := range k.hosts {
		for _, p := range k.ports(s.Host) {
			if err == nil {
				err = s.awaitCarrier(p, true)
			}
		}
	}
	return err
}

// setSysctl makes a setting that the lab can do without: the kernel may lack it, and a container may forbid it.
func setSysctl(name, value string) { _ = os.WriteFile("/proc/sys/net/"+name, []byte(value), 0) }

// configure runs on the host's thread.
func (k *keeper) configure(s *site) error {
	nl, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer nl.Close()
	setSysctl("ipv4/ping_group_range", fmt.Sprint(os.Getegid(), os.Getegid())) // the user may ping
	setSysctl("ipv4/conf/all/rp_filter", "0")
	for _, p := range k.ports(s.Host) {
		if err := k.configurePort(nl, s.Host, p); err != nil {
			return fmt.Errorf("set up %s of %s: %w", p.netdev(), s.Name, err)
		}
	}
	return nl.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}})
}

func (k *keeper) configurePort(nl *netlink.Handle, h Host, p port) error {
	link, err := nl.LinkByName(p.netdev())
	if err != nil {
		return err
	}
	setSysctl("ipv4/conf/"+p.netdev()+"/rp_filter", "0")
	// The link-local address comes before the kernel's own, which would be unusable for a second.
	for _, addr := range p.addrs() {
		err = errors.Join(err, unlessNoIPv6(addr, nl.AddrAdd(link, &netlink.Addr{IPNet: ipNet(subnet(addr)), Flags: unix.IFA_F_NODAD})))
	}
	err = errors.Join(err, nl.LinkSetUp(link))
	// The rails are routed to each other, as in a real fabric, since programs pair any two devices. A subnet's own rail comes first.
	index, routes := link.Attrs().Index, []netip.Prefix{netip.MustParsePrefix("224.0.0.0/4")}
	for _, other := range k.ports(h) {
		if other != p {
			routes = append(routes, subnet(other.addr4()).Masked(), subnet(other.addr6()).Masked())
		}
	}
	for _, to := range routes {
		const lowPriority = 2000
		route := &netlink.Route{LinkIndex: index, Scope: netlink.SCOPE_LINK, Dst: ipNet(to), Priority: lowPriority + int(p.rail)}
		err = errors.Join(err, unlessNoIPv6(to.Addr(), nl.RouteAdd(route)))
	}
	// All namespaces share a limit, usually 1,024, on neighbours that ARP has found. 33 hosts would pass it.
	for _, peer := range k.hosts {
		for _, to := range k.ports(peer.Host) {
			if err == nil && peer.Host != h {
				err = nl.NeighSet(neighbour(index, to.addr4(), to.mac()))
			}
		}
	}
	return err
}

func neighbour(index int, addr netip.Addr, mac net.HardwareAddr) *netlink.Neigh {
	return &netlink.Neigh{LinkIndex: index, State: netlink.NUD_PERMANENT, IP: addr.AsSlice(), HardwareAddr: mac}
}

// unlessNoIPv6 passes over the error that an IPv6 address meets where the machine has turned that off.
func unlessNoIPv6(addr netip.Addr, err error) error {
	if addr.Is6() && (errors.Is(err, unix.EACCES) || errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EAFNOSUPPORT)) {
		return nil
	}
	return err
}

func subnet(addr netip.Addr) netip.Prefix {
	if addr.Is4() {
		return netip.PrefixFrom(addr, 24)
	}
	return netip.PrefixFrom(addr, 64)
}

func ipNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}

// awaitCarrier waits until the kernel passes packets through both ends of a port, or through neither.
func (s *site) awaitCarrier(p port, up bool) error {
	await := func(name string) error {
		for start := time.Now(); time.Since(start) < patience; time.Sleep(time.Millisecond) {
			link, err := netlink.LinkByName(name)
			if err != nil || (link.Attrs().OperState == netlink.OperUp) == up {
				return err
			}
		}
		return fmt.Errorf("the carrier of %s has not changed after %v", p.name(), patience)
	}
	return errors.Join(await(p.name()), s.do(func() error { return await(p.netdev()) }))
}

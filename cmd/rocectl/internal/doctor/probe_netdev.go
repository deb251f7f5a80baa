package doctor

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/roced/roced/bpf"
	"github.com/roced/roced/internal/linkmode"
	"github.com/roced/roced/internal/settings"
)

func ethernetInterfaces() (names []string) {
	links, _ := netlink.LinkList()
	for _, link := range links {
		if link.Attrs().EncapType == "ether" {
			names = append(names, link.Attrs().Name)
		}
	}
	return names
}

func probeNetdev(target settings.Link) netdev {
	d := netdev{Link: target}
	link, err := netlink.LinkByName(target.Interface)
	if err != nil {
		d.err = fmt.Errorf("there is no such interface (%w)", err)
		return d
	}
	attrs := link.Attrs()
	addresses, _ := netlink.AddrList(link, netlink.FAMILY_ALL)
	var all []netip.Addr
	for _, a := range addresses {
		addr, _ := netip.AddrFromSlice(a.IP)
		all = append(all, addr.Unmap())
		if !a.IP.IsLinkLocalUnicast() {
			d.addresses = append(d.addresses, a.IP.String())
		}
	}
	d.Facts, d.err = linkmode.Probe(attrs.Name, all)
	d.up, d.queues, d.arpRival = attrs.Flags&net.FlagRunning != 0, cmp.Or(d.RXQueues, attrs.NumRxQueues, 1), arpRival(attrs.Index, all)
	if program := bpf.Occupant(attrs.Index); program != nil {
		d.xdpProgram = fmt.Sprint("id ", program.ID)
		if program.Name != "" {
			d.xdpProgram = program.Name + ", " + d.xdpProgram
		}
	}
	d.rdmaDevices = rdmaDevices(attrs.Name)
	return d
}

// arpRival names another interface that is in a subnet of these addresses, and that Linux lets answer ARP for them.
func arpRival(index int, addrs []netip.Addr) string {
	others, _ := netlink.AddrList(nil, netlink.FAMILY_V4)
	for _, other := range others {
		if other.LinkIndex == index || !slices.ContainsFunc(addrs, func(a netip.Addr) bool { return other.Contains(a.AsSlice()) }) {
			continue
		}
		link, err := netlink.LinkByIndex(other.LinkIndex)
		if err == nil && link.Attrs().RawFlags&(unix.IFF_RUNNING|unix.IFF_NOARP|unix.IFF_LOOPBACK) == unix.IFF_RUNNING && !restrictsARP(link.Attrs().Name) {
			return link.Attrs().Name
		}
	}
	return ""
}

func restrictsARP(name string) bool {
	return slices.ContainsFunc([]string{"all/arp_ignore", "all/arp_filter", name + "/arp_ignore", name + "/arp_filter"}, func(file string) bool {
		value, _ := os.ReadFile("/proc/sys/net/ipv4/conf/" + file)
		return string(value) != "0\n"
	})
}

// rdmaDevices lists the kernel's RDMA devices whose first GID belongs to the interface.
func rdmaDevices(name string) (devices []string) {
	const class = "/sys/class/infiniband/"
	paths, _ := filepath.Glob(class + "*/ports/*/gid_attrs/ndevs/0")
	for _, path := range paths {
		if owner, _ := os.ReadFile(path); strings.TrimSpace(string(owner)) == name {
			device, _, _ := strings.Cut(strings.TrimPrefix(path, class), "/")
			devices = append(devices, device)
		}
	}
	return slices.Compact(devices)
}

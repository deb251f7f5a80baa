package doctor

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/ethtool"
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

func probeNetdev(target Target) netdev {
	d := netdev{Target: target}
	link, err := netlink.LinkByName(target.Netdev)
	if err != nil {
		d.err = fmt.Errorf("there is no such interface (%w)", err)
		return d
	}
	attrs := link.Attrs()
	d.ethernet, d.up, d.mtu = attrs.EncapType == "ether", attrs.Flags&net.FlagRunning != 0, attrs.MTU
	driver := ethtool.Interface{Name: attrs.Name}
	d.driver, d.queues = cmp.Or(driver.Driver(), link.Type()), cmp.Or(driver.RXQueues(), attrs.NumRxQueues, 1)
	addresses, _ := netlink.AddrList(link, netlink.FAMILY_ALL)
	for _, a := range addresses {
		if !a.IP.IsLinkLocalUnicast() {
			d.addresses = append(d.addresses, a.IP.String())
		}
	}
	d.xdpFeatures, d.xdpKnown = xdpFeatures(attrs.Index)
	if attrs.Xdp != nil && attrs.Xdp.Attached {
		d.xdpProgram = describeProgram(ebpf.ProgramID(attrs.Xdp.ProgId))
	}
	d.rdmaDevices = rdmaDevices(attrs.Name)
	return d
}

// xdpFeatures asks the "netdev" family of generic netlink, which Linux has from 6.3.
func xdpFeatures(index int) (features uint64, known bool) {
	const commandDevGet, attrIndex, attrFeatures = 1, 1, 3
	name := nl.NewRtAttr(unix.CTRL_ATTR_FAMILY_NAME, nl.ZeroTerminated("netdev"))
	family := askGeneric(unix.GENL_ID_CTRL, unix.CTRL_CMD_GETFAMILY, name, unix.CTRL_ATTR_FAMILY_ID)
	if len(family) != 2 {
		return 0, false
	}
	value := askGeneric(binary.NativeEndian.Uint16(family), commandDevGet, nl.NewRtAttr(attrIndex, nl.Uint32Attr(uint32(index))), attrFeatures)
	if len(value) != 8 {
		return 0, false
	}
	return binary.NativeEndian.Uint64(value), true
}

// askGeneric returns one attribute of the reply to a generic netlink command, or
// nil. It writes the header itself: nl.Genlmsg leaves junk in the reserved
// bytes, which newer families refuse.
func askGeneric(family uint16, command byte, argument *nl.RtAttr, want uint16) []byte {
	const version = 1
	request := nl.NewNetlinkRequest(int(family), 0)
	request.AddRawData(append([]byte{command, version, 0, 0}, argument.Serialize()...))
	replies, err := request.Execute(unix.NETLINK_GENERIC, 0)
	if err != nil || len(replies) == 0 {
		return nil
	}
	attrs, _ := nl.ParseRouteAttrAsMap(replies[0][nl.SizeofGenlmsg:])
	return attrs[want].Value
}

func describeProgram(id ebpf.ProgramID) string {
	if program, err := ebpf.NewProgramFromID(id); err == nil { // only root may ask
		defer program.Close()
		if info, err := program.Info(); err == nil && info.Name != "" {
			return fmt.Sprintf("%s, id %d", info.Name, id)
		}
	}
	return fmt.Sprint("id ", id)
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

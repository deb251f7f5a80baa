package linkmode

import (
	"cmp"
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/ethtool"
	"github.com/roced/roced/internal/wire"
)

// Facts are what an interface reports. A number that its driver does not tell is 0.
type Facts struct {
	Kind     string // the netlink link type: "device" for a NIC, "veth", "bond", ...
	Driver   string
	Ethernet bool
	MTU      int

	RXQueues, TXQueues int
	RXRing             int      // descriptors of each RX queue
	Merging            []string // the offloads in use by which the NIC joins TCP segments
	CutsInSoftware     bool     // it leaves UDP segmentation to the kernel

	XDPKnown          bool // the kernel tells what the driver supports, as it does from Linux 6.3
	XDP               XDPFeatures
	ZeroCopyFragments bool // zero-copy takes frames of several buffers

	IPsec bool // see Protected
}

// XDPFeatures are bits of enum netdev_xdp_act in linux/netdev.h.
type XDPFeatures uint64

// The features that matter to roced.
const (
	XDPBasic     XDPFeatures = 1 << 0
	XDPRedirect  XDPFeatures = 1 << 1
	XDPZeroCopy  XDPFeatures = 1 << 3
	XDPFragments XDPFeatures = 1 << 5
)

// Has reports whether the driver is known to have all the features.
func (f Facts) Has(features XDPFeatures) bool { return f.XDP&features == features }

func (f Facts) mayHave(features XDPFeatures) bool { return !f.XDPKnown || f.Has(features) }

// Probe asks about an interface of the calling thread's network namespace, which has these addresses. It changes nothing.
func Probe(name string, addrs []netip.Addr) (Facts, error) {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return Facts{}, err
	}
	attrs := link.Attrs()
	driver := ethtool.Interface{Name: attrs.Name}
	f := Facts{
		Kind: link.Type(), Driver: cmp.Or(driver.Driver(), link.Type()), Ethernet: attrs.EncapType == "ether", MTU: attrs.MTU,
		RXRing: driver.RXRing(), Merging: driver.Merging(), CutsInSoftware: driver.CutsInSoftware(), IPsec: Protected(addrs),
	}
	f.RXQueues, f.TXQueues = driver.Queues()
	f.probeXDP(attrs.Index)
	return f, nil
}

// Protected reports whether an IPsec policy of the calling thread's network namespace could apply to RoCE
// packets from one of the addresses. Whoever may not read the policies may not use XDP either.
func Protected(addrs []netip.Addr) bool {
	policies, _ := netlink.XfrmPolicyList(netlink.FAMILY_ALL)
	return slices.ContainsFunc(policies, func(p netlink.XfrmPolicy) bool { return protects(&p, addrs) })
}

func protects(p *netlink.XfrmPolicy, addrs []netip.Addr) bool {
	// A policy with an interface ID applies only to what is routed into that xfrm interface.
	return p.Dir == netlink.XFRM_DIR_OUT && len(p.Tmpls) > 0 && p.Ifid == 0 &&
		(p.Proto == 0 || p.Proto == unix.IPPROTO_UDP) && (p.DstPort == 0 || p.DstPort == wire.Port) &&
		slices.ContainsFunc(addrs, func(a netip.Addr) bool { return p.Src.Contains(a.AsSlice()) })
}

// probeXDP asks the "netdev" family of generic netlink.
func (f *Facts) probeXDP(index int) {
	const commandDevGet, attrIndex, attrFeatures, attrZeroCopySegments = 1, 1, 3, 4
	name := nl.NewRtAttr(unix.CTRL_ATTR_FAMILY_NAME, nl.ZeroTerminated("netdev"))
	family := askGeneric(unix.GENL_ID_CTRL, unix.CTRL_CMD_GETFAMILY, name)[unix.CTRL_ATTR_FAMILY_ID]
	if len(family) != 2 {
		return
	}
	reply := askGeneric(binary.NativeEndian.Uint16(family), commandDevGet, nl.NewRtAttr(attrIndex, nl.Uint32Attr(uint32(index))))
	if value := reply[attrFeatures]; len(value) == 8 {
		f.XDPKnown, f.XDP = true, XDPFeatures(binary.NativeEndian.Uint64(value))
	}
	if value := reply[attrZeroCopySegments]; len(value) == 4 {
		f.ZeroCopyFragments = binary.NativeEndian.Uint32(value) > 1
	}
}

// askGeneric returns the attributes of the reply to a generic netlink command, or none. It writes
// the header itself: nl.Genlmsg leaves junk in the reserved bytes, which newer families refuse.
func askGeneric(family uint16, command byte, argument *nl.RtAttr) map[uint16][]byte {
	const version = 1
	request := nl.NewNetlinkRequest(int(family), 0)
	request.AddRawData(append([]byte{command, version, 0, 0}, argument.Serialize()...))
	replies, err := request.Execute(unix.NETLINK_GENERIC, 0)
	if err != nil || len(replies) == 0 {
		return nil
	}
	attrs, _ := nl.ParseRouteAttr(replies[0][nl.SizeofGenlmsg:])
	values := map[uint16][]byte{}
	for _, a := range attrs {
		values[a.Attr.Type] = a.Value
	}
	return values
}

package linkmode

import (
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/roced/roced/internal/wire"
)

const (
	native   = XDPBasic | XDPRedirect
	zeroCopy = native | XDPZeroCopy
)

// nic has MTU 1500, as many TX as RX queues, and its own UDP segmentation.
func nic(driver string, xdp XDPFeatures, queues, ring int, changes ...func(*Facts)) Facts {
	f := Facts{Kind: "device", Driver: driver, Ethernet: true, MTU: 1500, RXQueues: queues, TXQueues: queues, RXRing: ring, XDPKnown: true, XDP: xdp}
	for _, change := range changes {
		change(&f)
	}
	return f
}

func stacked(kind string, xdp XDPFeatures, changes ...func(*Facts)) Facts {
	f := nic(kind, xdp, 0, 0, changes...)
	f.Kind = kind
	return f
}

func mtu(n int) func(*Facts)           { return func(f *Facts) { f.MTU = n } }
func txQueues(n int) func(*Facts)      { return func(f *Facts) { f.TXQueues = n } }
func merging(name string) func(*Facts) { return func(f *Facts) { f.Merging = []string{name} } }
func noSegmentation(f *Facts)          { f.CutsInSoftware = true }
func zeroCopyFragments(f *Facts)       { f.ZeroCopyFragments = true }
func oldKernel(f *Facts)               { f.XDPKnown, f.XDP = false, 0 }
func underIPsec(f *Facts)              { f.IPsec = true }
func notEthernet(f *Facts)             { f.Ethernet = false }

// describe writes the plans as "native+zc+multi > off+trains: reason". It leaves out those that only
// repeat the one before for a kernel without multi-buffer.
func describe(c Choice) string {
	var plans []string
	for i, p := range c.Plans {
		if i > 0 && c.Plans[i-1].Mode == p.Mode && !c.Plans[i-1].ZeroCopy {
			continue
		}
		text := string(p.Mode)
		if p.ZeroCopy {
			text += "+zc"
		}
		if p.ZeroCopy && p.MultiBuffer {
			text += "+multi"
		}
		if p.Trains {
			text += "+trains"
		}
		plans = append(plans, text)
	}
	return strings.Join(plans, " > ") + ": " + c.Reason
}

// The XDP features and offloads are those that the drivers of Linux 6.12 report. Counts of queues and descriptors are examples.
func TestAutoOnCommonLinks(t *testing.T) {
	const (
		inZeroCopy = "native+zc > native > off > generic: "
		inCopyMode = "native > off > generic: "
		bySockets  = "off > generic: "
		inTrains   = "off+trains > generic: "
	)
	for name, c := range map[string]struct {
		facts      Facts
		want, says string
	}{
		"veth":                 {stacked("veth", 0), "generic+trains > native > generic > off+trains: ", ""},
		"veth under IPsec":     {stacked("veth", 0, underIPsec), "off+trains: ", "IPsec"},
		"bond of ice ports":    {stacked("bond", native|XDPFragments), bySockets, "a bond's ports"},
		"bond on Linux 6.1":    {stacked("bond", 0, oldKernel), bySockets, "a bond's ports"},
		"bridge":               {stacked("bridge", 0), bySockets, "no native XDP"},
		"VLAN":                 {stacked("vlan", 0), bySockets, "no native XDP"},
		"macvlan":              {stacked("macvlan", 0), bySockets, "no native XDP"},
		"WireGuard":            {stacked("wireguard", 0, notEthernet), "off: ", "not Ethernet"},
		"igb":                  {nic("igb", native, 4, 256), inCopyMode, ""},
		"igb on Linux 7.3":     {nic("igb", zeroCopy, 4, 256), inZeroCopy, ""},
		"igb with MTU 4200":    {nic("igb", zeroCopy, 4, 256, mtu(4200)), bySockets, "jumbo"},
		"igc":                  {nic("igc", zeroCopy, 4, 256, noSegmentation), "native+zc > native > off+trains > generic: ", ""},
		"ixgbe":                {nic("ixgbe", zeroCopy, 16, 512), inZeroCopy, ""},
		"ixgbe with LRO":       {nic("ixgbe", zeroCopy, 16, 512, merging("rx-lro")), bySockets, "rx-lro"},
		"ixgbe on Linux 6.1":   {nic("ixgbe", 0, 16, 512, oldKernel), inZeroCopy, ""},
		"ixgbevf":              {nic("ixgbevf", XDPBasic, 2, 512, noSegmentation), inTrains, "no native XDP"},
		"i40e with MTU 9000":   {nic("i40e", zeroCopy|XDPFragments, 16, 512, zeroCopyFragments, mtu(9000)), "native+zc+multi > native > off > generic: ", ""},
		"ice":                  {nic("ice", zeroCopy|XDPFragments, 32, 2048, zeroCopyFragments), "native+zc+multi > native > off > generic: ", ""},
		"ice with 96 queues":   {nic("ice", zeroCopy|XDPFragments, 96, 2048, zeroCopyFragments), inCopyMode, ""},
		"ice with few TX":      {nic("ice", zeroCopy|XDPFragments, 16, 2048, zeroCopyFragments, txQueues(8)), inCopyMode, ""},
		"iavf":                 {nic("iavf", 0, 4, 512), bySockets, "no native XDP"},
		"e1000e":               {nic("e1000e", 0, 0, 256, noSegmentation), inTrains, "no native XDP"},
		"tg3":                  {nic("tg3", 0, 4, 200, txQueues(1), noSegmentation), inTrains, "no native XDP"},
		"r8169":                {nic("r8169", 0, 0, 256, noSegmentation), inTrains, "no native XDP"},
		"bnxt_en":              {nic("bnxt_en", native|XDPFragments, 8, 511, merging("rx-gro-hw")), bySockets, "rx-gro-hw"},
		"bnxt_en, no HW GRO":   {nic("bnxt_en", native|XDPFragments, 8, 511, mtu(9000)), inCopyMode, ""},
		"mlx4_en":              {nic("mlx4_en", native, 8, 1024, txQueues(32), noSegmentation), "native > off+trains > generic: ", ""},
		"mlx5 without RoCE":    {nic("mlx5_core", zeroCopy|XDPFragments, 32, 1024), inZeroCopy, ""},
		"mlx5 with MTU 9000":   {nic("mlx5_core", zeroCopy|XDPFragments, 32, 1024, mtu(9000)), inCopyMode, ""},
		"KVM":                  {nic("virtio_net", native|XDPFragments, 4, 256, merging("rx-gro-hw")), bySockets, "rx-gro-hw"},
		"KVM without offloads": {nic("virtio_net", native|XDPFragments, 4, 256, mtu(9000)), inCopyMode, ""},
		"KVM, mrg_rxbuf=off":   {nic("virtio_net", native, 1, 256), bySockets, "mergeable"},
		"VMware":               {nic("vmxnet3", native, 4, 1024, merging("rx-lro"), noSegmentation), inTrains, "rx-lro"},
		"Azure":                {nic("hv_netvsc", native, 4, 9362, merging("rx-lro"), noSegmentation), inTrains, "virtual function"},
		"Azure without LRO":    {nic("hv_netvsc", native, 4, 9362, noSegmentation), inTrains, "virtual function"},
		"AWS":                  {nic("ena", 0, 8, 1024, mtu(9001), noSegmentation), inTrains, "no native XDP"}, // all queues in use
		"AWS, half the queues": {nic("ena", native, 4, 1024, mtu(9001), noSegmentation), inTrains, "jumbo"},
		"AWS, and MTU 1500":    {nic("ena", native, 4, 1024, noSegmentation), "native > off+trains > generic: ", ""},
		// With over half its queues in use it refuses the program, which leads to the sockets.
		"GCP, GQI queues":   {nic("gve", zeroCopy, 8, 1024, mtu(1460), noSegmentation), "native+zc > native > off+trains > generic: ", ""},
		"GCP with MTU 8896": {nic("gve", zeroCopy, 8, 1024, mtu(8896), noSegmentation), inTrains, "jumbo"},
		"GCP, DQO queues":   {nic("gve", 0, 8, 1024, mtu(1460), noSegmentation), inTrains, "no native XDP"},
	} {
		choice, err := Choose(c.facts, Settings{})
		got := describe(choice)
		if err != nil || !strings.HasPrefix(got, c.want) || !strings.Contains(choice.Reason, c.says) || (c.says == "") != (choice.Reason == "") {
			t.Errorf("%s: got %q, %v; want %q", name, got, err, c.want+c.says)
		}
	}
}

func TestSettings(t *testing.T) {
	igb := nic("igb", zeroCopy, 4, 256)
	for _, c := range []struct {
		facts    Facts
		settings Settings
		want     string
	}{
		{igb, Settings{ZeroCopy: "off"}, "native > off > generic: "},
		{igb, Settings{ZeroCopy: "on"}, "native+zc: "},
		{igb, Settings{Mode: Native, Trains: "on"}, "native+zc+trains > native+trains: "},
		{igb, Settings{Mode: Off}, "off: "},
		{igb, Settings{Mode: Generic, ZeroCopy: "on"}, "zero-copy needs native XDP"},
		{igb, Settings{Mode: "fast"}, `XDP mode "fast"`},
		{nic("ice", zeroCopy, 96, 2048), Settings{ZeroCopy: "on"}, "native+zc: "},
		{nic("vmxnet3", native, 4, 1024, merging("rx-lro")), Settings{Mode: Native}, "native: "},
		{nic("e1000e", 0, 0, 256), Settings{ZeroCopy: "on"}, "driver e1000e has no AF_XDP zero-copy"},
		{stacked("veth", 0), Settings{Trains: "off"}, "native > generic > off: "},
		{stacked("veth", 0), Settings{Mode: Generic}, "generic+trains: "},
		{stacked("bond", native), Settings{Mode: Native}, "native XDP runs on a bond's ports"},
		{stacked("bond", native), Settings{Mode: Generic}, "generic: "},
		{stacked("tun", 0, notEthernet), Settings{Mode: Generic}, "xdp-mode generic needs an Ethernet"},
	} {
		choice, err := Choose(c.facts, c.settings)
		got := describe(choice)
		if err != nil {
			got = err.Error()
		}
		if !strings.HasPrefix(got, c.want) {
			t.Errorf("%s with %+v: got %q, want %q", c.facts.Driver, c.settings, got, c.want)
		}
	}
}

func TestAutoCanAlwaysUseSocketsAndNeverLeaks(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		f := rapid.Make[Facts]().Draw(t, "facts")
		f.Kind = rapid.SampledFrom([]string{"device", "veth", "bond"}).Draw(t, "kind")
		choice, err := Choose(f, Settings{ZeroCopy: rapid.SampledFrom([]string{"auto", "off"}).Draw(t, "zero-copy")})
		sockets := false
		for _, p := range choice.Plans {
			sockets = sockets || p.Mode == Off
			if p.Mode != Off && (f.IPsec || f.MTU > SingleBufferMTU && !p.MultiBuffer || p.Mode == Generic && f.Kind != "veth" && !sockets) {
				t.Errorf("%+v is among %s", p, describe(choice))
			}
		}
		if err != nil || !sockets {
			t.Errorf("got %s, %v", describe(choice), err)
		}
	})
}

func TestWhichPoliciesCoverALink(t *testing.T) {
	prefix := func(s string) *net.IPNet {
		_, n, _ := net.ParseCIDR(s)
		return n
	}
	for name, c := range map[string]struct {
		change func(*netlink.XfrmPolicy)
		want   bool
	}{
		"its subnet":        {func(*netlink.XfrmPolicy) {}, true},
		"any source":        {func(p *netlink.XfrmPolicy) { p.Src = prefix("0.0.0.0/0") }, true},
		"RoCE alone":        {func(p *netlink.XfrmPolicy) { p.Proto, p.DstPort = unix.IPPROTO_UDP, wire.Port }, true},
		"another source":    {func(p *netlink.XfrmPolicy) { p.Src = prefix("198.51.100.0/24") }, false},
		"IPv6":              {func(p *netlink.XfrmPolicy) { p.Src = prefix("::/0") }, false},
		"TCP":               {func(p *netlink.XfrmPolicy) { p.Proto = unix.IPPROTO_TCP }, false},
		"VXLAN":             {func(p *netlink.XfrmPolicy) { p.Proto, p.DstPort = unix.IPPROTO_UDP, 4789 }, false},
		"a bypass":          {func(p *netlink.XfrmPolicy) { p.Tmpls = nil }, false},
		"an xfrm interface": {func(p *netlink.XfrmPolicy) { p.Ifid = 1 }, false},
	} {
		p := &netlink.XfrmPolicy{Dir: netlink.XFRM_DIR_OUT, Src: prefix("192.0.2.0/24"), Tmpls: make([]netlink.XfrmPolicyTmpl, 1)}
		c.change(p)
		if got := protects(p, []netip.Addr{netip.MustParseAddr("192.0.2.1")}); got != c.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

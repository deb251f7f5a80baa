//go:build soak

package nic_test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/tests/testnet"
)

const noOffloads = ",guest_tso4=off,guest_tso6=off,guest_ecn=off,guest_ufo=off,guest_uso4=off,guest_uso6=off"

// bench is one guest with every NIC, each in a host of its own, and a peer outside.
type bench struct {
	sw                                  *testnet.Switch
	peer, igb, e1000e, vmxnet3          *testnet.Host
	virtio, virtioPlain, virtioUnmerged *testnet.Host
}

func TestSoakDrivers(t *testing.T) {
	testnet.Product(t)
	b := &bench{sw: testnet.NewSwitch(t, testnet.Link{MTU: 9000})}
	b.peer = b.sw.AddHost()
	b.peer.Run("ip link set eth0 mtu 1500")
	nics := b.sw.AddNICs(testnet.VM{CPUs: 2, MemoryMiB: 1536},
		"igb", "e1000e", "vmxnet3", "virtio-net-pci", "virtio-net-pci"+noOffloads, "virtio-net-pci,mrg_rxbuf=off")
	b.igb, b.e1000e, b.vmxnet3, b.virtio, b.virtioPlain, b.virtioUnmerged = nics[0], nics[1], nics[2], nics[3], nics[4], nics[5]

	for _, c := range []struct {
		name        string
		nic         *testnet.Host
		mtu         int
		flags, link string
	}{
		{"igb", b.igb, 1500, "", "ACTIVE native zero-copy:"},
		{"igb in copy mode", b.igb, 1500, "--zero-copy off", "ACTIVE native:"},
		{"igb with MTU 2200", b.igb, 2200, "", "ACTIVE native zero-copy:"},
		{"igb with MTU 2200 in copy mode", b.igb, 2200, "--zero-copy off", "ACTIVE native:"},
		{"igb with MTU 9000", b.igb, 9000, "", "ACTIVE off:.*no native XDP for jumbo frames"},
		{"e1000e", b.e1000e, 1500, "", "ACTIVE off trains:.*no native XDP"},
		{"vmxnet3", b.vmxnet3, 1500, "", "ACTIVE off trains:.*rx-lro"},
		{"virtio", b.virtio, 1500, "", "ACTIVE off.*rx-gro-hw"},
		{"virtio without offloads", b.virtioPlain, 1500, "", "ACTIVE native"},
		{"virtio without offloads, with MTU 9000", b.virtioPlain, 9000, "", "ACTIVE native"},
		{"virtio without mergeable buffers", b.virtioUnmerged, 1500, "", "ACTIVE off.*no mergeable buffers"},
	} {
		t.Run(c.name, func(t *testing.T) {
			setMTU(t, c.mtu, c.nic, b.peer)
			nic, peer := serve(t, c.nic, c.flags), serve(t, b.peer)
			pathMTU := map[int]int{1500: 1024, 2200: 2048, 9000: 4096}[c.mtu]
			exercise(nic, nic.Addr4, peer, peer.Addr4, pathMTU)
			exercise(nic, nic.Addr6, peer, peer.Addr6, pathMTU)
			nic.expectLink(c.link)
		})
	}
	t.Run("igb with a VLAN", b.testVLAN)
	t.Run("igb with trains", b.testTrains)
	t.Run("igb leaves zero-copy", b.testLeavingZeroCopy)
	t.Run("offloads are restored", b.testRestoring)
	t.Run("a program that never runs", b.testProgramThatNeverRuns)
	t.Run("bond", b.testBond)
	t.Run("IPsec", b.testIPsec)
}

// setMTU holds until the test ends.
func setMTU(t *testing.T, mtu int, hosts ...*testnet.Host) {
	for _, h := range hosts {
		h.In(t).Run("ip link set eth0 mtu", mtu)
		t.Cleanup(func() { h.In(t).Run("ip link set eth0 mtu 1500") })
	}
}

// This machine's kernel may lack 802.1Q, so the peer is in the guest too.
func (b *bench) testVLAN(t *testing.T) {
	addrs := []netip.Addr{netip.MustParseAddr("198.51.100.1"), netip.MustParseAddr("198.51.100.2")}
	for i, h := range []*testnet.Host{b.igb.In(t), b.virtio.In(t)} {
		h.Run("ip link add link eth0 name eth0.7 up type vlan id 7 egress-qos-map 2:5; ip address add", addrs[i].String()+"/24 dev eth0.7")
		t.Cleanup(func() { h.Run("ip link del eth0.7") })
	}
	for zeroCopy, link := range map[string]string{"auto": "ACTIVE native zero-copy:", "off": "ACTIVE native:"} {
		t.Run("zero-copy "+zeroCopy, func(t *testing.T) {
			// Linux gives DSCP 26 the socket priority 2.
			igb, peer := serve(t, b.igb, "--dscp 26 --zero-copy", zeroCopy), serve(t, b.virtio)
			sw := b.sw.In(t)
			stop := sw.Capture(igb.Port)
			exercise(igb, addrs[0], peer, addrs[1], 1024)
			igb.expectLink(link)
			tags := sw.Run("tcpdump -Z root -ner", stop(), "2>/dev/null | grep -F", addrs[1].String()+".4791: | grep -oE 'vlan [0-9]+, p [0-9]' | sort -u")
			if tags != "vlan 7, p 5\n" {
				t.Errorf("igb's frames have the tags %q", tags)
			}
		})
	}
}

// QEMU's igb makes IP fragments of a datagram that it should segment.
func (b *bench) testTrains(t *testing.T) {
	b.igb.In(t).Run("ethtool -K eth0 tx-udp-segmentation off")
	t.Cleanup(func() { b.igb.In(t).Run("ethtool -K eth0 tx-udp-segmentation on") })
	igb, peer := serve(t, b.igb, "--trains on"), serve(t, b.peer)
	exercise(igb, igb.Addr4, peer, peer.Addr4, 1024)
	igb.expectLink("ACTIVE native zero-copy trains:")
}

// The AF_XDP sockets stay bound, and the driver must go back to its own buffers all the same.
func (b *bench) testLeavingZeroCopy(t *testing.T) {
	igb, peer := serve(t, b.igb), serve(t, b.peer)
	igb.expectLink(`\w+ native zero-copy:`)
	igb.Run("ip xfrm policy add src", igb.Addr4, "dst 203.0.113.1 dir out tmpl proto esp")
	t.Cleanup(func() { igb.Run("ip xfrm policy flush") })
	igb.node.Expect("link fell back")
	exercise(igb, igb.Addr4, peer, peer.Addr4, 1024)
	igb.expectLink("ACTIVE off:.*fell back: an IPsec policy")
}

func (b *bench) testRestoring(t *testing.T) {
	for feature, h := range map[string]*testnet.Host{"large-receive-offload": b.vmxnet3.In(t), "rx-gro-hw": b.virtio.In(t)} {
		before := h.Run("ethtool -k eth0")
		nic := serve(t, h, "--xdp-mode generic")
		if !strings.Contains(before, feature+": on") || !strings.Contains(h.Run("ethtool -k eth0"), feature+": off") {
			t.Errorf("generic XDP did not turn %s off", feature)
		}
		nic.node.Stop()
		if after := h.Run("ethtool -k eth0"); after != before {
			t.Errorf("the features were\n%s\nand now are\n%s", before, after)
		}
	}
}

// Without mergeable buffers, virtio_net takes a native program and does not call it.
func (b *bench) testProgramThatNeverRuns(t *testing.T) {
	nic, peer := serve(t, b.virtioUnmerged, "--xdp-mode native --zero-copy off"), serve(t, b.peer)
	awaitPath(nic.Host, peer.Addr4)
	peer.Start("rocectl perf write_bw", nic.Addr4)
	nic.node.Until("the link to be impaired", func() bool { return nic.link().State == admin.StateImpaired })
	nic.expectLink("IMPAIRED native:.*without passing the XDP program")
}

// The bond's port has native XDP, so the bond offers it too.
func (b *bench) testBond(t *testing.T) {
	h := b.virtioPlain.In(t)
	h.Run(fmt.Sprintf(`modprobe bonding max_bonds=0; ip -batch - <<-END
		address flush dev eth0
		link set eth0 down
		link set eth0 name port0
		link add eth0 type bond mode active-backup
		link set port0 master eth0
		link set eth0 up
		address add %v/24 dev eth0
		END`, h.Addr4))
	if out, status := h.Try("roced --interface eth0 --xdp-mode native"); status != 1 || !strings.Contains(out, "a bond's ports") {
		t.Errorf("native mode on a bond: exit status %d: %s", status, out)
	}
	for mode, link := range map[string]string{"auto": "ACTIVE off.*a bond's ports", "generic": "ACTIVE generic:"} {
		t.Run(mode, func(t *testing.T) {
			bond, peer := serve(t, h, "--xdp-mode", mode), serve(t, b.peer)
			exercise(bond, bond.Addr4, peer, peer.Addr4, 1024)
			bond.expectLink(link)
		})
	}
}

// One end starts under its policy, and the other gets it while it runs with XDP.
func (b *bench) testIPsec(t *testing.T) {
	first, second := testnet.PairIn(b.igb.In(t), testnet.Link{})
	protect := func(h *testnet.Host, peer netip.Addr) {
		for direction, ends := range map[string][2]netip.Addr{"out": {h.Addr4, peer}, "in": {peer, h.Addr4}} {
			h.Run(fmt.Sprintf(`ends='src %v dst %v'
				ip xfrm state add $ends proto esp spi 1000 mode transport enc 'cbc(aes)' 0x%s
				ip xfrm policy add $ends dir %s tmpl $ends proto esp mode transport`, ends[0], ends[1], strings.Repeat("5a", 16), direction))
		}
	}
	protect(first, second.Addr4)
	early, late := serve(t, first), serve(t, second)
	late.expectLink("ACTIVE generic")
	protect(second, first.Addr4)
	late.node.Expect("link fell back.*IPsec")
	// Each kernel drops what arrives in the clear.
	exercise(early, early.Addr4, late, late.Addr4, 1024)
	early.node.Expect("link fell back.*refuses to segment")
	early.expectLink("ACTIVE off:.*uses sockets: an IPsec policy.*refuses to segment")
	late.expectLink("ACTIVE off.*fell back: an IPsec policy")
}

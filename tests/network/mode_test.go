package network_test

import (
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

// expectFallback waits until eth0 is served by sockets, and checks that rocectl link, doctor and the log give the cause.
func expectFallback(t *testing.T, h *testnet.Host, n *testnet.Node, cause string) {
	t.Helper()
	awaitLink(t, n, "eth0", "to fall back", func(l admin.Link) bool { return strings.Contains(l.Reason, "fell back") })
	expectMatch(t, h.Run("rocectl link"), `eth0 +ACTIVE +\d+ +socket +off .*fell back: .*`+cause)
	expectMatch(t, h.Run("rocectl doctor"), `warning +link +eth0 .*`+cause)
	n.Expect(`link fell back.*` + cause)
}

func TestAutoWithoutPrivilege(t *testing.T) {
	t.Parallel()
	for name, wrapper := range map[string]string{"no capability": asUser(64013), "user namespace": "unshare --map-root-user"} {
		t.Run(name, func(t *testing.T) {
			a, b := testnet.Pair(t, testnet.Link{})
			if name == "no capability" {
				a.Run("chown 64013", a.RunDir)
			}
			b.Roced()
			expectFallback(t, a, a.RocedUnder(wrapper), "CAP_BPF")
			dial(open(t, a, "eth0"), open(t, b, "eth0"), b.Addr4).transfer()
		})
	}
}

// The stock pingpong programs ask for a hop limit of 1.
func TestTheRouteGivesTheHopLimit(t *testing.T) {
	eachMode(t, func(t *testing.T, mode string) {
		a, router, b := testnet.Routed(t, testnet.Link{})
		a.Run("echo 21 >/proc/sys/net/ipv4/ip_default_ttl; echo 22 >/proc/sys/net/ipv6/conf/eth0/hop_limit")
		b.Run("ip route add", a.Addr4, "via 198.51.100.254 hoplimit 23; ip route add", a.Addr6, "via 2001:db8:1::254 hoplimit 24")
		router.Run("nft", testnet.Quote(`add table inet t; add chain inet t c { type filter hook prerouting priority 0; }
			add rule inet t c iifname . ip ttl != { eth0 . 21, eth1 . 23 } udp dport 4791 drop
			add rule inet t c iifname . ip6 hoplimit != { eth0 . 22, eth1 . 24 } udp dport 4791 drop`))
		p := serve(t, a, b, mode)
		oneHop := func(attr *verbs.QPAttr) { attr.Address.HopLimit = 1 }
		connect(p.onA, a.Addr4, p.onB, b.Addr4, oneHop).transfer()
		connect(p.onA, a.Addr6, p.onB, b.Addr6, oneHop).transfer()
	})
}

// tg3 has four RX queues and one TX queue.
func TestFewerTXThanRXQueues(t *testing.T) {
	t.Parallel()
	a, b := testnet.Pair(t, testnet.Link{Queues: 4})
	a.Run("ethtool -L eth0 rx 4 tx 1")
	p := serve(t, a, b, "--xdp-mode generic --trains off --workers 4")
	for _, s := range []session{p.connect4(), p.connect4(), p.connect4(), p.connect4()} {
		s.transfer()
	}
}

// twoInterfaces gives b an eth1 in the subnet of its eth0. misdirect has a send to eth1, as ARP may.
func twoInterfaces(t *testing.T) (a, b *testnet.Host, misdirect func(to string)) {
	sw := testnet.NewSwitch(t, testnet.Link{})
	a, b = sw.AddHost(), sw.AddHost()
	testnet.Connect(b, "eth1", sw.Host, "second", testnet.Link{})
	sw.Run("ip link set second master br0")
	b.Run("ip address add 192.0.2.12/24 dev eth1; for knob in /proc/sys/net/ipv4/conf/*/{rp_filter,arp_ignore,arp_filter}; do echo 0 >$knob; done")
	b.Run("ping -c1 -w60 -I eth1", a.Addr4, "; ping -c1 -w60 -I eth0", a.Addr4) // the switch learns both
	misdirect = func(to string) {
		mac := strings.TrimSpace(b.Run("cat /sys/class/net/" + to + "/address"))
		a.Run("ip neigh replace", b.Addr4, "lladdr", mac, "dev eth0 nud permanent")
	}
	misdirect("eth0")
	return a, b, misdirect
}

// transferUntil keeps traffic going, since the sender learns of a new neighbour a moment later.
func (s session) transferUntil(n *testnet.Node, cond func(admin.Link) bool) {
	s.t.Helper()
	awaitLink(s.t, n, "eth0", "to change under traffic", func(l admin.Link) bool { s.transfer(); return cond(l) })
}

func onSockets(l admin.Link) bool { return l.Backend == admin.BackendSocket }

func TestPacketsThatComeByAnotherInterface(t *testing.T) {
	t.Parallel()
	for _, flags := range []string{"--workers 1", "--workers 3 --trains off"} {
		t.Run(flags, func(t *testing.T) {
			t.Parallel()
			a, b, misdirect := twoInterfaces(t)
			p := serve(t, a, b, flags)
			expectMatch(t, b.Run("rocectl doctor"), `warning +subnet +eth0 +eth1 is in the same subnet.*\n.*arp_ignore=1`)
			sessions := []session{p.connect4(), p.connect6(), connect(p.onB, b.Addr4, p.onA, a.Addr4)}
			misdirect("eth1")
			sessions[0].transferUntil(p.nodeB, onSockets)
			expectFallback(t, b, p.nodeB, "arrive on eth1.*arp_ignore=1")
			for _, s := range append(sessions, dial(p.onA, p.onB, b.Addr4)) {
				s.transfer()
			}
			multicast(p.onA, p.onB, b, netip.MustParseAddr("239.1.2.3"))
			if wrong, link := p.nodeA.Counter("icrc_errors"), b.Run("ip link show eth0"); wrong > 0 || strings.Contains(link, "xdp") {
				t.Errorf("%d wrong ICRCs, and the interface is\n%s", wrong, link)
			}
		})
	}
}

func TestALinkThatCannotFallBackIsImpaired(t *testing.T) {
	t.Parallel()
	for flags, says := range map[string]string{"--xdp-mode native": "at auto", "--xdp-mode auto": "UDP port 4791 is taken"} {
		t.Run(flags, func(t *testing.T) {
			t.Parallel()
			a, b, misdirect := twoInterfaces(t)
			b.Do(func() {
				squatter, err := net.ListenPacket("udp4", ":4791")
				testnet.Check(t, err)
				t.Cleanup(func() { _ = squatter.Close() })
			})
			p := serve(t, a, b, flags)
			misdirect("eth1")
			qp, err := p.onA.pd.CreateQP(verbs.QPConfig{Type: verbs.UD})
			testnet.Check(t, err)
			ah, err := p.onA.pd.CreateAH(verbs.Address{Dest: b.Addr4})
			testnet.Check(t, err)
			awaitLink(t, p.nodeB, "eth0", "to be impaired", func(l admin.Link) bool {
				testnet.Check(t, qp.PostSend(verbs.SendWR{Inline: []byte("lost"), To: verbs.Destination{AH: ah, QP: 9}}))
				_, err := qp.SendCQ().Next(bounded(t))
				testnet.Check(t, err)
				return l.State == admin.StateImpaired
			})
			expectFailure(t, b, 1, `failure +link +eth0 .*arrive on eth1.*`+says, "rocectl doctor")
			p.nodeB.Expect("link impaired.*" + says)

			misdirect("eth0")
			p.connect4().transferUntil(p.nodeB, func(l admin.Link) bool { return l.State == admin.StateActive })
		})
	}
}

func TestAnAddressWhosePortIsTaken(t *testing.T) {
	t.Parallel()
	p := newPair(t, "--xdp-mode off")
	added := netip.MustParseAddr("192.0.2.102")
	var squatter net.PacketConn
	p.b.Run("echo 1 >/proc/sys/net/ipv4/ip_nonlocal_bind")
	p.b.Do(func() {
		var err error
		squatter, err = net.ListenPacket("udp4", netip.AddrPortFrom(added, 4791).String())
		testnet.Check(t, err)
	})
	p.b.Run("ip address add", added, "dev eth0")
	expectMatch(t, awaitState(t, p.nodeB, "eth0", admin.StateImpaired).Problem, "UDP port 4791 is taken")
	testnet.Check(t, squatter.Close())
	awaitState(t, p.nodeB, "eth0", admin.StateActive)
	dial(p.onA, p.onB, added).transfer()
}

// misroute gives the classifier on eth0 a socket of another interface. The kernel then drops what it redirects, as it does below a bond.
func misroute(t *testing.T) {
	eth0, err := netlink.LinkByName("eth0")
	testnet.Check(t, err)
	program, err := ebpf.NewProgramFromID(ebpf.ProgramID(eth0.Attrs().Xdp.ProgId))
	testnet.Check(t, err)
	defer program.Close()
	info, err := program.Info()
	testnet.Check(t, err)
	socket, err := unix.Socket(unix.AF_XDP, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
	testnet.Check(t, err)
	t.Cleanup(func() { _ = unix.Close(socket) })
	testnet.Check(t, unix.SetsockoptInt(socket, unix.SOL_XDP, unix.XDP_RX_RING, 64))
	ids, _ := info.MapIDs()
	for _, id := range ids {
		m, err := ebpf.NewMapFromID(id)
		testnet.Check(t, err)
		if m.Type() == ebpf.XSKMap {
			testnet.Check(t, m.Put(uint32(0), uint32(socket)))
		}
		testnet.Check(t, m.Close())
	}
}

func TestFramesThatAreRedirectedAndNeverReceived(t *testing.T) {
	t.Parallel()
	p := newPair(t)
	s := p.connect4()
	s.transfer()
	p.b.Do(func() { misroute(t) })
	s.transfer()
	expectFallback(t, p.b, p.nodeB, "never gives them to AF_XDP")
}

func TestAutoOnAStackedInterface(t *testing.T) {
	t.Parallel()
	a, b := testnet.Pair(t, testnet.Link{})
	a.Run(fmt.Sprintf("ip address flush dev eth0; ip link add link eth0 name mac0 up type macvlan mode bridge; ip address add %v/24 dev mac0", a.Addr4))
	b.Roced()
	first := a.Roced("--interface mac0")
	expectMatch(t, a.Run("rocectl link"), `ACTIVE +1024 +socket .*uses sockets: driver macvlan offers no native XDP`)
	dial(open(t, b, "eth0"), open(t, a, "mac0"), a.Addr4).transfer()
	first.Stop()

	// The kernel's rxe module holds the port like this.
	a.Do(func() {
		squatter, err := net.ListenPacket("udp4", ":4791")
		testnet.Check(t, err)
		t.Cleanup(func() { _ = squatter.Close() })
	})
	a.Roced("--interface mac0")
	expectMatch(t, a.Run("rocectl link"), `ACTIVE +1024 +xdp +generic .*fell back: UDP port 4791 is taken`)
}

func TestZeroCopyThatIsDemandedAndMissing(t *testing.T) {
	t.Parallel()
	a, _ := testnet.Pair(t, testnet.Link{})
	testnet.Product(t)
	expectFailure(t, a, 1, regexp.QuoteMeta("eth0: driver veth has no AF_XDP zero-copy; set zero-copy to auto"), "roced --interface eth0 --zero-copy on")
}

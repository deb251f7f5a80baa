package network_test

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

func TestAddressesComeAndGo(t *testing.T) {
	eachMode(t, func(t *testing.T, mode string) {
		a, b := testnet.Pair(t, testnet.Link{})
		for _, h := range []*testnet.Host{a, b} {
			h.Run("until ip -6 address show dev eth0 scope link | grep -q fe80; do sleep .02; done")
		}
		p := serve(t, a, b, mode)
		first := p.connect4()
		link := awaitState(t, p.nodeA, "eth0", admin.StateActive)
		if !link.GIDs[0].Addr.IsLinkLocalUnicast() || gidIndex(link, p.a.Addr4) != 1 || gidIndex(link, p.a.Addr6) != 2 {
			t.Errorf("GIDs are not in rxe's order: %v", link.GIDs)
		}
		connect(p.onA, link.GIDs[0].Addr, p.onB, p.onB.port().Addrs[0]).transfer()

		for _, c := range []struct {
			prefix string
			peer   netip.Addr
		}{{"192.0.2.101/24", p.b.Addr4}, {"2001:db8::101/64", p.b.Addr6}} {
			addr := netip.MustParsePrefix(c.prefix).Addr()
			p.a.Run("ip address add", c.prefix, "dev eth0")
			for !slices.Contains(p.onA.port().Addrs, addr) {
				p.onA.awaitEvent(verbs.EventAddressChange)
			}
			connect(p.onA, addr, p.onB, c.peer).transfer()
			dial(p.onB, p.onA, addr).transfer()

			watcher := open(t, p.a, "eth0")
			p.a.Run("ip address del", c.prefix, "dev eth0")
			watcher.awaitEvent(verbs.EventAddressChange)
			if addrs := watcher.port().Addrs; slices.Contains(addrs, addr) {
				t.Errorf("%s is still among %v", addr, addrs)
			}
		}
		first.transfer()
	})
}

// The old gateway's neighbour entry stays as it was, so only the route can lead to the new one.
func TestRouteChangesBehindARouter(t *testing.T) {
	eachMode(t, func(t *testing.T, mode string) {
		a, router, b := testnet.Routed(t, testnet.Link{})
		p := serve(t, a, b, mode)
		sessions := []session{p.connect4(), p.connect6(), dial(p.onA, p.onB, b.Addr4), dial(p.onA, p.onB, b.Addr6)}
		for _, s := range sessions {
			s.transfer()
		}
		old := strings.TrimSpace(router.Run("cat /sys/class/net/eth0/address"))
		a.Run("for gw in 192.0.2.254 2001:db8::254 2001:db8::fe; do ip neigh replace $gw lladdr", old, "dev eth0 nud permanent; done")
		router.Run("ip link set eth0 address 02:00:00:00:00:53; ip address add 192.0.2.53/24 dev eth0; ip address add 2001:db8::53/64 dev eth0")
		a.Run("ip route replace default via 192.0.2.53; ip -6 route replace default via 2001:db8::53")
		sessions[0].transfer()
		sessions[1].transfer()

		a.Run("ip route del default")
		p.nodeA.Until("a new path to be refused", func() bool {
			_, err := p.onA.pd.CreateAH(verbs.Address{Dest: b.Addr4})
			return errors.Is(err, syscall.ENETUNREACH)
		})
	})
}

func TestPeerChangesItsMAC(t *testing.T) {
	eachMode(t, func(t *testing.T, mode string) {
		sw := testnet.NewSwitch(t, testnet.Link{})
		p := serve(t, sw.AddHost(), sw.AddHost(), mode)
		sessions := []session{p.connect4(), p.connect6()}
		// XDP on a veth takes a frame whatever its MAC addresses, so the switch must refuse the old one.
		sw.Rule("ether daddr " + p.b.MAC.String() + " drop")
		sw.Rule("ether saddr " + p.b.MAC.String() + " drop")
		p.b.Run("ip link set eth0 address 02:00:00:00:00:77")
		// The entry is only removed: roced must have the kernel find the new address.
		p.a.Run("ip neigh flush dev eth0")
		for _, s := range sessions {
			s.transfer()
		}
	})
}

func TestMTUChanges(t *testing.T) {
	eachMode(t, func(t *testing.T, mode string) {
		p := newPair(t, mode)
		setMTU := func(mtu, active int) {
			t.Helper()
			for _, h := range []*testnet.Host{p.a, p.b} {
				h.Run("ip link set eth0 mtu", mtu)
			}
			for _, n := range []*testnet.Node{p.nodeA, p.nodeB} {
				awaitLink(t, n, "eth0", "to follow the MTU", func(l admin.Link) bool { return l.MTU == mtu && l.ActiveMTU == active })
			}
		}
		before := p.connect4()
		for mtu, active := range map[int]int{2200: 2048, 1400: 1024} {
			setMTU(mtu, active)
			s := dial(p.onA, p.onB, p.b.Addr4)
			s.transfer()
			if s.pathMTU() != active {
				t.Errorf("at MTU %d a new connection has path MTU %d", mtu, s.pathMTU())
			}
			before.transfer()
		}

		setMTU(200, 0)
		p.onA.awaitEvent(verbs.EventPortError)
		expectMatch(t, awaitState(t, p.nodeA, "eth0", admin.StateDown).Reason, "MTU 200 is too small")
		setMTU(1500, 1024)
		p.onA.awaitEvent(verbs.EventPortActive)
		before.transfer()
	})
}

// Jumbo frames can need another XDP program. No connection is ended for that.
func TestMTUOutgrowsTheEngine(t *testing.T) {
	t.Parallel()
	p := newPair(t)
	before := p.connect4()
	p.a.Run("ip link set eth0 mtu 9000")
	p.b.Run("ip link set eth0 mtu 9000")
	link := awaitLink(t, p.nodeA, "eth0", "to see the MTU", func(l admin.Link) bool { return l.MTU == 9000 })
	if link.ActiveMTU != 4096 {
		expectMatch(t, link.Reason, "MTU 9000 takes effect once")
	}
	before.transfer()
	testnet.Check(t, errors.Join(p.onA.node.Close(), p.onB.node.Close()))
	for _, n := range []*testnet.Node{p.nodeA, p.nodeB} {
		awaitLink(t, n, "eth0", "to use jumbo frames", func(l admin.Link) bool { return l.ActiveMTU == 4096 })
	}
	s := dial(open(t, p.a, "eth0"), open(t, p.b, "eth0"), p.b.Addr4)
	s.transfer()
	if s.pathMTU() != 4096 {
		t.Errorf("path MTU %d", s.pathMTU())
	}
}

func TestLinkGoesDownAndComesBack(t *testing.T) {
	eachMode(t, func(t *testing.T, mode string) {
		p := newPair(t, mode)
		s := p.connect4()
		p.a.Run("ip link set eth0 down")
		for _, c := range []*client{p.onA, p.onB} { // b only loses its carrier
			c.awaitEvent(verbs.EventPortError)
			if c.port().Active {
				t.Error("the port is still active")
			}
		}
		p.a.Run("ip link set eth0 up")
		p.onA.awaitEvent(verbs.EventPortActive)
		p.onB.awaitEvent(verbs.EventPortActive)
		s.transfer()
		dial(p.onA, p.onB, p.b.Addr4).transfer()
		if n := p.nodeB.Counter("link_downed"); n != 1 {
			t.Errorf("link_downed is %d", n)
		}
	})
}

// plug joins two hosts by a further cable, on 198.51.100.0/24.
func plug(a, b *testnet.Host, netdev string) (aAddr, bAddr netip.Addr) {
	testnet.Connect(a, netdev, b, netdev, testnet.Link{})
	a.Run("ip address add 198.51.100.1/24 dev", netdev)
	b.Run("ip address add 198.51.100.2/24 dev", netdev)
	return netip.MustParseAddr("198.51.100.1"), netip.MustParseAddr("198.51.100.2")
}

func TestSecondInterfaceAppearsAndIsRemoved(t *testing.T) {
	eachMode(t, func(t *testing.T, mode string) {
		p := newPair(t, mode, "--interface eth0 --interface late0")
		first := p.connect4()
		for range 2 {
			expectMatch(t, awaitState(t, p.nodeA, "late0", admin.StateAbsent).Reason, "no such interface")
			awaitState(t, p.nodeB, "late0", admin.StateAbsent)
			aAddr, bAddr := plug(p.a, p.b, "late0")
			for n, addr := range map[*testnet.Node]netip.Addr{p.nodeA: aAddr, p.nodeB: bAddr} {
				awaitLink(t, n, "late0", "to be served", func(l admin.Link) bool {
					return l.State == admin.StateActive && gidIndex(l, addr) == 1 && l.Name == "rxe_roced1"
				})
			}
			onA, onB := open(t, p.a, "late0"), open(t, p.b, "late0")
			s := dial(onA, onB, bAddr)
			s.transfer()
			if s.from.qp.PD().Device().Info().Interface != "late0" {
				t.Error("the connection did not follow the route")
			}

			p.a.Run("ip link del late0")
			onA.awaitEvent(verbs.EventDeviceFatal)
			onB.awaitEvent(verbs.EventDeviceFatal)
			if err := s.try(); err == nil {
				t.Error("a transfer succeeded on a removed interface")
			}
			first.transfer()
		}
	})
}

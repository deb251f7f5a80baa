package netwatch

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/tests/testnet"
)

func TestMain(m *testing.M) { testnet.Main(m) }

// watch follows h from this process, whose own threads are in another namespace.
func watch(t *testing.T, h *testnet.Host) (host *Host, r *Resolver, source func(netip.Addr) GID) {
	var err error
	h.Do(func() { host, err = Open(slog.Default()) })
	testnet.Check(t, err)
	t.Cleanup(host.Close)
	r = host.NewResolver()
	t.Cleanup(r.Close)
	return host, r, func(addr netip.Addr) GID {
		table, _ := GIDTable{}.Update(host.State().ByName("eth0"), nil)
		return table[table.Find(addr)]
	}
}

func mac(b [6]byte) string { return (&Interface{Ethernet: true, MAC: b}).HardwareAddr() }

func TestResolve(t *testing.T) {
	t.Parallel()
	a, router, b := testnet.Routed(t, testnet.Link{})
	a.Run("ip neigh flush all; ip route add blackhole 203.0.113.0/25; ip route add prohibit 2001:db8:bad::/48")
	host, r, source := watch(t, a)
	gateway := strings.TrimSpace(router.Run("cat /sys/class/net/eth0/address"))
	for _, c := range []struct {
		src      netip.Addr
		dst, mac string
		err      error
	}{
		{a.Addr4, "192.0.2.254", gateway, nil},
		{a.Addr4, b.Addr4.String(), gateway, nil},
		{a.Addr6, b.Addr6.String(), gateway, nil},
		{a.Addr4, "239.129.2.3", "01:00:5e:01:02:03", nil},
		{a.Addr6, "ff0e::1:203", "33:33:00:01:02:03", nil},
		{a.Addr4, "203.0.113.1", "", unix.ENETUNREACH},
		{a.Addr6, "2001:db8:bad::1", "", unix.ENETUNREACH},
		{a.Addr4, "192.0.2.77", "", unix.EHOSTUNREACH},
		{a.Addr4, b.Addr6.String(), "", unix.EINVAL},
	} {
		if c.dst == "203.0.113.1" { // a lookup that names the interface passes over a blackhole
			a.Run("ip route flush default; ip -6 route flush default")
		}
		hop, err := r.Resolve(source(c.src), netip.MustParseAddr(c.dst))
		if !errors.Is(err, c.err) || err == nil && (mac(hop.DstMAC) != c.mac || mac(hop.SrcMAC) != a.MAC.String()) {
			t.Errorf("to %s: got %s, %v; want %s, %v", c.dst, mac(hop.DstMAC), err, c.mac, c.err)
		}
	}
	if speed := host.Driver(host.State().ByName("eth0")).Speed(); fmt.Sprintln(speed) != a.Run("cat /sys/class/net/eth0/speed") {
		t.Errorf("speed %d differs from the kernel's", speed)
	}
}

func TestLinkLocalPeerOnTheSecondOfTwoInterfaces(t *testing.T) {
	t.Parallel()
	a, other, peer := testnet.NewHost(t), testnet.NewHost(t), testnet.NewHost(t)
	testnet.Connect(a, "first", other, "eth0", testnet.Link{})
	testnet.Connect(a, "eth0", peer, "eth0", testnet.Link{})
	a.Run("ip address add fe80::a/64 dev eth0")
	peer.Run("ip address add fe80::b/64 dev eth0")
	_, r, source := watch(t, a)
	hop, err := r.Resolve(source(netip.MustParseAddr("fe80::a")), netip.MustParseAddr("fe80::b"))
	if want := strings.TrimSpace(peer.Run("cat /sys/class/net/eth0/address")); err != nil || mac(hop.DstMAC) != want {
		t.Errorf("got %s, %v; want %s", mac(hop.DstMAC), err, want)
	}
}

// A peer that changes its MAC address in silence is found only because the
// resolver has the kernel confirm neighbours that it never sees traffic for.
func TestNeighbourInUseIsKeptFresh(t *testing.T) {
	t.Parallel()
	a, b := testnet.Pair(t, testnet.Link{})
	a.Run("cd /proc/sys/net/ipv4/neigh/eth0; echo 200 >base_reachable_time_ms; echo 0 >delay_first_probe_time; echo 50 >retrans_time_ms; ip neigh flush all")
	_, r, source := watch(t, a)
	hop, err := r.Resolve(source(a.Addr4), b.Addr4)
	testnet.Check(t, err)

	const moved = "02:00:00:00:00:99"
	b.Run("ip link set eth0 address", moved)
	for timeout := time.After(testnet.Patience); mac(hop.DstMAC) != moved; {
		select {
		case <-r.Stale():
			r.Refresh(func() { hop, err = r.Resolve(source(a.Addr4), b.Addr4) })
			testnet.Check(t, err) // while the neighbour is unknown, the old hop stands
		case <-timeout:
			t.Fatalf("the hop is still %s", mac(hop.DstMAC))
		}
	}

	for range 2 {
		r.Refresh(func() {})
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.pairs) != 0 {
		t.Error("a pair that nobody uses is still cached")
	}
}

func TestJoin(t *testing.T) {
	t.Parallel()
	a, _ := testnet.Pair(t, testnet.Link{})
	host, _, _ := watch(t, a)
	// More groups than one socket may have.
	groups := []netip.Addr{netip.MustParseAddr("ff0e::77")}
	for n := range byte(30) {
		groups = append(groups, netip.AddrFrom4([4]byte{239, 7, 7, n}))
	}
	count := func() int {
		out := a.Run("ip maddress show dev eth0")
		return strings.Count(out, "239.7.7.") + strings.Count(out, "ff0e::77")
	}
	var leaves []func()
	for _, group := range groups {
		leave, err := host.Join(host.State().ByName("eth0").Index, group)
		testnet.Check(t, err)
		leaves = append(leaves, leave)
	}
	if got := count(); got != len(groups) {
		t.Errorf("the kernel joined %d of %d groups", got, len(groups))
	}
	for _, leave := range leaves {
		leave()
	}
	testnet.Eventually(t, "the kernel to leave the groups", func() bool { return count() == 0 })
}

func TestRouteShowsAChangeAtOnce(t *testing.T) {
	t.Parallel()
	a, b := testnet.Pair(t, testnet.Link{})
	host, _, _ := watch(t, a)
	expectMTU := func(want int) {
		t.Helper()
		if route, err := host.Route(netip.Addr{}, b.Addr4, 0); err != nil || route.MTU != want {
			t.Errorf("the route has MTU %d (%v), want %d", route.MTU, err, want)
		}
	}
	expectMTU(0)
	a.Run("ip route add", b.Addr4, "dev eth0 mtu 1300")
	expectMTU(1300)
}

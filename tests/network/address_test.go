package network_test

import (
	"errors"
	"net/netip"
	"syscall"
	"testing"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

// Without IPv6, GID 0 is made up, as on rxe. The stock program says only that RTR failed.
func TestUnusableGID0IsExplained(t *testing.T) {
	t.Parallel()
	a, b := testnet.Pair(t, testnet.Link{})
	b.Run("echo 1 >/proc/sys/net/ipv6/conf/eth0/disable_ipv6")
	p := serve(t, a, b)
	server := b.Start("rocectl run -- ibv_rc_pingpong -g 0")
	b.AwaitTCP(18515)
	a.Start("rocectl run -- ibv_rc_pingpong -g 0", b.Addr4)
	server.Expect("Failed to modify QP to RTR")
	p.nodeB.Expect(`GID 0 \(fe80::.* is not an address of eth0.*1: 192\.0\.2\.2`)
}

func TestUnreachableHostIsNamed(t *testing.T) {
	t.Parallel()
	p := newPair(t)
	_, err := p.onA.pd.CreateAH(verbs.Address{Dest: netip.MustParseAddr("192.0.2.77")})
	if !errors.Is(err, syscall.EHOSTUNREACH) {
		t.Fatalf("got %v", err)
	}
	expectMatch(t, err.Error(), `192\.0\.2\.77 does not answer ARP`)
}

func TestEndsWithDifferentMTUs(t *testing.T) {
	t.Parallel()
	sw := testnet.NewSwitch(t, testnet.Link{MTU: 4200, Cut: true})
	a, b := sw.AddHost(), sw.AddHost()
	p := serve(t, a, b)

	// By hand, with 4096 at one end and 1024 at the other.
	wrong := connect(p.onA, a.Addr4, p.onB, b.Addr4, func(attr *verbs.QPAttr) { attr.PathMTU = 1024 })
	if err := wrong.try(); err == nil {
		t.Error("a transfer succeeded between different path MTUs")
	}
	p.nodeB.Expect(`(?i)1024.*path MTU.*4096|path MTU.*4096.*1024`)

	b.Run("ip link set eth0 mtu 1500")
	awaitLink(t, p.nodeB, "eth0", "to follow the MTU", func(l admin.Link) bool { return l.ActiveMTU == 1024 })
	for _, s := range []session{dial(p.onA, p.onB, b.Addr4), dial(p.onB, p.onA, a.Addr4)} {
		s.transfer()
		if s.pathMTU() != 1024 {
			t.Errorf("the CM settled on %d", s.pathMTU())
		}
	}
}

func TestOwnAddress(t *testing.T) {
	eachMode(t, func(t *testing.T, mode string) {
		h, _ := testnet.Pair(t, testnet.Link{})
		h.Roced(mode)
		one, other := open(t, h, "eth0"), open(t, h, "eth0")
		for _, addr := range []netip.Addr{h.Addr4, h.Addr6} {
			connect(one, addr, other, addr).transfer()
			dial(one, other, addr).transfer()
		}
		server := h.Start("rocectl run -- ibv_rc_pingpong -e -c -n 10 -g 0")
		h.AwaitTCP(18515)
		h.Run("rocectl run -- ibv_rc_pingpong -e -c -n 10 -g 0 localhost")
		server.Wait()
	})
}

// Off Ethernet there is only the socket, and auto must find that out.
func TestLoopbackInterface(t *testing.T) {
	t.Parallel()
	h := testnet.NewHost(t)
	if l := awaitState(t, h.Roced("--interface lo"), "lo", admin.StateActive); l.Backend != admin.BackendSocket {
		t.Errorf("back end %s", l.Backend)
	}
	dial(open(t, h, "lo"), open(t, h, "lo"), netip.MustParseAddr("127.0.0.1")).transfer()
}

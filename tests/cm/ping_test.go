package cm

import (
	"encoding/json"
	"regexp"
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

// pinged is the JSON of rocectl ping.
type pinged struct {
	Link, ICRC, Cause, Remedy string
	Roced                     bool
	Sent, Answered            int
	MinUS                     float64 `json:"min_us"`
	PathMTU                   int     `json:"path_mtu"`
	Warnings                  []string
}

// ping runs rocectl ping, whose exit status must say whether it names a cause.
func ping(t *testing.T, from *testnet.Host, args ...any) (p pinged) {
	t.Helper()
	out, status := from.In(t).Try(append([]any{"rocectl ping --json -c 2 -i 1ms 2>/dev/null"}, args...)...)
	if err := json.Unmarshal([]byte(out), &p); err != nil || (status == 0) != (p.Cause == "") || (p.Cause == "") != (p.Remedy == "") {
		t.Fatalf("exit status %d with %s", status, out)
	}
	return p
}

func (p pinged) wantSound(t *testing.T, roced bool, pathMTU int) {
	t.Helper()
	if p.Cause != "" || p.Answered != 2 || p.MinUS <= 0 || p.ICRC != "good" || p.Roced != roced || p.PathMTU != pathMTU || p.Link != "rxe_roced0" {
		t.Errorf("got %+v, want a sound path of MTU %d", p, pathMTU)
	}
}

func (p pinged) wantCause(t *testing.T, cause string) {
	t.Helper()
	if !strings.Contains(p.Cause, cause) {
		t.Errorf("got %+v, want the cause %q", p, cause)
	}
}

// Where an answer is due, a test waits long for it.
const patiently = "-W 30"

func TestPing(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"native", "generic", "off"} {
		t.Run(mode, func(t *testing.T) {
			a, b := testnet.Pair(t, testnet.Link{MTU: 4200})
			a.Roced("--xdp-mode", mode, "--group nogroup")
			peer := b.Roced("--xdp-mode", mode)
			for _, address := range []any{b.Addr4, b.Addr6, "fe80::ff:fe00:2%eth0", a.Addr4, "localhost"} {
				ping(t, a, patiently, address).wantSound(t, true, 4096)
			}
			if c := peer.Counters(); c["rcvd_bytes"] < 3*4096 || c["sent_bytes"] < 3*4096 || c["cm_no_listener"]+c["cm_malformed"] > 0 {
				t.Errorf("the peer's counters are %v", c)
			}
			out := a.Run(testnet.AsNobody, "rocectl ping -c 1", patiently, b.Addr4)
			if !regexp.MustCompile(`(?s)^probe 1: \d+\.\d+ ms.*answers +1 of 1.*path MTU +4096.*ICRC +good`).MatchString(out) {
				t.Errorf("rocectl ping said:\n%s", out)
			}
		})
	}
}

func TestPingNamesTheCause(t *testing.T) {
	t.Parallel()
	onSwitch := func(name string, test func(t *testing.T, sw *testnet.Switch, a, b *testnet.Host)) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			sw := testnet.NewSwitch(t, testnet.Link{MTU: 2200})
			a, b := sw.AddHost(), sw.AddHost()
			a.Roced()
			test(t, sw, a, b)
		})
	}
	onSwitch("no way to the peer", func(t *testing.T, _ *testnet.Switch, a, b *testnet.Host) {
		ping(t, a, "203.0.113.1").wantCause(t, "no route")
		a.Run("ip link add other up type veth; ip address add 198.51.100.1/24 dev other")
		ping(t, a, "198.51.100.2").wantCause(t, "roced does not serve")
		ping(t, a, b.Addr4.Next()).wantCause(t, "ARP")
	})
	onSwitch("silence", func(t *testing.T, sw *testnet.Switch, a, b *testnet.Host) {
		ping(t, a, "-c 1", b.Addr4).wantCause(t, "nothing listens on UDP port 4791")
		b.Roced()
		sw.Rule("drop")
		ping(t, a, "-c 1", b.Addr6).wantCause(t, "the peer is up")
		sw.Run("nft add rule bridge lab faults ip protocol udp drop")
		ping(t, a, "-W 50ms", b.Addr4).wantCause(t, "neither RoCE nor other UDP")
	})
	onSwitch("rewritten answers", func(t *testing.T, sw *testnet.Switch, a, b *testnet.Host) {
		b.Roced()
		sw.Rule("ip saddr " + b.Addr4.String() + " udp sport set 1234")
		ping(t, a, b.Addr4).wantCause(t, "answers arrive with a wrong ICRC")
	})
	onSwitch("loss", func(t *testing.T, sw *testnet.Switch, a, b *testnet.Host) {
		b.Roced()
		loseOnce(sw, b.Addr4, 0x18)
		if p := ping(t, a, "-c 4", b.Addr4); p.Cause != "" || p.Answered != 3 || len(p.Warnings) != 1 {
			t.Errorf("got %+v, want a warning of one loss", p)
		}
	})
	onSwitch("a port with a smaller MTU", func(t *testing.T, sw *testnet.Switch, a, b *testnet.Host) {
		b.Roced()
		sw.Run("ip link set", b.Port, "mtu 1500")
		ping(t, a, b.Addr4).wantCause(t, "path MTU 2048, which connections would use, do not get through; those of 1024 do")
	})
	onSwitch("a peer with a smaller MTU", func(t *testing.T, _ *testnet.Switch, a, b *testnet.Host) {
		b.Run("ip link set eth0 mtu 1500")
		b.Roced()
		p := ping(t, a, patiently, b.Addr4)
		p.wantSound(t, true, 1024)
		if len(p.Warnings) != 1 || !strings.Contains(p.Warnings[0], "settles on 1024") {
			t.Errorf("the warnings are %q", p.Warnings)
		}
	})
}

// pingKernel checks a sound path to kernel rxe, and one on which long packets are lost.
func pingKernel(t *testing.T, sw *testnet.Switch, from, guest *testnet.Host) {
	ping(t, from, patiently, guest.Addr4).wantSound(t, false, 1024)
	ping(t, from, patiently, guest.Addr6).wantSound(t, false, 1024)
	sw.Run("nft add rule bridge lab faults ip length gt 1000 drop")
	defer sw.Heal()
	ping(t, from, guest.Addr4).wantCause(t, "those of 512 do")
}

// Package nic_test runs roced on real Ethernet drivers, in a guest that emulates their NICs.
package nic_test

import (
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/tests/testnet"
)

func TestMain(m *testing.M) { testnet.Main(m) }

// served is a host with a daemon.
type served struct {
	*testnet.Host
	t    *testing.T
	node *testnet.Node
}

func serve(t *testing.T, h *testnet.Host, flags ...string) served {
	t.Helper()
	h = h.In(t)
	return served{h, t, h.Roced(flags...)}
}

func (s served) link() admin.Link {
	s.t.Helper()
	var links []admin.Link
	testnet.Check(s.t, json.Unmarshal([]byte(s.Run("rocectl link --json")), &links))
	return links[0]
}

// expectLink checks how the link is served, as in "ACTIVE native zero-copy trains: reason".
func (s served) expectLink(pattern string) {
	s.t.Helper()
	l := s.link()
	words := []string{l.State, l.XDPMode}
	if l.ZeroCopy {
		words = append(words, "zero-copy")
	}
	if l.Trains {
		words = append(words, "trains")
	}
	if got := strings.Join(words, " ") + ": " + l.Reason; !regexp.MustCompile("^" + pattern).MatchString(got) {
		s.t.Errorf("the link is %q, want %q", got, pattern)
	}
}

// awaitPath waits for a NIC's carrier, which attaching a program or binding a socket takes away for a moment.
func awaitPath(from *testnet.Host, to netip.Addr) {
	from.Run("until ping -c3 -i.2 -w2", to, "; do sleep .2; done")
}

// exercise does every operation in both directions between two addresses.
func exercise(client served, from netip.Addr, server served, to netip.Addr, pathMTU int) {
	t := client.t
	t.Helper()
	awaitPath(client.Host, to)
	before := client.node.Counters()
	listener := server.In(t).Start(everyOperation, "listen", to, to)
	listener.Expect("listening")
	if out := client.Run(everyOperation, "dial", from, to); !strings.Contains(out, fmt.Sprintln("verified at path MTU", pathMTU)) {
		t.Errorf("want path MTU %d: %s", pathMTU, out)
	}
	listener.Wait()
	after := client.node.Counters()
	for _, name := range []string{"send_err", "icrc_errors"} {
		if after[name] != before[name] {
			t.Errorf("%s went from %d to %d", name, before[name], after[name])
		}
	}
}

// With zero-copy, a frame stays in the TX ring until the NIC has sent it, so the ring fills.
func TestIGBZeroCopy(t *testing.T) {
	testnet.Product(t)
	sw := testnet.NewSwitch(t, testnet.Link{})
	peer := serve(t, sw.AddHost())
	igb := serve(t, sw.AddNICs(testnet.VM{CPUs: 2}, "igb")[0])
	exercise(igb, igb.Addr4, peer, peer.Addr4, 1024)
	igb.expectLink("ACTIVE native zero-copy:")

	// All of the NIC's traffic lands in roced's memory, and must get through while roced takes nothing from there.
	igb.node.Signal(syscall.SIGSTOP)
	packet := make([]byte, 12+8+256+4)
	packet[0], packet[2], packet[3], packet[7] = 0x64, 0xff, 0xff, 1 // UD SEND, the default P_Key, QP 1
	peer.Do(func() {
		conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(igb.Addr4, 4791)))
		testnet.Check(t, err)
		defer conn.Close()
		for range 20 {
			for range 200 {
				_, err = conn.Write(packet)
				testnet.Check(t, err)
			}
			peer.Run("ping -c1 -i.2 -w30", igb.Addr4)
		}
	})
	// The pings alone prove too little: an igb that runs out of buffers uses some twice.
	if sockets := igb.Run("ss --xdp -e"); strings.Count(sockets, "rx fill ring empty:0,") != 2 {
		t.Errorf("the NIC ran out of buffers:\n%s", sockets)
	}
	igb.node.Signal(syscall.SIGCONT)
	if igb.node.Counter("rx_ring_drops") == 0 {
		t.Error("the packets did not fill roced's receive ring")
	}
}

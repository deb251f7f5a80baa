package network_test

import (
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

func TestKillAndRestart(t *testing.T) {
	t.Parallel()
	a, b := testnet.Pair(t, testnet.Link{Queues: 2})
	modes := []string{"native", "native", "generic", "generic", "off"}
	for i := range 50 {
		a.Roced("--xdp-mode", modes[i%len(modes)]).Kill()
	}
	serve(t, a, b).connect4().transfer()
}

// sendToEveryQueue sends packets for QP 1 from enough ports to hit each queue. Their ICRCs are
// wrong, so the engine's count of those shows that each has come through its socket.
func sendToEveryQueue(t *testing.T, from, to *testnet.Host, n *testnet.Node) {
	t.Helper()
	const ports = 128
	packet := make([]byte, 12+8+256+4)
	packet[0], packet[2], packet[3], packet[7] = 0x64, 0xff, 0xff, 1 // UD SEND, the default P_Key, QP 1
	before := n.Counter("icrc_errors")
	from.Run("ping -c1", to.Addr4)
	from.Do(func() {
		for range ports {
			conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(to.Addr4, 4791)))
			testnet.Check(t, err)
			_, err = conn.Write(packet)
			testnet.Check(t, err)
			testnet.Check(t, conn.Close())
		}
	})
	n.Until("every packet to reach the engine", func() bool { return n.Counter("icrc_errors") == before+ports })
}

func TestEveryRXQueue(t *testing.T) {
	t.Parallel()
	const queues = 4
	a, b := testnet.Pair(t, testnet.Link{Queues: queues})
	for _, mode := range []string{"generic", "native"} {
		n := b.Roced("--xdp-mode", mode)
		sendToEveryQueue(t, a, b, n)
		if mode == "native" { // only then does veth count by queue
			stats := b.Run("ethtool -S eth0")
			if used := regexp.MustCompile(`rx_queue_\d+_xdp_redirect: [1-9]`).FindAllString(stats, -1); len(used) != queues {
				t.Errorf("the packets did not use every queue:\n%s", stats)
			}
		}
		n.Stop()
	}
}

func TestQueuesAddedWhileRunning(t *testing.T) {
	t.Parallel()
	a, b := testnet.Pair(t, testnet.Link{Queues: 4})
	b.Run("ethtool -L eth0 rx 1 tx 1")
	n := b.Roced()
	b.Run("ethtool -L eth0 rx 4 tx 4")
	awaitLink(t, n, "eth0", "to have 4 queues", func(l admin.Link) bool { return l.Queues == 4 })
	sendToEveryQueue(t, a, b, n)
}

func TestForeignXDPProgramStays(t *testing.T) {
	t.Parallel()
	a, b := testnet.Pair(t, testnet.Link{})
	const xdpPass = 2
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{
		Name: "firewall", Type: ebpf.XDP, License: "Apache-2.0",
		Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, xdpPass), asm.Return()},
	})
	testnet.Check(t, err)
	defer program.Close()
	for _, flags := range []link.XDPAttachFlags{link.XDPDriverMode, link.XDPGenericMode} {
		var attached link.Link
		a.Do(func() {
			iface, err := net.InterfaceByName("eth0")
			testnet.Check(t, err)
			attached, err = link.AttachXDP(link.XDPOptions{Program: program, Interface: iface.Index, Flags: flags})
			testnet.Check(t, err)
		})
		testnet.Product(t)
		expectFailure(t, a, 1, `eth0: .*firewall.*--xdp-mode off`, "roced --interface eth0 --xdp-mode generic")

		p := serve(t, a, b)
		expectFallback(t, a, p.nodeA, "firewall")
		p.connect4().transfer()
		expectMatch(t, a.Run("ip link show eth0"), "name firewall")
		p.nodeA.Stop()
		p.nodeB.Stop()
		testnet.Check(t, attached.Close())
	}
}

// asUser runs a command as an ordinary user who has just these capabilities.
func asUser(uid int, capabilities ...string) string {
	list := strings.Join(append([]string{"-all"}, capabilities...), ",+")
	return fmt.Sprintf("setpriv --reuid %d --regid %[1]d --clear-groups --bounding-set=%s --inh-caps=%[2]s --ambient-caps=%[2]s", uid, list)
}

// The kernel sums locked memory by user, so this test has one of its own.
func TestLockedMemoryLimit(t *testing.T) {
	t.Parallel()
	a, b := testnet.Pair(t, testnet.Link{Queues: 8})
	testnet.Product(t)
	a.Run("chown 64011", a.RunDir)
	user := asUser(64011, "bpf", "net_admin", "net_raw")
	out, status := a.Try("prlimit --memlock=8388608", user, "timeout 60 roced --interface eth0 --xdp-mode generic")
	expectMatch(t, out, `(?i)ulimit -l|LimitMEMLOCK|CAP_IPC_LOCK`)
	needed := regexp.MustCompile(`(\d{7,}) bytes`).FindStringSubmatch(out)
	if status != 1 || needed == nil {
		t.Fatalf("exit status %d, and no number of bytes in: %s", status, out)
	}
	limited := a.RocedUnder("prlimit --memlock=8388608 " + user)
	expectFallback(t, a, limited, "locked memory")
	limited.Stop()
	a.RocedUnder(asUser(64011, "bpf", "net_admin", "net_raw", "ipc_lock"), "--xdp-mode generic")
	b.Roced()
	dial(open(t, a, "eth0"), open(t, b, "eth0"), b.Addr4).transfer()
}

// multicast sends one datagram to a group, and checks that the receiver's kernel is a member meanwhile.
func multicast(from, to *client, receiver *testnet.Host, group netip.Addr) {
	t := from.t
	t.Helper()
	joined := func() bool { return strings.Contains(receiver.Run("ip maddress show eth0"), group.String()) }
	var ends [2]end
	for i, c := range []*client{from, to} {
		qp, err := c.pd.CreateQP(verbs.QPConfig{Type: verbs.UD, QKey: 7})
		testnet.Check(t, err)
		ends[i] = newEnd(t, qp)
	}
	testnet.Check(t, ends[1].qp.PostRecv(verbs.RecvWR{Local: ends[1].memory.SGE(0, 100)}))
	testnet.Check(t, ends[1].qp.Attach(group))
	if !joined() {
		t.Error("the kernel has not joined the group")
	}
	ah, err := from.pd.CreateAH(verbs.Address{Dest: group})
	testnet.Check(t, err)
	testnet.Check(t, ends[0].qp.PostSend(verbs.SendWR{Inline: []byte("all"), To: verbs.Destination{AH: ah, QP: verbs.MulticastQP, QKey: 7}}))
	_, err = ends[1].qp.RecvCQ().Next(bounded(t))
	if got := ends[1].memory.Bytes()[verbs.GRHSize:][:3]; err != nil || string(got) != "all" {
		t.Errorf("received %q, %v", got, err)
	}
	testnet.Check(t, to.device.Close())
	testnet.Eventually(t, "the kernel to leave the group", func() bool { return !joined() })
}

func TestLeastPrivilege(t *testing.T) {
	t.Parallel()
	for mode, capabilities := range map[string][]string{
		"off":    nil,
		"auto":   {"bpf", "net_admin", "net_raw", "ipc_lock"},
		"native": {"bpf", "net_admin", "net_raw", "ipc_lock"},
	} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			a, b := testnet.Pair(t, testnet.Link{})
			for _, h := range []*testnet.Host{a, b} {
				h.Run("chown 64012", h.RunDir, "; ip neigh flush all")
				h.RocedUnder(asUser(64012, capabilities...), "--xdp-mode", mode)
			}
			if link := a.Run("rocectl link"); strings.Contains(link, "fell back") {
				t.Errorf("these capabilities are not enough:\n%s", link)
			}
			onA, onB := open(t, a, "eth0"), open(t, b, "eth0")
			dial(onA, onB, b.Addr4).transfer()
			dial(onA, onB, b.Addr6).transfer()

			multicast(onA, onB, b, netip.MustParseAddr("239.1.2.3"))
		})
	}
	a, _ := testnet.Pair(t, testnet.Link{})
	testnet.Product(t)
	a.Run("chown 64012", a.RunDir)
	expectFailure(t, a, 1, "--xdp-mode off", asUser(64012), "roced --interface eth0 --xdp-mode native")
}

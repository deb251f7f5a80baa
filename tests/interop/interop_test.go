// Package interop_test holds the Go API against the kernel's soft-RoCE, in a guest.
package interop_test

import (
	"context"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

func TestMain(m *testing.M) { testnet.Main(m) }

// A network is a host with roced and a guest with rxe, on one switch.
type network struct {
	*testing.T
	sw          *testnet.Switch
	host, guest *testnet.Host
}

func (n network) run(name string, f func(network)) {
	n.Run(name, func(t *testing.T) {
		sw := *n.sw
		sw.Host = sw.In(t)
		f(network{t, &sw, n.host.In(t), n.guest.In(t)})
	})
}

func (n network) ok(err error) {
	n.Helper()
	testnet.Check(n, err)
}

func (n network) expect(output string, wants ...string) {
	n.Helper()
	for _, want := range wants {
		if !strings.Contains(output, want) {
			n.Errorf("want %q in:\n%s", want, output)
		}
	}
}

func (n network) context() context.Context {
	ctx, cancel := context.WithTimeout(n.Context(), testnet.Patience)
	n.Cleanup(cancel)
	return ctx
}

func (n network) node() *verbs.Node {
	node, err := verbs.OpenNode(n.host.RunDir)
	n.ok(err)
	n.Cleanup(func() { n.ok(node.Close()) })
	return node
}

// meet starts a program in the guest, and returns the TCP connection over which it
// swaps QP numbers. As a client it takes our address as its last argument.
func (n network) meet(command string, port uint16, client bool) (*testnet.Proc, net.Conn) {
	var (
		conn net.Conn
		err  error
		peer *testnet.Proc
	)
	if client {
		var listener net.Listener
		n.host.Do(func() { listener, err = net.Listen("tcp", netip.AddrPortFrom(n.host.Addr4, port).String()) })
		n.ok(err)
		defer listener.Close()
		peer = n.guest.Start("exec", command, n.host.Addr4)
		n.ok(listener.(*net.TCPListener).SetDeadline(time.Now().Add(testnet.Patience)))
		conn, err = listener.Accept()
		n.ok(err)
	} else {
		peer = n.guest.Start("exec", command)
		peer.Until("it to listen", func() bool {
			n.host.Do(func() { conn, err = net.Dial("tcp", netip.AddrPortFrom(n.guest.Addr4, port).String()) })
			return err == nil
		})
	}
	n.Cleanup(func() { _ = conn.Close() })
	n.ok(conn.SetDeadline(time.Now().Add(testnet.Patience)))
	return peer, conn
}

func (n network) newQP(typ verbs.QPType, size int) (*verbs.QP, *verbs.Region) {
	dev, err := n.node().Open("")
	n.ok(err)
	pd, err := dev.AllocPD()
	n.ok(err)
	qp, err := pd.CreateQP(verbs.QPConfig{Type: typ})
	n.ok(err)
	mem, err := pd.Alloc(size, verbs.AccessLocalWrite|verbs.AccessRemoteWrite|verbs.AccessRemoteRead|verbs.AccessRemoteAtomic|verbs.AccessBindWindow)
	n.ok(err)
	return qp, mem
}

// patient outlasts a guest that a busy machine leaves without a CPU.
func patient(a *verbs.QPAttr) { a.Timeout = 20 }

func (n network) next(cq *verbs.CQ) verbs.Completion {
	n.Helper()
	c, err := cq.Next(n.context())
	n.ok(err)
	return c
}

func (n network) do(qp *verbs.QP, wr verbs.SendWR) {
	n.Helper()
	n.ok(qp.PostSend(wr))
	n.next(qp.SendCQ())
}

func TestKernelRxe(t *testing.T) { testKernelRxe(t, testnet.VM{}, "generic") }

func testKernelRxe(t *testing.T, vm testnet.VM, modes ...string) {
	testnet.Product(t)
	testnet.RxePeer(t)
	withoutCgo := buildWithoutCgo(t)
	sw := testnet.NewSwitch(t, testnet.Link{})
	all := network{t, sw, sw.AddHost(), sw.AddGuest(vm)}
	// The switch cuts trains as they leave for the guest, as a NIC would.
	sw.Run("ethtool -K", all.guest.Port, "tx-udp-segmentation off")
	all.guest.Run("ping -c1 -W60", all.host.Addr4, "; ping -c1 -W60", all.host.Addr6)

	for _, mode := range modes {
		all.run(mode, func(n network) {
			daemon := n.host.Roced("--workers 2 --xdp-mode", mode)
			n.run("pingpong server", func(n network) { n.pingPong(true) })
			n.run("pingpong client", func(n network) { n.pingPong(false) })
			for _, op := range operations {
				n.run(op.String()+" to rxe", op.toRxe)
				n.run(op.String()+" from rxe", op.fromRxe)
			}
			n.run("ATOMIC_WRITE and FLUSH", testNewOperations)
			if mode != "native" {
				n.run("trains", testTrains)
			}
			if mode == "generic" {
				n.run("from the hardware back end", testHardwareToSoftware)
			}
			if c := daemon.Counters(); c["icrc_errors"] > 0 || c["rcvd_pkts"] == 0 || (c["xdp_redirected"] > 0) != (mode != "off") {
				n.Errorf("the counters are %v", c)
			}
		})
	}
	all.run("without cgo", func(n network) {
		out, _ := n.guest.Try(withoutCgo, "perf write_bw")
		n.expect(out, "built without cgo", "CGO_ENABLED=1")
	})
	all.run("the device goes and comes", testSwitchOver)
}

// testTrains checks that trains left the host, and that each packet cut from them is ordinary RoCE.
func testTrains(n network) {
	whole, cut := n.sw.Capture(n.host.Port), n.sw.Capture(n.guest.Port)
	for _, v6 := range []bool{false, true} {
		for _, name := range []string{"write", "send"} {
			n.run(name, operation{name: name, size: 100_001, v6: v6}.toRxe)
		}
	}
	files := make(chan string)
	go func() { defer close(files); files <- whole() }()
	packets, trains := cut(), <-files
	count := func(file, filter string) int {
		lines, err := strconv.Atoi(strings.TrimSpace(n.sw.Run("tcpdump -nr", file, filter, "2>/dev/null | wc -l")))
		n.ok(err)
		return lines
	}
	for _, family := range []string{"ip", "ip6"} {
		if count(trains, family+" and greater 4000") == 0 || count(packets, family+" and greater 1515") > 0 {
			n.Errorf("%s: want trains from the host, and only packets to the guest", family)
		}
	}
	dump := n.sw.RoceDump(packets)
	for _, middle := range []string{"RC_WRITE_MIDDLE", "RC_SEND_MIDDLE"} {
		if got := strings.Count(dump, middle); got < 2*96 {
			n.Errorf("%d packets of %s were captured, of at least %d", got, middle, 2*96)
		}
	}
}

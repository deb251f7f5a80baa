// Package compat_test holds this tree to its release. Go programs link the client statically and
// containers carry their own library, so released clients meet new daemons, as released daemons do.
package compat_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

func TestMain(m *testing.M) { testnet.Main(m) }

// An end is a host with a daemon. Its programs may be of another version than the daemon.
type end struct {
	*testnet.Host
	node *testnet.Node
}

// A transfer is a program with a server and a client.
type transfer struct {
	server, client string // the client's command lacks the server's address, which goes last
	port           int    // the server's TCP port; 0 if it listens through rdma_cm
}

func perf(test, flags string) transfer {
	command := "rocectl perf " + test
	return transfer{server: command, client: command + " --verify --duration 100ms " + flags}
}

func stock(command string) transfer {
	command = testnet.AsNobody + " rocectl run -- " + command
	return transfer{server: command, client: command, port: 18515}
}

func stockCM(server, client string) transfer {
	return transfer{server: stock(server).server, client: stock(client).client}
}

var (
	everyOperation = []transfer{
		perf("send_bw", ""), perf("write_bw", "--qps 4"), perf("read_bw", ""),
		perf("send_lat", ""), perf("write_lat", ""), perf("read_lat", ""), perf("atomic_lat", ""),
	}
	reliablePrograms = []transfer{
		stock("ibv_rc_pingpong -g 1 -n 100 -s 5000 -c -e"),
		stock("ib_write_bw -F -x 1 -n 100"),
		stockCM("ucmatose -c 4", "ucmatose -c 4 -s"),
	}
	otherPrograms = []transfer{
		stock("ibv_rc_pingpong -g 1 -n 100 -c -N"), // ibv_wr_*
		stock("ibv_uc_pingpong -g 1 -n 100 -c"),
		stock("ibv_ud_pingpong -g 1 -n 100 -s 1000 -c"),
		stock("ibv_srq_pingpong -g 1 -n 100 -c -e"),
		stock("ib_read_bw -F -x 1 -n 100"),
		stock("ib_atomic_bw -F -x 1 -n 100"),
		stockCM("udaddy", "udaddy -s"),
		stockCM("rdma_server", "rdma_client -s"),
	}
	sharedPages = transfer{
		server: "rocectl run --share-pages -- ib_send_bw -F -x 1 -n 100 -s 1048576",
		client: "rocectl run --share-pages -- ib_send_bw -F -x 1 -n 100 -s 1048576", port: 18515,
	}
)

func run(t *testing.T, server, client end, transfers ...transfer) {
	for _, tr := range transfers {
		t.Run(strings.TrimPrefix(tr.client, testnet.AsNobody+" "), func(t *testing.T) {
			node := server.node.In(t)
			before := node.Counter("rcvd_pkts")
			serving := server.In(t).Start("cd /; exec", tr.server)
			if tr.port != 0 {
				server.In(t).AwaitTCP(tr.port)
			} else {
				node.AwaitListener(serving)
			}
			client.In(t).Run("cd /; exec", tr.client, server.Addr4)
			serving.Wait()
			if node.Counter("rcvd_pkts") == before {
				t.Error("roced received no packet, so something else carried the data")
			}
		})
	}
}

func TestReleasedClientsOnThisDaemon(t *testing.T) {
	released := testnet.Commit(t, testnet.Release)
	hostA, hostB := testnet.Pair(t, testnet.Link{})
	a, b := end{hostA.Using(released), hostA.Roced()}, end{hostB.Using(released), hostB.Roced()}
	if got := a.Run("rocectl run -- sh -c 'echo $LD_PRELOAD'"); !strings.Contains(got, released) {
		t.Fatalf("programs would load %q, and not the library in %s", got, released)
	}
	run(t, b, a, everyOperation...)
	run(t, b, a, reliablePrograms...)
	run(t, b, a, otherPrograms...)
	run(t, b, a, sharedPages)

	server := b.Start("rocectl perf send_lat")
	b.node.AwaitListener(server)
	a.Start("rocectl perf send_lat --duration 1m", b.Addr4)
	server.Until("a connected QP", func() bool { return strings.Contains(a.Run("rocectl qp"), "RTS") })
	for listing, want := range map[string]string{
		"link": "rxe_roced0", "link show": "eth0", "qp": b.Addr4.String(), "cm": b.Addr4.String(),
		"res": "rocectl", "stat": "rcvd_pkts",
	} {
		for _, format := range []string{"", "--json"} {
			if got := a.Run("rocectl", listing, format); !strings.Contains(got, want) {
				t.Errorf("rocectl %s %s lacks %q:\n%s", listing, format, want, got)
			}
		}
	}
	if got := a.Run("rocectl run -- ibv_devinfo -v"); !strings.Contains(got, "PORT_ACTIVE") {
		t.Errorf("ibv_devinfo shows no active port:\n%s", got)
	}
}

func TestReleasedDaemonAsPeer(t *testing.T) {
	released := testnet.Commit(t, testnet.Release)
	for _, loss := range []float64{0, 0.01} {
		t.Run(fmt.Sprint("loss=", loss), func(t *testing.T) {
			sw := testnet.NewSwitch(t, testnet.Link{Cut: loss > 0})
			oldHost, newHost := sw.AddHost().Using(released), sw.AddHost()
			old, current := end{oldHost, oldHost.Roced()}, end{newHost, newHost.Roced()}
			sw.Lose(loss)
			transfers := everyOperation
			// These programs exit on their last completion, so a lost last ACK would fail the peer.
			if loss == 0 {
				transfers = slices.Concat(transfers, reliablePrograms)
			}
			t.Run("released serves", func(t *testing.T) { run(t, old, current, transfers...) })
			t.Run("this tree serves", func(t *testing.T) { run(t, current, old, transfers...) })
			if lost := sw.Hits(); (lost > 0) != (loss > 0) {
				t.Errorf("the switch lost %d packets", lost)
			}
			for name := range old.node.Counters() {
				current.node.Counter(name) // fails if the counter has gone
			}
			if errors := old.node.Counter("icrc_errors") + current.node.Counter("icrc_errors"); errors != 0 {
				t.Errorf("%d packets had a wrong ICRC", errors)
			}
		})
	}
}

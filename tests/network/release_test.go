package network_test

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

// A daemonHost is a host with a daemon.
type daemonHost struct {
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
)

func runTransfers(t *testing.T, server, client daemonHost, transfers ...transfer) {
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

func TestAnotherProtocolVersionIsRefused(t *testing.T) {
	released := testnet.Commit(t, testnet.Release)
	newHost, b := testnet.Pair(t, testnet.Link{})
	oldHost := b.Using(released)
	newHost.Roced()
	oldHost.Roced()
	ours := regexp.QuoteMeta(strings.TrimSpace(strings.TrimPrefix(newHost.Run("roced --version"), "roced version ")))
	const theirs = `\S+` + testnet.Release + ` or earlier \(protocol 1\)`
	for _, command := range []string{"rocectl run -- ibv_devinfo", "rocectl run -- rping -s", "rocectl perf send_lat"} {
		for host, want := range map[*testnet.Host]string{
			newHost.Using(released): "client is from release " + theirs + ", and the daemon from release " + ours + ` \(protocol \d+\); use the rocectl and preload library`,
			b:                       `client is from release \S+ \(protocol \d+\), and the daemon from release ` + theirs + "; upgrade roced",
		} {
			if out, status := host.Try(command); status == 0 || !regexp.MustCompile(want).MatchString(out) {
				t.Errorf("%s ends with %d, and should fail with %q:\n%s", command, status, want, out)
			}
		}
	}
}

func TestReleasedDaemonAsPeer(t *testing.T) {
	released := testnet.Commit(t, testnet.Release)
	for _, loss := range []float64{0, 0.01} {
		t.Run(fmt.Sprint("loss=", loss), func(t *testing.T) {
			sw := testnet.NewSwitch(t, testnet.Link{Cut: loss > 0})
			oldHost, newHost := sw.AddHost().Using(released), sw.AddHost()
			old, current := daemonHost{oldHost, oldHost.Roced()}, daemonHost{newHost, newHost.Roced()}
			sw.Lose(loss)
			transfers := everyOperation
			// These programs exit on their last completion, so a lost last ACK would fail the peer.
			if loss == 0 {
				transfers = slices.Concat(transfers, reliablePrograms)
			}
			t.Run("released serves", func(t *testing.T) { runTransfers(t, old, current, transfers...) })
			t.Run("this tree serves", func(t *testing.T) { runTransfers(t, current, old, transfers...) })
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

// Package stock runs Debian's own RDMA programs, unchanged, on roced.
package stock

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/tests/testnet"
)

func TestMain(m *testing.M) { testnet.Main(m) }

// asNobody starts a command as an ordinary user.
const asNobody = "setpriv --reuid nobody --regid nogroup --clear-groups"

// An end is a host where programs run: on roced, or in a guest on kernel rxe.
type end struct {
	*testnet.Host
	node   *testnet.Node // nil on kernel rxe
	prefix string        // of other releases than the system's
	flags  string        // of rocectl run
}

func onRoced(h *testnet.Host, args ...string) end {
	return end{Host: h, node: h.Roced(append([]string{"--group nogroup"}, args...)...)}
}

func rocedPair(t *testing.T, link testnet.Link, args ...string) (a, b end) {
	hostA, hostB := testnet.Pair(t, link)
	return onRoced(hostA, args...), onRoced(hostB, args...)
}

func (e end) in(t *testing.T) end {
	e.Host = e.In(t)
	if e.node != nil {
		e.node = e.node.In(t)
	}
	return e
}

// start runs an RDMA program, on roced as an ordinary user.
func (e end) start(words ...any) *testnet.Proc {
	launcher := "exec"
	if e.prefix != "" { // as root, since the source tree may be closed to others
		launcher = "exec rocectl run " + e.flags + " -- env LD_LIBRARY_PATH=" + e.prefix + "/lib"
	} else if e.node != nil {
		launcher = "cd /; exec " + asNobody + " rocectl run " + e.flags + " --"
	}
	return e.Start(append([]any{launcher}, words...)...)
}

func (e end) hasCMListener(t *testing.T) bool {
	if e.node == nil {
		return strings.Contains(e.Run("rdma res show cm_id"), "LISTEN")
	}
	ids, err := e.node.Admin.CM(t.Context(), admin.Filter{})
	testnet.Check(t, err)
	return slices.ContainsFunc(ids, func(id admin.CMID) bool { return strings.EqualFold(id.State, "listen") })
}

// A pairing is a program with a server and a client. In their command lines,
// SERVER and CLIENT stand for the hosts' addresses.
type pairing struct {
	server, client string
	tcp            int    // the port on which the server listens; 0 if it does so through rdma_cm
	serverSays     string // instead of either, what it prints once it is ready
	want           string // in the client's output
}

// both is a program whose client is the server's command with the server's address added.
func both(command string, tcp int, want string) pairing {
	return pairing{server: command, client: command + " SERVER", tcp: tcp, want: want}
}

func (p pairing) run(t *testing.T, server, client end) {
	t.Run(strings.ReplaceAll(p.client, "/", "|"), func(t *testing.T) {
		server, client := server.in(t), client.in(t)
		addresses := strings.NewReplacer("SERVER6", server.Addr6.String(), "SERVER", server.Addr4.String(), "CLIENT", client.Addr4.String())
		before := packets(server, client)

		s := server.start(addresses.Replace(p.server))
		switch {
		case p.serverSays != "":
			s.Expect(p.serverSays)
		case p.tcp != 0:
			server.AwaitTCP(p.tcp)
		default:
			s.Until("an rdma_cm listener", func() bool { return server.hasCMListener(t) })
		}
		expectOutput(t, finish(t, client.start(addresses.Replace(p.client))), p.want)
		finish(t, s)
		if packets(server, client) == before {
			t.Error("roced neither sent nor received a packet, so something else carried the data")
		}
	})
}

// lostItsOwnRace reports the way in which rping can end after its last ping: see TestSoakRpingRacesWithItselfOnKernelRxe.
func lostItsOwnRace(output string, status int) bool {
	return status == 255 && strings.Contains(output, "rdma_get_cm_event: Bad file descriptor")
}

// finish waits for a program to succeed.
func finish(t *testing.T, p *testnet.Proc) string {
	t.Helper()
	output, status := p.Result()
	if status != 0 && !lostItsOwnRace(output, status) {
		t.Fatalf("exit status %d:\n%s", status, output)
	}
	judgeFindings(t, output)
	return output
}

// packets counts both ways, because a multicast sender may leave the group before it has heard itself.
func packets(ends ...end) (sum uint64) {
	for _, e := range ends {
		if e.node != nil {
			sum += e.node.Counter("rcvd_pkts") + e.node.Counter("sent_pkts")
		}
	}
	return sum
}

func expectOutput(t *testing.T, output string, patterns ...string) {
	t.Helper()
	for _, pattern := range patterns {
		if !regexp.MustCompile(pattern).MatchString(output) {
			t.Errorf("no match for %q in:\n%s", pattern, output)
		}
	}
}

// expectNoClients waits until the daemon has freed all that programs held.
func expectNoClients(t *testing.T, ends ...end) {
	for _, e := range ends {
		testnet.Eventually(t, fmt.Sprint(e.Name, " to free its clients' objects"), func() bool {
			held, err := e.node.Admin.Resources(t.Context(), admin.Filter{})
			testnet.Check(t, err)
			return len(held) == 0
		})
	}
}

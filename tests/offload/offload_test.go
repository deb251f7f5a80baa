// Package offload_test checks the offload policy and the reports on hardware
// links, in a guest where the kernel's rxe stands in for a RoCE NIC.
package offload_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/tests/testnet"
)

func TestMain(m *testing.M) { testnet.Main(m) }

// guest is where the subtests run, one after another, to save boots.
type guest struct {
	*testing.T
	*testnet.Host
	node *testnet.Node
}

func query[T any](g guest, command string) (list []T) {
	g.Helper()
	testnet.Check(g, json.Unmarshal([]byte(g.Host.Run(command)), &list))
	return list
}

// configure rewrites the configuration, and returns what a reload says of it.
func (g guest) configure(yaml string) (output string, status int) {
	return g.Try("echo", testnet.Quote(yaml), ">/run/roced.yaml; rocectl reload --json")
}

func (g guest) awaitLink(netdev, name, backend string) (link admin.Link) {
	g.Helper()
	g.node.Until(fmt.Sprint(netdev, " to be ", name, " on ", backend), func() bool {
		links := query[admin.Link](g, "rocectl link --json")
		link = links[slices.IndexFunc(links, func(l admin.Link) bool { return l.Netdev == netdev })]
		return link.Name == name && link.Backend == backend
	})
	if attached := strings.Contains(g.Host.Run("ip link show", netdev), "xdp"); attached != (backend == admin.BackendXDP) {
		g.Errorf("on back end %s, XDP attached: %t", backend, attached)
	}
	return link
}

func (g guest) expect(text string, wants ...string) {
	g.Helper()
	for _, want := range wants {
		if !strings.Contains(text, want) {
			g.Errorf("want %q in:\n%s", want, text)
		}
	}
}

func TestWithRxeAsTheNIC(t *testing.T) {
	testnet.Product(t)
	host := testnet.NewGuest(t, testnet.VM{}, testnet.Link{})
	host.Run("echo '{interface: eth0, offload-drivers: [mlx5, rxe]}' >/run/roced.yaml")
	node := host.Roced("--config /run/roced.yaml")
	for _, step := range []struct {
		name string
		run  func(guest)
	}{{"reports", testReports}, {"switching", testSwitching}, {"policies", testPolicies}, {"bond and VLAN", testBondAndVLAN},
		{"macvlan", testStackedInterfaces}} {
		if !t.Run(step.name, func(t *testing.T) { step.run(guest{t, host.In(t), node.In(t)}) }) {
			return
		}
	}
}

func testReports(g guest) {
	link := g.awaitLink("eth0", "rxe0", admin.BackendHardware)
	if link.State != admin.StateActive || link.Driver != "rxe" || link.GIDs[1].Addr != g.Addr4 || link.GIDs[1].Index != 1 {
		g.Errorf("got %+v", link)
	}
	g.expect(link.Reason, "rxe0 (rxe) has an active RoCE port")

	// A connection that rocectl run has put on the kernel's device, held still.
	g.Start("exec rping -s -P -a 0.0.0.0")
	g.Host.Run("until rdma resource show cm_id | grep -q LISTEN; do sleep .1; done")
	client := g.Start("exec stdbuf -oL rocectl run -- rping -c -v -a", g.Addr4)
	client.Expect("ping data")
	client.Signal(syscall.SIGSTOP)

	type kernelQP struct {
		LQPN, RQPN        uint32
		SQPSN             uint32 `json:"sq-psn"`
		RQPSN             uint32 `json:"rq-psn"`
		Type, State, Comm string
		PID               int
	}
	// The server may still finish a round, so roced is asked between two equal readings of the kernel.
	const kernel = "rdma resource show qp; rdma statistic show"
	var want, got []admin.QP
	var kernelCounters, counters map[string]uint64
	testnet.Eventually(g, "the connection to be still", func() bool {
		before := g.Host.Run(kernel)
		want = nil
		for _, qp := range query[kernelQP](g, "rdma -j resource show qp") {
			want = append(want, admin.QP{
				Link: "rxe0", Netdev: "eth0", LQPN: qp.LQPN, RQPN: qp.RQPN, SQPSN: qp.SQPSN, RQPSN: qp.RQPSN,
				Type: qp.Type, State: qp.State, PID: qp.PID, Command: qp.Comm,
			})
		}
		kernelCounters = query[admin.Stats](g, "rdma -j statistic show")[0].Counters
		got, counters = query[admin.QP](g, "rocectl qp --json"), g.node.Counters()
		return before == g.Host.Run(kernel)
	})
	slices.SortFunc(want, func(a, b admin.QP) int { return int(a.LQPN) - int(b.LQPN) })
	if diff := cmp.Diff(want, got); diff != "" || len(want) != 3 {
		g.Fatalf("%d QPs (-rdma +rocectl):\n%s", len(want), diff)
	}
	delete(kernelCounters, "port")
	if diff := cmp.Diff(kernelCounters, counters); diff != "" || counters["sent_pkts"] == 0 {
		g.Errorf("counters (-rdma +rocectl):\n%s", diff)
	}

	var ids []string
	for _, id := range query[admin.CMID](g, "rocectl cm --json") {
		ids = append(ids, fmt.Sprint(id.State, " ", id.Src, " ", id.RQPN != 0, " ", id.Command))
	}
	g.expect(strings.Join(ids, "\n"), "LISTEN 0.0.0.0:7174 false rping", "CONNECT 192.0.2.1:7174 true rping")
	held := query[admin.Resources](g, "rocectl res --json")
	if i := slices.IndexFunc(held, func(r admin.Resources) bool { return r.PID == want[1].PID }); i < 0 || held[i].QPs != 1 || held[i].MRs == 0 {
		g.Errorf("got %+v", held)
	}
	out, _ := g.Try("rocectl qp kill", want[1].LQPN)
	g.expect(out, "kernel device rxe0")
}

// The connections of the back end that loses the link end with an event.
func testSwitching(g guest) {
	for _, step := range []struct{ change, name, backend string }{
		{"rdma link delete rxe0", "rxe_roced0", admin.BackendXDP},
		{"rdma link add rxe0 type rxe netdev eth0", "rxe0", admin.BackendHardware},
	} {
		old := g.Start("exec stdbuf -oL rocectl run -- rping -s -d -a", g.Addr4)
		old.Expect("rdma_listen")
		change := g.Start(step.change) // deleting rxe waits until no program has it open
		old.Expect("DEVICE_REMOVAL|device removal")
		old.Kill()
		change.Wait()
		g.awaitLink("eth0", step.name, step.backend)
		server := g.Start("rocectl run -- ibv_rc_pingpong -e -c -n 3 -g 1 -d", step.name)
		g.AwaitTCP(18515)
		g.Host.Run("rocectl run -- ibv_rc_pingpong -e -c -n 3 -g 1 localhost -d", step.name)
		server.Wait()
	}
}

func testPolicies(g guest) {
	for yaml, says := range map[string]string{
		"interface: eth0": "kernel RDMA device rxe0 (rxe) is on this link",
		"{interface: [eth0, eth1], offload: require, offload-drivers: rxe}": "eth1: offload is required",
	} {
		out, status := g.configure(yaml)
		g.expect(out, says)
		if status != 1 {
			g.Errorf("%s: exit status %d", yaml, status)
		}
	}
	g.awaitLink("eth0", "rxe0", admin.BackendHardware)

	g.configure("{interface: eth0, offload: off}")
	g.expect(g.awaitLink("eth0", "rxe_roced0", admin.BackendXDP).Reason, "rxe0 (rxe) still takes UDP 4791", "rdma link delete rxe0")
}

func testBondAndVLAN(g guest) {
	g.Host.Run(`modprobe -a bonding 8021q; ip -batch - <<-END
		link add port0 type veth peer name far0
		link add bond7 type bond mode active-backup
		link set port0 master bond7
		link add link bond7 name bond7.9 type vlan id 9
		address add 198.51.100.1/24 dev bond7.9
		link set far0 up
		link set bond7 up
		link set bond7.9 up
		END
		rdma link add rxe1 type rxe netdev port0`)
	out, _ := g.configure("{interface: bond7.9, offload: require, offload-drivers: rxe}")
	g.expect(out, "rxe1")
	g.awaitLink("bond7.9", "rxe1", admin.BackendHardware)
}

// The kernel gives a device the addresses of every interface above its own.
func testStackedInterfaces(g guest) {
	g.Host.Run(`ip -batch - <<-END
		link add low0 up type veth peer name far1
		link set far1 up
		link add link low0 name mac0 up type macvlan
		address add 203.0.113.1/24 dev mac0
		END
		rdma link add rxe2 type rxe netdev low0
		until grep -qs mac0 /sys/class/infiniband/rxe2/ports/1/gid_attrs/ndevs/?; do sleep .1; done`)
	out, _ := g.configure("{interface: mac0, offload: require, offload-drivers: rxe}")
	g.expect(out, "rxe2")
	g.awaitLink("mac0", "rxe2", admin.BackendHardware)
}

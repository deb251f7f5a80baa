package stock

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

const (
	pingpongPort  = 18515
	qperfPort     = 19765
	libfabricPort = 47592
	ucxPort       = 13337
)

func TestDeviceListings(t *testing.T) {
	host, _ := testnet.Pair(t, testnet.Link{})
	a := onRoced(host)
	checkListings(t, a)
	a.Run("ip address add 192.0.2.77/24 dev eth0")
	testnet.Eventually(t, "the new address to be a GID", func() bool {
		return strings.Contains(a.start("ibv_devinfo -v").Wait(), "::ffff:192.0.2.77")
	})
}

func checkListings(t *testing.T, a end) {
	expectOutput(t, a.start("ibv_devices").Wait(), `rxe_roced0\s+[0-9a-f]{6}fffe[0-9a-f]{6}`)
	expectOutput(t, a.start("ibv_devinfo -v").Wait(),
		`state:\s+PORT_ACTIVE`, `active_mtu:\s+1024`, `link_layer:\s+Ethernet`, "ODP_SUPPORT_IMPLICIT",
		`GID\[  0\]:\s+fe80::\S+, RoCE v2`, `GID\[  1\]:\s+::ffff:192.0.2.1, RoCE v2`, `GID\[  2\]:\s+2001:db8::1, RoCE v2`)
	expectOutput(t, a.start("fi_info -p verbs").Wait(), "domain: rxe_roced0", "FI_EP_MSG")
	expectOutput(t, a.start("ucx_info -d").Wait(), "Transport: rc_verbs", "Transport: ud_verbs")
}

func pingpongs() (all []pairing) {
	for _, kind := range []string{"rc", "uc", "ud", "srq"} {
		for _, flags := range []string{"", " -e"} {
			all = append(all, both(fmt.Sprintf("ibv_%s_pingpong -g 1 -n 100 -s 1000 -c%s", kind, flags), pingpongPort, "100 iters in"))
		}
	}
	return append(all,
		both("ibv_rc_pingpong -g 1 -n 100 -c -N", pingpongPort, "100 iters in"), // ibv_wr_*
		both("ibv_rc_pingpong -g 1 -n 100 -c -o", pingpongPort, "100 iters in"), // on-demand paging
		both("ibv_rc_pingpong -g 1 -n 100 -c -O", pingpongPort, "100 iters in"), // implicit
		both("ibv_rc_pingpong -g 2 -n 100 -c", pingpongPort, "100 iters in"),    // IPv6
	)
}

var rping = pairing{server: "rping -s -a SERVER -C 10 -V", client: "rping -c -a SERVER -C 10 -V -v", want: "rdma-ping-9: "}

const passed = "return status 0"

// mckey's receiver waits for five messages.
func mckey(sent int) pairing {
	return pairing{
		server: "stdbuf -oL mckey -m 239.1.2.3 -b SERVER -C 5", client: fmt.Sprint("mckey -m 239.1.2.3 -b CLIENT -s -C ", sent),
		serverSays: "joined dgid", want: passed,
	}
}

func cmPrograms() []pairing {
	return []pairing{
		rping,
		{server: "rping -s -a SERVER6 -C 10 -S 60000 -V", client: "rping -c -a SERVER6 -C 10 -S 60000 -V -d", want: "(?s)(recv completion.*){20}"},
		{server: "ucmatose -c 8", client: "ucmatose -c 8 -s SERVER", want: passed},
		{server: "ucmatose -m", client: "ucmatose -m -s SERVER", want: passed},
		{server: "udaddy", client: "udaddy -s SERVER", want: passed},
		{server: "rdma_server", client: "rdma_client -s SERVER", want: "rdma_client: end 0"},
		{server: "rstream -S 65536 -C 20 -I 1 -T v", client: "rstream -S 65536 -C 20 -I 1 -T v -s SERVER", want: `custom\s+64k`},
	}
}

// fio allows no RNR retry, so its server has a receive ready for every block.
func fio(verb string) pairing {
	const job = "fio --name=job --ioengine=rdma --port=8998 --bs=64k --size=8m "
	return pairing{server: job + "--iodepth=128 --rw=read", client: job + "--iodepth=8 --rw=write --hostname=SERVER --verb=" + verb, want: `io=8192KiB`}
}

func qperf(tests string) pairing {
	return pairing{
		server: "qperf", client: "qperf SERVER -cm1 -t 1 " + tests + " quit", tcp: qperfPort,
		want: fmt.Sprintf(`(?s)((bw|latency|msg_rate) += +[1-9].*){%d}`, len(strings.Fields(tests))),
	}
}

func libfabric(flags string) pairing {
	return both("fi_pingpong -c "+flags, libfabricPort, `\d+\s+=\d+`)
}

func ucx(test string) pairing {
	const perftest = "env UCX_TLS=rc_verbs,ud_verbs UCX_FENCE_MODE=weak ucx_perftest " // see docs/mpi.md
	return pairing{server: perftest, client: perftest + test + " SERVER", tcp: ucxPort, want: "Final:"}
}

func perftest(program, flags string) pairing {
	p := both(program+" -F "+flags, pingpongPort, `(?m)^ \d+ +\d+ +\d+\.\d+`)
	if strings.Contains(flags, "-R") {
		p.tcp = 0
	}
	return p
}

// perftests runs each program plain, and with every one of the variants that applies to it.
func perftests(flags string, variants ...string) (all []pairing) {
	for _, op := range []string{"send", "write", "read", "atomic"} {
		for _, measure := range []string{"bw", "lat"} {
			for _, variant := range append([]string{""}, variants...) {
				bandwidthOnly := strings.Contains(variant, "-b") || strings.Contains(variant, "-q")
				if measure == "lat" && bandwidthOnly || op == "atomic" && strings.Contains(variant, "-a") {
					continue
				}
				all = append(all, perftest("ib_"+op+"_"+measure, strings.TrimSpace(flags+" "+variant)))
			}
		}
	}
	return all
}

func runAll(t *testing.T, server, client end, pairings ...pairing) {
	for _, p := range pairings {
		p.run(t, server, client)
	}
}

func commonPrograms() []pairing {
	return append(slices.Concat(pingpongs(), cmPrograms()),
		mckey(5),
		qperf("rc_bw rc_rdma_read_lat"),
		fio("write"),
		libfabric("-p verbs -e msg -I 20 -S 65536"),
		ucx("-t tag_bw -s 65536 -n 200 -w 10"),
	)
}

func TestPrograms(t *testing.T) {
	a, b := rocedPair(t, testnet.Link{})
	runAll(t, a, b, commonPrograms()...)
	expectNoClients(t, a, b)
}

func TestPerftest(t *testing.T) {
	a, b := rocedPair(t, testnet.Link{})
	runAll(t, a, b, perftests("-n 100")...)
	runAll(t, a, b,
		perftest("ib_write_bw", "-n 100 -R"), perftest("ib_send_lat", "-n 100 -R"),
		perftest("ib_send_bw", "-n 100 -b"), perftest("ib_read_bw", "-n 100 -q 16"), perftest("ib_write_bw", "-n 5 -a"),
	)
	expectNoClients(t, a, b)
}

// rxePair is roced and a guest with the kernel's soft-RoCE, on one switch.
func rxePair(t *testing.T, vm testnet.VM) (roced, rxe end) {
	sw := testnet.NewSwitch(t, testnet.Link{})
	roced = onRoced(sw.AddHost())
	rxe = end{Host: sw.AddGuest(vm)}
	rxe.Run("ping -c 1", roced.Addr4) // rxe does not wait for ARP
	return roced, rxe
}

// rxe serves one QP at a time, so in an emulated guest a request can wait for longer than
// perftest's default time-out allows. TestSoakKernelRxeKeepsQPsWaiting shows it without roced.
const patient = "-u 20 "

func TestKernelRxeAsPeer(t *testing.T) {
	roced, rxe := rxePair(t, testnet.VM{})
	pairings := []pairing{
		rping,
		perftest("ib_write_bw", patient+"-n 20"), perftest("ib_read_bw", patient+"-n 20 -s 4096"),
		perftest("ib_send_lat", patient+"-n 20"), perftest("ib_atomic_lat", patient+"-n 20"),
	}
	t.Run("roced serves", func(t *testing.T) { runAll(t, roced, rxe, pairings...) })
	// With -R, perftest's server tells the client to connect before it binds. Only a client on roced outlasts that on a busy machine.
	pairings = append(pairings, perftest("ib_read_bw", patient+"-n 20 -s 4096 -R"))
	t.Run("rxe serves", func(t *testing.T) { runAll(t, rxe, roced, pairings...) })
}

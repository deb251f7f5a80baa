//go:build soak

package stock

import (
	"fmt"
	"path/filepath"
	"regexp"
	"strconv"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

func TestSoakPerftest(t *testing.T) {
	a, b := rocedPair(t, testnet.Link{})
	runPerftest(t, a, b)
}

// Every rank has RC QPs to all the others, and they share the machine's cores with the nodes.
func TestSoakAllToAllOf64Ranks(t *testing.T) {
	const hosts, ranks = 4, 64
	testnet.Product(t)
	script := fmt.Sprintf("mpirun -n %d %s -x UCX_RC_VERBS_TIMEOUT=67ms %s short; for i in {1..%d}; do rocectl lab exec h$i -- rocectl stat; done",
		ranks, openMPIOverUCX, testnet.BuildMPI(t, checkMPI), hosts)
	output := testnet.NewHost(t).Run("rocectl lab --hosts", hosts, "--xdp-mode auto -- bash -ec", testnet.Quote(script))
	for rank := range ranks {
		expectOutput(t, output, fmt.Sprintf("ok rank %d of %d", rank, ranks))
	}
	total := func(counter string) (sum int) {
		for _, match := range regexp.MustCompile(` `+counter+` +(\d+)`).FindAllStringSubmatch(output, -1) {
			n, _ := strconv.Atoi(match[1])
			sum += n
		}
		return sum
	}
	sent, again := total("sent_pkts"), total("retransmitted_pkts")
	t.Logf("%d packets, of which %d were repeats", sent, again)
	if sent < 4*ranks*ranks || again > sent/10 {
		t.Error("want the largest messages among them, and under a tenth of repeats")
	}
}

func TestSoakCheckedPerftest(t *testing.T) {
	a, b := checkedPair(t)
	runPerftest(t, a, b)
}

func runPerftest(t *testing.T, a, b end) {
	runAll(t, a, b, perftests("", "-R", "-b", "-q 16", "-a -n 20", "-R -b -q 16")...)
	runAll(t, a, b,
		perftest("ib_send_bw", "-e"), perftest("ib_send_bw", "--use-srq"), perftest("ib_write_bw", "--odp"),
		perftest("ib_write_bw", "-l 20 -s 64"), perftest("ib_write_lat", "-I 128"), perftest("ib_atomic_lat", "-A CMP_AND_SWAP"),
		perftest("ib_write_bw", "-c UC"), perftest("ib_send_lat", "-c UC"), perftest("ib_send_lat", "-c UD"),
	)
	expectNoClients(t, a, b)
}

func TestSoakPrograms(t *testing.T) {
	for name, c := range map[string]struct {
		link        testnet.Link
		mode, flags string
	}{
		"default":        {mode: "auto"},
		"native, 4 KiB":  {link: testnet.Link{MTU: 4200}, mode: "native"},
		"checked":        {mode: "auto", flags: "--check"},
		"socket, no XDP": {mode: "off"},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := rocedPair(t, c.link, "--xdp-mode", c.mode)
			a.flags, b.flags = c.flags, c.flags
			runAll(t, a, b, pingpongs()...)
			runAll(t, a, b, cmPrograms()...)
			runAll(t, a, b,
				qperf("rc_bw rc_bi_bw rc_lat rc_rdma_read_bw rc_rdma_read_lat rc_rdma_write_bw rc_rdma_write_lat rc_rdma_write_poll_lat"),
				mckey(5),
				qperf("rc_compare_swap_mr rc_fetch_add_mr"),
				fio("write"), fio("read"), fio("send"),
				libfabric("-p verbs -e msg -I 20 -S all"), libfabric("-p 'verbs;ofi_rxm' -e rdm -I 20 -S 65536"),
				libfabric("-p verbs -e dgram -I 20 -S 512"),
				ucx("-t tag_lat -n 1000 -w 10"), ucx("-t tag_bw -s 1048576 -n 100 -w 10"), ucx("-t ucp_put_bw -s 65536 -n 1000 -w 10"),
				ucx("-t ucp_get -s 65536 -n 1000 -w 10"), ucx("-t am_lat -x rc_verbs -d rxe_roced0:1 -n 1000 -w 10"),
			)
			expectNoClients(t, a, b)
		})
	}
}

func TestSoakKernelRxeAsPeer(t *testing.T)       { pairWithKernel(t, testnet.VM{}) }
func TestSoakNewestKernelRxeAsPeer(t *testing.T) { pairWithKernel(t, testnet.VM{Newest: true}) }

func pairWithKernel(t *testing.T, vm testnet.VM) {
	roced, rxe := rxePair(t, vm)
	pairings := append(perftests(patient+"-n 100", "-R", "-b", "-q 16"), cmPrograms()...)
	pairings = append(pairings, mckey(2000)) // rxe drops what is still queued when the sender exits
	t.Run("roced serves", func(t *testing.T) { runAll(t, roced, rxe, pairings...) })
	t.Run("rxe serves", func(t *testing.T) { runAll(t, rxe, roced, pairings...) })
}

// Debian 12's provider has neither FLUSH nor prefetch. conda-forge's has both.
func TestSoakNewerRdmaCore(t *testing.T) {
	prefix := currentOpenMPI(t)
	check := testnet.BuildC(t, "tests/stock/testdata/check-newer.c", linkWith(prefix), "-libverbs")
	roced, rxe := rxePair(t, testnet.VM{})

	expectOutput(t, roced.Run("rocectl run --", check, "prefetch speed"), "ok prefetch", "ok speed")
	expectOutput(t, roced.Run("rocectl run --", prefix+"/bin/ibv_devinfo -v"), "PORT_ACTIVE")
	for name, checks := range map[string]string{"verbs": verbsChecks, "process": processChecks, "fastpath": fastPathChecks} {
		roced.Run("LD_LIBRARY_PATH="+prefix+"/lib rocectl run --", buildCheck(t, name), checks)
	}

	flush := func(t *testing.T, target, initiator end) {
		peer := filepath.Join(testnet.Dir(t), "peer")
		start := func(e end, role string) (*testnet.Proc, string) {
			launcher := "rocectl run --"
			if e.node == nil {
				launcher = ""
			}
			p := e.In(t).Start("PEER="+peer+role, launcher, check, role)
			return p, p.Expect("ADDRESS (.*)\n")[1]
		}
		tell := func(e end, role, address string) {
			e.In(t).Run("mkdir -p", filepath.Dir(peer), "; echo", address, ">", peer, "; mv", peer, peer+role)
		}
		tp, targetAddress := start(target, "target")
		ip, initiatorAddress := start(initiator, "initiator")
		tell(target, "target", initiatorAddress)
		tp.Expect("ready")
		tell(initiator, "initiator", targetAddress)
		ip.Wait()
		tp.Wait()
	}
	t.Run("FLUSH to rxe", func(t *testing.T) { flush(t, rxe, roced) })
	t.Run("FLUSH from rxe", func(t *testing.T) { flush(t, roced, rxe) })
}

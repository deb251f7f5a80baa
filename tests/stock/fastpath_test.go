package stock

import (
	"testing"

	"github.com/roced/roced/tests/testnet"
)

const fastPathChecks = "gather-lists refused-sends refused-receives extended-cq datagrams short-payloads every-short-length shared-queues many-rings"

func TestFastPath(t *testing.T) {
	a := rocedAlone(t)
	runChecks(t, a, buildCheck(t, "fastpath"), fastPathChecks+" canary")
	expectNoClients(t, a)
}

func TestFaultsInTheFastPath(t *testing.T) {
	a := rocedAlone(t)
	_, err := a.node.Admin.AddFaults(t.Context(),
		"errno=ENOMEM,verb=ibv_post_send,nth=2", "errno=EAGAIN,verb=ibv_post_recv,nth=2", "errno=EBUSY,verb=ibv_post_srq_recv,nth=2",
		"errno=EIO,verb=ibv_poll_cq,nth=2", "errno=EPERM,verb=ibv_req_notify_cq,nth=2", "event=QP_FATAL,verb=ibv_post_send,nth=4")
	testnet.Check(t, err)
	runChecks(t, a, buildCheck(t, "faults"), "second-calls")
}

func TestSpinningThreadYields(t *testing.T) {
	runWithStoppedDaemon(t, buildCheck(t, "yield"), "yielding")
}

// A program that takes ibv_open_device from dlsym posts and polls through the stock provider.
func TestStockProvider(t *testing.T) {
	a := rocedAlone(t)
	runChecks(t, a, buildCheck(t, "verbs")+" stock-provider", verbsChecks)
	runChecks(t, a, buildCheck(t, "process")+" stock-provider", processChecks)
	expectNoClients(t, a)
}

func TestPlugins(t *testing.T) {
	a := rocedAlone(t)
	dir, sources := testnet.Dir(t), testnet.Path(t, "tests/stock/testdata/plugin")
	const shared = "&& cc -O2 -shared -fPIC -o"
	a.Run("cd", dir, "&& echo 'IBVERBS_1.1 { global: ibv_*; };' >versions && cc -o host", sources+"/host.c",
		shared, "libibverbs-foreign.so", sources+"/foreign.c -Wl,--version-script=versions",
		shared, "system.so", sources+"/plugin.c -libverbs",
		shared, "bundled.so", sources+"/plugin.c", dir+"/libibverbs-foreign.so")
	for plugin, poster := range map[string]string{"system.so": "libroced-preload.so", "bundled.so": "libibverbs-foreign.so"} {
		for _, function := range []string{"open_by_call", "open_by_tail_call"} {
			expectOutput(t, a.Run("rocectl run --", dir+"/host", dir+"/"+plugin, function), "posts by .*/"+poster)
		}
	}
}

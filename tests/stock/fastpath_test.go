package stock

import (
	"testing"

	"github.com/roced/roced/tests/testnet"
)

const fastPathChecks = "gather-lists refused-sends refused-receives extended-cq datagrams short-payloads every-short-length shared-queues many-rings poll-after-deregistration verbs-within-a-poll"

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

func TestEveryWayOfLoadingLibibverbs(t *testing.T) {
	a, dir := rocedAlone(t), testnet.Dir(t)
	compile := "&& cc -O2 -Wall -Werror " + testnet.Path(t, "tests/stock/testdata/check-loading.c") + " -o"
	// As in a Python wheel, the copy and its provider know each other under another name.
	const rename = "sed s/libibverbs.so.1/libbundled.so.1/g"
	a.Run("cd", dir, "&& system=$(dirname $(cc -print-file-name=libibverbs.so)) && provider=$(ls $system/libibverbs/librxe-*.so)",
		"&&", rename, "$system/libibverbs.so.1 >libbundled.so.1 &&", rename, "$provider >bundled-${provider##*/librxe-}",
		compile, "loads -DLOADS", compile, "linked -libverbs",
		compile, "archive -Wl,-u,verbs_provider_rxe $system/librxe-*.a $system/libibverbs.a -l:libnl-route-3.so.200 -l:libnl-3.so.200")
	for way, command := range map[string]string{
		"linked":       dir + "/linked",
		"dlsym":        dir + "/loads dlsym libibverbs.so.1",
		"dlvsym":       dir + "/loads dlvsym libibverbs.so",
		"renamed copy": "env RDMAV_DRIVERS=" + dir + "/bundled " + dir + "/loads dlsym " + dir + "/libbundled.so.1",
		"libibverbs.a": dir + "/archive",
	} {
		t.Run(way, func(t *testing.T) {
			_, err := a.node.Admin.AddFaults(t.Context(), "errno=ENOMEM,verb=ibv_post_send,nth=2")
			testnet.Check(t, err)
			expectOutput(t, a.In(t).Run("rocectl run --", command), "^ok")
			a.In(t).Run("rocectl fault clear")
		})
	}
}

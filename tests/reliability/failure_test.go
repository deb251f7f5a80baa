package reliability_test

import (
	"errors"
	"testing"
	"time"

	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

// expectFailure waits for a transfer to end with one of the errors. The retries of a QP from
// Connect take 2.1 s; the rest of the bound is for a busy machine.
func expectFailure(t *testing.T, transfer *background, want ...error) {
	t.Helper()
	start := time.Now()
	err := transfer.failure()
	took := time.Since(start)
	t.Logf("after %v: %v", took.Round(time.Millisecond), err)
	for _, w := range want {
		if errors.Is(err, w) && took < 30*time.Second {
			return
		}
	}
	t.Errorf("want one of %q within 30 s", want)
}

// The flow checks the data of every request that completes, up to the failure.
func TestDaemonKilled(t *testing.T) {
	for victim, name := range []string{"requester", "responder"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a, b := testnet.Pair(t, testnet.Link{})
			hosts, nodes := []*testnet.Host{a, b}, []*testnet.Node{a.Roced(), b.Roced()}
			survivor := nodes[1-victim]
			descriptors := settledDescriptors(t, a, b, survivor)

			f := newFlow(t, a, b)
			transfer := repeat(t, f.step)
			// The survivor has requests of its own under way, and learns of the death from their retries.
			mine, theirs := connect(t, []*verbs.QP{f.to, f.from}[victim].PD(), []*verbs.QP{f.from, f.to}[victim].PD())
			stream := repeat(t, bulk(t, mine, must(theirs.PD().Alloc(bulkSize, allAccess)).Remote(0), 4))
			transfer.advance(5)
			stream.advance(5)

			nodes[victim].Kill()
			expectFailure(t, stream, verbs.StatusRetryExceeded)
			expectFailure(t, transfer, verbs.ErrDeviceLost, verbs.StatusRetryExceeded)
			f.close()
			expectNoLeak(t, survivor, descriptors)

			hosts[victim].Roced()
			newFlow(t, a, b).run(t, 64)
		})
	}
}

// settledDescriptors counts a node's descriptors after a first client has come and gone.
func settledDescriptors(t *testing.T, a, b *testnet.Host, n *testnet.Node) int {
	t.Helper()
	f := newFlow(t, a, b)
	f.run(t, 1)
	f.close()
	expectNoLeak(t, n, 1<<20)
	fewest := n.Usage().Descriptors
	for range 10 { // the admin connection is still closing
		time.Sleep(5 * time.Millisecond)
		fewest = min(fewest, n.Usage().Descriptors)
	}
	return fewest
}

func TestLinkDown(t *testing.T) {
	a, b := testnet.Pair(t, testnet.Link{})
	node := a.Roced()
	b.Roced()
	descriptors := settledDescriptors(t, a, b, node)
	there, back := newFlow(t, a, b), newFlow(t, b, a)
	transfers := []*background{repeat(t, there.step), repeat(t, back.step)}
	for _, transfer := range transfers {
		transfer.advance(5)
	}

	a.Run("ip link set eth0 down")
	for _, transfer := range transfers {
		expectFailure(t, transfer, verbs.StatusRetryExceeded, verbs.StatusFlushed)
	}
	a.Run("ip link set eth0 up")
	for _, qp := range []*verbs.QP{there.from, there.to} {
		testnet.Eventually(t, "the port to come up", func() bool { return must(qp.PD().Device().Port()).Active })
	}
	there.close()
	back.close()
	expectNoLeak(t, node, descriptors)
	newFlow(t, a, b).run(t, 64)
}

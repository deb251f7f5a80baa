package reliability_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"
	"testing"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

// Each client misbehaves on the one worker that also serves a bystander's verified transfer.
func TestClientHarmsOnlyItself(t *testing.T) {
	blocks := func(t *testing.T, client *testnet.Proc, stream *background, bystander *background) {
		client.Expect("a reader waits")
		bystander.advance(20)
		expectFailure(t, stream, verbs.StatusRetryExceeded, verbs.StatusRemoteAccess, verbs.StatusRemoteOperation)
	}
	for _, tc := range []struct {
		name, habit string
		// then goes on while the client's peer writes to it. Without it, the peer does nothing.
		then func(t *testing.T, client *testnet.Proc, stream, bystander *background)
	}{
		{"killed", "write", func(t *testing.T, client *testnet.Proc, stream, _ *background) {
			stream.advance(5)
			client.Kill()
			expectFailure(t, stream, verbs.StatusRetryExceeded, verbs.StatusRemoteAccess, verbs.StatusRemoteOperation)
		}},
		{"stopped", "write", func(_ *testing.T, client *testnet.Proc, stream, bystander *background) {
			client.Signal(syscall.SIGSTOP)
			bystander.advance(20)
			stream.advance(20) // one-sided operations need no help from the process
			stream.stop()
		}},
		{"unmaps its memory", "unmap", func(t *testing.T, _ *testnet.Proc, stream, _ *background) {
			expectFailure(t, stream, verbs.StatusRemoteAccess, verbs.StatusRemoteOperation)
		}},
		{"registers pages that block", "block", blocks},
		{"maps pages that block over a region", "block-later", blocks},
		{"scribbles on its rings", "scribble", nil},
		{"never reads its socket", "deaf", nil},
	} {
		t.Run(tc.name, func(t *testing.T) {
			t.Parallel()
			a, b := testnet.Pair(t, testnet.Link{})
			a.Roced()
			node := b.Roced("--workers 1")
			descriptors := settledDescriptors(t, a, b, node)
			f := newFlow(t, a, b)
			bystander := repeat(t, f.stroll)

			client, qp, region := startClient(t, b, tc.habit, open(t, a))
			if tc.then != nil {
				tc.then(t, client, repeat(t, bulk(t, qp, region, 4)), bystander)
			}
			bystander.advance(5)
			must(node.Admin.QPs(patience(t), admin.Filter{}))
			must(node.Admin.Resources(patience(t), admin.Filter{}))
			newcomer := newFlow(t, a, b)
			newcomer.run(t, 32)
			newcomer.close()

			client.Kill()
			bystander.advance(5)
			bystander.stop()
			f.close()
			expectNoLeak(t, node, descriptors)
		})
	}
}

// The kernel holds the blocked thread, and so the old process, until the FUSE server ends.
// The interface and the run directory must be free before that.
func TestDaemonRestartsWhileACopyBlocks(t *testing.T) {
	a, b := testnet.Pair(t, testnet.Link{})
	a.Roced()
	node := b.Roced()
	client, qp, region := startClient(t, b, "block", open(t, a))
	testnet.Check(t, qp.PostSend(verbs.SendWR{Op: verbs.OpWrite, Inline: []byte{1}, Remote: region}))
	client.Expect("a reader waits")
	node.Signal(syscall.SIGTERM)
	testnet.Eventually(t, "the daemon to exit", func() bool {
		stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", node.PID))
		return err != nil || bytes.Contains(stat, []byte(") Z "))
	})
	b.Roced()
	newFlow(t, a, b).run(t, 32)
	if !client.Running() {
		t.Error("the daemon gave way only when the client had ended")
	}
}

func TestKeysOfAnotherClientAreUseless(t *testing.T) {
	_, b := testnet.Pair(t, testnet.Link{})
	b.Roced()
	// The two clients have made the same objects in the same order, so their handles are equal.
	owner, thief := open(t, b), open(t, b)
	secret, loot := must(owner.Alloc(4096, allAccess)), must(thief.Alloc(4096, allAccess))
	copy(secret.Bytes(), flowSource)

	inner, other := connect(t, thief, thief)
	testnet.Check(t, other.PostRecv(verbs.RecvWR{Local: loot.SGE(0, 4096)}))
	if err := do(patience(t), inner, verbs.SendWR{Local: secret.SGE(0, 4096)}); !errors.Is(err, verbs.StatusLocalProtection) {
		t.Errorf("a SEND from another's L_Key gave %v", err)
	}
	for _, op := range []verbs.Op{verbs.OpRead, verbs.OpWrite} {
		inner, _ := connect(t, thief, thief)
		if err := do(patience(t), inner, verbs.SendWR{Op: op, Local: loot.SGE(0, 4096), Remote: secret.Remote(0)}); !errors.Is(err, verbs.StatusRemoteAccess) {
			t.Errorf("a %v with another's R_Key gave %v", op, err)
		}
	}
	if !bytes.Equal(secret.Bytes(), flowSource[:4096]) || !bytes.Equal(loot.Bytes(), make([]byte, 4096)) {
		t.Error("bytes crossed from one client to the other")
	}
}

func TestNumbersAreScatteredAndNotReused(t *testing.T) {
	a, _ := testnet.Pair(t, testnet.Link{})
	draw := func(n int) (keys, qpns []uint32) {
		node := a.Roced()
		defer node.Stop()
		pd, memory := open(t, a), make([]byte, 64)
		cq := must(pd.Device().CreateCQ(256))
		for range n {
			region, qp := must(pd.Register(memory, allAccess)), must(pd.CreateQP(verbs.QPConfig{SendCQ: cq, RecvCQ: cq}))
			keys, qpns = append(keys, region.Remote(0).Key), append(qpns, qp.Number())
			testnet.Check(t, errors.Join(region.Close(), qp.Close()))
		}
		return keys, qpns
	}
	keys, qpns := draw(1000)
	keysAgain, qpnsAgain := draw(4)
	for name, numbers := range map[string][2][]uint32{"keys": {keys, keysAgain}, "QP numbers": {qpns, qpnsAgain}} {
		first, steps := numbers[0], map[uint32]bool{}
		for i := 1; i < len(first); i++ {
			steps[first[i]-first[i-1]] = true
		}
		distinct := len(slices.Compact(slices.Sorted(slices.Values(first))))
		if distinct != len(first) || len(steps) < len(first)*9/10 || slices.Equal(first[:4], numbers[1]) {
			t.Errorf("%s: %d of %d differ, by %d different steps; they start %x, and after a restart %x",
				name, distinct, len(first), len(steps), first[:4], numbers[1])
		}
	}
}

// With QP 1's Q_Key, any user could speak for the node's connection manager, from any port.
func TestClientCannotSendToQP1(t *testing.T) {
	const gsiQKey = 0x80010000
	a, b := testnet.Pair(t, testnet.Link{})
	a.Roced()
	node := b.Roced()
	pd := open(t, a)
	if _, err := pd.CreateQP(verbs.QPConfig{Type: verbs.UD, QKey: gsiQKey}); !errors.Is(err, syscall.EPERM) {
		t.Errorf("a QP with the Q_Key of QP 1 gave %v, want EPERM", err)
	}
	// In a request, that Q_Key stands for the QP's own.
	qp := must(pd.CreateQP(verbs.QPConfig{Type: verbs.UD, QKey: 7}))
	to := verbs.Destination{AH: must(pd.CreateAH(verbs.Address{Dest: b.Addr4})), QP: 1, QKey: gsiQKey}
	testnet.Check(t, do(patience(t), qp, verbs.SendWR{Local: must(pd.Alloc(256, allAccess)).SGE(0, 256), To: to}))
	node.Until("the datagram to be dropped", func() bool { return node.Counter("bad_qkey_pkts") == 1 })
}

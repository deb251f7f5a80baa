package reliability_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"testing"

	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

// echoes WRITEs to a peer's region, READs the bytes back and counts the round there with an atomic.
func echoes(ctx context.Context, qp *verbs.QP, peer verbs.Remote, rounds int) error {
	const size = 5000
	local := must(qp.PD().Alloc(8+2*size, allAccess))
	count, out, back := local.Bytes()[:8], local.Bytes()[8:][:size], local.Bytes()[8+size:]
	for round := range rounds {
		copy(out, flowSource[round*997:])
		chain := []verbs.SendWR{
			{Op: verbs.OpWrite, Local: local.Locate(out), Remote: peer.Add(8), Flags: verbs.Unsignaled},
			{Op: verbs.OpRead, Local: local.Locate(back), Remote: peer.Add(8), Flags: verbs.Unsignaled},
		}
		if err := qp.PostSend(chain...); err != nil {
			return err
		}
		if err := do(ctx, qp, verbs.SendWR{Op: verbs.OpFetchAdd, Local: local.Locate(count), Remote: peer, Value: 1}); err != nil {
			return fmt.Errorf("round %d: %w", round, err)
		}
		if n := binary.NativeEndian.Uint64(count); n != uint64(round) || !bytes.Equal(back, out) {
			return fmt.Errorf("%w: round %d was counted as %d, or its data differs", errWrong, round, n)
		}
	}
	return nil
}

// Each end is requester and responder at once.
func testLossWithKernelPeer(t *testing.T, rounds int) {
	sw := testnet.NewSwitch(t, testnet.Link{Cut: true})
	a := sw.AddHost()
	a.Roced()
	guest := sw.AddGuest(testnet.VM{})
	a.Run("ping -c1", guest.Addr4)
	sw.Lose(0.1)

	kernel, qp, region := startClient(t, guest, "echo", open(t, a), rounds)
	testnet.Check(t, echoes(patience(t), qp, region, rounds))
	kernel.Expect("verified")
	t.Logf("%d rounds each way, %d packets lost", rounds, sw.Hits())
	if sw.Hits() == 0 {
		t.Error("the switch lost nothing")
	}
}

func TestLossWithKernelPeer(t *testing.T) { testLossWithKernelPeer(t, 12) }

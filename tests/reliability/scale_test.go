package reliability_test

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

// A crowd is many connected QPs with one CQ at each end.
type crowd struct {
	from, to       *verbs.PD
	fromCQ, toCQ   *verbs.CQ
	target         *verbs.Region
	members        []*verbs.QP
	sender, server *testnet.Node
}

func newCrowd(t *testing.T, most int) *crowd {
	a, b := testnet.Pair(t, testnet.Link{})
	limit := fmt.Sprint("--max-client-qps ", most, " --workers ", 1+most/abi.QPSlots)
	c := &crowd{sender: a.Roced(limit), server: b.Roced(limit)}
	c.from, c.to = open(t, a), open(t, b)
	c.fromCQ, c.toCQ = must(c.from.Device().CreateCQ(most)), must(c.to.Device().CreateCQ(16))
	c.target = must(c.to.Alloc(4096, allAccess))
	return c
}

// grow adds QPs until there are n, and has each carry a message, so that nothing is left to set up.
func (c *crowd) grow(t *testing.T, n int) time.Duration {
	start := time.Now()
	usual := func(a *verbs.QPAttr) { a.Timeout = 14 }
	caps := verbs.QPCaps{MaxSendWR: 4, MaxRecvWR: 4}
	for len(c.members) < n {
		qp := must(c.from.CreateQP(verbs.QPConfig{SendCQ: c.fromCQ, RecvCQ: c.fromCQ, Caps: caps}))
		peer := must(c.to.CreateQP(verbs.QPConfig{SendCQ: c.toCQ, RecvCQ: c.toCQ, Caps: caps}))
		testnet.Check(t, errors.Join(qp.Connect(must(peer.Endpoint()), usual), peer.Connect(must(qp.Endpoint()))))
		testnet.Check(t, do(t.Context(), qp, c.ping()))
		c.members = append(c.members, qp)
	}
	return time.Since(start)
}

func (c *crowd) ping() verbs.SendWR {
	return verbs.SendWR{Op: verbs.OpWrite, Inline: []byte("ping"), Remote: c.target.Remote(0)}
}

func testManyQPs(t *testing.T, n int) {
	c := newCrowd(t, n)
	c.grow(t, 1)
	before := c.sender.Usage()
	took := c.grow(t, n)
	after := c.sender.Usage()
	each := (after.Private - before.Private) / n
	t.Logf("%d QPs in %v; %d bytes each beyond their rings", n, took, each)
	limit := 16 << 10
	if testnet.Race {
		limit *= 8 // the detector's shadow memory
	}
	if each > limit || after.Descriptors > before.Descriptors {
		t.Errorf("%d bytes for each QP (limit %d), and %d more descriptors", each, limit, after.Descriptors-before.Descriptors)
	}
	expectIdle(t, c.sender)

	for _, qp := range c.members {
		testnet.Check(t, qp.Modify(verbs.QPAttr{State: verbs.StateError}, verbs.AttrState))
	}
	expectIdle(t, c.sender)
	testnet.Check(t, c.members[0].PostRecv(verbs.RecvWR{}))
	if _, err := c.fromCQ.Next(patience(t)); !errors.Is(err, verbs.StatusFlushed) {
		t.Errorf("a receive that was posted to a failed QP: %v", err)
	}

	for _, qp := range c.members {
		testnet.Check(t, qp.Close())
	}
	testnet.Eventually(t, "the node to give back most of the QPs' memory", func() bool {
		return testnet.Race || c.sender.Usage().Private-before.Private < (after.Private-before.Private)/2
	})
}

func expectIdle(t *testing.T, node *testnet.Node) {
	t.Helper()
	testnet.Eventually(t, "the node to use under 1% of a core, with its workers asleep", func() bool {
		sleeps := node.Counter("worker_sleeps")
		cpu := node.Usage().CPU
		time.Sleep(time.Second / 2)
		return node.Usage().CPU-cpu < time.Second/200 && node.Counter("worker_sleeps")-sleeps < 3
	})
}

func TestManyQPs(t *testing.T) { testManyQPs(t, 4000) }

func testLargeMessage(t *testing.T, size int) {
	a, b := testnet.Pair(t, testnet.Link{})
	a.Roced()
	b.Roced()
	from, to := connect(t, open(t, a), open(t, b))
	private := must(from.PD().Register(random(2, size), allAccess))
	shared := must(to.PD().Alloc(size, allAccess))
	testnet.Check(t, to.PostRecv(verbs.RecvWR{Local: shared.SGE(0, size)}))
	for _, op := range []verbs.Op{verbs.OpSend, verbs.OpRead, verbs.OpWrite} {
		source, target := private.Bytes(), shared.Bytes()
		if op == verbs.OpRead {
			source, target = target, source
		}
		clear(target)
		start := time.Now()
		testnet.Check(t, do(patience(t), from, verbs.SendWR{Op: op, Local: private.SGE(0, size), Remote: shared.Remote(0)}))
		t.Logf("%v of %d MiB in %v", op, size>>20, time.Since(start))
		if !bytes.Equal(target, source) {
			t.Fatalf("%v: the data differs", op)
		}
	}
	if got := must(to.RecvCQ().Next(patience(t))); got.Length != size {
		t.Errorf("a SEND of %d bytes arrived with %d", size, got.Length)
	}
}

func TestLargeMessage(t *testing.T) { testLargeMessage(t, 32<<20+1) }

// On one worker, a small message that is posted after a huge one overtakes it, both when the
// requester has the bulk to send and when the responder has.
func TestSmallMessageOvertakesBulk(t *testing.T) {
	const size = 64 << 20
	a, b := testnet.Pair(t, testnet.Link{})
	a.Roced("--workers 1")
	b.Roced("--workers 1")
	from, to := open(t, a), open(t, b)
	here, there := must(from.Alloc(size, allAccess)), must(to.Alloc(size, allAccess))
	cq := must(from.Device().CreateCQ(2))
	huge, small := must(from.CreateQP(verbs.QPConfig{SendCQ: cq})), must(from.CreateQP(verbs.QPConfig{SendCQ: cq}))
	join(t, huge, must(to.CreateQP(verbs.QPConfig{})))
	join(t, small, must(to.CreateQP(verbs.QPConfig{})))

	for _, op := range []verbs.Op{verbs.OpWrite, verbs.OpRead} {
		overtakes := func(int) bool {
			testnet.Check(t, huge.PostSend(verbs.SendWR{Op: op, Local: here.SGE(0, size), Remote: there.Remote(0)}))
			time.Sleep(2 * time.Millisecond)
			testnet.Check(t, small.PostSend(verbs.SendWR{Op: op, Local: here.SGE(0, 64), Remote: there.Remote(0)}))
			first, _ := must(cq.Next(patience(t))), must(cq.Next(patience(t)))
			return first.QP == small.Number()
		}
		// One try can lose to a busy machine that keeps this process waiting between the two posts.
		if !slices.ContainsFunc(make([]int, 8), overtakes) {
			t.Errorf("a small %v always waited for a huge one", op)
		}
	}
}

package verbs_test

import (
	"context"
	"encoding/binary"
	"errors"
	"regexp"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

// numbered makes a chain of n SENDs, each of which carries its ID.
func numbered(first, n int) (sends []verbs.SendWR, receives []verbs.RecvWR) {
	for id := first; id < first+n; id++ {
		sends = append(sends, verbs.SendWR{ID: uint64(id), Op: verbs.OpSendImm, Imm: uint32(id)})
		receives = append(receives, verbs.RecvWR{ID: uint64(id)})
	}
	return sends, receives
}

// inOrder takes n completions, whose IDs must count up from first.
func (r *rig) inOrder(cq *verbs.CQ, first, n int) {
	r.Helper()
	for id := first; id < first+n; id++ {
		if c := r.next(cq); c.ID != uint64(id) || c.Flags&verbs.HasImm != 0 && c.Op == verbs.OpRecv && c.Imm != uint32(id) {
			r.Fatalf("got the completion %+v, want that of request %d", c, id)
		}
	}
}

var smallQueues = verbs.QPConfig{Caps: verbs.QPCaps{MaxSendWR: 7, MaxRecvWR: 7}}

func testChainWraps(r *rig) {
	a, b := r.pair(smallQueues, smallQueues)
	for first := 0; first < 100; first += 5 { // so a chain starts in every slot
		sends, receives := numbered(first, 5)
		r.ok(b.PostRecv(receives...))
		r.ok(a.PostSend(sends...))
		r.inOrder(a.SendCQ(), first, 5)
		r.inOrder(b.RecvCQ(), first, 5)
	}
}

// overflowed checks that a chain of numbered requests stopped at a full queue, and says how many fitted.
func (r *rig) overflowed(err error, first, atLeast int) int {
	r.Helper()
	post, ok := errors.AsType[*verbs.PostError](err)
	if !ok || !errors.Is(err, verbs.ErrQueueFull) || post.Index < atLeast || post.ID != uint64(first+post.Index) {
		r.Fatalf("got %v, want a full queue after at least %d requests", err, atLeast)
	}
	return post.Index
}

func testChainOverflows(r *rig) {
	a, b := r.pair(smallQueues, verbs.QPConfig{})
	sends, receives := numbered(1000, 2000)
	fitted := r.overflowed(a.PostSend(sends...), 1000, a.Caps().MaxSendWR) // no receive is posted, so none completes
	equal(r, "requests that fit a full queue", r.overflowed(a.PostSend(sends[fitted:]...), 1000+fitted, 0), 0)
	r.overflowed(b.PostRecv(receives...), 1000, b.Caps().MaxRecvWR)
	r.inOrder(a.SendCQ(), 1000, fitted)
	r.inOrder(b.RecvCQ(), 1000, fitted)
	r.quiet("past the requests that fitted", b.RecvCQ())

	r.ok(a.PostSend(sends[fitted]))
	r.inOrder(b.RecvCQ(), 1000+fitted, 1)
}

func testNoAllocation(r *rig) {
	a, b := r.pair(verbs.QPConfig{Caps: verbs.QPCaps{MaxSendWR: 1000}}, verbs.QPConfig{Caps: verbs.QPCaps{MaxRecvWR: 1000}})
	here, there, inline := r.region(r.a, 64), r.region(r.b, 64), make([]byte, 16)
	var (
		done [8]verbs.Completion
		errs [4]error
	)
	allocations := testing.AllocsPerRun(300, func() {
		errs[0] = b.PostRecv(verbs.RecvWR{Local: there.SGE(0, 64)})
		errs[1] = a.PostSend(
			verbs.SendWR{Op: verbs.OpWrite, Flags: verbs.Unsignaled, Inline: inline, Remote: there.Remote(0)},
			verbs.SendWR{Local: here.SGE(0, 64)})
		_, errs[2] = a.SendCQ().Poll(done[:])
		_, errs[3] = b.RecvCQ().Poll(done[:])
	})
	r.ok(errors.Join(errs[:]...))
	equal(r, "allocations in a round", allocations, 0)
}

func testConcurrentPosts(r *rig) {
	const posters, each = 4, 100
	a, _ := r.pair()
	here, there := r.region(r.a, 8*posters), must(r.b.pd.Alloc(8, anyAccess))(r)
	var running sync.WaitGroup
	for i := range posters {
		running.Go(func() {
			for range each {
				err := a.PostSend(verbs.SendWR{Op: verbs.OpFetchAdd, Local: here.SGE(8*i, 8), Remote: there.Remote(0), Value: 1})
				err = errors.Join(err, second(a.SendCQ().Next(r.ctx)))
				if err != nil {
					r.Error(err)
					return
				}
			}
		})
	}
	running.Wait()
	equal(r, "the sum", binary.NativeEndian.Uint64(there.Bytes()), posters*each)
}

func testSRQ(r *rig) {
	srq, cq := must(r.b.pd.CreateSRQ(verbs.SRQAttr{MaxWR: 7}))(r), must(r.b.dev.CreateCQ(100))(r)
	shared := verbs.QPConfig{SRQ: srq, RecvCQ: cq}
	a1, b1 := r.pair(verbs.QPConfig{}, shared)
	a2, b2 := r.pair(verbs.QPConfig{}, shared)
	sends, receives := numbered(0, 20)
	r.ok(srq.PostRecv(receives[:4]...))
	r.ok(srq.SetLimit(3))
	equal(r, "the limit", must(srq.Query())(r).Limit, 3)
	for i, qps := range [][2]*verbs.QP{{a1, b1}, {a2, b2}} {
		r.do(qps[0], sends[i])
		c := r.next(cq)
		equal(r, "the receive and its QP", [2]uint64{c.ID, uint64(c.QP)}, [2]uint64{uint64(i), uint64(qps[1].Number())})
	}
	equal(r, "the SRQ at its limit", r.event(r.b, verbs.EventSRQLimit).SRQ, srq)

	if err := srq.Resize(40); r.b.dev.Info().Hardware && err != nil {
		r.Logf("this NIC has no resizing of SRQs\n%v", err)
		return
	} else if err != nil || must(srq.Query())(r).MaxWR < 40 {
		r.Fatalf("Resize(40): %v, %+v", err, must(srq.Query())(r))
	}
	r.ok(srq.PostRecv(receives[4:]...))
	r.ok(a1.PostSend(sends[2:]...))
	r.inOrder(cq, 2, 18)
}

func testResizeCQ(r *rig) {
	cq := must(r.a.dev.CreateCQ(7))(r)
	a, b := r.pair(verbs.QPConfig{SendCQ: cq})
	sends, receives := numbered(0, 100)
	r.ok(errors.Join(b.PostRecv(receives...), a.PostSend(sends[:5]...)))
	r.inOrder(b.RecvCQ(), 0, 5)
	if r.lacks("resizing of CQs", cq.Resize(100)) {
		return
	}
	if cq.Depth() < 100 {
		r.Errorf("after Resize(100) the depth is %d", cq.Depth())
	}
	r.ok(a.PostSend(sends[5:]...))
	r.inOrder(b.RecvCQ(), 5, 95)
	r.inOrder(cq, 0, 100)
}

func testOverflowCQ(r *rig) {
	cq := must(r.a.dev.CreateCQ(1))(r)
	a, _ := r.pair(verbs.QPConfig{SendCQ: cq, Caps: verbs.QPCaps{MaxSendWR: 2*cq.Depth() + 8}})
	for range 2*cq.Depth() + 8 {
		r.ok(a.PostSend(verbs.SendWR{Op: verbs.OpWrite}))
	}
	equal(r, "the CQ that failed", r.event(r.a, verbs.EventCQError).CQ, cq)
	var err error
	for err == nil {
		_, err = cq.Wait(r.ctx, make([]verbs.Completion, 1))
	}
	r.fails("waiting on it", err, verbs.ErrCQOverflow)
}

func testWait(r *rig) {
	a, b := r.pair()
	cq := b.RecvCQ()
	next := func(ctx context.Context) func() error { return func() error { return second(cq.Next(ctx)) } }
	early, cancel := context.WithCancel(r.ctx)
	gaveUp, first, other := background(next(early)), background(next(r.ctx)), background(next(r.ctx))
	cancel()
	r.fails("a wait whose context ends", <-gaveUp, context.Canceled)
	sends, receives := numbered(0, 2)
	r.ok(errors.Join(b.PostRecv(receives...), a.PostSend(sends...)))
	r.ok(errors.Join(<-first, <-other))
	equal(r, "completions left", must(cq.Poll(make([]verbs.Completion, 1)))(r), 0)
}

func testWaitSolicited(r *rig) {
	a, b := r.pair()
	sends, receives := numbered(0, 2)
	r.ok(b.PostRecv(receives...))
	var n int
	woken := background(func() (err error) {
		n, err = b.RecvCQ().WaitSolicited(r.ctx, make([]verbs.Completion, 4))
		return err
	})
	testnet.Eventually(r, "the waiter to sleep", func() bool { return asleepIn("WaitSolicited") })
	r.do(a, sends[0])
	time.Sleep(aWhile)
	sends[1].Flags = verbs.Solicited
	r.do(a, sends[1])
	r.ok(<-woken)
	equal(r, "completions at the one wake-up", n, 2)
}

// asleepIn says whether a goroutine is blocked under a function of that name.
func asleepIn(function string) bool {
	stacks := make([]byte, 1<<20)
	return regexp.MustCompile(`\[select.*\n(.+\n)*.*\.` + function + `\(`).Match(stacks[:runtime.Stack(stacks, true)])
}

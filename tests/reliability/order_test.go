package reliability_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

// trial is how long a test looks for a fault that depends on timing.
const trial = 400 * time.Millisecond

// A program may poll a WRITE's last byte, and then read the rest.
func TestLastByteOfEachWriteShowsLast(t *testing.T) {
	const slots, size, cacheLine = 8, 1024, 64
	inEachSetup(t, func(t *testing.T, a, b *testnet.Host) {
		from, to := connect(t, open(t, a), open(t, b))
		source, ctx := must(from.PD().Alloc(size, allAccess)), patience(t)
		private := must(to.PD().Register(make([]byte, slots*size), allAccess))
		shared := must(to.PD().Alloc(slots*size, allAccess))
		for round, start := 0, time.Now(); time.Since(start) < trial; round++ {
			target, value := private, byte(round%255+1)
			if round%8 == 7 {
				target = shared
			}
			copy(source.Bytes(), bytes.Repeat([]byte{value}, size))
			clear(target.Bytes())
			var chain []verbs.SendWR
			for i := range slots {
				chain = append(chain, verbs.SendWR{Op: verbs.OpWrite, Flags: verbs.Unsignaled, Local: source.SGE(0, size), Remote: target.Remote(i * size)})
			}
			chain[slots-1].Flags = 0
			testnet.Check(t, from.PostSend(chain...))

			slot := target.Bytes()[round%(slots-1)*size:][:size]
			for spins := 1; atomic.LoadUint32((*uint32)(unsafe.Pointer(&slot[size-4]))) == 0; spins++ {
				if spins%(1<<16) == 0 {
					testnet.Check(t, ctx.Err())
				}
			}
			for i := size - 1 - cacheLine; i >= 0; i -= cacheLine {
				if slot[i] != value {
					t.Fatalf("round %d: the last byte of a WRITE showed before byte %d", round, i)
				}
			}
			must(from.SendCQ().Next(ctx))
		}
	})
}

func TestSendCompletesBeforeItsReply(t *testing.T) {
	// talk sends and receives in turns. All of the QP's completions come on one CQ.
	talk := func(ctx context.Context, qp *verbs.QP, first bool) error {
		const rounds = 500
		memory := must(qp.PD().Register(make([]byte, 8192), allAccess))
		for turn := range 2 * rounds {
			want := verbs.OpRecv
			if first == (turn%2 == 0) {
				want = verbs.OpSend
				err := errors.Join(qp.PostRecv(verbs.RecvWR{Local: memory.SGE(4096, 4096)}),
					qp.PostSend(verbs.SendWR{Local: memory.SGE(0, []int{0, 64, 4096}[turn%3])}))
				if err != nil {
					return err
				}
			}
			c, err := qp.SendCQ().Next(ctx)
			if err != nil {
				return err
			}
			if c.Op != want {
				return errors.New("a reply completed before the SEND that it answers")
			}
		}
		return nil
	}
	inEachSetup(t, func(t *testing.T, a, b *testnet.Host) {
		newQP := func(h *testnet.Host) *verbs.QP {
			pd := open(t, h)
			cq := must(pd.Device().CreateCQ(16))
			return must(pd.CreateQP(verbs.QPConfig{SendCQ: cq, RecvCQ: cq}))
		}
		first, second := newQP(a), newQP(b)
		testnet.Check(t, second.PostRecv(verbs.RecvWR{})) // for the first message, which is empty
		join(t, first, second)
		ctx, results := patience(t), make(chan error, 2)
		go func() { results <- talk(ctx, first, true) }()
		go func() { results <- talk(ctx, second, false) }()
		testnet.Check(t, <-results)
		testnet.Check(t, <-results)

		// With events, perftest counts on that order.
		const perftest = "timeout 60 rocectl run -- ib_send_lat -e -F -x 1 -n 500"
		server := b.Start(perftest)
		b.AwaitTCP(18515)
		a.Run(perftest, b.Addr4)
		server.Wait()
	})
}

// increment adds to a word for the length of a trial, by fetch-add or by compare-swap. It returns
// the values that it replaced, and the largest that it saw.
func increment(ctx context.Context, qp *verbs.QP, op verbs.Op, word verbs.Remote) (replaced []uint64, largest uint64, err error) {
	const depth = 16
	results := must(qp.PD().Alloc(8*depth, allAccess))
	for start := time.Now(); time.Since(start) < trial; {
		chain := make([]verbs.SendWR, depth)
		for i := range chain {
			chain[i] = verbs.SendWR{Op: op, Local: results.SGE(8*i, 8), Remote: word, Value: 1}
			if op == verbs.OpCompareSwap {
				chain[i].Compare = largest + uint64(i*i)
				chain[i].Value = chain[i].Compare + 1
			}
		}
		if err := qp.PostSend(chain...); err != nil {
			return nil, 0, err
		}
		for i, wr := range chain {
			if _, err := qp.SendCQ().Next(ctx); err != nil {
				return nil, 0, err
			}
			old := binary.NativeEndian.Uint64(results.Bytes()[8*i:])
			largest = max(largest, old)
			if op == verbs.OpFetchAdd || old == wr.Compare {
				replaced = append(replaced, old)
			}
		}
	}
	return replaced, largest, nil
}

// Several clients reach one word: the first as memory that it shares with the daemon, the others as their own.
func TestAtomicsOnOneWordAreAtomic(t *testing.T) {
	inEachSetup(t, func(t *testing.T, a, b *testnet.Host) {
		owner := open(t, b)
		shared, ctx := must(owner.Alloc(8, allAccess)), patience(t)
		var (
			tasks   []func()
			mu      sync.Mutex
			all     []uint64
			largest uint64
		)
		for i, op := range []verbs.Op{verbs.OpFetchAdd, verbs.OpFetchAdd, verbs.OpCompareSwap, verbs.OpFetchAdd, verbs.OpFetchAdd, verbs.OpCompareSwap} {
			pd, region := owner, shared
			if i%2 == 1 {
				pd = open(t, b)
				region = must(pd.Register(shared.Bytes(), allAccess))
			}
			qp, _ := connect(t, open(t, []*testnet.Host{a, b}[i/3]), pd)
			tasks = append(tasks, func() {
				replaced, saw, err := increment(ctx, qp, op, region.Remote(0))
				if err != nil {
					t.Error(err)
				}
				mu.Lock()
				defer mu.Unlock()
				all, largest = append(all, replaced...), max(largest, saw)
			})
		}
		var wg sync.WaitGroup
		for _, task := range tasks {
			wg.Go(task)
		}
		wg.Wait()

		total, final := uint64(len(all)), binary.NativeEndian.Uint64(shared.Bytes())
		distinct := uint64(len(slices.Compact(slices.Sorted(slices.Values(all)))))
		if final != total || distinct != total || largest > final {
			t.Errorf("%d additions replaced %d different values and left %d; the largest result was %d", total, distinct, final, largest)
		}
	})
}

package reliability_test

import (
	"context"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

// A bystander times its own requests, one at a time: a WRITE of several packets and an atomic in turns.
type bystander struct {
	t        *testing.T
	qp       *verbs.QP
	requests []verbs.SendWR
}

func newBystander(t *testing.T, a, b *testnet.Host) *bystander {
	from, to := connect(t, open(t, a), open(t, b))
	local := must(from.PD().Register(make([]byte, 4096), allAccess))
	remote := must(to.PD().Register(make([]byte, 4096), allAccess)).Remote(0)
	return &bystander{t, from, []verbs.SendWR{
		{Op: verbs.OpWrite, Local: local.SGE(0, 4096), Remote: remote},
		{Op: verbs.OpFetchAdd, Local: local.SGE(0, 8), Remote: remote},
	}}
}

func (b *bystander) longestWait() (longest time.Duration) {
	ctx := patience(b.t)
	for start := time.Now(); time.Since(start) < settle; {
		for _, wr := range b.requests {
			posted := time.Now()
			testnet.Check(b.t, do(ctx, b.qp, wr))
			longest = max(longest, time.Since(posted))
		}
	}
	return longest
}

// expectUnhindered fails if another client holds the bystander up. disturb starts a disturbance,
// or lets one go on. A busy machine lengthens some waits, but an unfair daemon does so in every
// round, so three rounds within the limit are enough.
func (b *bystander) expectUnhindered(disturb func()) {
	const rounds, enough = 12, 3
	limit := 30 * time.Millisecond
	if testnet.Race {
		limit *= 5
	}
	limit += b.longestWait()
	var waits []time.Duration
	for good := 0; good < enough; {
		if len(waits) == rounds {
			b.t.Fatalf("the longest waits of each round were %v; want %d within %v", waits, enough, limit)
		}
		disturb()
		waits = append(waits, b.longestWait())
		if waits[len(waits)-1] <= limit {
			good++
		}
	}
	b.t.Logf("longest waits: %v", waits)
}

func TestBlockedAtomicsHoldUpNoOtherClient(t *testing.T) {
	inEachSetup(t, func(t *testing.T, a, b *testnet.Host) {
		var p *stalledPuppet
		finish := func() {
			p.release()
			must(p.peer.SendCQ().Next(patience(t)))
		}
		newBystander(t, a, b).expectUnhindered(func() {
			if p != nil {
				finish()
			}
			p = startStalledPuppet(t, a, b)
			testnet.Check(t, p.peer.PostSend(verbs.SendWR{Op: verbs.OpFetchAdd, Value: 1, Local: p.peerMemory.SGE(0, 8), Remote: p.region.Add(stalledOffset)}))
			p.awaitStall()
		})
		finish()
	})
}

func TestSlowPagesHoldUpNoOtherClient(t *testing.T) {
	const delay, size = 30 * time.Millisecond, 16 << 10
	inEachSetup(t, func(t *testing.T, a, b *testnet.Host) {
		p := startPuppet(t, a, b, slowFileSize, 0, slowFileSize, func(answer func()) { time.AfterFunc(delay, answer) })
		offset := 0
		next := func(ctx context.Context) error {
			op := []verbs.Op{verbs.OpRead, verbs.OpWrite}[offset/size%2]
			offset += size
			return do(ctx, p.peer, verbs.SendWR{Op: op, Local: p.peerMemory.SGE(0, size), Remote: p.region.Add(offset % slowFileSize)})
		}
		var slow *background
		newBystander(t, a, b).expectUnhindered(func() {
			if slow == nil {
				slow = repeat(t, next)
			}
		})
		slow.advance(1)
	})
}

func TestBusyQPsHoldUpNoOtherClient(t *testing.T) {
	const count, size = 500, 1 << 20
	inEachSetup(t, func(t *testing.T, a, b *testnet.Host) {
		from, to := open(t, a), open(t, b)
		fromCQ, toCQ := must(from.Device().CreateCQ(4*count)), must(to.Device().CreateCQ(1))
		caps := verbs.QPCaps{MaxSendWR: 2, MaxRecvWR: 1}
		wr := verbs.SendWR{Op: verbs.OpWrite, Local: must(from.Alloc(size, allAccess)).SGE(0, size), Remote: must(to.Alloc(size, allAccess)).Remote(0)}
		qps := map[uint32]*verbs.QP{}
		for range count {
			qp := must(from.CreateQP(verbs.QPConfig{SendCQ: fromCQ, RecvCQ: fromCQ, Caps: caps}))
			peer := must(to.CreateQP(verbs.QPConfig{SendCQ: toCQ, RecvCQ: toCQ, Caps: caps}))
			testnet.Check(t, qp.Connect(must(peer.Endpoint()), patient))
			testnet.Check(t, peer.Connect(must(qp.Endpoint())))
			qps[qp.Number()] = qp
		}
		var busy *background
		newBystander(t, a, b).expectUnhindered(func() {
			if busy != nil {
				return
			}
			for _, qp := range qps {
				testnet.Check(t, qp.PostSend(wr, wr))
			}
			busy = repeat(t, func(ctx context.Context) error {
				c, err := fromCQ.Next(ctx)
				if err != nil {
					return err
				}
				return qps[c.QP].PostSend(wr)
			})
		})
	})
}

// UC has no window and no retransmission, so only the link holds it back, and every loss counts.
func TestSlowLinkLosesNothing(t *testing.T) {
	const mbitPerSecond, messages = 100, 200
	for _, mode := range []string{"generic", "off"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			a, b := testnet.SlowPair(t, mbitPerSecond)
			sender, receiver := a.Roced("--xdp-mode", mode), b.Roced("--xdp-mode", mode)
			config := verbs.QPConfig{Type: verbs.UC, Caps: verbs.QPCaps{MaxSendWR: messages}}
			from, to := must(open(t, a).CreateQP(config)), must(open(t, b).CreateQP(config))
			join(t, from, to)
			wr := verbs.SendWR{
				Op: verbs.OpWrite, Local: must(from.PD().Alloc(bulkSize, allAccess)).SGE(0, bulkSize),
				Remote: must(to.PD().Alloc(bulkSize, allAccess)).Remote(0),
			}

			before, start := sender.Usage().CPU, time.Now()
			testnet.Check(t, from.PostSend(slices.Repeat([]verbs.SendWR{wr}, messages)...))
			for range messages {
				must(from.SendCQ().Next(patience(t)))
			}
			a.Run("until [[ $(tc -s qdisc show dev wire) == *'backlog 0b'* ]]; do sleep .1; done")
			used, took := sender.Usage().CPU-before, time.Since(start)

			// The link's own count does not depend on whether the receiver had a core in time.
			crossed, dropped := must(strconv.Atoi(strings.TrimSpace(b.Run("cat /sys/class/net/wire/statistics/rx_bytes")))), sender.Counter("send_err")
			if crossed < messages*bulkSize || dropped != 0 || receiver.Counter("rcvd_pkts") == 0 {
				t.Errorf("%d bytes crossed for a payload of %d, and the sender dropped %d packets", crossed, messages*bulkSize, dropped)
			}
			t.Logf("the sender used %v of CPU in %v", used, took)
			if used > took/2 {
				t.Error("it spins while it waits for the link")
			}
		})
	}
}

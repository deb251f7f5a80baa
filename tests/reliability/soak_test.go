//go:build soak

package reliability_test

import (
	"flag"
	"fmt"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

var length = flag.Duration("length", 2*time.Minute, "how long TestSoakEndurance runs")

func TestSoakLoss(t *testing.T)         { testLoss(t, 20_000) }
func TestSoakManyQPs(t *testing.T)      { testManyQPs(t, 10_000) }
func TestSoakLargeMessage(t *testing.T) { testLargeMessage(t, 1<<30) }

func TestSoakLossWithKernelPeer(t *testing.T) { testLossWithKernelPeer(t, 100) }

// The kernel's own figures, from one guest to another, to set beside TestSoakBandwidthUnderLoss.
func TestSoakKernelBandwidthUnderLoss(t *testing.T) {
	sw := testnet.NewSwitch(t, testnet.Link{})
	a, b := sw.AddGuest(testnet.VM{}), sw.AddGuest(testnet.VM{})
	at := func(loss float64) float64 {
		const perftest = "ib_write_bw -F -x 1 -s 65536 -D 5 -f 1"
		sw.Heal()
		sw.Lose(loss)
		server := b.Start(perftest)
		b.AwaitTCP(18515)
		client := a.Start(perftest, b.Addr4)
		mpps := must(strconv.ParseFloat(client.Expect(`(?m)^ 65536(?:\s+\S+){3}\s+(\S+)\s`)[1], 64))
		client.Wait()
		server.Wait()
		return mpps * bulkSize * 8 / 1e3
	}
	for _, loss := range []float64{0.001, 0.01} {
		shareUnderLoss(t, 3, loss, at)
	}
}

// shareUnderLoss takes turns to measure Gbit/s without and with loss, and returns the median ratio.
func shareUnderLoss(t *testing.T, rounds int, loss float64, at func(loss float64) float64) float64 {
	var clean, ratios []float64
	for i := range rounds {
		clean = append(clean, at(0))
		ratios = append(ratios, at(loss)/clean[i])
	}
	t.Logf("at %g%% loss: %.2f of %.3g Gbit/s; each round: %.2f", 100*loss, median(ratios), median(clean), ratios)
	return median(ratios)
}

func TestSoakMutations(t *testing.T) {
	for mode, packets := range map[string]int{"generic": 1_000_000, "native": 200_000, "off": 200_000} {
		t.Run(mode, func(t *testing.T) { testMutations(t, mode, packets) })
	}
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

// gbps measures a stream of bulk WRITEs.
func gbps(stream *background, length time.Duration) float64 {
	stream.advance(32)
	steps, start := stream.steps.Load(), time.Now()
	time.Sleep(length)
	return float64(stream.steps.Load()-steps) * bulkSize * 8 / 1e9 / time.Since(start).Seconds()
}

func TestSoakBandwidthUnderLoss(t *testing.T) {
	sw, a, b := switched(t, "native")
	stream := startBulk(t, a, b)
	at := func(loss float64) float64 {
		sw.Heal()
		sw.Lose(loss) // also for none, since the rule itself has a cost
		return gbps(stream, time.Second)
	}
	for _, c := range []struct{ loss, floor float64 }{{0.001, 0.5}, {0.01, 0.25}} {
		if shareUnderLoss(t, 5, c.loss, at) < c.floor {
			t.Errorf("want at least %g", c.floor)
		}
	}
}

func TestSoakIncast(t *testing.T) {
	for _, mode := range []string{"native", "generic"} {
		for _, marking := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s/marking=%t", mode, marking), func(t *testing.T) {
				if share, fairness := incast(t, mode, marking, 5*time.Second); share < 0.8 || fairness < 0.9 {
					t.Error("want 0.8 of the bottleneck, and a fairness of 0.9")
				}
			})
		}
	}
}

// roundTrips times small WRITEs one at a time, and returns the median and the 99th percentile.
func roundTrips(t *testing.T, qp *verbs.QP, wr verbs.SendWR) (p50, p99 time.Duration) {
	ctx, trips := patience(t), make([]time.Duration, 5000)
	for i := range trips {
		start := time.Now()
		testnet.Check(t, do(ctx, qp, wr))
		trips[i] = time.Since(start)
	}
	slices.Sort(trips)
	return trips[len(trips)/2], trips[len(trips)*99/100]
}

// burst has each QP send at once, and waits for them all.
func (c *crowd) burst(t *testing.T) time.Duration {
	ctx, start := patience(t), time.Now()
	for _, qp := range c.members {
		testnet.Check(t, qp.PostSend(c.ping()))
	}
	for range c.members {
		must(c.fromCQ.Next(ctx))
	}
	return time.Since(start)
}

func TestSoakQPsScaleLinearly(t *testing.T) {
	const few, many = 10_000, 100_000
	lone := newCrowd(t, 1)
	lone.grow(t, 1)
	c := newCrowd(t, many)
	c.grow(t, 1)
	empty := c.sender.Usage().Resident
	var connecting time.Duration
	var costs [2][3]float64
	for i, n := range []int{few, many} {
		connecting += c.grow(t, n)
		var bursts []float64
		for range 5 {
			bursts = append(bursts, c.burst(t).Seconds())
		}
		costs[i] = [...]float64{connecting.Seconds(), median(bursts), float64(c.sender.Usage().Resident-empty) / (1 << 20)}
		t.Logf("%d QPs: %.1f s to connect, %.3f s for a message on each, %.0f MiB", n, costs[i][0], costs[i][1], costs[i][2])
	}
	for i := range costs[0] {
		if costs[1][i] > 2*many/few*costs[0][i] {
			t.Errorf("%.3g has grown to %.3g; want ten times, within a factor of two", costs[0][i], costs[1][i])
		}
	}
	if again, sent := c.sender.Counter("retransmitted_pkts"), c.sender.Counter("sent_pkts"); again > sent/10 {
		t.Errorf("%d of %d packets were repeats", again, sent)
	}

	var ratios []float64
	for range 5 {
		alone, _ := roundTrips(t, lone.members[0], lone.ping())
		crowded, _ := roundTrips(t, c.members[0], c.ping())
		ratios = append(ratios, float64(crowded)/float64(alone))
	}
	t.Logf("a round trip among them takes %.2f times as long as alone", median(ratios))
	if median(ratios) > 2 {
		t.Error("want the same, within a factor of two")
	}

	testnet.Check(t, c.from.Device().Close())
	testnet.Eventually(t, "the node to give back the QPs' memory", func() bool { return float64(c.sender.Usage().Resident-empty)/(1<<20) < costs[1][2]/16 })
	t.Logf("after they have gone, the node has %d MiB more than before", (c.sender.Usage().Resident-empty)>>20)
}

func TestSoakLatencyBesideBulk(t *testing.T) {
	a, b := testnet.Pair(t, testnet.Link{})
	a.Roced("--workers 1")
	b.Roced("--workers 1")
	from, to := connect(t, open(t, a), open(t, b))
	wr := verbs.SendWR{Op: verbs.OpWrite, Inline: make([]byte, 64), Remote: must(to.PD().Alloc(64, allAccess)).Remote(0)}
	p50, p99 := roundTrips(t, from, wr)
	t.Logf("alone: median %v, p99 %v", p50, p99)
	startBulk(t, a, b).advance(32)
	p50, p99 = roundTrips(t, from, wr)
	t.Logf("beside bulk: median %v, p99 %v", p50, p99)
	if p50 > time.Millisecond {
		t.Error("want a median under 1 ms")
	}
}

// The MSN has 24 bits and cannot be set, so only this many messages make it wrap.
func TestSoakMessageNumbersWrap(t *testing.T) {
	a, b := testnet.Pair(t, testnet.Link{})
	a.Roced()
	b.Roced()
	f := newFlow(t, a, b)
	chain := slices.Repeat([]verbs.SendWR{{Op: verbs.OpWrite, Flags: verbs.Unsignaled}}, 127)
	for range 1<<24/128 - 1 {
		testnet.Check(t, f.from.PostSend(chain...))
		testnet.Check(t, do(t.Context(), f.from, verbs.SendWR{Op: verbs.OpWrite}))
	}
	f.run(t, 1000)
}

// One transfer runs from start to end over a lossy switch, while clients come, go and are killed.
func TestSoakEndurance(t *testing.T) {
	sw := testnet.NewSwitch(t, testnet.Link{Cut: true})
	a, b := sw.AddHost(), sw.AddHost()
	nodes := []*testnet.Node{a.Roced(), b.Roced()}
	sw.Lose(0.001)
	steady := newFlow(t, a, b)
	transfer := repeat(t, steady.stroll)

	usage := make([][]testnet.Usage, len(nodes))
	for start := time.Now(); time.Since(start) < *length || len(usage[0]) < 8; {
		if !testnet.Within(func(t testnet.T) { churn(t, a, b) }) {
			t.FailNow()
		}
		transfer.advance(1)
		time.Sleep(100 * time.Millisecond)
		for i, n := range nodes {
			usage[i] = append(usage[i], n.Usage())
		}
	}
	t.Logf("%d verified messages, %d rounds of clients, %d packets lost", steady.done.Load(), len(usage[0]), sw.Hits())

	// The first quarter is the warm-up. The garbage collector makes single samples swing.
	for i, samples := range usage {
		quarter := func(n int) (mib, descriptors float64) {
			var resident, open []float64
			for _, u := range samples[n*len(samples)/4 : (n+1)*len(samples)/4] {
				resident, open = append(resident, float64(u.Resident)/(1<<20)), append(open, float64(u.Descriptors))
			}
			return median(resident), slices.Min(open)
		}
		earlyMiB, earlyFDs := quarter(1)
		lateMiB, lateFDs := quarter(3)
		t.Logf("node %d, second and last quarter: %.1f and %.1f MiB, %g and %g descriptors", i+1, earlyMiB, lateMiB, earlyFDs, lateFDs)
		if lateMiB > earlyMiB+4 || lateFDs > earlyFDs {
			t.Error("want at most 4 MiB more, and no more descriptors")
		}
	}
}

func churn(t testnet.T, a, b *testnet.Host) {
	for range 10 {
		f := newFlow(t, b, a)
		f.run(t, 32)
		f.close()
	}
	client, _, _ := startClient(t, b, "write", open(t, a))
	client.Kill()
}

package reliability_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/roced/roced/tests/testnet"
)

// switched makes two nodes on a switch that sees one frame per packet.
func switched(t *testing.T, mode string) (sw *testnet.Switch, a, b *testnet.Host) {
	sw = testnet.NewSwitch(t, testnet.Link{Cut: true})
	a, b = sw.AddHost(), sw.AddHost()
	a.Roced("--xdp-mode", mode)
	b.Roced("--xdp-mode", mode)
	return sw, a, b
}

func testLoss(t *testing.T, messages int) {
	for _, mode := range []string{"native", "generic", "off"} {
		t.Run(mode, func(t *testing.T) {
			sw, a, b := switched(t, mode)
			f := newFlow(t, a, b)
			for _, loss := range []struct {
				fraction float64
				messages int
			}{{0.01, messages}, {0.1, messages / 5}} {
				sw.Heal()
				sw.Lose(loss.fraction)
				start := time.Now()
				f.run(t, loss.messages)
				lost := sw.Hits()
				t.Logf("%d messages intact in %v, with %d packets lost at %g%%", loss.messages, time.Since(start), lost, 100*loss.fraction)
				if lost == 0 {
					t.Error("the switch lost nothing")
				}
			}
		})
	}
}

func TestLoss(t *testing.T) { testLoss(t, 1000) }

const bottleneckMbit = 200

// incast has eight nodes write to a ninth through a bottleneck. It returns their share of
// its rate, counting payload only, and Jain's index of fairness among them.
func incast(t *testing.T, mode string, marking bool, length time.Duration) (share, fairness float64) {
	sw := testnet.NewSwitch(t, testnet.Link{Cut: true})
	sink := sw.AddHost()
	receiver := sink.Roced("--xdp-mode", mode)
	sw.Throttle(sink, bottleneckMbit)
	if marking {
		sw.Mark(sink, bottleneckMbit*1_000_000/8/1082) // the bottleneck's rate, in full frames
	}
	var senders []*testnet.Host
	for range 8 {
		h := sw.AddHost()
		h.Roced("--workers 1 --xdp-mode", mode)
		h.Run("ping -c1", sink.Addr4) // ARP must not queue at the bottleneck
		senders = append(senders, h)
	}
	var streams []*background
	for _, h := range senders {
		streams = append(streams, startBulk(t, h, sink))
	}
	for _, s := range streams {
		s.advance(2)
	}

	var before []int64
	for _, s := range streams {
		before = append(before, s.steps.Load())
	}
	start := time.Now()
	time.Sleep(length)
	var sum, squares float64
	var rates []string
	for i, s := range streams {
		mbit := float64(s.steps.Load()-before[i]) * bulkSize * 8 / 1e6 / time.Since(start).Seconds()
		sum, squares, rates = sum+mbit, squares+mbit*mbit, append(rates, fmt.Sprintf("%.1f", mbit))
	}
	for _, s := range streams {
		s.advance(1)
	}
	if marking && sw.Hits() > 0 && receiver.Counter("np_cnp_sent") == 0 {
		t.Error("the switch marked packets, and the receiver sent no CNP")
	}
	share, fairness = sum/bottleneckMbit, sum*sum/squares/float64(len(streams))
	t.Logf("%.2f of the bottleneck, fairness %.3f; Mbit/s each: %v; %d marks", share, fairness, rates, sw.Hits())
	return share, fairness
}

// Every sender goes on, and no QP fails. The soak holds them to their rates.
func TestIncast(t *testing.T) { incast(t, "auto", true, time.Second) }

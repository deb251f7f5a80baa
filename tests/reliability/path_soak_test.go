//go:build soak

package reliability_test

import (
	"testing"
	"time"

	"github.com/roced/roced/tests/internal/longpath"
	"github.com/roced/roced/verbs"
)

// One QP and one CUBIC connection meet at a bottleneck that only drops.
func TestSoakFairnessWithTCP(t *testing.T) {
	const warmUp, seconds, depth = 3, 10, 64
	for name, path := range map[string]longpath.Path{
		"short": {Mbit: bottleneckMbit, Queue: 64 << 10},
		"deep":  {Mbit: bottleneckMbit, Queue: 512 << 10},
		"long":  {Mbit: bottleneckMbit, Queue: 256 << 10, Delay: 5 * time.Millisecond},
	} {
		for _, op := range []verbs.Op{verbs.OpWrite, verbs.OpRead} {
			t.Run(name+"/"+op.String(), func(t *testing.T) {
				a, b := path.Pair(t, "")
				a.Roced()
				b.Roced()
				from, to := connect(t, open(t, a), open(t, b))
				if op == verbs.OpRead {
					from, to = to, from
				}
				stream := repeat(t, bulkOf(t, op, from, must(to.PD().Alloc(bulkSize, allAccess)).Remote(0), depth))
				stream.advance(1)
				measured := make(chan float64, 1)
				time.AfterFunc(warmUp*time.Second, func() {
					steps, start := stream.steps.Load(), time.Now()
					time.Sleep(seconds * time.Second)
					measured <- float64(stream.steps.Load()-steps) * bulkSize * 8 / 1e6 / time.Since(start).Seconds()
				})
				tcp, ours := 1e3*longpath.TCP(t, a, b, "", warmUp, seconds), <-measured
				t.Logf("%v: roced %.0f Mbit/s, TCP %.0f", path, ours, tcp)
				if min(ours, tcp) < (ours+tcp)/4 || ours+tcp < 0.8*bottleneckMbit {
					t.Error("want each to have a quarter of what both carry, and both 0.8 of the bottleneck")
				}
			})
		}
	}
}

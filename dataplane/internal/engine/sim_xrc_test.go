package engine

import (
	"testing"

	"github.com/roced/roced/dataplane/internal/ids"
	"github.com/roced/roced/dataplane/internal/memory"
	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/rdma"
)

// makeDomain leaves a receive QP nothing of its own. Its SRQs share one ring, so that the receives keep their order as it turns between them.
func (e *end) makeDomain(config *transport.Config) {
	queue := transport.NewSRQ(e.rq, testPD, testSGEs, config.OnEvent)
	srqs := ids.New[*transport.XRCSRQ]()
	config.SRQs = srqs
	for range 2 {
		number, _ := srqs.Add()
		srqs.Set(number, &transport.XRCSRQ{Number: number, Queue: queue, CQ: config.RecvCQ, Memory: config.Memory, Client: e.program.ahs})
		e.srqs = append(e.srqs, number)
	}
	config.RQ, config.Memory, config.PD = transport.NewSRQ(newRing(1, entryBytes), 0, 1, func(rdma.EventType) {}), memory.NewSpace(nil, false), 0
}

func TestSimulationOfXRC(t *testing.T) {
	for seed := range uint64(200) {
		w := newSimulation(seed, plant{}, func(c *conditions) {
			if seed%4 == 0 {
				*c = conditions{onSwitch: true, engines: c.engines, quantum: c.quantum, window: c.window, slowCopies: c.slowCopies}
			}
			c.xrc = true
		})
		if err := w.finish(); err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
	}
}

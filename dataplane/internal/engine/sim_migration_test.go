package engine

import (
	"net/netip"
	"testing"

	"github.com/roced/roced/internal/rdma"
)

func (h *host) secondAddr() netip.Addr {
	return netip.AddrFrom4([4]byte{198, 51, 100, h.addr.As4()[3]})
}

func (e *end) addAlternate(a *rdma.QPAttr) rdma.AttrMask {
	a.Address = rdma.Address{Src: e.host().addr, Dst: e.peer.host().addr}
	a.AltAddress, a.AltTimeout, a.MigState = rdma.Address{Src: e.host().secondAddr(), Dst: e.peer.host().secondAddr()}, a.Timeout, rdma.Rearm
	return rdma.AttrAltPath | rdma.AttrPathMigState
}

func TestSimulationOfMigration(t *testing.T) {
	byThemselves := 0
	for seed := range uint64(200) {
		w := newSimulation(seed, plant{}, func(c *conditions) { c.migrates, c.xrc, c.stack = true, seed%3 == 0, roced })
		w.after(w.someTime(), func() { w.cut = true })
		w.after(w.someTime(), func() {
			w.ends[0].control(func(c Control) { _ = c.Modify(rdma.QPAttr{}, rdma.AttrPathMigState, nil) }, func() {}) // a failed QP refuses it
		})
		if err := w.finish(); err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
		for _, e := range w.ends[2:] {
			if e.qp.to != nil && e.qp.to.Flow.Src == e.host().secondAddr() {
				byThemselves++
			}
		}
	}
	if byThemselves == 0 {
		t.Error("no QP has migrated by itself")
	}
}

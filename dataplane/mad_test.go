package dataplane

import (
	"net/netip"
	"testing"
	"time"

	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

func TestAConnectionManagerThatBlocksHoldsUpNoQP(t *testing.T) {
	gate, got := make(chan struct{}), make(chan byte, 100)
	a, b := linkedPairWith(t, Config{Workers: 1, OnFirstPacket: func(wire.QPN) {}, OnMAD: func(mad MAD) {
		<-gate
		got <- mad.Data[0]
	}}, true)
	hop := must(a.dev.cfg.Resolve(netip.Addr{}, netip.Addr{}))
	for i := range byte(cap(got)) {
		check(a.dev.SendMADs(rdma.Address{Src: a.addr, Dst: b.addr}, hop, [][]byte{{i, 0, 0, 0}}))
	}
	a.post(rdma.WRWrite, 64, 1, rdma.SendSignaled)
	a.await(t, 1, func() { time.Sleep(time.Millisecond) })
	close(gate)
	for want := range byte(cap(got)) {
		if mad := <-got; mad != want {
			t.Fatalf("MAD %d came in the place of %d", mad, want)
		}
	}
}

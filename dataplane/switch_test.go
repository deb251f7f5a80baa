package dataplane

import (
	"bytes"
	"crypto/rand"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
	"github.com/roced/roced/tests/testnet"
)

// switchedPair connects two new devices on a switch. Their memory is not mapped, so payloads are lent.
func switchedPair(t *testing.T, sw *Switch, subnet byte) (a, b *end) {
	open := func(host byte) *end {
		addr := netip.AddrFrom4([4]byte{10, 0, subnet, host})
		dev := must(Open(Config{Switch: sw, MTU: 1500, Workers: 2, Resolve: func(_, _ netip.Addr) (wire.NextHop, error) { return wire.NextHop{}, nil }}))
		t.Cleanup(func() { check(dev.Close()) })
		check(dev.SetAddresses([]netip.Addr{addr}))
		return newEnd(t, dev, addr, false)
	}
	a, b = open(1), open(2)
	a.connect(b)
	b.connect(a)
	return a, b
}

// Where the machine has room, workers move to helper threads in each burst, and back in each pause.
func TestASwitchCarriesBurstsOnSeveralThreads(t *testing.T) {
	sw := NewSwitch()
	sw.pool.Cores = 4
	var pairs sync.WaitGroup
	for subnet := range byte(3) {
		a, b := switchedPair(t, sw, subnet)
		pairs.Go(func() {
			for round := range 12 {
				rand.Read(a.buf)
				op, sent := rdma.WRWrite, bytes.Clone(a.buf)
				if round%2 == 1 {
					op, sent = rdma.WRRead, bytes.Clone(b.buf)
				}
				a.post(op, len(a.buf), 200, rdma.SendSignaled)
				a.await(t, 1, func() { time.Sleep(5 * time.Millisecond) })
				if !bytes.Equal(a.buf, sent) || !bytes.Equal(b.buf, sent) {
					t.Errorf("round %d: the data of a %v is wrong", round, op)
				}
			}
			t.Logf("%d moves", a.dev.counter(transport.ThreadMoves)+b.dev.counter(transport.ThreadMoves))
			if a.dev.counter(transport.LentPayloads) == 0 || b.dev.counter(transport.LentPayloads) == 0 {
				t.Error("no payload was lent")
			}
		})
	}
	pairs.Wait()
}

func TestASwitchPassesNothingWithoutACarrier(t *testing.T) {
	a, b := switchedPair(t, NewSwitch(), 0)
	b.dev.SetCarrier(false)
	a.post(rdma.WRWrite, 8, 1, rdma.SendSignaled)
	testnet.Eventually(t, "the packet to be sent again", func() bool { return a.dev.counter(transport.SentPackets) > 1 })
	if got := b.dev.counter(transport.ReceivedPackets); got != 0 {
		t.Errorf("%d packets arrived", got)
	}
	b.dev.SetCarrier(true)
	a.await(t, 1, nap)
}

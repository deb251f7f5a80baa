package transport

import (
	"testing"
	"time"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
)

func TestModerationWaitsForItsCountOrItsPeriod(t *testing.T) {
	const depth, count, period = 63, 3, time.Millisecond
	doorbells, events := abi.OpenDoorbells(make([]byte, abi.DoorbellBytes)), 0
	ring := abi.NewRing(make([]byte, abi.RingBytes(depth, abi.WCBytes)), depth, abi.WCBytes)
	cq := NewCQ(ring, doorbells.ArmOf(0), doorbells.Waiters(), func() { events++ }, nil)
	cq.Moderate(count, period)
	turn := &Turn{Now: time.Second, Counters: new(Counters)}
	for i, step := range []struct {
		arm         bool
		completions int
		pause       Time
		events      int
	}{
		{false, count, period, 0},
		{true, count - 1, period / 2, 0},
		{false, 1, 0, 1},
		{true, 1, period - 1, 1}, // which passes the end of the first period
		{false, 0, 1, 2},
		{true, 0, period, 2},
	} {
		if step.arm {
			doorbells.Arm(0, false)
		}
		for range step.completions {
			cq.push(turn, make([]rdma.WC, 1), nil, false, func(uint32) {})
		}
		turn.Now += step.pause
		turn.Notify(turn.Now)
		if events != step.events || turn.NotifyDeadline() <= turn.Now {
			t.Fatalf("step %d: %d events, want %d; the next is due at %v", i, events, step.events, turn.NotifyDeadline())
		}
	}
}

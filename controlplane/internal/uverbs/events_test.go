package uverbs

import (
	"testing"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/tests/testnet"
)

func TestEventsBeyondTheSocket(t *testing.T) {
	const objects = 5000 // far more events than the socket holds
	q, err := newEventQueue(false)
	testnet.Check(t, err)
	defer q.close()
	sources := make([]eventSource, objects)
	for i := range sources {
		sources[i] = eventSource{queue: q, element: uint64(i)}
		sources[i].raise(0)
	}
	for range 100000 {
		sources[objects-1].raise(0)
	}
	q.mu.Lock()
	if len(q.backlog) > objects {
		t.Errorf("the backlog has %d events of %d objects", len(q.backlog), objects)
	}
	q.mu.Unlock()

	next := func() (element uint64) {
		testnet.Check(t, abi.Unmarshal(receive(t, q.Theirs), &element))
		return element
	}
	next()
	// One was read, one is in the socket, and one is in the backlog.
	for i, want := range map[int]uint32{0: 1, 1: 0, objects - 2: 0} {
		if got := sources[i].withdraw(); got != want {
			t.Errorf("object %d: %d events reported, want %d", i, got, want)
		}
		sources[i].raise(0)
	}
	for want := uint64(2); want < objects; want++ {
		if want == objects-2 {
			continue
		}
		if got := next(); got != want {
			t.Fatalf("event of object %d, want %d", got, want)
		}
	}
	if readable(q.Theirs) {
		t.Error("an event is left over")
	}
}

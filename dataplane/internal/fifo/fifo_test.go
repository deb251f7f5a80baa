package fifo

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestQueueAgreesWithASliceAndStaysSmall(t *testing.T) {
	const longest = 100
	random := rand.New(rand.NewPCG(1, 2))
	var q Queue[int]
	var model []int
	for i := 1; i < 100_000; i++ {
		switch n := random.IntN(1000); {
		case n == 0:
			q.Clear()
			model = nil
		case n%2 == 0 && len(model) < longest:
			q.Push(i)
			model = append(model, i)
		case len(model) > 0:
			if front := *q.Front(); front != model[0] || q.Pop() != front {
				t.Fatalf("step %d: the front is %d, want %d", i, front, model[0])
			}
			model = model[1:]
		}
		if q.Len() != len(model) || !slices.Equal(q.All(), model) || cap(q.items) > 8*longest {
			t.Fatalf("step %d: the queue has %v in room for %d, want %v", i, q.All(), cap(q.items), model)
		}
	}
}

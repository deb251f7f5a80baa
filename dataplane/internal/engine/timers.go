package engine

import (
	"container/heap"

	"github.com/roced/roced/dataplane/internal/transport"
)

const noTimer = -1

// timers is a heap of the QPs that have a deadline. An entry may be earlier
// than its QP's deadline, which moves on at every ACK; it is put right when it fires.
type timers []*QP

func (t timers) Len() int           { return len(t) }
func (t timers) Less(i, j int) bool { return t[i].timerAt < t[j].timerAt }

func (t timers) Swap(i, j int) {
	t[i], t[j] = t[j], t[i]
	t[i].timerIndex, t[j].timerIndex = i, j
}

func (t *timers) Push(x any) {
	q := x.(*QP)
	q.timerIndex = len(*t)
	*t = append(*t, q)
}

func (t *timers) Pop() any {
	last := len(*t) - 1
	q := (*t)[last]
	(*t)[last], *t, q.timerIndex = nil, (*t)[:last], noTimer
	return q
}

func (t timers) next() transport.Time {
	if len(t) == 0 {
		return transport.Never
	}
	return t[0].timerAt
}

func (t *timers) pop() *QP {
	q := (*t)[0]
	heap.Pop(t)
	return q
}

func (t *timers) noLaterThan(q *QP, at transport.Time) {
	switch {
	case at == transport.Never:
	case q.timerIndex == noTimer:
		q.timerAt = at
		heap.Push(t, q)
	case at < q.timerAt:
		q.timerAt = at
		heap.Fix(t, q.timerIndex)
	}
}

func (t *timers) remove(q *QP) {
	if q.timerIndex != noTimer {
		heap.Remove(t, q.timerIndex)
	}
}

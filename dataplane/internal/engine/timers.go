package engine

import "container/heap"

// timer is a QP's, an account's or a held packet's.
type timer struct {
	at    Time
	order uint64 // of those that are due together
	place int    // its index in the heap, plus 1; 0 if it is not set
	owner any
}

// timers is a heap. A timer may be earlier than its QP's deadline,
// which moves on at every ACK; it is put right when it fires.
type timers []*timer

func (t timers) Len() int { return len(t) }

func (t timers) Less(i, j int) bool {
	return t[i].at < t[j].at || t[i].at == t[j].at && t[i].order < t[j].order
}

func (t timers) Swap(i, j int) {
	t[i], t[j] = t[j], t[i]
	t[i].place, t[j].place = i+1, j+1
}

func (t *timers) Push(x any) {
	*t = append(*t, x.(*timer))
	x.(*timer).place = len(*t)
}

func (t *timers) Pop() any {
	last := len(*t) - 1
	popped := (*t)[last]
	(*t)[last], *t, popped.place = nil, (*t)[:last], 0
	return popped
}

func (t timers) next() Time {
	if len(t) == 0 {
		return Never
	}
	return t[0].at
}

// pop returns the owner of the first timer.
func (t *timers) pop() any { return heap.Pop(t).(*timer).owner }

func (t *timers) noLaterThan(one *timer, at Time) {
	switch {
	case at == Never:
	case one.place == 0:
		one.at = at
		heap.Push(t, one)
	case at < one.at:
		one.at = at
		heap.Fix(t, one.place-1)
	}
}

func (t *timers) remove(one *timer) {
	if one.place != 0 {
		heap.Remove(t, one.place-1)
	}
}

// Package fifo is a queue that allocates only to grow.
package fifo

// Queue is first in, first out. Its zero value is empty.
type Queue[T any] struct {
	items []T
	head  int
}

// Len is the number of items.
func (q *Queue[T]) Len() int { return len(q.items) - q.head }

// All returns the items, oldest first. Like Front, that holds until the next Push.
func (q *Queue[T]) All() []T { return q.items[q.head:] }

// Front returns the oldest item.
func (q *Queue[T]) Front() *T { return &q.items[q.head] }

// Clear removes all items.
func (q *Queue[T]) Clear() { q.keep(0) }

// keep leaves the first n places, and lets go of what the others refer to.
func (q *Queue[T]) keep(n int) {
	clear(q.items[n:])
	q.items, q.head = q.items[:n], 0
}

// Push adds an item.
func (q *Queue[T]) Push(item T) {
	if len(q.items) == cap(q.items) && q.head > len(q.items)/2 {
		q.keep(copy(q.items, q.All()))
	}
	q.items = append(q.items, item)
}

// Pop removes the oldest item, and returns it.
func (q *Queue[T]) Pop() (item T) {
	item, q.items[q.head] = q.items[q.head], item
	q.head++
	return item
}

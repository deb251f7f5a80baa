package engine

// queue is first in, first out. It allocates only to grow.
type queue[T any] struct {
	items      []T // its length is a power of two
	head, tail int
}

func (q *queue[T]) len() int { return q.tail - q.head }

func (q *queue[T]) push(item T) {
	if n := q.len(); n == len(q.items) {
		items := make([]T, max(8, 2*n))
		for i := range n {
			items[i] = q.pop()
		}
		*q = queue[T]{items: items, tail: n}
	}
	q.items[q.tail&(len(q.items)-1)] = item
	q.tail++
}

func (q *queue[T]) front() T { return q.items[q.head&(len(q.items)-1)] }

func (q *queue[T]) pop() (item T) {
	slot := &q.items[q.head&(len(q.items)-1)]
	item, *slot = *slot, item
	q.head++
	return item
}

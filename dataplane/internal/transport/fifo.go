package transport

// fifo is first in, first out. It allocates only to grow.
type fifo[T any] struct {
	items []T
	head  int
}

func (f *fifo[T]) len() int  { return len(f.items) - f.head }
func (f *fifo[T]) all() []T  { return f.items[f.head:] }
func (f *fifo[T]) front() *T { return &f.items[f.head] }
func (f *fifo[T]) clear()    { f.items, f.head = f.items[:0], 0 }

func (f *fifo[T]) push(item T) {
	if f.head > len(f.items)/2 {
		f.items, f.head = append(f.items[:0], f.all()...), 0
	}
	f.items = append(f.items, item)
}

func (f *fifo[T]) pop() T {
	f.head++
	return f.items[f.head-1]
}

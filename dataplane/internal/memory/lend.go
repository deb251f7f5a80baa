package memory

// Between two programs of one process's nodes, a payload is loaded into one batch's buffer and stored
// from there by another batch. These methods let the engine pass it on without a copy of its own.

// minBorrowed is the length from which a copy costs more than another segment of a system call.
const minBorrowed = 1024

// Lend says that the array under data stays as it is until the batch has run, so that stores need not copy from it.
func (b *Batch) Lend(data []byte) { b.lent = data }

// Holds reports whether data lies in the batch's own buffer.
func (b *Batch) Holds(data []byte) bool { return sameArray(data, b.buf) }

// SwapBuffer takes the buffer from a batch that has been reset, and gives it another, which may be nil.
func (b *Batch) SwapBuffer(other []byte) (old []byte) {
	old, b.buf = b.buf, other[:0]
	return old
}

func (b *Batch) mayBorrow(data []byte) bool {
	return len(data) >= minBorrowed && sameArray(data, b.lent)
}

// sameArray may miss a slice whose capacity has been cut, which only costs a copy.
func sameArray(a, b []byte) bool {
	return cap(a) > 0 && cap(b) > 0 && &a[:cap(a)][cap(a)-1] == &b[:cap(b)][cap(b)-1]
}

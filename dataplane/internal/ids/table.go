// Package ids gives out 24-bit numbers, such as QPNs and key indexes, that are
// hard to guess and slow to come back, and looks them up without a lock.
package ids

import (
	"hash/maphash"
	"iter"
	"sync/atomic"
)

const (
	halfBits = 12
	halfMask = 1<<halfBits - 1
	// Numbers outside this range have special meanings as QPNs.
	lowest, highest = 16, 1<<(2*halfBits) - 2
	// Max is the most entries of a table. It keeps the slots half empty.
	Max = 1 << 22
)

type entry[T any] struct {
	id    uint32
	value T
}

// Table maps numbers to values. Get is safe at any time; callers serialise the rest.
//
// The numbers are a secret permutation of a counter, so none comes back before
// the counter has been through all 2^24. One whose slot is taken is passed
// over, which makes a look-up a single probe.
type Table[T any] struct {
	slots   atomic.Pointer[[]atomic.Pointer[entry[T]]]
	count   int
	counter uint32
	secret  maphash.Seed
}

// New returns an empty table.
func New[T any]() *Table[T] {
	t := &Table[T]{secret: maphash.MakeSeed()}
	slots := make([]atomic.Pointer[entry[T]], 16)
	t.slots.Store(&slots)
	return t
}

func (t *Table[T]) slot(id uint32) *atomic.Pointer[entry[T]] {
	slots := *t.slots.Load()
	return &slots[int(id)&(len(slots)-1)]
}

// Get returns the value of a number, which must not be changed, or nil.
func (t *Table[T]) Get(id uint32) *T {
	if e := t.slot(id).Load(); e != nil && e.id == id {
		return &e.value
	}
	return nil
}

// Add stores the zero value under a new number. It fails if the table is full.
func (t *Table[T]) Add() (id uint32, ok bool) {
	if t.count == Max {
		return 0, false
	}
	t.count++
	if 2*t.count > len(*t.slots.Load()) {
		t.grow()
	}
	for id < lowest || id > highest || t.slot(id).Load() != nil {
		t.counter++
		id = t.permute(t.counter)
	}
	t.slot(id).Store(&entry[T]{id: id})
	return id, true
}

// Set replaces the value of a number that Add gave out.
func (t *Table[T]) Set(id uint32, value T) { t.slot(id).Store(&entry[T]{id, value}) }

// Delete forgets a number.
func (t *Table[T]) Delete(id uint32) {
	if t.Get(id) != nil {
		t.slot(id).Store(nil)
		t.count--
	}
}

// All yields every value. Entries may be deleted on the way.
func (t *Table[T]) All() iter.Seq[*T] {
	return func(yield func(*T) bool) {
		slots := *t.slots.Load()
		for i := range slots {
			if e := slots[i].Load(); e != nil && !yield(&e.value) {
				return
			}
		}
	}
}

// grow cannot cause a collision: numbers that differ in their low bits still do with one more.
func (t *Table[T]) grow() {
	old := *t.slots.Load()
	slots := make([]atomic.Pointer[entry[T]], 2*len(old))
	for i := range old {
		if e := old[i].Load(); e != nil {
			slots[int(e.id)&(len(slots)-1)].Store(e)
		}
	}
	t.slots.Store(&slots)
}

// permute is a Feistel network on the low 24 bits.
func (t *Table[T]) permute(n uint32) uint32 {
	left, right := n>>halfBits&halfMask, n&halfMask
	for round := range uint32(6) {
		left, right = right, left^uint32(maphash.Comparable(t.secret, round<<halfBits|right))&halfMask
	}
	return left<<halfBits | right
}

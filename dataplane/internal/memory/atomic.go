package memory

import (
	"encoding/binary"
	"sync"
)

// AtomicOp is an operation on eight bytes in host order.
type AtomicOp uint8

// The atomic operations.
const (
	FetchAdd AtomicOp = iota
	CompareSwap
	AtomicWrite
)

// Atomic is an operation with its operands.
type Atomic struct {
	Op               AtomicOp
	Compare, SwapAdd uint64
}

func (a Atomic) apply(old uint64) uint64 {
	switch {
	case a.Op == FetchAdd:
		return old + a.SwapAdd
	case a.Op == CompareSwap && old != a.Compare:
		return old
	}
	return a.SwapAdd
}

// An atomic on memory that is not mapped is a read and a write, with the word locked in between.
// Every atomic of every link takes that lock, since clients can share memory and register it
// in several ways. The lock is the word's own, so pages that block hold up only those who share them.

// wordID is the same for all the ways to one word. If two words have the same, that costs only a wait.
type wordID struct {
	inode  uint64 // of a shared mapping
	pid    int    // of a private one; else 0
	offset uint64 // in the file, or in the process
}

// lockedWords has an entry for each word that is locked. It is a channel once somebody waits.
var lockedWords = struct {
	sync.Mutex
	released map[wordID]chan struct{}
}{released: map[wordID]chan struct{}{}}

// tryLock returns nil if it has locked the word.
func (id wordID) tryLock() (released chan struct{}) {
	lockedWords.Lock()
	defer lockedWords.Unlock()
	released, locked := lockedWords.released[id]
	if locked && released == nil {
		released = make(chan struct{})
	}
	lockedWords.released[id] = released
	return released
}

func (id wordID) unlock() {
	lockedWords.Lock()
	defer lockedWords.Unlock()
	if released := lockedWords.released[id]; released != nil {
		close(released)
	}
	delete(lockedWords.released, id)
}

// wordID may block unless the word is mapped here. It then needs Space.moving.
func (sp Span) wordID() wordID {
	r := sp.grant.region
	addr, m := sp.addr, r.sharedFile
	if sp.mapped() == nil {
		addr, _ = r.placement.locate(addr, sp.Len)
		m = r.mappingAt(addr) // if there is none, the read fails
	}
	if m.Shared {
		return wordID{inode: m.Inode, offset: m.Offset + addr - m.Start}
	}
	return wordID{pid: r.pid, offset: addr}
}

// knownMappings are the last mappings in which atomics met a region. They stay true until the client next moves pages.
type knownMappings struct {
	holds    uint64
	mappings []Mapping
}

const maxKnownMappings = 16

// mappingAt is asked at the first atomic and not at registration, since an older kernel has to list all mappings.
func (r *Region) mappingAt(addr uint64) Mapping {
	var mappings []Mapping
	if known := r.known.Load(); known != nil && known.holds == r.space.holds {
		mappings = known.mappings
	}
	for _, m := range mappings {
		if m.holds(addr) {
			return m
		}
	}
	m := r.from.MappingAt(addr)
	if !r.onDemand { // whose mappings can change at any time
		r.known.Store(&knownMappings{r.space.holds, append([]Mapping{m}, mappings[:min(len(mappings), maxKnownMappings-1)]...)})
	}
	return m
}

type pendingUpdate struct {
	Atomic
	original *uint64
}

// maxSwapTries bounds the time for which a client that keeps storing to a word can hold a worker.
const maxSwapTries = 100

// runAtOnce reports false if the atomic would have to wait for anything.
func (u pendingUpdate) runAtOnce(sp Span) bool {
	mapped := sp.mapped()
	if mapped == nil {
		return false
	}
	id := sp.wordID()
	if id.tryLock() != nil {
		return false
	}
	defer id.unlock()
	for range maxSwapTries {
		if u.tryMapped(mapped) {
			return true
		}
	}
	return false
}

// tryMapped fails if the client has changed the word meanwhile.
func (u pendingUpdate) tryMapped(b []byte) bool {
	word := wordAt(b)
	old := word.Load()
	*u.original = old
	return u.apply(old) == old || word.CompareAndSwap(old, u.apply(old))
}

// run carries out a staged atomic, unless its word is locked.
func (u pendingUpdate) run(a *access) (released <-chan struct{}) {
	id := a.span.wordID()
	if released := id.tryLock(); released != nil {
		return released
	}
	defer id.unlock()
	if mapped := a.span.mapped(); mapped != nil {
		for done := false; !done; {
			done = u.tryMapped(mapped)
		}
	} else if !u.runUnmapped(a) {
		a.fail()
	}
	return nil
}

func (u pendingUpdate) runUnmapped(a *access) bool {
	b, from := a.stage.batch, a.span.from()
	word := b.word[:]
	addr, _ := a.span.grant.region.placement.locate(a.span.addr, len(word))
	b.segments = append(b.segments[:0], Segment{addr, word})
	if from.Read(b.segments, a.span.grant.region.onDemand, &b.Counts) < len(word) {
		return false
	}
	old := binary.NativeEndian.Uint64(word)
	*u.original = old
	binary.NativeEndian.PutUint64(word, u.apply(old))
	return u.Op == CompareSwap && old != u.Compare || from.Write(b.segments, &b.Counts) == len(word)
}

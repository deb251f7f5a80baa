package memory

// A Stage is one QP's part of a Batch. Mapped memory is reached at once, unless
// that would overtake an access that is staged.
type Stage struct {
	batch      *Batch // nil while nothing is staged
	first, end int    // its loads, which lie together in the batch
	next       int    // the load that served last, where the next search starts
	failed     bool
	failedTag  uint64
	ended      bool
}

// Reset forgets everything. Call it before the batch is used again.
func (st *Stage) Reset() { *st = Stage{} }

// Staged reports whether the QP has accesses in a batch.
func (st *Stage) Staged() bool { return st.batch != nil }

// Failure returns the tag of the first store or atomic that failed. None after it was tried.
func (st *Stage) Failure() (tag uint64, failed bool) { return st.failedTag, st.failed }

// Ended reports whether an access has failed because its process is gone.
func (st *Stage) Ended() bool { return st.ended }

const (
	// tailBytes is the end of a WRITE, which programs poll to learn that all of it is there.
	tailBytes = 8
	// On amd64, the bytes that one copy puts into one cache line show in order.
	cacheLine = 64
	// loadBlock is the smallest page of any machine.
	loadBlock = 4096
)

// Store writes data, which is as long as the span. If it ends a WRITE, its tail shows last.
func (st *Stage) Store(b *Batch, sp Span, data []byte, endsWrite bool, tag uint64) {
	mapped := sp.mapped()
	switch {
	case mapped != nil && !st.Staged():
		place(mapped, data, endsWrite)
	case mapped != nil:
		st.addStore(b, storeMapped, sp, data, endsWrite, tag)
	case !endsWrite:
		st.addStore(b, store, sp, data, false, tag)
	default:
		tail := max(len(data)-tailBytes, 0)
		last := len(data) - showTogether(sp.addr+uint64(len(data)), len(data)-tail)
		st.addStore(b, store, sp, data[:tail], false, tag)
		st.addStore(b, store, sp.skip(tail), data[tail:last], true, tag)
		st.addStore(b, store, sp.skip(last), data[last:], true, tag)
	}
}

// StorePieces fills the span with pieces of one size, which lie a stride apart in data. None ends a WRITE.
// Pieces that adjoin are borrowed, and must not change until the batch has run.
func (st *Stage) StorePieces(b *Batch, sp Span, data []byte, size, stride int, tag uint64) {
	to := sp.mapped()
	if to == nil || st.Staged() {
		a := access{stage: st, kind: store, span: sp, tag: tag}
		if to != nil {
			a.kind = storeMapped
		}
		st.batch = b
		if size == stride {
			b.borrow(a, data)
			return
		}
		a.at = b.reserve(sp.Len)
		b.add(a)
		to = b.data(&a)
	}
	for i := range sp.Len / size {
		place(to[i*size:], data[i*stride:][:size], false)
	}
}

func (st *Stage) addStore(b *Batch, kind accessKind, sp Span, data []byte, ordered bool, tag uint64) {
	if len(data) == 0 {
		return
	}
	st.batch, sp.Len = b, len(data)
	if b.mayBorrow(data) {
		b.borrow(access{stage: st, kind: kind, ordered: ordered, span: sp, tag: tag}, data)
		return
	}
	b.add(access{stage: st, kind: kind, ordered: ordered, span: sp, at: len(b.buf), tag: tag})
	b.buf = append(b.buf, data...)
}

// Update carries out an atomic on an aligned span, and leaves the old value in original.
func (st *Stage) Update(b *Batch, sp Span, a Atomic, original *uint64, tag uint64) {
	u := pendingUpdate{a, original}
	if st.Staged() || !u.runAtOnce(sp) {
		st.batch = b
		b.add(access{stage: st, kind: update, span: sp, at: len(b.updates), tag: tag})
		b.updates = append(b.updates, u)
	}
}

// Load stages a read of the span, unless it is mapped. A short span takes in its
// whole blocks, which then serve the messages next to it too.
func (st *Stage) Load(b *Batch, sp Span) {
	if sp.Len == 0 || sp.mapped() != nil {
		return
	}
	g := sp.grant
	if sp.Len <= loadBlock {
		if st.Staged() && b.accesses[st.end-1].span.holds(sp, sp.Len) {
			b.Counts.SharedLoads++
			return
		}
		start := max(sp.addr&^(loadBlock-1), g.addr)
		last := min((sp.addr+uint64(sp.Len)-1)|(loadBlock-1), g.addr+g.length-1)
		sp.addr, sp.Len = start, int(last-start+1)
	}
	if !st.Staged() {
		st.batch, st.first, st.next = b, len(b.accesses), len(b.accesses)
	}
	b.add(access{stage: st, kind: load, span: sp, at: b.reserve(sp.Len)})
	b.onDemand = b.onDemand || g.region.onDemand
	st.end = len(b.accesses)
}

// View returns at least the first need bytes of the span, and as many more as it has,
// if they are mapped or have been loaded. It returns nil if they still have to be.
func (st *Stage) View(sp Span, need int) ([]byte, error) {
	if mapped := sp.mapped(); mapped != nil {
		return mapped, nil
	}
	b := st.batch
	if b == nil || b.done < st.end {
		return nil, nil
	}
	for range st.end - st.first {
		if a := &b.accesses[st.next]; a.span.holds(sp, need) {
			if a.failed {
				return nil, ErrUnreached
			}
			data := b.data(a)[sp.addr-a.span.addr:]
			return data[:min(sp.Len, len(data))], nil
		}
		st.next++
		if st.next == st.end {
			st.next = st.first
		}
	}
	return nil, nil
}

package memory

import (
	"encoding/binary"
	"sync/atomic"
	"time"
)

const (
	// MaxLoad is the most that one load reads ahead.
	MaxLoad = 64 << 10
	// A stage asks to be run at this size, while its bytes are still in the cache.
	fullBytes = 64 << 10
	fullOps   = 256
	cacheLine = 64
)

// Atomic is a compare-swap or a fetch-add on eight bytes in host order.
type Atomic struct {
	Swap             bool
	Compare, SwapAdd uint64
}

func (a Atomic) apply(old uint64) uint64 {
	switch {
	case !a.Swap:
		return old + a.SwapAdd
	case old == a.Compare:
		return a.SwapAdd
	}
	return old
}

type opKind uint8

const (
	opStore opKind = iota
	opLoad
	opAtomic
)

// op is one system call's worth of work.
type op struct {
	kind        opKind
	endsMessage bool
	onDemand    bool // nothing has checked yet that its pages may be read
	addr        uint64
	at, n       int    // its bytes in the stage's buffer
	direct      []byte // mapped memory that had to wait for earlier ops
	atomic      Atomic
	original    *uint64
	tag         uint64
}

// Stage collects one QP's accesses to memory that is not mapped here, so that
// a run of packets costs one system call, and so that the call, which may
// block, is made outside the protocol code. Mapped memory is reached at once,
// unless that would overtake a staged access. It holds stores or loads, never both.
type Stage struct {
	space  *Space
	buf    []byte
	ops    []op
	done   int
	failed bool
}

// Reset forgets everything.
func (st *Stage) Reset() {
	if len(st.ops) > 0 {
		clear(st.ops)
		*st = Stage{buf: st.buf[:0], ops: st.ops[:0]}
	}
}

// Pending reports whether Run has anything to do.
func (st *Stage) Pending() bool { return st.done < len(st.ops) && !st.failed }

// Full reports that it is time to Run.
func (st *Stage) Full() bool { return len(st.buf) >= fullBytes || len(st.ops) >= fullOps }

// Failure returns the tag of the first access that Run could not make. None after it was tried.
func (st *Stage) Failure() (tag uint64, failed bool) {
	if !st.failed {
		return 0, false
	}
	return st.ops[st.done].tag, true
}

func (st *Stage) add(sp Span, o op) {
	st.space = sp.grant.region.space
	st.ops = append(st.ops, o)
}

// Store writes data, which is as long as the span.
func (st *Stage) Store(sp Span, data []byte, endsMessage bool, tag uint64) {
	direct := sp.direct()
	if len(st.ops) == 0 && direct != nil {
		place(direct, data, endsMessage)
		return
	}
	at := len(st.buf)
	st.buf = append(st.buf, data...)
	if n := len(st.ops); n > 0 && direct == nil {
		if last := &st.ops[n-1]; last.kind == opStore && last.direct == nil && last.addr+uint64(last.n) == sp.addr {
			last.n += len(data)
			last.endsMessage = endsMessage
			return
		}
	}
	st.add(sp, op{kind: opStore, endsMessage: endsMessage, addr: sp.addr, at: at, n: len(data), direct: direct, tag: tag})
}

// Update carries out an atomic on an aligned span, and leaves the old value in original.
func (st *Stage) Update(sp Span, a Atomic, original *uint64, tag uint64) {
	direct := sp.direct()
	if len(st.ops) == 0 && direct != nil {
		*original = updateMapped(direct, a)
		return
	}
	at := len(st.buf)
	st.buf = binary.NativeEndian.AppendUint64(st.buf, 0)
	st.add(sp, op{kind: opAtomic, addr: sp.addr, at: at, n: 8, direct: direct, atomic: a, original: original, tag: tag})
}

// AtHand returns at least the first need bytes of the span, and as many more as
// it has, if they are mapped or have been loaded; else nil.
func (st *Stage) AtHand(sp Span, need int) []byte {
	if direct := sp.direct(); direct != nil {
		return direct
	}
	for i := st.done - 1; i >= 0; i-- {
		if o := &st.ops[i]; within(sp.addr, uint64(need), o.addr, uint64(o.n)) {
			skip := int(sp.addr - o.addr)
			return st.buf[o.at+skip:][:min(sp.Len, o.n-skip)]
		}
	}
	return nil
}

// View is AtHand, but if it returns nil, either Failure says why, or it has
// staged a load: Run, and ask again. With keep, earlier views stay valid.
//
// A load takes in whole pages, so that it serves neighbouring small messages.
// The caller must Reset before it looks at work that was posted after the load.
func (st *Stage) View(sp Span, need int, keep bool) []byte {
	if b := st.AtHand(sp, need); b != nil || st.failed {
		return b
	}
	if !keep {
		st.Reset()
	}
	g := sp.grant
	start, end := sp.addr, sp.addr+uint64(min(sp.Len, MaxLoad))
	if uint64(sp.Len) < pageSize {
		start, end = max(start&^(pageSize-1), g.addr), min((end-1)|(pageSize-1), g.addr+g.length-1)+1
	}
	at, n := len(st.buf), int(end-start)
	if cap(st.buf) < at+n {
		st.buf = append(st.buf, make([]byte, n)...)
	}
	st.buf = st.buf[:at+n]
	st.add(sp, op{kind: opLoad, onDemand: g.region.onDemand, addr: start, at: at, n: n})
	return nil
}

// Run makes the staged accesses, in order. It blocks for as long as the client's pages do.
func (st *Stage) Run() {
	p := st.space.process
	var writable mapping
	for ; st.done < len(st.ops); st.done++ {
		o := &st.ops[st.done]
		data, ok := st.buf[o.at:][:o.n], true
		switch {
		case o.direct != nil && o.kind == opStore:
			place(o.direct, data, o.endsMessage)
		case o.direct != nil:
			*o.original = updateMapped(o.direct, o.atomic)
		case o.kind == opLoad:
			ok = (!o.onDemand || p.covers(new(mapping), o.addr, uint64(o.n), mappingReadable)) && p.read(data, o.addr)
		case !p.mayWrite(&writable, o.addr, o.n):
			ok = false
		case o.kind == opAtomic:
			ok = st.space.updateUnmapped(o, data)
		case o.endsMessage && o.n > tailBytes && o.addr%cacheLine+uint64(o.n) > cacheLine:
			// The kernel promises no order within one copy.
			body := o.n - tailBytes
			ok = p.write(data[:body], o.addr) && p.write(data[body:], o.addr+uint64(body))
		default:
			ok = p.write(data, o.addr)
		}
		if !ok {
			st.failed = true
			return
		}
	}
}

func updateMapped(b []byte, a Atomic) uint64 {
	word := wordAt(b)
	if !a.Swap {
		return word.Add(a.SwapAdd) - a.SwapAdd
	}
	// The client can make each attempt fail by storing to the word, so they are counted.
	old := word.Load()
	for range 1000 {
		if old != a.Compare || word.CompareAndSwap(old, a.SwapAdd) {
			return old
		}
		old = word.Load()
	}
	return ^a.Compare
}

// atomicLease makes atomics exclusive across clients, which may share memory.
// It holds when it was taken, or 0. It lapses, because its holder's pages may block.
var atomicLease atomic.Int64

const atomicLeaseTime = time.Second

func (s *Space) updateUnmapped(o *op, word []byte) bool {
	s.atomics.Lock()
	defer s.atomics.Unlock()
	for {
		now, taken := time.Now().UnixNano(), atomicLease.Load()
		if time.Duration(now-taken).Abs() > atomicLeaseTime && atomicLease.CompareAndSwap(taken, now) {
			defer atomicLease.CompareAndSwap(now, 0)
			break
		}
		time.Sleep(10 * time.Microsecond)
	}
	if !s.process.read(word, o.addr) {
		return false
	}
	old := binary.NativeEndian.Uint64(word)
	*o.original = old
	binary.NativeEndian.PutUint64(word, o.atomic.apply(old))
	return o.atomic.apply(old) == old || s.process.write(word, o.addr)
}

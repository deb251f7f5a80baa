package memory

import "slices"

// AddressSpace is the memory of a client that the engine has not mapped. Any call may block on the client's pages.
type AddressSpace interface {
	// Read fills the segments in order, and returns how many bytes it could.
	// With check it must refuse pages that the client itself may not read.
	Read(segments []Segment, check bool, counts *Counts) int
	// Write stores the segments, each after the one before it, and returns how many bytes it could.
	// The bytes of one segment may show in any order.
	Write(segments []Segment, counts *Counts) int
	// MappingAt returns the mapping that holds an address, or the zero value. Before Linux 6.11 it is slow.
	MappingAt(addr uint64) Mapping
	// OnDemand reports whether Read can check, and MappingAt is cheap.
	OnDemand() bool
	// Ended reports whether the process has exited, or called exec.
	Ended() bool
	// PID tells the address space from most others.
	PID() int
	Close()
}

// Counts says how often a batch has taken each of its faster ways.
type Counts struct {
	ByPID       uint64 // system calls
	Joined      uint64 // segments of those that shared a range with the one before
	Aligned     uint64 // segments that were cut at a page boundary for the mem file
	SharedLoads uint64 // short loads that the load before had covered
}

// Segment is some bytes and their address in an AddressSpace.
type Segment struct {
	Addr uint64
	Data []byte
}

// Mapping is a range of addresses that lead to one file, or to private memory.
type Mapping struct {
	Start, End    uint64
	Shared        bool
	Inode, Offset uint64 // of the file. The first System V segment has the inode 0
}

func (m Mapping) holds(addr uint64) bool { return addr >= m.Start && addr < m.End }

type accessKind uint8

const (
	load        accessKind = iota
	store                  // through the AddressSpace
	storeMapped            // it had to wait for an earlier access
	update
)

// access is one load, store or atomic that waits in a Batch.
type access struct {
	stage    *Stage
	kind     accessKind
	ordered  bool // its bytes must show after those of all earlier stores
	failed   bool
	borrowed bool
	span     Span
	at       int // of its bytes in the batch's buffer; or else its place in updates or borrowed
	tag      uint64
}

// A Batch collects one client's accesses to memory that is not mapped, over all its QPs.
// So many packets cost one system call, and that call, which may block, is made outside
// the protocol code. A batch holds either loads, or stores and atomics.
type Batch struct {
	Counts Counts

	buf      []byte
	accesses []access
	updates  []pendingUpdate
	borrowed [][]byte
	lent     []byte
	done     int
	onDemand bool // nothing has checked yet that the pages of some load may be read
	segments []Segment
	word     [8]byte // of the atomic that is running
}

// Reset forgets everything.
func (b *Batch) Reset() {
	clear(b.accesses)
	clear(b.updates)
	clear(b.borrowed)
	*b = Batch{buf: b.buf[:0], accesses: b.accesses[:0], updates: b.updates[:0], borrowed: b.borrowed[:0], segments: b.segments[:0]}
}

// Bytes is how much the batch copies.
func (b *Batch) Bytes() int { return len(b.buf) }

func (b *Batch) add(a access) { b.accesses = append(b.accesses, a) }

// reserve returns the place of n more bytes in the buffer.
func (b *Batch) reserve(n int) (at int) {
	at = len(b.buf)
	b.buf = slices.Grow(b.buf, n)[:at+n]
	return at
}

func (b *Batch) borrow(a access, data []byte) {
	a.borrowed, a.at = true, len(b.borrowed)
	b.borrowed = append(b.borrowed, data)
	b.add(a)
}

// Borrows reports whether the batch needs bytes that are not its own.
func (b *Batch) Borrows() bool { return len(b.borrowed) > 0 }

func (b *Batch) data(a *access) []byte {
	if a.borrowed {
		return b.borrowed[a.at][:a.span.Len]
	}
	return b.buf[a.at:][:a.span.Len]
}

// Run makes the accesses, in order. It blocks for as long as the client's pages do.
func (b *Batch) Run() {
	for released := b.Try(); released != nil; released = b.Try() {
		<-released
	}
}

// Try is Run, but stops at a word that another atomic has locked. It then
// returns a channel that is closed when it is worth trying again.
func (b *Batch) Try() (released <-chan struct{}) {
	for b.done < len(b.accesses) && released == nil {
		released = b.tryIn(b.accesses[b.done].space())
	}
	return released
}

func (a *access) space() *Space { return a.span.grant.region.space }

// tryIn goes as far as the accesses are to one space. Only those of an XRC domain's QPs are to several.
func (b *Batch) tryIn(space *Space) (released <-chan struct{}) {
	space.moving.RLock()
	defer space.moving.RUnlock()
	for b.done < len(b.accesses) && b.accesses[b.done].space() == space {
		switch a := &b.accesses[b.done]; {
		case a.stage.failed:
		case a.kind == storeMapped:
			place(a.span.mapped(), b.data(a), a.ordered)
		case a.kind == update:
			released := b.updates[a.at].run(a)
			if released != nil {
				return released
			}
		default:
			b.transfer()
			continue
		}
		b.done++
	}
	return nil
}

// transfer makes the next run of loads or stores in one call. It goes past at least one.
func (b *Batch) transfer() {
	kind, from, end := b.accesses[b.done].kind, b.accesses[b.done].span.from(), b.done
	b.segments = b.segments[:0]
	for ; end < len(b.accesses) && b.accesses[end].kind == kind && !b.accesses[end].stage.failed; end++ {
		a := &b.accesses[end]
		if a.span.from() != from || a.space() != b.accesses[b.done].space() {
			break
		}
		b.addSegments(a, len(b.segments) > 0 && a.plain() && b.accesses[end-1].plain())
	}
	var copied int
	if kind == load {
		copied = from.Read(b.segments, b.onDemand, &b.Counts)
	} else {
		copied = from.Write(b.segments, &b.Counts)
	}
	for b.done < end {
		a := &b.accesses[b.done]
		b.done++
		copied -= a.span.Len
		if copied < 0 {
			a.fail()
			a.stage.ended = from.Ended()
			return
		}
	}
}

// plain reports whether an access may share a segment. A WRITE's tail may not, since a longer copy can store bytes twice.
func (a *access) plain() bool { return !a.ordered && !a.borrowed }

// addSegments adds the places of an access's bytes. With extend, the first may become part of the segment before.
func (b *Batch) addSegments(a *access, extend bool) {
	for addr, data := a.span.addr, b.data(a); len(data) > 0; extend = false {
		now, n := a.span.grant.region.placement.locate(addr, len(data))
		if extend && b.segments[len(b.segments)-1].end() == now {
			last := &b.segments[len(b.segments)-1]
			last.Data = last.Data[:len(last.Data)+n] // neighbours in a batch are neighbours in its buffer
		} else {
			b.segments = append(b.segments, Segment{now, data[:n]})
		}
		addr, data = addr+uint64(n), data[n:]
	}
}

func (s *Segment) end() uint64 { return s.Addr + uint64(len(s.Data)) }

// fail marks a load, or else stops the QP's later stores.
func (a *access) fail() {
	a.failed = true
	if a.kind != load {
		a.stage.failed, a.stage.failedTag = true, a.tag
	}
}

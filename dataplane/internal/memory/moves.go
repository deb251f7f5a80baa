package memory

import (
	"slices"
	"sort"
)

// Before a program gives registered pages back, its library moves them to other addresses, so that their
// regions keep them. Everywhere else in this package, a byte goes by the address at which it was registered.

// maxMoves bounds the moved ranges that are kept for one client.
const maxMoves = 1 << 18

// nowhere is an address at which every access fails.
const nowhere = 1 << 55

// move says that the bytes registered from start to end now lie at to.
type move struct{ start, end, to uint64 }

// placement is where a region's pages have moved. Space.moving guards it.
type placement struct {
	moves []move // in order, and disjoint
	lost  bool   // there were too many
}

// Hold waits for the copies that are under way, and lets none start until Resume.
func (s *Space) Hold() {
	s.moving.Lock()
	s.holds++
}

// Resume ends a Hold.
func (s *Space) Resume() { s.moving.Unlock() }

// Move records, during a Hold, that pages of a region have moved in the process that registered it.
// child is nil for the client's own process.
func (s *Space) Move(child *Process, key uint32, addr, length, to uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	g := s.keys.Get(key >> tagBits)
	if g == nil || g.key != key || g.window != nil || g.region == nil || g.region.child != child || g.region.isDmabuf() || addr+length <= addr {
		return
	}
	p := g.region.placement
	s.moves -= len(p.moves)
	p.add(move{addr, addr + length, to})
	if s.moves+len(p.moves) > maxMoves {
		*p = placement{lost: true}
	}
	s.moves += len(p.moves)
}

func (p *placement) add(m move) {
	first := p.firstAfter(m.start)
	end := first + sort.Search(len(p.moves)-first, func(i int) bool { return p.moves[first+i].start >= m.end })
	parts := []move{m}
	if first < end {
		if head := p.moves[first]; head.start < m.start {
			parts = []move{{head.start, m.start, head.to}, m}
		}
		if tail := p.moves[end-1]; tail.end > m.end {
			parts = append(parts, move{m.end, tail.end, tail.to + m.end - tail.start})
		}
	}
	p.moves = slices.Replace(p.moves, first, end, parts...)
}

// firstAfter returns the index of the first move that ends after addr.
func (p *placement) firstAfter(addr uint64) int {
	return sort.Search(len(p.moves), func(i int) bool { return p.moves[i].end > addr })
}

// locate returns where a range begins now, and how many of its bytes follow there.
func (p *placement) locate(addr uint64, length int) (now uint64, adjoining int) {
	if p.lost {
		return nowhere, length
	}
	i := p.firstAfter(addr)
	if i == len(p.moves) {
		return addr, length
	}
	m := p.moves[i]
	if addr < m.start {
		return addr, int(min(uint64(length), m.start-addr))
	}
	return m.to + addr - m.start, int(min(uint64(length), m.end-addr))
}

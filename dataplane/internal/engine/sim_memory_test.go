package engine

import (
	"bytes"
	"os"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/dataplane/internal/memory"
	"github.com/roced/roced/internal/abi"
)

// arena is a host's memory, with the state of each byte.
type arena struct {
	mem, state []byte
	used, top  int        // the doorbell areas lie above top
	parts      [][]byte   // what alloc has given out
	counter    []byte     // the word that all clients share
	adds       []uint64   // what the completed additions to it returned
	writes     []*message // the WRITEs into this host
}

// The states of a byte.
const (
	unused   = iota
	inUse    // the engine may touch it
	returned // the program has it back, and has filled it with poison
	unmapped
)

const (
	arenaBytes = 1 << 30
	poison     = 0xa5
	cacheLine  = 64
)

func mapBytes(n int) []byte {
	return must(unix.Mmap(-1, 0, n, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE))
}

func newArena() *arena {
	a := &arena{mem: mapBytes(arenaBytes), state: mapBytes(arenaBytes), top: arenaBytes}
	a.counter = a.alloc(8)
	return a
}

func (a *arena) close() {
	check(unix.Munmap(a.mem))
	check(unix.Munmap(a.state))
}

func addrOf(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }

func (a *arena) offset(addr uint64) int { return int(addr - addrOf(a.mem)) }

// reserve returns an empty slice with room for n bytes.
func (a *arena) reserve(n int) []byte {
	at := (a.used + 15) &^ 7
	a.used = at + n
	return a.mem[at:at:a.used]
}

func (a *arena) alloc(n int) []byte {
	b := a.reserve(n)[:n]
	a.mark(b, inUse)
	a.parts = append(a.parts, b)
	return b
}

func (a *arena) doorbellArea() []byte {
	a.top -= abi.DoorbellBytes
	return a.mem[a.top:]
}

func (a *arena) mark(b []byte, state byte) {
	for i, states := 0, a.state[a.offset(addrOf(b)):]; i < len(b); i++ {
		states[i] = state
	}
}

// takeBack is what a program may do with memory that the device has returned.
func (a *arena) takeBack(pieces ...[]byte) {
	for _, b := range pieces {
		a.mark(b, returned)
		for i := range b {
			b[i] = poison
		}
	}
}

// poisonIntact also finds stores to mapped memory, which no fake sees.
func (a *arena) poisonIntact(parts ...[]byte) bool {
	for _, b := range parts {
		for i, state := range a.state[a.offset(addrOf(b)):][:len(b)] {
			if state == returned && b[i] != poison || state == unused && b[i] != 0 {
				return false
			}
		}
	}
	return true
}

// addressSpace is a client's way into its host's arena. Every copy lets the world go on, and is checked.
type addressSpace struct {
	*host
	pid int
}

func (s *addressSpace) OnDemand() bool { return true }
func (s *addressSpace) Ended() bool    { return false }
func (s *addressSpace) Close()         {}

func (s *addressSpace) PID() int {
	if s.world.separateLocks {
		return s.pid
	}
	return os.Getpid() // as for the clients whose memory is mapped
}

func (s *addressSpace) MappingAt(uint64) memory.Mapping { return memory.Mapping{} }

// reach returns the part of a segment before any unmapped byte, and its states.
func (s *addressSpace) reach(seg memory.Segment) (mem, states []byte) {
	at := s.offset(seg.Addr)
	states = s.state[at:][:len(seg.Data)]
	if end := bytes.IndexByte(states, unmapped); end >= 0 {
		states = states[:end]
	}
	return s.mem[at:][:len(states)], states
}

func (s *addressSpace) Read(segments []memory.Segment, _ bool, _ *memory.Counts) (copied int) {
	s.world.meanwhile()
	defer s.world.meanwhile()
	for _, seg := range segments {
		mem, states := s.reach(seg)
		// A load takes in whole pages of a region, so it may pass over its neighbours.
		if len(mem) == len(seg.Data) && !slices.Contains(states, inUse) {
			s.world.failf("promise 1: memory was read after it was given back")
		}
		copied += copy(seg.Data, mem)
		if len(mem) < len(seg.Data) {
			break
		}
	}
	return copied
}

func (s *addressSpace) Write(segments []memory.Segment, _ *memory.Counts) (copied int) {
	s.world.meanwhile()
	for i := 0; i < len(segments); i++ {
		seg := segments[i]
		for ; s.world.mergeSegments && i+1 < len(segments) && segments[i+1].Addr == seg.Addr+uint64(len(seg.Data)); i++ {
			seg.Data = slices.Concat(seg.Data, segments[i+1].Data)
		}
		mem, states := s.reach(seg)
		if slices.Contains(states, returned) || slices.Contains(states, unused) {
			s.world.failf("promise 1: %d bytes were written to memory that was given back", len(mem))
		}
		s.checkLastBytes(mem)
		copied += copy(mem, seg.Data)
		if len(mem) < len(seg.Data) {
			break
		}
	}
	return copied
}

// checkLastBytes is called before mem is written. The cache lines of one copy may show in any order.
func (s *addressSpace) checkLastBytes(mem []byte) {
	for _, m := range s.writes {
		target := m.target[0]
		last := addrOf(target) + uint64(len(target)) - 1
		if m.want == nil || last < addrOf(mem) || last >= addrOf(mem)+uint64(len(mem)) {
			continue
		}
		before := max(len(target)-1-int(last%cacheLine), 0)
		if !bytes.Equal(target[:before], m.want[:before]) {
			s.world.failf("promise 3: the last byte of a WRITE can show before the rest")
		}
	}
}

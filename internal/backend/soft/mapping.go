package soft

import (
	"fmt"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
)

func (d *device) mmap(at abi.MMInfo) ([]byte, error) {
	mem, err := unix.Mmap(d.ringFD, int64(at.Offset), int(at.Size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("map a ring of %d bytes (see ulimit -v and vm.max_map_count): %w", at.Size, err)
	}
	return mem, nil
}

// mappings outlive their rings. The daemon gives the same places out again, and
// mapping and unmapping are much of what a short connection costs.
type mappings struct {
	mu     sync.Mutex
	byRing map[abi.MMInfo]*mapping
	spares int // mappings with no user
	closed bool
}

// A mapping has two users if a new ring is opened at the same offset before the old one has been released.
type mapping struct {
	mem   []byte
	users int
}

const (
	maxSpareMappings = 256
	maxSpareBytes    = 256 << 10 // each
)

func (d *device) useMapping(at abi.MMInfo) ([]byte, error) {
	s := &d.mappings
	s.mu.Lock()
	defer s.mu.Unlock()
	m := s.byRing[at]
	if m == nil {
		mem, err := d.mmap(at)
		if err != nil {
			return nil, err
		}
		m = &mapping{mem: mem}
		s.byRing[at] = m
	} else if m.users == 0 {
		s.spares--
	}
	m.users++
	return m.mem, nil
}

func (s *mappings) release(at abi.MMInfo) {
	s.mu.Lock()
	defer s.mu.Unlock()
	m := s.byRing[at]
	m.users--
	switch {
	case m.users > 0:
	case s.closed || at.Size > maxSpareBytes || s.spares == maxSpareMappings:
		unix.Munmap(m.mem)
		delete(s.byRing, at)
	default:
		s.spares++
	}
}

func (s *mappings) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for at, m := range s.byRing {
		if m.users == 0 {
			unix.Munmap(m.mem)
			delete(s.byRing, at)
		}
	}
	s.closed = true
}

// A mappedRing is a ring and the mapping that holds it.
type mappedRing struct {
	abi.Ring
	at       abi.MMInfo
	mappings *mappings // nil unless it is mapped
}

// open maps a ring in place of the present one. On failure the present one stays.
func (r *mappedRing) open(d *device, at abi.MMInfo) error {
	mem, err := d.useMapping(at)
	if err != nil {
		return err
	}
	ring, err := abi.OpenRing(mem)
	if err != nil {
		d.mappings.release(at)
		return err
	}
	r.unmap()
	*r = mappedRing{ring, at, &d.mappings}
	return nil
}

func (r *mappedRing) unmap() {
	if r.mappings != nil {
		r.mappings.release(r.at)
		r.mappings = nil
	}
}

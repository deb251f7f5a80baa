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

// mappings are windows on the ring file, each of which holds many rings. They stay until the device closes. So
// vm.max_map_count does not limit the rings, and a short connection costs no mapping.
type mappings struct {
	mu      sync.Mutex
	windows map[abi.MMInfo]*mapping
	closed  bool
}

type mapping struct {
	mem   []byte
	users int
}

const windowBytes = 4 << 20

func windowOver(at abi.MMInfo) abi.MMInfo {
	start, end := at.Offset&^(windowBytes-1), (at.Offset+uint64(at.Size)+windowBytes-1)&^(windowBytes-1)
	return abi.MMInfo{Offset: start, Size: uint32(end - start)}
}

func (d *device) useMapping(at abi.MMInfo) ([]byte, error) {
	s, window := &d.mappings, windowOver(at)
	s.mu.Lock()
	defer s.mu.Unlock()
	m := s.windows[window]
	if m == nil {
		mem, err := d.mmap(window)
		if err != nil {
			return nil, err
		}
		_ = unix.Madvise(mem, unix.MADV_DONTDUMP) // a core dump would fill the holes between the rings
		m = &mapping{mem: mem}
		s.windows[window] = m
	}
	m.users++
	return m.mem[at.Offset-window.Offset:][:at.Size], nil
}

func (s *mappings) release(at abi.MMInfo) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.windows[windowOver(at)].users--
	s.unmapIfDone(windowOver(at))
}

func (s *mappings) unmapIfDone(window abi.MMInfo) {
	if m := s.windows[window]; s.closed && m.users == 0 {
		unix.Munmap(m.mem)
		delete(s.windows, window)
	}
}

func (s *mappings) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	for window := range s.windows {
		s.unmapIfDone(window)
	}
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

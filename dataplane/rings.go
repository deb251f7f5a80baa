package dataplane

import (
	"errors"
	"fmt"
	"os"
	"sort"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
)

// Mapping is the place of a ring in a client's ring file.
type Mapping struct {
	Offset uint64
	Size   uint32
}

// ringFile is the sparse memfd that holds a client's doorbells and rings. It grows by a block as the
// rings need it, and the engine keeps each block mapped. The client cannot shrink it, so whatever
// the client does, the engine never touches an unmapped page.
//
// Each block is given out from its end downwards. A client maps each ring by itself, and the kernel
// places each mapping below the last, so those of a block merge. Otherwise vm.max_map_count would
// stop a client short of max_cq and max_qp.
type ringFile struct {
	file   *os.File
	limit  int64
	onGrow func(bytes int64) error

	mu     sync.Mutex
	used   int64
	blocks []block
	end    uint64              // of the newest block
	room   int                 // what is left of it
	free   map[uint32][]uint64 // the offsets of freed rings, by size; the sizes are few

	closing bool
}

type block struct {
	offset uint64
	mem    []byte
}

// A block is a quarter of those before it, so that they are few, and little address space is unused.
const minBlockBytes, blockPart = 1 << 20, 4

// newRingFile also returns the doorbell area. The caller counts that block; onGrow is asked for the others.
func newRingFile(limit int64, onGrow func(int64) error) (*ringFile, []byte, error) {
	file, err := abi.NewGrowingFile("roced-rings")
	if err != nil {
		return nil, nil, err
	}
	f := &ringFile{file: file, limit: limit, free: map[uint32][]uint64{}}
	if err := f.grow(abi.DoorbellBytes + minBlockBytes); err != nil {
		return nil, nil, errors.Join(err, file.Close())
	}
	f.room, f.onGrow = minBlockBytes, onGrow
	return f, f.blocks[0].mem, nil
}

func (f *ringFile) grow(size int) error {
	end := int64(f.end) + int64(size)
	// The seal refuses this if the client has made the file longer, which does no harm.
	if err := f.file.Truncate(end); err != nil && !errors.Is(err, unix.EPERM) {
		return fmt.Errorf("the client's rings need a file of %d bytes (%s); see roced's ulimit -f: %w", end, err.Error(), unix.ENOMEM)
	}
	mem, err := unix.Mmap(int(f.file.Fd()), int64(f.end), size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_NORESERVE)
	if err != nil {
		return fmt.Errorf("map %d more bytes of rings; see roced's ulimit -v: %w", size, err)
	}
	if f.onGrow != nil {
		if err := f.onGrow(int64(size)); err != nil {
			return errors.Join(err, unix.Munmap(mem))
		}
	}
	f.blocks, f.end, f.room = append(f.blocks, block{f.end, mem}), uint64(end), size
	return nil
}

func (f *ringFile) bytes(m Mapping) []byte {
	b := f.blocks[sort.Search(len(f.blocks), func(i int) bool { return f.blocks[i].offset > m.Offset })-1]
	return b.mem[m.Offset-b.offset:][:m.Size]
}

// fileToLimit leaves room for freed rings of other sizes.
const fileToLimit = 4

// alloc lays out an empty ring.
func (f *ringFile) alloc(depth, entryBytes int) (abi.Ring, Mapping, error) {
	page := os.Getpagesize()
	size := (abi.RingBytes(depth, entryBytes) + page - 1) &^ (page - 1)
	f.mu.Lock()
	defer f.mu.Unlock()
	m := Mapping{Size: uint32(size)}
	free := f.free[m.Size]
	switch {
	case f.used+int64(size) > f.limit || len(free) == 0 && f.room < size && int64(f.end) > fileToLimit*f.limit+minBlockBytes:
		return abi.Ring{}, Mapping{}, fmt.Errorf("a ring of %d bytes on top of %d in use is past the client's ring memory limit of %d: %w",
			size, f.used, f.limit, unix.ENOMEM)
	case len(free) > 0:
		m.Offset, f.free[m.Size] = free[len(free)-1], free[:len(free)-1]
	default:
		if f.room < size {
			if err := f.grow(max(size, minBlockBytes, int(f.end/blockPart)&^(page-1))); err != nil {
				return abi.Ring{}, Mapping{}, err
			}
		}
		f.room -= size
		newest := f.blocks[len(f.blocks)-1]
		m.Offset = max(newest.offset, abi.DoorbellBytes) + uint64(f.room)
	}
	f.used += int64(size)
	return abi.NewRing(f.bytes(m), depth, entryBytes), m, nil
}

// release frees a ring.
func (f *ringFile) release(m Mapping) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if m.Size == 0 || f.closing {
		return
	}
	_ = unix.Madvise(f.bytes(m), unix.MADV_REMOVE) // if it fails, the next ring has the pages
	f.used -= int64(m.Size)
	f.free[m.Size] = append(f.free[m.Size], m.Offset)
}

func (f *ringFile) bytesUsed() int64 {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.used
}

// keepContents leaves the rings as they are from now on: a client that outlives
// its context completes the requests still in them with errors.
func (f *ringFile) keepContents() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.closing = true
}

func (f *ringFile) close() {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, b := range f.blocks {
		_ = unix.Munmap(b.mem) // it is known to be mapped
	}
	_ = f.file.Close()
	f.blocks, f.free = nil, nil
}

package dataplane

import (
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
)

// Mapping is the place of a ring in a client's ring file.
type Mapping struct {
	Offset uint64
	Size   uint32
}

// ringFile is the sparse memfd that holds a client's doorbells and rings. The
// engine maps all of it once, and the client cannot shrink it, so whatever the
// client does, the engine never touches an unmapped page.
//
// The file is given out in blocks, and each block from its end downwards. A client maps
// each ring by itself, and the kernel places each mapping below the last, so those of a
// block merge. Otherwise vm.max_map_count would stop a client short of max_cq and max_qp.
type ringFile struct {
	file  *os.File
	mem   []byte
	limit int64

	mu   sync.Mutex
	used int64
	end  uint64                // of the newest block
	room Mapping               // what is left of it
	free map[uint32][]freeRing // by size; the sizes are few
	kept int64                 // bytes of free rings that still have their pages

	closing bool
}

type freeRing struct {
	offset uint64
	kept   int64
}

// maxKeptBytes of a client's freed rings keep their pages for its next ones,
// which spares a program that opens and closes connections the page faults.
const maxKeptBytes = 4 << 20

const blockBytes = 1 << 20

func newRingFile(limit int64) (*ringFile, error) {
	file, mem, err := abi.MapSealedFile("roced-rings", abi.DoorbellBytes+blockBytes+4*limit) // room for freed rings of other sizes
	if err != nil {
		return nil, err
	}
	return &ringFile{file: file, mem: mem, limit: limit, end: abi.DoorbellBytes, free: map[uint32][]freeRing{}}, nil
}

// alloc lays out an empty ring.
func (f *ringFile) alloc(depth, entryBytes int) (abi.Ring, Mapping, error) {
	page := os.Getpagesize()
	size := (abi.RingBytes(depth, entryBytes) + page - 1) &^ (page - 1)
	f.mu.Lock()
	defer f.mu.Unlock()
	m := Mapping{Size: uint32(size)}
	free, block := f.free[m.Size], max(blockBytes, m.Size)
	switch {
	case f.used+int64(size) > f.limit || len(free) == 0 && f.room.Size < m.Size && f.end+uint64(block) > uint64(len(f.mem)):
		return abi.Ring{}, Mapping{}, fmt.Errorf("a ring of %d bytes on top of %d in use is past the client's ring memory limit of %d: %w",
			size, f.used, f.limit, unix.ENOMEM)
	case len(free) > 0:
		last := free[len(free)-1]
		m.Offset, f.kept, f.free[m.Size] = last.offset, f.kept-last.kept, free[:len(free)-1]
	default:
		if f.room.Size < m.Size {
			f.room, f.end = Mapping{f.end, block}, f.end+uint64(block)
		}
		f.room.Size -= m.Size
		m.Offset = f.room.Offset + uint64(f.room.Size)
	}
	f.used += int64(size)
	return abi.NewRing(f.mem[m.Offset:][:size], depth, entryBytes), m, nil
}

// release frees a ring.
func (f *ringFile) release(m Mapping) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if m.Size == 0 || f.closing {
		return
	}
	ring := freeRing{offset: m.Offset}
	if f.kept+int64(m.Size) <= maxKeptBytes {
		ring.kept = int64(m.Size)
	} else {
		_ = unix.Madvise(f.mem[m.Offset:][:m.Size], unix.MADV_REMOVE) // if it fails, the next ring has the pages
	}
	f.used, f.kept = f.used-int64(m.Size), f.kept+ring.kept
	f.free[m.Size] = append(f.free[m.Size], ring)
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
	_, _ = unix.Munmap(f.mem), f.file.Close() // both are known to be open
	f.mem, f.free = nil, nil
}

package soft

import (
	"fmt"
	"math"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/backend"
)

func (d *device) mmap(at abi.MMInfo) ([]byte, error) {
	mem, err := unix.Mmap(d.ringFD, int64(at.Offset), int(at.Size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("map a ring of %d bytes (see ulimit -v and vm.max_map_count): %w", at.Size, err)
	}
	return mem, nil
}

// spareMappings are those of closed rings. The daemon gives the same places out
// again, and mapping and unmapping are much of what a short connection costs.
type spareMappings struct {
	mu     sync.Mutex
	byRing map[abi.MMInfo][]byte
	closed bool
}

const (
	maxSpareMappings = 128
	maxSpareBytes    = 256 << 10 // each
)

func (s *spareMappings) take(at abi.MMInfo) []byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	mem := s.byRing[at]
	delete(s.byRing, at)
	return mem
}

func (s *spareMappings) put(at abi.MMInfo, mem []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed || len(mem) > maxSpareBytes || len(s.byRing) == maxSpareMappings || s.byRing[at] != nil {
		unix.Munmap(mem)
		return
	}
	if s.byRing == nil {
		s.byRing = map[abi.MMInfo][]byte{}
	}
	s.byRing[at] = mem
}

func (s *spareMappings) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, mem := range s.byRing {
		unix.Munmap(mem)
	}
	s.byRing, s.closed = nil, true
}

// A mappedRing is a ring and the mapping that holds it.
type mappedRing struct {
	abi.Ring
	mem    []byte
	at     abi.MMInfo
	spares *spareMappings
}

// open maps a ring in place of the present one. On failure the present one stays.
func (r *mappedRing) open(d *device, at abi.MMInfo) (err error) {
	mem := d.spares.take(at)
	if mem == nil {
		if mem, err = d.mmap(at); err != nil {
			return err
		}
	}
	ring, err := abi.OpenRing(mem)
	if err != nil {
		unix.Munmap(mem)
		return err
	}
	r.unmap()
	*r = mappedRing{ring, mem, at, &d.spares}
	return nil
}

func (r *mappedRing) unmap() {
	if r.mem != nil {
		r.spares.put(r.at, r.mem)
		r.mem = nil
	}
}

// A workQueue is the producer's side of a ring. A chain reads the indexes once
// when it starts, and publishes the head once when it ends.
type workQueue struct {
	mappedRing
	dev    *device
	head   uint32
	free   int
	staged int
}

// next returns the slot for the chain's next request. The caller fills it and adds one to staged.
func (q *workQueue) next() (abi.Slot, error) {
	if q.staged == 0 {
		if err := q.dev.Err(); err != nil {
			return nil, err
		}
		q.head, q.free = q.Reserve()
	}
	if q.staged == q.free {
		return nil, backend.ErrQueueFull
	}
	return q.Slot(q.head + uint32(q.staged)), nil
}

func (q *workQueue) publish() int {
	n := q.staged
	if n > 0 {
		q.SetProducer(q.head + uint32(n))
		q.staged = 0
	}
	return n
}

// copySpans fills a request's list and returns its length in bytes.
func copySpans(to []abi.SGE, from []backend.SGE) uint32 {
	var total uint64
	for i, s := range from {
		to[i] = abi.SGE{Addr: s.Addr, Length: s.Length, LKey: s.Key}
		total += uint64(s.Length)
	}
	return uint32(min(total, math.MaxUint32))
}

// A recvQueue is the receive queue of a QP or an SRQ. Posting to it rings nothing.
type recvQueue struct {
	workQueue
	maxSGE int
}

func (q *recvQueue) StageRecv(id uint64, sgl []backend.SGE) error {
	if len(sgl) > q.maxSGE {
		return abi.Errorf(unix.EINVAL, "the request has %d spans, and the queue takes %d", len(sgl), q.maxSGE)
	}
	slot, err := q.next()
	if err != nil {
		return err
	}
	wqe := slot.Recv()
	wqe.ID, wqe.NumSGE, wqe.Length = id, uint32(len(sgl)), copySpans(slot.RecvSGEs(), sgl)
	q.staged++
	return nil
}

func (q *recvQueue) CommitRecv() (int, error) { return q.publish(), nil }

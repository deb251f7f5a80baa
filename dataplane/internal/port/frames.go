package port

import (
	"math"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/wire"
)

// txQueue is the sending half of an AF_XDP socket. Descriptors take the chunks
// in turn, so a chunk is free when its descriptor has completed.
type txQueue struct {
	mu          sync.Mutex // where workers outnumber queues they share one, a batch at a time
	tx          xskRing[unix.XDPDesc]
	done        xskRing[uint64]
	frames      []byte
	base        uint32 // a descriptor that names the first chunk
	multiBuffer bool
	kick        func() unix.Errno
}

// frameSender sends one frame for each packet.
type frameSender struct {
	queue   *txQueue
	stats   *SendStats
	locked  bool
	head    uint32 // valid while locked
	waiting bool   // the kernel has not taken all that was published
	down    bool   // the link is, so nothing is worth waiting for

	// last is what the last frame had before its BTH, which the next one mostly has too.
	last struct {
		path   *Path
		size   int
		seed   wire.Seed
		header [maxHeader]byte
	}
}

// free returns how many chunks are not in use.
func (q *txQueue) free(head uint32) int { return txChunks - int(head-q.done.producer.Load()) }

// spareFrames are kept for ACKs.
const spareFrames = 16

// Room takes the queue, so that no other worker uses up what it reports. It counts two chunks for a frame.
func (s *frameSender) Room() (data, all int) {
	if s.down {
		return math.MaxInt, math.MaxInt
	}
	s.lock()
	all = s.queue.free(s.head) / 2
	return max(all-spareFrames, 0), all
}

func (s *frameSender) Departed() uint32 { return s.queue.done.producer.Load() }

func (s *frameSender) lock() {
	if !s.locked {
		s.queue.mu.Lock()
		s.locked, s.head = true, s.queue.tx.producer.Load()
		if s.queue.free(s.head) == txChunks {
			s.queue.base = s.head // the first chunks are still in the cache
		}
	}
}

func (s *frameSender) Send(path *Path, p *wire.Packet, _ int) ([]byte, uint16) {
	q, size := s.queue, p.Size()
	length := len(path.header) + size
	chunks := 1 + (length-1)/chunkBytes
	s.lock()
	if q.free(s.head) < chunks {
		s.Flush()
		s.lock()
	}
	if q.free(s.head) < chunks || chunks > 1 && !q.multiBuffer {
		s.stats.Dropped++
		return nil, 0
	}
	addr := uint64((s.head-q.base)%txChunks) * chunkBytes
	frame := q.frames[addr:][:length]
	packet := frame[len(path.header):]
	if last := &s.last; last.path != path || last.size != size {
		last.path, last.size, last.seed = path, size, path.stamp(last.header[:], size).Seed(size)
	}
	copy(frame, s.last.header[:len(path.header)])
	s.last.seed.Encode(packet, p)
	for ; length > chunkBytes; length, addr = length-chunkBytes, addr+chunkBytes {
		*q.tx.at(s.head) = unix.XDPDesc{Addr: addr, Len: chunkBytes, Options: unix.XDP_PKT_CONTD}
		s.head++
	}
	*q.tx.at(s.head) = unix.XDPDesc{Addr: addr, Len: uint32(length)}
	s.head++
	s.stats.Frames++
	return packet, 0
}

// Flush publishes the batch with one store and one doorbell, also if it wraps around the ring.
func (s *frameSender) Flush() bool {
	if !s.locked && !s.waiting {
		return true
	}
	s.lock()
	q := s.queue
	q.done.consumer.Store(q.done.producer.Load())
	if q.tx.producer.Swap(s.head) != s.head {
		s.stats.Doorbells++
	}
	// In copy mode the kernel sends during the call, and older ones stop after 32 frames.
	var errno unix.Errno
	for taken := q.tx.consumer.Load(); taken != s.head && q.tx.needsWakeup(); taken = q.tx.consumer.Load() {
		errno = q.kick()
		if errno == unix.EBUSY {
			s.stats.Dropped++
		}
		if q.tx.consumer.Load() == taken {
			break
		}
	}
	// On a link that is down, the frames wait for the next batch.
	s.down = errno == unix.ENETDOWN || errno == unix.ENXIO
	s.waiting = q.tx.consumer.Load() != s.head && !s.down
	s.locked = false
	q.mu.Unlock()
	return !s.waiting
}

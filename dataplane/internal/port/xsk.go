package port

import (
	"errors"
	"fmt"
	"math/bits"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/wire"
)

const (
	chunkBytes = 4096
	cacheLine  = 64
	// chunkData is what the kernel puts in a chunk, after its headroom.
	chunkData = chunkBytes - unix.XDP_PACKET_HEADROOM
	// txChunks is small, so that the buffers stay in the cache.
	txChunks = 256
	// txBytes has a spare chunk, for a frame that starts in the last.
	txBytes = (txChunks + 1) * chunkBytes

	// rxBatchChunks ends a batch of trains while they are still in the cache, and keeps ACKs flowing.
	rxBatchChunks = 64

	optionTxBudget = 9 // XDP_MAX_TX_SKB_BUDGET, Linux 6.17

	// With unaligned chunks, a descriptor has the offset of its data above the chunk's address.
	descOffsetShift = 48
	descAddrMask    = 1<<descOffsetShift - 1
)

// xskConfig says how to bind a queue.
type xskConfig struct {
	index, queue int
	rxChunks     int // the length of the RX ring, a power of two
	// nicChunks are chunks that the RX ring has no room for. In zero-copy all of a queue's traffic lands
	// in our chunks, and these keep the NIC supplied for the host's other traffic if the worker stalls.
	nicChunks   int
	zeroCopy    bool
	multiBuffer bool
}

// xsk is the AF_XDP socket of one queue.
type xsk struct {
	fd       int
	umem     []byte
	rx       xskRing[unix.XDPDesc]
	fill     xskRing[uint64]
	held     uint32 // RX descriptors that the last Receive gave out
	gathered []byte
	touched  byte // keeps the loads that fetch ahead from being optimised away
	txQueue
}

var errNoQueue = errors.New("the kernel refuses an AF_XDP socket with these flags on this queue")

func openXSK(cfg xskConfig) (*xsk, error) {
	fd, err := unix.Socket(unix.AF_XDP, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open an AF_XDP socket, which needs CAP_NET_RAW and CONFIG_XDP_SOCKETS: %w", err)
	}
	s := &xsk{fd: fd}
	s.kick = func() unix.Errno { return kick(unix.SYS_SENDTO, fd) }
	err = s.setUp(cfg)
	if err == nil {
		err = s.bind(cfg)
	}
	if err != nil {
		return nil, errors.Join(err, s.close())
	}
	return s, nil
}

// lockedMemoryError says that the UMEM does not fit RLIMIT_MEMLOCK.
type lockedMemoryError struct{ perQueue, queues int }

func (e *lockedMemoryError) Error() string {
	return fmt.Sprintf("AF_XDP needs %d bytes of locked memory (%d for each RX queue), more than the limit leaves; "+
		"raise it (ulimit -l, or LimitMEMLOCK= in the unit), or grant CAP_IPC_LOCK",
		e.perQueue*e.queues, e.perQueue)
}

func (s *xsk) setUp(cfg xskConfig) (err error) {
	chunks := cfg.rxChunks
	if cfg.nicChunks > 0 {
		chunks += cfg.nicChunks + 2*rxBatchChunks // a batch may be between the two rings
	}
	size, fillLength := txBytes+chunks*chunkBytes, 1<<bits.Len(uint(chunks-1))
	s.umem, err = unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return fmt.Errorf("map %d bytes for AF_XDP: %w", size, err)
	}
	_ = unix.Madvise(s.umem, unix.MADV_HUGEPAGE) // only a hint
	// In copy mode the kernel never writes a chunk's headroom. So chunks overlap
	// by that much, and a frame that takes several arrives in one piece.
	stride, flags := uint64(chunkData), uint32(unix.XDP_UMEM_UNALIGNED_CHUNK_FLAG)
	if cfg.zeroCopy {
		stride, flags = chunkBytes, 0
	}
	err = registerUMEM(s.fd, s.umem, flags)
	if errors.Is(err, unix.ENOBUFS) {
		return &lockedMemoryError{perQueue: size}
	}
	var at unix.XDPMmapOffsets
	err = errors.Join(err,
		unix.SetsockoptInt(s.fd, unix.SOL_XDP, unix.XDP_RX_RING, cfg.rxChunks),
		unix.SetsockoptInt(s.fd, unix.SOL_XDP, unix.XDP_UMEM_FILL_RING, fillLength),
		unix.SetsockoptInt(s.fd, unix.SOL_XDP, unix.XDP_TX_RING, txChunks),
		unix.SetsockoptInt(s.fd, unix.SOL_XDP, unix.XDP_UMEM_COMPLETION_RING, txChunks),
		getsockopt(s.fd, unix.SOL_XDP, unix.XDP_MMAP_OFFSETS, &at),
	)
	if err != nil {
		return fmt.Errorf("set up an AF_XDP socket: %w", err)
	}
	err = errors.Join(
		s.rx.mmap(s.fd, unix.XDP_PGOFF_RX_RING, at.Rx, cfg.rxChunks),
		s.fill.mmap(s.fd, unix.XDP_UMEM_PGOFF_FILL_RING, at.Fr, fillLength),
		s.tx.mmap(s.fd, unix.XDP_PGOFF_TX_RING, at.Tx, txChunks),
		s.done.mmap(s.fd, unix.XDP_UMEM_PGOFF_COMPLETION_RING, at.Cr, txChunks),
	)
	if err != nil {
		return fmt.Errorf("map the AF_XDP rings: %w", err)
	}
	for i := range chunks {
		s.fill.slots[i] = txBytes + uint64(i)*stride
	}
	s.fill.producer.Store(uint32(chunks))
	s.frames, s.multiBuffer = s.umem[:txBytes], cfg.multiBuffer
	return nil
}

func (s *xsk) bind(cfg xskConfig) error {
	addr := unix.SockaddrXDP{Flags: unix.XDP_USE_NEED_WAKEUP | unix.XDP_COPY, Ifindex: uint32(cfg.index), QueueID: uint32(cfg.queue)}
	if cfg.zeroCopy {
		addr.Flags ^= unix.XDP_COPY | unix.XDP_ZEROCOPY
	}
	if cfg.multiBuffer {
		addr.Flags |= unix.XDP_USE_SG
	}
	// The socket of an earlier roced is torn down some time after it was closed.
	err := unix.Bind(s.fd, &addr)
	for end := time.Now().Add(5 * time.Second); errors.Is(err, unix.EBUSY) && time.Now().Before(end); err = unix.Bind(s.fd, &addr) {
		time.Sleep(5 * time.Millisecond)
	}
	switch {
	case errors.Is(err, unix.EBUSY):
		return fmt.Errorf("another program has an AF_XDP socket on queue %d (%w); stop it", cfg.queue, err)
	case err != nil:
		return fmt.Errorf("queue %d: %w: %w", cfg.queue, errNoQueue, err)
	}
	_ = unix.SetsockoptInt(s.fd, unix.SOL_XDP, optionTxBudget, txChunks) // older kernels send 32 frames a call
	return nil
}

func (s *xsk) close() error {
	err := unix.Close(s.fd)
	for _, m := range [][]byte{s.rx.mapping, s.fill.mapping, s.tx.mapping, s.done.mapping, s.umem} {
		if m != nil {
			err = errors.Join(err, unix.Munmap(m))
		}
	}
	return err
}

func (s *xsk) drops() uint64 {
	var stats unix.XDPStatistics
	if getsockopt(s.fd, unix.SOL_XDP, unix.XDP_STATISTICS, &stats) != nil {
		return 0
	}
	return stats.Rx_dropped + stats.Rx_ring_full
}

func (s *xsk) FD() int { return s.fd }

// dataOf returns where a descriptor's bytes start in the UMEM.
func dataOf(d *unix.XDPDesc) int {
	return int(d.Addr&descAddrMask + d.Addr>>descOffsetShift)
}

// refill gives back the chunks of the last batch, in the order that they came.
func (s *xsk) refill() {
	tail, head := s.rx.consumer.Load(), s.fill.producer.Load()
	for n := range s.held {
		// A slot mostly has this address already, and a store would take its cache line from the kernel's core.
		if slot, addr := s.fill.at(head+n), s.rx.at(tail+n).Addr&descAddrMask; *slot != addr {
			*slot = addr
		}
	}
	s.rx.consumer.Store(tail + s.held)
	s.fill.producer.Store(head + s.held)
	s.held = 0
	if s.fill.needsWakeup() {
		kick(unix.SYS_RECVFROM, s.fd)
	}
}

func (s *xsk) Receive(out []Datagram) []Datagram {
	if s.held > 0 {
		s.refill()
	}
	tail := s.rx.consumer.Load()
	ready := s.rx.producer.Load() - tail
	if ready == 0 {
		return out
	}
	// The fill ring tells where the first frame is, so its cache misses can overlap with the descriptor's.
	first := s.umem[*s.fill.at(tail)&descAddrMask+unix.XDP_PACKET_HEADROOM:]
	s.touched = first[0] + first[cacheLine] + first[2*cacheLine]
	s.gathered = s.gathered[:0]
	for s.held < min(ready, rxBatchChunks) {
		first := tail + s.held
		start := dataOf(s.rx.at(first))
		end, whole, chunks := start, true, uint32(0)
		for more := true; more; chunks++ {
			if s.held+chunks == ready {
				return out // the rest of this frame is still on its way
			}
			d := s.rx.at(first + chunks)
			whole = whole && dataOf(d) == end
			end, more = end+int(d.Len), d.Options&unix.XDP_PKT_CONTD != 0
		}
		s.held += chunks
		if whole {
			out = appendFrame(out, s.umem[start:end])
		} else {
			out = appendFrame(out, s.gather(first, chunks))
		}
	}
	return out
}

func (s *xsk) gather(first, chunks uint32) []byte {
	at := len(s.gathered)
	for n := range chunks {
		d := s.rx.at(first + n)
		s.gathered = append(s.gathered, s.umem[dataOf(d):][:d.Len]...)
	}
	return s.gathered[at:]
}

func appendFrame(out []Datagram, frame []byte) []Datagram {
	e, start, n, err := wire.ParseFrame(frame)
	if err != nil || start+n > len(frame) {
		return append(out, Datagram{})
	}
	d := Datagram{Link: frame[:start-len(e)], IPUDP: e, Payload: frame[start : start+n]}
	if !e.HasChecksum() { // so it is no train
		d.Segment = n
	}
	return append(out, d)
}

package port

import (
	"math"
	"slices"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/wire"
)

const (
	// maxTrainBytes leaves room for the headers below the kernel's limit of 64 KiB.
	maxTrainBytes = 65000
	// trainHeadroom lies before each train, for the headers that its carrier adds.
	trainHeadroom = 128
	// A sender flushes by itself at so many trains, or when the next may not fit trainBufferBytes,
	// which is small enough to stay in the cache.
	maxTrains        = 64
	trainBufferBytes = 4 * (trainHeadroom + maxTrainBytes)
	// While the socket is full, a sender keeps what is left of a turn, and ACKs, up to these limits.
	maxWaitingTrains = 4096
	maxWaitingBytes  = 2 << 20
)

// train is a run of packets in a trainSender's buffer. Packet i has the IPv4 ID i.
type train struct {
	path       *Path
	start, end int
	segment    int
	count      int
}

// carrier takes up to maxTrains finished trains away. It returns how many, or why it could not take the first.
type carrier func(buf []byte, trains []train) (int, unix.Errno)

// errNoSegmentation is how the kernel refuses to segment a datagram: under IPsec, or on older kernels without checksum offload.
const errNoSegmentation = unix.EIO

// afterRefusal corrects a port's Info by the flag that its train senders share.
func (i Info) afterRefusal(refused *atomic.Bool) Info {
	i.TrainsRefused = refused.Load()
	i.Trains = i.Trains && !i.TrainsRefused
	return i
}

// trainSender gathers packets into trains, by the rule in package wire.
type trainSender struct {
	carry      carrier
	stats      *SendStats
	refused    *atomic.Bool // set when it gives up trains
	maxPackets int
	buf        []byte
	trains     []train
	full       bool // the socket has refused the first train for want of room
	departed   uint32
	open       bool      // the last train can take another packet
	seed       wire.Seed // of its packets, with ID 0
}

func newTrainSender(carry carrier, trains bool, refused *atomic.Bool, stats *SendStats) *trainSender {
	s := &trainSender{carry: carry, stats: stats, refused: refused, maxPackets: 1, buf: make([]byte, trainBufferBytes), trains: make([]train, 0, maxTrains)}
	if trains {
		s.maxPackets = wire.MaxTrainPackets
	}
	return s
}

func (s *trainSender) Send(path *Path, p *wire.Packet, mtu int) ([]byte, uint16) {
	size := p.Size()
	var t *train
	if s.open {
		t = &s.trains[len(s.trains)-1]
	}
	if t == nil || t.path != path || size > t.segment {
		t = s.start(path, size)
		if t == nil {
			s.stats.Dropped++
			return nil, 0
		}
		s.open = p.CanLead(mtu)
	} else if size < t.segment {
		s.seed, s.open = path.IPUDP().Seed(size), false
	}
	seed, id := s.seed, uint16(0)
	if path.flow.Src.Is4() {
		id = uint16(t.count)
		seed = seed.WithID(0, id)
	}
	packet := s.buf[t.end:][:size]
	seed.Encode(packet, p)
	t.end += size
	t.count++
	s.open = s.open && t.count < s.maxPackets && t.end-t.start+size <= maxTrainBytes
	return packet, id
}

func (s *trainSender) Extend(path *Path, run wire.Run) int {
	if !s.open {
		return 0
	}
	t := &s.trains[len(s.trains)-1]
	size := t.segment
	count := min(run.Count, s.maxPackets-t.count, (maxTrainBytes-(t.end-t.start))/size)
	for i := range count {
		seed := s.seed
		if path.flow.Src.Is4() {
			seed = seed.WithID(0, uint16(t.count))
		}
		seed.EncodeFollowing(s.buf[t.end:][:size], s.buf[t.end-size:], run.Payload(i))
		t.end += size
		t.count++
	}
	s.open = t.count < s.maxPackets && t.end-t.start+size <= maxTrainBytes
	return count
}

// used is where the last train ends.
func (s *trainSender) used() int {
	if n := len(s.trains); n > 0 {
		return s.trains[n-1].end
	}
	return 0
}

// start returns nil if too much is waiting.
func (s *trainSender) start(path *Path, size int) *train {
	const longest = trainHeadroom + maxTrainBytes
	if !s.full && (len(s.trains) >= maxTrains || s.used()+longest > trainBufferBytes) {
		s.Flush()
	}
	if _, room := s.Room(); room == 0 {
		s.open = false
		return nil
	}
	if missing := s.used() + longest - len(s.buf); missing > 0 {
		s.buf = append(s.buf, make([]byte, missing)...)
	}
	at := s.used() + trainHeadroom
	s.seed = path.IPUDP().Seed(size)
	s.trains = append(s.trains, train{path: path, start: at, end: at, segment: size})
	return &s.trains[len(s.trains)-1]
}

func (s *trainSender) Flush() bool {
	if len(s.trains) == 0 {
		return true
	}
	s.stats.Doorbells++
	rest := s.trains
	for s.open, s.full = false, false; len(rest) > 0 && !s.full; {
		n, errno := s.carry(s.buf, rest[:min(len(rest), maxTrains)])
		if errno == errNoSegmentation && rest[0].count > 1 {
			return s.giveUpTrains(rest)
		}
		s.full = errno == unix.EAGAIN
		if errno != 0 && !s.full {
			s.stats.Dropped += uint64(rest[0].count)
			n = 1
		}
		s.stats.Frames += uint64(n)
		s.departed += uint32(n)
		rest = rest[n:]
	}
	s.keep(rest)
	return !s.full
}

// giveUpTrains sends the packets of the waiting trains one by one, as it will all later ones. Each needs a new ICRC, for IP ID 0.
func (s *trainSender) giveUpTrains(waiting []train) bool {
	s.refused.Store(true)
	old := s.buf
	s.maxPackets, s.buf, s.trains = 1, make([]byte, len(old)), make([]train, 0, maxTrains)
	for _, t := range waiting {
		for packet := range slices.Chunk(old[t.start:t.end], t.segment) {
			var p wire.Packet
			if p.Parse(packet) == nil {
				s.Send(t.path, &p, wire.MaxPathMTU)
			} else {
				s.stats.Dropped++
			}
		}
	}
	return s.Flush()
}

// keep moves the trains that wait to the start of the buffer.
func (s *trainSender) keep(rest []train) {
	if len(rest) > 0 && len(rest) < len(s.trains) {
		gone := rest[0].start - trainHeadroom
		copy(s.buf, s.buf[gone:s.used()])
		for i := range rest {
			rest[i].start -= gone
			rest[i].end -= gone
		}
	}
	s.trains = append(s.trains[:0], rest...)
}

func (s *trainSender) Room() (data, all int) {
	if !s.full {
		return math.MaxInt, math.MaxInt
	}
	const longest = trainHeadroom + wire.MaxHeaderLen + wire.MaxPathMTU + wire.ICRCLen
	return 0, max(min(maxWaitingTrains-len(s.trains), (maxWaitingBytes-s.used())/longest), 0)
}

func (s *trainSender) Departed() uint32 { return s.departed }

// frame puts the Ethernet, IP and UDP headers before a train, and returns where they start.
func (t *train) frame(buf []byte) (int, wire.IPUDP) {
	at := t.start - len(t.path.header)
	return at, t.path.stamp(buf[at:], t.end-t.start)
}

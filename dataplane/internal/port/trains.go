package port

import (
	"math"

	"github.com/roced/roced/internal/wire"
)

const (
	// maxTrainBytes leaves room for the headers below the kernel's limit of 64 KiB.
	maxTrainBytes = 65000
	// trainHeadroom lies before each train, for the headers that its carrier adds.
	trainHeadroom = 128
	maxTrains     = 64
	// trainBufferBytes is small enough to stay in the cache.
	trainBufferBytes = 4 * (trainHeadroom + maxTrainBytes)
)

// train is a run of packets in a trainSender's buffer. Packet i has the IPv4 ID i.
type train struct {
	path       *Path
	start, end int
	segment    int
	count      int
}

// carrier takes finished trains away, and returns how many packets it dropped.
type carrier func(buf []byte, trains []train) (dropped int)

// trainSender gathers packets into trains, by the rule in package wire.
type trainSender struct {
	carry      carrier
	stats      *SendStats
	maxPackets int
	buf        []byte
	trains     []train
	open       bool      // the last train can take another packet
	seed       wire.Seed // of its packets, with ID 0
}

func newTrainSender(carry carrier, trains bool, stats *SendStats) *trainSender {
	s := &trainSender{carry: carry, stats: stats, maxPackets: 1, buf: make([]byte, trainBufferBytes), trains: make([]train, 0, maxTrains)}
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
		s.open = p.CanLead(mtu)
	} else if size < t.segment {
		s.seed, s.open = path.Envelope().Seed(size), false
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

func (s *trainSender) start(path *Path, size int) *train {
	at := 0
	if n := len(s.trains); n > 0 {
		at = s.trains[n-1].end
	}
	if len(s.trains) == maxTrains || at+trainHeadroom+maxTrainBytes > len(s.buf) {
		s.Flush()
		at = 0
	}
	at += trainHeadroom
	s.seed = path.Envelope().Seed(size)
	s.trains = append(s.trains, train{path: path, start: at, end: at, segment: size})
	return &s.trains[len(s.trains)-1]
}

func (s *trainSender) Flush() bool {
	if len(s.trains) > 0 {
		s.stats.Frames += uint64(len(s.trains))
		s.stats.Doorbells++
		s.stats.Dropped += uint64(s.carry(s.buf, s.trains))
		s.trains, s.open = s.trains[:0], false
	}
	return true
}

func (s *trainSender) Room() int { return math.MaxInt }

// frame puts the Ethernet, IP and UDP headers before a train, and returns where they start.
func (t *train) frame(buf []byte) (int, wire.Envelope) {
	at := t.start - len(t.path.header)
	return at, t.path.stamp(buf[at:], t.end-t.start)
}

// NewLoopback returns a sender that hands its datagrams to deliver, which must copy them.
func NewLoopback(deliver func(*Datagram)) Sender {
	var d Datagram
	return newTrainSender(func(buf []byte, trains []train) int {
		for i := range trains {
			t := &trains[i]
			_, e := t.frame(buf)
			d = Datagram{Envelope: e, Payload: buf[t.start:t.end], Segment: t.segment}
			deliver(&d)
		}
		return 0
	}, true, new(SendStats))
}

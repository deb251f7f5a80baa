package port

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/bpf"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

const (
	// A port on a Switch holds so many packets of 1 KiB for its worker, and gives it so many datagrams at a time.
	memoryBacklog = 2048
	memoryBatch   = 64
)

// Switch joins ports in one process, with no interface and no socket. Like a fabric with flow control,
// it makes senders wait for a port that is full; only multicast is dropped there. Its zero value has no ports.
type Switch struct {
	mu      sync.RWMutex // held for reading during a delivery
	members map[netip.Addr][]*memoryPort
}

// memoryPort is a port on a Switch.
type memoryPort struct {
	sw    *Switch
	info  Info
	event int          // an eventfd
	addrs []netip.Addr // under sw.mu

	mu       sync.Mutex
	arriving frames
	signaled bool // event is readable
	drops    uint64

	// For the one receiver.
	taken frames
	next  int
}

// frames are datagrams, each with its Ethernet, IP and UDP headers, one after another.
type frames struct {
	bytes []byte
	list  []frameBounds
}

type frameBounds struct{ start, ipAt, payloadAt, end, segment int }

func (s *Switch) open(cfg Config) (Port, error) {
	event, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, fmt.Errorf("eventfd: %w", err)
	}
	info := Info{Mode: Off, Trains: cfg.Trains != "off", MaxMTU: anyMTU, Backlog: memoryBacklog, Reason: "the link is in memory"}
	return &memoryPort{sw: s, event: event, info: info}, nil
}

func (p *memoryPort) Info() Info                 { return p.info }
func (p *memoryPort) Queues() []Queue            { return []Queue{p} }
func (p *memoryPort) FD() int                    { return p.event }
func (p *memoryPort) Steer(wire.QPN, bool) error { return nil }

func (p *memoryPort) Counters() ([]rdma.Counter, uint64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return bpf.CounterNames(), p.drops
}

func (p *memoryPort) SetAddresses(addrs []netip.Addr) error {
	s := p.sw
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.members == nil {
		s.members = map[netip.Addr][]*memoryPort{}
	}
	for _, addr := range p.addrs {
		s.members[addr] = slices.DeleteFunc(s.members[addr], func(other *memoryPort) bool { return other == p })
		if len(s.members[addr]) == 0 {
			delete(s.members, addr)
		}
	}
	p.addrs = slices.Clone(addrs)
	for _, addr := range addrs {
		s.members[addr] = append(s.members[addr], p)
	}
	return nil
}

func (p *memoryPort) Close() error {
	_ = p.SetAddresses(nil) // cannot fail
	return unix.Close(p.event)
}

func (p *memoryPort) NewSender(_ int, stats *SendStats) (Sender, error) {
	return newTrainSender(p.carry, p.info.Trains, new(atomic.Bool), stats), nil
}

// carry loses a train that no port has the address for, as a switch does.
func (p *memoryPort) carry(buf []byte, trains []train) (int, unix.Errno) {
	p.sw.mu.RLock()
	defer p.sw.mu.RUnlock()
	for i := range trains {
		t := &trains[i]
		for _, to := range p.sw.members[t.path.flow.Dst] {
			if to == p || to.take(buf, t) {
				continue
			}
			if i == 0 {
				return 0, unix.EAGAIN
			}
			return i, 0
		}
	}
	return len(trains), 0
}

var oneEvent = binary.NativeEndian.AppendUint64(nil, 1)

// take reports false if the sender has to offer the train again.
func (p *memoryPort) take(buf []byte, t *train) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	in := &p.arriving
	if len(in.bytes) >= memoryBacklog<<10 {
		if !t.path.flow.Dst.IsMulticast() {
			return false
		}
		p.drops++
		return true
	}
	at, _ := t.frame(buf)
	start := len(in.bytes)
	in.bytes = append(in.bytes, buf[at:t.end]...)
	in.list = append(in.list, frameBounds{start, start + t.path.ipAt, start + t.start - at, len(in.bytes), t.segment})
	if !p.signaled {
		p.signaled = true
		_, _ = unix.Write(p.event, oneEvent) // the counter cannot fill
	}
	return true
}

func (p *memoryPort) Receive(out []Datagram) []Datagram {
	if p.next == len(p.taken.list) {
		p.refill()
	}
	batch := p.taken.list[p.next:min(p.next+memoryBatch, len(p.taken.list))]
	p.next += len(batch)
	for _, f := range batch {
		b := p.taken.bytes
		out = append(out, Datagram{Link: b[f.start:f.ipAt], IPUDP: b[f.ipAt:f.payloadAt], Payload: b[f.payloadAt:f.end], Segment: f.segment})
	}
	return out
}

// refill takes all that has arrived, and leaves the senders the buffer that is used up.
func (p *memoryPort) refill() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.taken, p.arriving, p.next = p.arriving, frames{p.taken.bytes[:0], p.taken.list[:0]}, 0
	if len(p.taken.list) == 0 && p.signaled {
		p.signaled = false
		var count [8]byte
		_, _ = unix.Read(p.event, count[:]) // it is known to be readable
	}
}

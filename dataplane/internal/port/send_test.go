package port

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/wire"
)

func testPath() *Path {
	return NewPath(wire.Flow{Src: netip.MustParseAddr("192.0.2.1"), Dst: netip.MustParseAddr("192.0.2.2"), HopLimit: 64}, wire.NextHop{})
}

func fakeRing[T any](size int, index uint32) xskRing[T] {
	r := xskRing[T]{producer: new(atomic.Uint32), consumer: new(atomic.Uint32), flags: new(atomic.Uint32), slots: make([]T, size)}
	r.producer.Store(index)
	r.consumer.Store(index)
	r.flags.Store(unix.XDP_RING_NEED_WAKEUP)
	return r
}

func TestABatchThatWrapsTheTXRingRingsOneDoorbell(t *testing.T) {
	// The index wraps at 32 bits too, in the middle of a frame that takes two chunks.
	const start = 1<<32 - 5
	q := &txQueue{tx: fakeRing[unix.XDPDesc](txChunks, start), done: fakeRing[uint64](txChunks, start), frames: make([]byte, txBytes), multiBuffer: true}
	var frames [][]byte
	kicks := 0
	q.kick = func() unix.Errno {
		kicks++
		var frame []byte
		for ; q.tx.consumer.Load() != q.tx.producer.Load(); q.tx.consumer.Add(1) {
			d := q.tx.at(q.tx.consumer.Load())
			frame = append(frame, q.frames[d.Addr:][:d.Len]...)
			if d.Options&unix.XDP_PKT_CONTD == 0 {
				frames, frame = append(frames, frame), nil
			}
			q.done.producer.Add(1)
		}
		return 0
	}
	s := &frameSender{queue: q, stats: new(SendStats)}
	payload := func(i int) []byte { return bytes.Repeat([]byte{byte(i)}, 4096) }
	for i := range 10 {
		s.Send(testPath(), &wire.Packet{Opcode: wire.OpSendMiddle, PSN: wire.PSN(i), Payload: payload(i)}, 4096)
	}
	if !s.Flush() || kicks != 1 || *s.stats != (SendStats{Frames: 10, Doorbells: 1}) || len(frames) != 10 {
		t.Fatalf("%d frames left in %d system calls; %+v", len(frames), kicks, *s.stats)
	}
	for i, frame := range frames {
		var p wire.Packet
		e, at, n, err := wire.ParseFrame(frame)
		if err != nil || !e.Seed(n).Check(frame[at:]) || p.Parse(frame[at:]) != nil || !bytes.Equal(p.Payload, payload(i)) {
			t.Errorf("frame %d is damaged", i)
		}
	}
}

// A receiver that is told no segment size must find the packets that were sent, in order.
func TestTrainsSplitBackIntoTheirPackets(t *testing.T) {
	const mtu = 1024
	r := rand.New(rand.NewPCG(1, 1))
	paths := []*Path{testPath(), testPath()}
	var sent, got []wire.PSN
	longest := 0
	arrive := func(d *Datagram) {
		size := wire.SegmentSize(d.Payload, mtu)
		if size == 0 {
			size = len(d.Payload)
		}
		id := uint16(0)
		for packet := range slices.Chunk(d.Payload, size) {
			var p wire.Packet
			if !d.IPUDP.Seed(len(packet)).WithID(0, id).Check(packet) || p.Parse(packet) != nil || p.DestQP != wire.DestQPOf(d.Payload) {
				t.Fatalf("packet %d of a train is wrong", id)
			}
			got = append(got, p.PSN)
			id++
		}
		longest = max(longest, int(id))
	}
	// The socket is often full, and takes only some trains at a time.
	stats := new(SendStats)
	s := newTrainSender(func(buf []byte, trains []train) (int, unix.Errno) {
		if r.IntN(3) == 0 {
			return 0, unix.EAGAIN
		}
		n := 1 + r.IntN(len(trains))
		for _, t := range trains[:n] {
			_, e := t.frame(buf)
			arrive(&Datagram{IPUDP: e, Payload: buf[t.start:t.end]})
		}
		return n, 0
	}, true, new(atomic.Bool), stats)
	for range 2000 {
		qp := r.IntN(8) / 7
		p := wire.Packet{Opcode: wire.Opcode(r.IntN(int(wire.OpFetchAdd))), DestQP: wire.QPN(qp)}
		if m := p.Mask(); m.Has(wire.HasPayload) {
			p.Payload = make([]byte, mtu)
			if m.Has(wire.Last) {
				p.Payload = p.Payload[:[]int{0, 61, mtu}[r.IntN(3)]]
			}
		}
		p.Length = uint32(len(p.Payload))
		for room, _ := s.Room(); room == 0; room, _ = s.Room() {
			s.Flush()
		}
		for range 1 + r.IntN(100)*r.IntN(2) {
			p.PSN = wire.PSN(len(sent))
			sent = append(sent, p.PSN)
			s.Send(paths[qp], &p, mtu)
		}
	}
	for !s.Flush() {
		continue
	}
	if !slices.Equal(got, sent) || stats.Dropped > 0 || longest != wire.MaxTrainPackets {
		t.Errorf("%d of %d packets came back, in trains of up to %d", len(got), len(sent), longest)
	}
}

func TestAFrameInSeveralChunksArrivesWhole(t *testing.T) {
	p := wire.Packet{Opcode: wire.OpSendMiddle, Payload: bytes.Repeat([]byte{1, 2, 3, 4, 5, 6, 7, 8}, 512)}
	path := testPath()
	frame := make([]byte, len(path.header)+p.Size())
	path.stamp(frame, p.Size()).Seed(p.Size()).Encode(frame[len(path.header):], &p)
	for _, second := range []uint64{chunkData, 3 * chunkData} { // adjoining, and apart
		s := &xsk{umem: make([]byte, 5*chunkBytes), rx: fakeRing[unix.XDPDesc](4, 3), fill: fakeRing[uint64](4, 0)}
		s.fill.flags.Store(0)
		arrive := func(chunk uint64, data []byte, options uint32) {
			copy(s.umem[chunk+unix.XDP_PACKET_HEADROOM:], data)
			*s.rx.at(s.rx.producer.Load()) = unix.XDPDesc{Addr: chunk | unix.XDP_PACKET_HEADROOM<<descOffsetShift, Len: uint32(len(data)), Options: options}
			s.rx.producer.Add(1)
		}
		arrive(0, frame[:chunkData], unix.XDP_PKT_CONTD)
		if got := s.Receive(nil); len(got) != 0 {
			t.Fatal("half a frame was delivered")
		}
		arrive(second, frame[chunkData:], 0)
		if got := s.Receive(nil); len(got) != 1 || !bytes.Equal(got[0].Payload, frame[len(path.header):]) {
			t.Fatalf("second chunk at %d: the frame is damaged", second)
		}
		s.Receive(nil)
		if s.fill.producer.Load() != 2 || s.fill.slots[1] != second {
			t.Errorf("the fill ring got %v back", s.fill.slots)
		}
	}
}

func TestRefusedTrainsAreSentPacketByPacket(t *testing.T) {
	const packets = 3 * wire.MaxTrainPackets
	var got []wire.PSN
	refused, stats, path := new(atomic.Bool), new(SendStats), testPath()
	s := newTrainSender(func(buf []byte, trains []train) (int, unix.Errno) {
		first := trains[0]
		if first.count > 1 {
			return 0, unix.EIO
		}
		var p wire.Packet
		if packet := buf[first.start:first.end]; !path.IPUDP().Seed(len(packet)).Check(packet) || p.Parse(packet) != nil || p.Payload[1023] != byte(p.PSN) {
			t.Fatalf("packet %d is damaged", len(got))
		}
		got = append(got, p.PSN)
		return 1, 0
	}, true, refused, stats)
	var sent []wire.PSN
	for range 2 { // the second round finds trains given up
		for range packets {
			psn := wire.PSN(len(sent))
			s.Send(path, &wire.Packet{Opcode: wire.OpSendMiddle, PSN: psn, Payload: bytes.Repeat([]byte{byte(psn)}, 1024)}, 1024)
			sent = append(sent, psn)
		}
		s.Flush()
	}
	if info := (Info{Trains: true}).afterRefusal(refused); !slices.Equal(got, sent) || stats.Dropped > 0 || info.Trains || !info.TrainsRefused {
		t.Errorf("%d of %d packets left; %+v, %+v", len(got), len(sent), *stats, info)
	}
}

func TestTheHopGivesThePriorityAndTheHopLimit(t *testing.T) {
	hop := wire.NextHop{VLAN: 7, Priorities: [4]uint8{0, 5, 3, 1}, HopLimit: 17}
	for class, tag := range map[uint8]uint16{0x02: 0x0007, 0x6a: 0xa007, 0x10: 0x6007, 0xb8: 0x2007} {
		flow := testPath().flow
		flow.TrafficClass, flow.HopLimit = class, 1
		if path := NewPath(flow, hop); binary.BigEndian.Uint16(path.Link()[14:]) != tag || path.IPUDP()[8] != 17 {
			t.Errorf("traffic class %#x gives % x", class, path.header)
		}
	}
}

package wire_test

import (
	"slices"

	raw "github.com/roced/roced/tests/internal/rawpeer"
	"github.com/roced/roced/verbs"
)

func (c *conn) deliverTrain(packets ...raw.Packet) {
	c.Helper()
	c.wire.SendTrain(c.addressed(packets...)...)
	c.expectAck(packets[len(packets)-1].PSN, raw.OK)
}

func trains(s *session) {
	c := s.connect()
	data := random(60*c.mtu + 5)
	c.postRecv(0, len(data))
	frames := c.counters()["xdp_redirected"]
	c.deliverTrain(c.message(raw.SendFirst, nil, nil, data)...)
	if got, want := c.counters()["xdp_redirected"]-frames, map[string]uint64{"native": 61, "generic": 1}[c.mode]; got != want {
		c.Errorf("the train came in %d frames, want %d", got, want)
	}
	c.received(verbs.StatusSuccess)
	c.expectMemory(data)

	// Whole messages, of which the last is shorter.
	clear(c.mem)
	var writes []raw.Packet
	data = random(40*64 + 3)
	for at := 0; at < len(data); at += 64 {
		part := data[at:min(at+64, len(data))]
		writes = append(writes, c.single(raw.WriteOnly, c.reth(at, len(part)), part))
	}
	c.deliverTrain(writes...)
	c.expectMemory(data)
}

// Whoever chooses a message's payload must not be able to slip a packet in with it.
func forgedBoundaries(s *session) {
	c := s.connect()
	// smuggle returns a payload after which carrier reads as a train of two sound packets:
	// itself with 32 bytes, and a WRITE of the same size to the end of the region.
	smuggle := func(carrier raw.Packet) []byte {
		carrier.DestQP, carrier.Payload = c.qp.Number(), random(32)
		size := 16 + len(carrier.Ext)
		write := raw.Packet{
			Opcode: raw.WriteOnly, DestQP: carrier.DestQP, PSN: carrier.PSN + 1,
			Ext: c.reth(regionSize-size, size), Payload: random(size),
		}
		return slices.Concat(c.wire.Seal(carrier.Bytes(), 0), c.wire.Seal(write.Bytes(), 1))[12+len(carrier.Ext):]
	}

	c.postRecv(0, 4096)
	send := c.single(raw.SendOnly, nil, nil)
	send.Payload = smuggle(send)
	c.deliver(send)
	if got := c.received(verbs.StatusSuccess); got.Length != len(send.Payload) {
		c.Errorf("a SEND of %d bytes arrived with %d", len(send.Payload), got.Length)
	}
	c.expectMemory(send.Payload)

	clear(c.mem)
	write := c.single(raw.WriteOnly, c.reth(0, 0), nil)
	write.Ext = c.reth(0, len(smuggle(write)))
	write.Payload = smuggle(write)
	c.deliver(write)
	c.expectMemory(write.Payload)

	// The same in each packet of a real train.
	clear(c.mem)
	data := make([]byte, 4*c.mtu+200)
	packets := c.message(raw.SendFirst, nil, nil, data)
	for _, p := range packets {
		copy(p.Payload, smuggle(p))
	}
	c.postRecv(0, len(data))
	c.deliverTrain(packets...)
	c.received(verbs.StatusSuccess)
	c.barrier()
	c.expectMemory(data)
}

package wire_test

import (
	"slices"

	raw "github.com/roced/roced/tests/internal/rawpeer"
	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

// expectDropped sends UDP payloads. Each must be counted once, under one of the counters,
// and must get no answer and leave the QP and its memory as they were.
func (c *conn) expectDropped(from *raw.Peer, payloads [][]byte, counters ...string) {
	c.Helper()
	count := func() (sum int) {
		values := c.counters()
		for _, name := range counters {
			sum += int(values[name])
		}
		return sum
	}
	want := count()
	for batch := range slices.Chunk(payloads, 128) { // no more than any queue on the way holds
		for _, payload := range batch {
			from.SendFrame(from.Frame(payload, 0))
		}
		want += len(batch)
		c.barrier()
		if got := count(); got < want {
			c.Logf("%v: %d, want %d: %v", counters, got, want, c.counters())
		}
		testnet.Eventually(c, "bad packets to be counted", func() bool { return count() >= want })
	}
	if got := count(); got != want {
		c.Errorf("%v: %d more than the bad packets", counters, got-want)
	}
	c.expectIdle(c.qp.RecvCQ())
	c.expectMemory(nil)
}

// lure is a request that would be carried out if nothing were wrong with it. It takes no PSN.
func (c *conn) lure(opcode byte, ext, payload []byte) []byte {
	return raw.Packet{Opcode: opcode, DestQP: c.qp.Number(), PSN: c.psn, AckReq: true, Ext: ext, Payload: payload}.Bytes()
}

// extensionLen also knows XRC, which is RC up to SEND with invalidate, with four more bytes in each request.
func extensionLen(opcode byte) (n int, known bool) {
	if opcode < 0xa0 || opcode > 0xb7 {
		n, known = raw.ExtensionLen[opcode]
		return n, known
	}
	n, known = raw.ExtensionLen[opcode-0xa0]
	if response := opcode >= 0xad && opcode <= 0xb2; !response {
		n += 4
	}
	return n, known
}

func shortAndUnknown(s *session) {
	c := s.connect()
	c.postRecv(0, 100)
	var payloads [][]byte
	for opcode := range 256 {
		ext, known := extensionLen(byte(opcode))
		for size := 1; size < 12+ext+4 || !known && size <= 48; size++ {
			body := c.lure(byte(opcode), random(48), nil)
			if size < 4 {
				payloads = append(payloads, body[:size])
			} else {
				payloads = append(payloads, c.wire.Seal(body[:size-4], 0))
			}
		}
	}
	counters := []string{"xdp_drop_truncated", "xdp_drop_unknown_opcode"}
	if c.mode == "off" {
		counters = []string{"malformed_pkts"}
	}
	c.expectDropped(c.wire, append(payloads, nil), counters...)
}

func forgedPad(s *session) {
	c := s.connect()
	c.postRecv(0, 100)
	var payloads [][]byte
	for opcode, ext := range map[byte][]byte{
		raw.SendOnly: nil, raw.SendOnlyImm: imm, raw.WriteOnly: c.reth(0, 0), raw.ReadRequest: c.reth(0, 8), raw.AtomicWrite: c.reth(0, 8),
	} {
		for pad := 1; pad <= 3; pad++ {
			for size := range pad {
				body := append(c.lure(opcode, ext, nil), random(size)...)
				body[1] |= byte(pad << 4)
				payloads = append(payloads, c.wire.Seal(body, 0))
			}
		}
	}
	c.expectDropped(c.wire, payloads, "malformed_pkts")
}

func badICRC(s *session) {
	c := s.connect()
	good := c.wire.Seal(c.lure(raw.WriteOnly, c.reth(0, 5), random(5)), 0)
	var payloads [][]byte
	const firstBit = (12 + 16) * 8 // of the payload; the pad and the ICRC follow
	for bit := firstBit; bit < 8*len(good); bit++ {
		bad := slices.Clone(good)
		bad[bit/8] ^= 1 << (bit % 8)
		payloads = append(payloads, bad)
	}
	c.expectDropped(c.wire, payloads, "icrc_errors")
}

// A damaged packet may name the wrong QP, so its congestion mark must slow no one down.
func markWithBadICRC(s *session) {
	const congestionExperienced = 3
	c := s.connect()
	before := c.counters()
	bad := c.wire.Seal(c.lure(raw.WriteOnly, c.reth(0, 5), random(5)), 0)
	bad[len(bad)-1] ^= 1
	c.wire.SendFrame(c.wire.Frame(bad, congestionExperienced))
	testnet.Eventually(c, "the packet to be counted", func() bool { return c.counters()["icrc_errors"] > before["icrc_errors"] })
	c.barrier()
	if sent := c.counters()["np_cnp_sent"] - before["np_cnp_sent"]; sent != 0 {
		c.Errorf("it drew %d CNPs", sent)
	}
}

// Well-formed packets that are not this QP's to take.
func strangers(s *session) {
	c := s.connect()
	c.postRecv(0, 100)
	lure := func(from *raw.Peer, change func([]byte)) [][]byte {
		body := c.lure(raw.SendOnly, nil, random(16))
		change(body)
		return [][]byte{from.Seal(body, 0)}
	}
	impostor := *c.wire
	impostor.Src = c.target.Addr4.Next()
	c.expectDropped(&impostor, lure(&impostor, func([]byte) {}), "wrong_source_pkts")
	c.expectDropped(c.wire, lure(c.wire, func(b []byte) { b[0] = 0x24 }), "wrong_service_pkts") // UC
	c.expectDropped(c.wire, lure(c.wire, func(b []byte) { b[0] = 0x64 }), "wrong_service_pkts") // UD
	c.expectDropped(c.wire, lure(c.wire, func(b []byte) { b[2], b[3] = 0x80, 1 }), "bad_pkey_pkts")
	c.expectDropped(c.wire, lure(c.wire, func(b []byte) { b[1] |= 1 }), "malformed_pkts") // header version

	gone := s.connect()
	late := gone.lure(raw.SendOnly, nil, nil)
	s.check(gone.qp.Close())
	c.expectDropped(c.wire, [][]byte{c.wire.Seal(late, 0)}, "xdp_drop_unknown_qp", "unknown_qp_pkts")

	c.deliver(c.single(raw.SendOnly, nil, nil))
	c.received(verbs.StatusSuccess)
}

package wire_test

import (
	"bytes"
	"encoding/binary"
	"slices"

	raw "github.com/roced/roced/tests/internal/rawpeer"
	"github.com/roced/roced/verbs"
)

const immValue = 0x11223344

var imm = be.AppendUint32(nil, immValue)

// everySize calls f with each length around the pad and the MTU, at each MTU.
// Both directions start just below the PSN's wrap.
func everySize(s *session, f func(c *conn, data []byte)) {
	for mtu := 256; mtu <= 4096; mtu *= 2 {
		c := s.connect(func(a *verbs.QPAttr) { a.PathMTU, a.SendPSN, a.RecvPSN = mtu, psnMask-55, psnMask-55 })
		for _, size := range []int{0, 1, 2, 3, 4, 5, 6, 7, mtu - 1, mtu, mtu + 1, 2 * mtu, 2*mtu + 1} {
			f(c, random(size))
		}
	}
}

func responderSizes(s *session) {
	everySize(s, func(c *conn, data []byte) {
		for _, kind := range []byte{raw.SendFirst, raw.WriteFirst} {
			for _, imm := range [][]byte{nil, imm} {
				clear(c.mem)
				var head []byte
				op := verbs.OpRecv
				if kind == raw.WriteFirst {
					head, op = c.reth(0, len(data)), verbs.OpRecvWrite
				}
				consumes := kind == raw.SendFirst || imm != nil
				if consumes {
					c.postRecv(0, len(data))
				}
				c.deliver(c.message(kind, head, imm, data)...)
				if consumes {
					got := c.received(verbs.StatusSuccess)
					hasImm := got.Flags&verbs.HasImm != 0 && got.Imm == immValue
					if got.Op != op || got.Length != len(data) || hasImm != (imm != nil) {
						c.Fatalf("%d bytes with immediate %x completed as %+v", len(data), imm, got)
					}
				}
				c.expectMemory(data)
			}
		}
		psn := c.take(max(1, (len(data)+c.mtu-1)/c.mtu))
		c.send(raw.Packet{Opcode: raw.ReadRequest, PSN: psn, Ext: c.reth(0, len(data))})
		c.expectData(psn, data)
	})
}

func migReq(s *session) {
	c := s.connect()
	for i, set := range []bool{true, false} {
		p := c.single(raw.WriteOnly, c.reth(i, 1), []byte{7})
		p.MigReq = set
		if msn := c.deliver(p); msn != uint32(i+1) {
			c.Errorf("message %d has MSN %d", i+1, msn)
		}
	}
	c.expectMemory([]byte{7, 7})
}

func word(v uint64) []byte { return binary.NativeEndian.AppendUint64(nil, v) }

// An atomic whose ACK was lost is answered from the saved value, and does not run again.
func atomics(s *session) {
	c := s.connect()
	at := c.mr.Remote(0)
	copy(c.mem, word(100))
	add := c.single(raw.FetchAdd, raw.AtomicETH(at.Addr, at.Key, 5, 0), nil)
	miss := c.single(raw.CompareSwap, raw.AtomicETH(at.Addr, at.Key, 1, 100), nil)
	hit := c.single(raw.CompareSwap, raw.AtomicETH(at.Addr, at.Key, 100, 105), nil)
	for i, step := range []struct {
		request    raw.Packet
		old, holds uint64
	}{{add, 100, 105}, {add, 100, 105}, {miss, 105, 105}, {hit, 105, 100}, {add, 100, 100}, {miss, 105, 100}, {hit, 105, 100}} {
		c.send(step.request)
		p := c.response(step.request.PSN)
		if p.Opcode != raw.AtomicAck || p.PSN != step.request.PSN || be.Uint64(p.Ext[4:]) != step.old {
			c.Fatalf("step %d: got %v, want the value %d", i, p, step.old)
		}
		c.expectMemory(word(step.holds))
	}
}

func duplicateSend(s *session) {
	c := s.connect()
	c.postRecv(0, 100)
	c.postRecv(100, 100)
	p := c.single(raw.SendOnly, nil, []byte("once"))
	c.deliver(p)
	p.Payload = []byte("more")
	c.deliver(p)
	c.barrier()
	c.received(verbs.StatusSuccess)
	c.expectIdle(c.qp.RecvCQ())
	c.expectMemory([]byte("once"))
}

func sequenceError(s *session) {
	c := s.connect()
	data := random(5 * c.mtu)
	packets := c.message(raw.WriteFirst, c.reth(0, len(data)), nil, data)
	c.send(packets[0], packets[2], packets[3])
	c.expectAck(packets[1].PSN, raw.SequenceError)
	c.deliver(packets[1:]...) // which would meet a second NAK first
	c.expectMemory(data)
}

func receiverNotReady(s *session) {
	c := s.connect(func(a *verbs.QPAttr) { a.MinRNRTimer = 22 })
	p := c.single(raw.SendOnly, nil, []byte("late"))
	c.send(p)
	c.expectAck(p.PSN, raw.RNR|22)
	c.postRecv(0, 4)
	c.deliver(p)
	c.received(verbs.StatusSuccess)
	c.expectMemory([]byte("late"))
}

func emptyReadNeedsNoKey(s *session) {
	c := s.connect()
	junk := raw.RETH(0xdead0000, 0xbadbad, 0)
	read := c.single(raw.ReadRequest, junk, nil)
	for range 2 {
		c.send(read)
		c.expectData(read.PSN, nil)
	}
	c.deliver(c.single(raw.WriteOnly, junk, nil))
}

// refuse sends packets, of which the last must get a fatal NAK and leave the memory alone.
func (c *conn) refuse(syndrome byte, packets ...raw.Packet) {
	c.Helper()
	c.send(packets...)
	c.expectAck(packets[len(packets)-1].PSN, syndrome)
	c.expectError()
	c.expectMemory(nil)
}

func accessErrors(s *session) {
	local, err := s.pd.Alloc(4096, verbs.AccessLocalWrite)
	s.check(err)
	otherPD, err := s.pd.Device().AllocPD()
	s.check(err)
	foreign, err := otherPD.Alloc(4096, allAccess)
	s.check(err)

	for _, place := range []func(own *verbs.Region) verbs.Remote{
		func(own *verbs.Region) verbs.Remote { r := own.Remote(0); r.Key ^= 1; return r },
		func(own *verbs.Region) verbs.Remote { return own.Remote(0).Add(regionSize) },
		func(own *verbs.Region) verbs.Remote { return own.Remote(0).Add(-8) },
		func(*verbs.Region) verbs.Remote { return local.Remote(0) },
		func(*verbs.Region) verbs.Remote { return foreign.Remote(0) },
	} {
		for _, opcode := range []byte{raw.WriteOnly, raw.ReadRequest, raw.FetchAdd} {
			c := s.connect()
			at := place(c.mr)
			p := c.single(opcode, raw.RETH(at.Addr, at.Key, 8), nil)
			switch opcode {
			case raw.WriteOnly:
				p.Payload = random(8)
			case raw.FetchAdd:
				p.Ext = raw.AtomicETH(at.Addr, at.Key, 1, 0)
			}
			c.refuse(raw.AccessError, p)
		}
	}
	if !bytes.Equal(slices.Concat(local.Bytes(), foreign.Bytes()), make([]byte, 8192)) {
		s.Error("a refused request changed another region")
	}
}

func noAccessAfterDeregistration(s *session) {
	c := s.connect()
	private := make([]byte, 2*c.mtu)
	mr, err := s.pd.Register(private, allAccess)
	s.check(err)
	at := mr.Remote(0)
	packets := c.message(raw.WriteFirst, raw.RETH(at.Addr, at.Key, len(private)), nil, random(len(private)))
	packets[0].AckReq = true
	c.deliver(packets[0])
	s.check(mr.Close())
	c.refuse(raw.AccessError, packets[1])
	if !bytes.Equal(private[c.mtu:], make([]byte, c.mtu)) {
		c.Error("a WRITE went on into a region that had been closed")
	}
}

func invalidRequests(s *session) {
	zeros := make([]byte, 2048)
	for name, requests := range map[string]func(c *conn) []raw.Packet{
		"MIDDLE without FIRST": func(c *conn) []raw.Packet { return []raw.Packet{c.single(raw.WriteMiddle, nil, random(c.mtu))} },
		"short FIRST": func(c *conn) []raw.Packet {
			return []raw.Packet{c.single(raw.WriteFirst, c.reth(0, 3000), random(512))}
		},
		"less than announced": func(c *conn) []raw.Packet { return []raw.Packet{c.single(raw.WriteOnly, c.reth(0, 16), zeros[:8])} },
		"SEND inside a WRITE": func(c *conn) []raw.Packet {
			return []raw.Packet{c.single(raw.WriteFirst, c.reth(0, 2048), zeros[:1024]), c.single(raw.SendLast, nil, random(8))}
		},
		"more than announced": func(c *conn) []raw.Packet {
			return []raw.Packet{c.single(raw.WriteFirst, c.reth(0, 1028), zeros[:1024]), c.single(raw.WriteLast, nil, random(8))}
		},
		"unaligned atomic": func(c *conn) []raw.Packet {
			at := c.mr.Remote(4)
			return []raw.Packet{c.single(raw.FetchAdd, raw.AtomicETH(at.Addr, at.Key, 1, 0), nil)}
		},
	} {
		s.Log(name)
		c := s.connect()
		c.refuse(raw.InvalidRequest, requests(c)...)
	}
}

func atomicWriteLength(s *session) {
	c := s.connect()
	p := c.single(raw.AtomicWrite, c.reth(0, 8), random(8))
	c.send(p)
	c.expectData(p.PSN, nil)
	c.expectMemory(p.Payload)

	for _, size := range []struct{ announced, sent int }{{8, 0}, {8, 4}, {8, 7}, {0, 0}, {4, 4}, {7, 7}, {9, 9}, {16, 16}, {16, 8}} {
		s.Logf("%+v", size)
		c := s.connect()
		c.refuse(raw.InvalidRequest, c.single(raw.AtomicWrite, c.reth(0, size.announced), random(size.sent)))
	}
}

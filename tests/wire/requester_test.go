package wire_test

import (
	"time"

	raw "github.com/roced/roced/tests/internal/rawpeer"
	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

// there is a place in the raw peer's imaginary memory.
var there = verbs.Remote{Addr: 0x1122334455667700, Key: 0xa1b2c3d4}

func rethThere(offset, length int) []byte {
	return raw.RETH(there.Addr+uint64(offset), there.Key, length)
}

func requesterSizes(s *session) {
	everySize(s, func(c *conn, data []byte) {
		if len(data) == 0 {
			c.msn = psnMask - 20
		}
		local := c.mr.SGE(0, len(data))
		// The bytes after the message are not zero, and must not turn up in the pad.
		copy(c.mem[copy(c.mem, data):], "\xff\xff\xff")
		for _, op := range []struct {
			op        verbs.Op
			kind      byte
			head, imm []byte
		}{
			{verbs.OpSend, raw.SendFirst, nil, nil},
			{verbs.OpSendImm, raw.SendFirst, nil, imm},
			{verbs.OpWrite, raw.WriteFirst, rethThere(0, len(data)), nil},
			{verbs.OpWriteImm, raw.WriteFirst, rethThere(0, len(data)), imm},
		} {
			c.post(verbs.SendWR{Op: op.op, Flags: verbs.Solicited, Local: local, Remote: there, Imm: immValue})
			last := c.expectRequests(raw.Segment(op.kind, c.rpsn, c.mtu, op.head, op.imm, data)...)
			if !last.AckReq || last.Solicited != (op.op != verbs.OpWrite) {
				c.Fatalf("%v ends with AckReq %t and Solicited %t", op.op, last.AckReq, last.Solicited)
			}
			c.expectIdle(c.qp.SendCQ())
			c.acknowledge(last.PSN, raw.OK)
			c.sent(verbs.StatusSuccess)
		}

		clear(c.mem)
		c.post(verbs.SendWR{Op: verbs.OpRead, Local: local, Remote: there})
		psn := c.expectRequests(raw.Packet{Opcode: raw.ReadRequest, PSN: c.rpsn, Ext: rethThere(0, len(data))}).PSN
		c.msn++
		response := raw.Segment(raw.ReadFirst, psn, c.mtu, raw.AETH(raw.OK, c.msn), nil, data)
		c.rpsn = (psn + uint32(len(response))) & psnMask
		c.send(response...)
		c.sent(verbs.StatusSuccess)
		c.expectMemory(data)
	})
}

// postSend posts a SEND of size bytes, and returns its packets once they have come.
func (c *conn) postSend(size int) []raw.Packet {
	c.Helper()
	data := random(size)
	copy(c.mem, data)
	c.post(verbs.SendWR{Local: c.mr.SGE(0, size)})
	packets := raw.Segment(raw.SendFirst, c.rpsn, c.mtu, nil, nil, data)
	c.expectRequests(packets...)
	return packets
}

// patient makes the timeout longer than any test, so that only fast recovery can pass one.
func patient(a *verbs.QPAttr) { a.Timeout = 26 }

func goBackN(s *session) {
	c := s.connect(patient)
	packets := c.postSend(3 * c.mtu)
	c.acknowledge(packets[1].PSN, raw.SequenceError)
	c.expectAgain(packets[1])
	c.expectAgain(packets[2])
	c.acknowledge(packets[2].PSN, raw.OK)
	c.sent(verbs.StatusSuccess)
}

func lostAtomicAck(s *session) {
	c := s.connect(func(a *verbs.QPAttr) { a.Timeout = 17 })
	c.post(verbs.SendWR{Op: verbs.OpFetchAdd, Local: c.mr.SGE(0, 8), Remote: there, Value: 3})
	request := c.expectRequests(raw.Packet{Opcode: raw.FetchAdd, PSN: c.rpsn, Ext: raw.AtomicETH(there.Addr, there.Key, 3, 0)})
	c.expectAgain(request)
	answer := raw.Packet{Opcode: raw.AtomicAck, PSN: request.PSN, Ext: be.AppendUint64(raw.AETH(raw.OK, 1), 77)}
	c.send(answer, answer)
	c.sent(verbs.StatusSuccess)
	c.barrier()
	c.expectIdle(c.qp.SendCQ())
	c.expectMemory(word(77))
}

func rnrTimer(s *session) {
	const code, timer = 28, 163840 * time.Microsecond
	c := s.connect(func(a *verbs.QPAttr) { a.RNRRetry = 1 })
	p := c.postSend(8)[0]
	start := time.Now()
	c.acknowledge(p.PSN, raw.RNR|code)
	c.barrier() // past any probe that crossed the NAK
	c.expectAgain(p)
	if waited := time.Since(start); waited < timer {
		c.Errorf("sent again after %v, before the NAK's %v", waited, timer)
	}
	c.acknowledge(p.PSN, raw.RNR|code)
	c.sent(verbs.StatusRNRRetryExceeded)
}

func fatalNAKs(s *session) {
	for syndrome, status := range map[byte]verbs.Status{
		raw.InvalidRequest: verbs.StatusInvalidRequest,
		raw.AccessError:    verbs.StatusRemoteAccess,
		raw.OperationError: verbs.StatusRemoteOperation,
	} {
		c := s.connect()
		c.postSend(1)
		refused := c.postSend(1)[0]
		c.postSend(1)
		c.acknowledge(refused.PSN, syndrome) // which also acknowledges the first
		c.sent(verbs.StatusSuccess)
		c.sent(status)
		c.sent(verbs.StatusFlushed)
	}
}

func blackHole(s *session) {
	const timeout, retries = 4096 * time.Nanosecond << 15, 3
	c := s.connect(func(a *verbs.QPAttr) { a.Timeout, a.RetryCount = 15, retries })
	c.acknowledge(c.postSend(1)[0].PSN, raw.OK) // a round trip to probe by
	c.sent(verbs.StatusSuccess)
	c.postRecv(0, 8)

	node := c.node.In(c)
	start, cpu, sent := time.Now(), node.Usage().CPU, node.Counter("sent_pkts")
	c.post(verbs.SendWR{}, verbs.SendWR{})
	c.sent(verbs.StatusRetryExceeded)
	took, cpu, sent := time.Since(start), node.Usage().CPU-cpu, node.Counter("sent_pkts")-sent
	c.sent(verbs.StatusFlushed)
	c.received(verbs.StatusFlushed)
	if took < (retries+1)*timeout || cpu > took/4 || sent > 200 {
		c.Errorf("gave up after %v (at least %v), with %v of CPU and %d packets", took, (retries+1)*timeout, cpu, sent)
	}
}

// A gap in a READ's responses is asked for again at once.
func readGap(s *session) {
	c := s.connect(patient)
	data := random(3 * c.mtu)
	c.post(verbs.SendWR{Op: verbs.OpRead, Local: c.mr.SGE(0, len(data)), Remote: there})
	psn := c.expectRequests(raw.Packet{Opcode: raw.ReadRequest, PSN: c.rpsn, Ext: rethThere(0, len(data))}).PSN
	response := raw.Segment(raw.ReadFirst, psn, c.mtu, raw.AETH(raw.OK, 1), nil, data)
	c.send(response[0], response[2])
	c.expectAgain(raw.Packet{Opcode: raw.ReadRequest, PSN: response[1].PSN, Ext: rethThere(c.mtu, 2*c.mtu)})
	c.send(raw.Segment(raw.ReadFirst, response[1].PSN, c.mtu, raw.AETH(raw.OK, 1), nil, data[c.mtu:])...)
	c.sent(verbs.StatusSuccess)
	c.expectMemory(data)
}

// A lost tail is probed for long before the timeout, and that spends no retry.
func tailProbe(s *session) {
	c := s.connect(patient, func(a *verbs.QPAttr) { a.RetryCount = 0 })
	for range 3 {
		c.acknowledge(c.postSend(1)[0].PSN, raw.OK)
		c.sent(verbs.StatusSuccess)
	}
	p := c.postSend(1)[0]
	c.expectAgain(p)
	c.acknowledge(p.PSN, raw.OK)
	c.sent(verbs.StatusSuccess)
}

func congestion(s *session) {
	const dscp, ect, ce = 26 << 2, 2, 3
	c := s.connect(func(a *verbs.QPAttr) { a.Address.TrafficClass = dscp })
	c.post(verbs.SendWR{})
	p := c.expectRequests(raw.Packet{Opcode: raw.SendOnly, PSN: c.rpsn})
	if p.TOS != dscp|ect {
		c.Errorf("sent with TOS %#x, want %#x", p.TOS, dscp|ect)
	}
	c.acknowledge(p.PSN, raw.OK)

	marked := c.single(raw.WriteOnly, c.reth(0, 1), []byte{1})
	marked.TOS = ce
	c.send(marked)
	cnp := c.next(func(p raw.Packet) bool { return p.Opcode != raw.CNP })
	c.same(cnp, raw.Packet{Opcode: raw.CNP, Payload: make([]byte, 16)})
	if !cnp.BECN {
		c.Error("the CNP has no BECN")
	}

	heard := c.counters()["rp_cnp_handled"]
	c.send(raw.Packet{Opcode: raw.CNP, BECN: true, Payload: make([]byte, 16)})
	testnet.Eventually(c, "the CNP to be counted", func() bool { return c.counters()["rp_cnp_handled"] == heard+1 })
	c.acknowledge(c.postSend(2 * c.mtu)[1].PSN, raw.OK)
	c.sent(verbs.StatusSuccess)
	c.sent(verbs.StatusSuccess)
}

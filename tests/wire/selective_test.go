package wire_test

import (
	raw "github.com/roced/roced/tests/internal/rawpeer"
)

// greeting is the packet by which a roced offers selective repeat, when its oldest unacknowledged PSN is psn.
func greeting(psn, number uint32, addr uint64) raw.Packet {
	return raw.Packet{Opcode: raw.WriteOnly, MigReq: true, AckReq: true, PSN: (psn - 1<<22) & psnMask, Ext: raw.RETH(addr, number, 0)}
}

const greetingAddr = 0x726f636564535231

// To a stack without selective repeat a greeting is a duplicate. For roced that takes another address.
func greetingIsADuplicate(s *session) {
	c := s.connect()
	addr := uint64(greetingAddr)
	if c.node != nil {
		addr++
	}
	c.deliver(c.single(raw.WriteOnly, c.reth(0, 1), []byte{7}))
	c.send(greeting(c.psn, 1, addr))
	c.expectAck((c.psn-1)&psnMask, raw.OK)
	c.deliver(c.single(raw.WriteOnly, c.reth(1, 1), []byte{8}))
	c.expectMemory([]byte{7, 8})
}

// A NIC sets MigReq, so it is greeted. It does not answer, and gets go-back-N in both directions.
func goBackNWithMigReq(s *session) {
	c := s.connect(patient)
	packets := c.postSend(3 * c.mtu)
	c.send(raw.Packet{Opcode: raw.Ack, MigReq: true, PSN: packets[1].PSN, Ext: raw.AETH(raw.SequenceError, 0)})
	c.same(c.next(func(p raw.Packet) bool { return p.Opcode != raw.WriteOnly }), greeting(packets[1].PSN, 1, greetingAddr))
	c.expectAgain(packets[1])
	c.expectAgain(packets[2])
	c.acknowledge(packets[2].PSN, raw.OK)

	clear(c.mem)
	data := random(3 * c.mtu)
	packets = c.message(raw.WriteFirst, c.reth(0, len(data)), nil, data)
	for i := range packets {
		packets[i].MigReq, packets[i].AckReq = true, true
	}
	c.send(packets[1], packets[2])
	c.expectAck(packets[0].PSN, raw.SequenceError)
	c.deliver(packets[0])
	c.expectMemory(data[:c.mtu]) // what came early is not used
	c.deliver(packets[1])
	c.deliver(packets[2])
	c.expectMemory(data)
}

package engine

import (
	"bytes"

	"github.com/roced/roced/dataplane/internal/port"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// icrcChecker checks the packets of one datagram, whose IPv4 IDs count up from that of its headers.
type icrcChecker struct {
	started bool
	id      uint16 // of the last packet

	// The seed is for packets of one size under these headers. It mostly serves the next datagram too.
	seed    wire.Seed
	headers []byte
	size    int
}

func (c *icrcChecker) start(d *port.Datagram) {
	c.started, c.id = false, 0
	if !bytes.Equal(c.headers, d.IPUDP) {
		c.headers, c.size = append(c.headers[:0], d.IPUDP...), 0
	}
}

func (c *icrcChecker) check(d *port.Datagram, packet []byte) bool {
	e := d.IPUDP
	if !c.started {
		c.started, c.id = true, e.ID()
	} else if e.Is4() {
		c.id++
	}
	if c.size != len(packet) {
		c.seed, c.size = e.Seed(len(packet)), len(packet)
	}
	good := c.seed.WithID(e.ID(), c.id).Check(packet)
	if !good && d.UnknownID {
		if id, solved := c.seed.SolveID(packet); solved {
			c.id, good = id, true
		}
	}
	if !good {
		id, solved := c.seed.WithID(e.ID(), c.id).SolveRxeFlush(packet)
		return solved && (id == 0 || d.UnknownID)
	}
	return true
}

// checkNext is check for a packet of the last one's size. One that fails can still be given to check.
func (c *icrcChecker) checkNext(d *port.Datagram, packet []byte) bool {
	id := c.id
	if d.IPUDP.Is4() {
		id++
	}
	if !c.seed.WithID(d.IPUDP.ID(), id).Check(packet) {
		return false
	}
	c.id = id
	return true
}

// diagnoseMTU explains a first packet that fails its ICRC by a sender with
// another path MTU, or one whose packet is longer than its headers say. What it
// returns has a length that the transport refuses, and names; so although this
// searches for a boundary, a forged one can deliver nothing.
func diagnoseMTU(d *port.Datagram) []byte {
	for mtu := rdma.MTU256; mtu <= rdma.MTU4096+1; mtu++ {
		size := len(d.Payload)
		if mtu <= rdma.MTU4096 {
			size = wire.SegmentSize(d.Payload, mtu.Bytes())
		}
		if size > 0 && size <= len(d.Payload) && d.IPUDP.Seed(size).Check(d.Payload[:size]) {
			return d.Payload[:size]
		}
	}
	return nil
}

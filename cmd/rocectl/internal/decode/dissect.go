package decode

import (
	"net/netip"
	"slices"
	"time"

	"github.com/roced/roced/internal/wire"
)

// Verdict is the result of checking an ICRC.
type Verdict string

// An ICRC that the capture cut off is unknown, not bad.
const (
	ICRCGood    Verdict = "ok"
	ICRCBad     Verdict = "BAD"
	ICRCUnknown Verdict = "?"
)

// Packet is one RoCE packet. Its payload is valid until the next is read.
type Packet struct {
	wire.Packet // Payload holds only what was captured

	Frame      int // counted from 1, as Wireshark does; a train's packets share it
	Time       time.Time
	Tunnels    []string // from the outside in
	Src, Dst   netip.Addr
	PayloadLen int // on the wire
	ICRC       Verdict
	Note       string // why the packet cannot be read in full

	hasBTH, hasExtensions bool
}

// datagram is a UDP payload, of which a capture may hold only the start.
type datagram struct {
	envelope wire.IPUDP
	captured []byte
	length   int
}

var pathMTUs = []int{256, 512, 1024, 2048, 4096}

// dissect returns the RoCE packets in an Ethernet frame: several if it is a
// train that was captured before it was cut.
func dissect(frame []byte) []*Packet {
	envelope, start, length, err := wire.ParseFrame(frame)
	if err != nil {
		return nil
	}
	whole := datagram{envelope, frame[start:min(start+length, len(frame))], length}
	alone := whole.packet()
	if alone.ICRC == ICRCGood || !envelope.HasChecksum() {
		return []*Packet{alone}
	}
	size, tooLong := whole.trainSize()
	if size == 0 {
		if tooLong && alone.ICRC == ICRCUnknown {
			alone.Note = "leads a train that the capture cut off"
		}
		return []*Packet{alone}
	}
	var train []*Packet
	for i := 0; i*size+wire.BTHLen <= len(whole.captured) || len(whole.captured) == length && i*size < length; i++ {
		train = append(train, whole.segment(i, size).packet())
	}
	if missing := (length+size-1)/size - len(train); missing > 0 {
		train[len(train)-1].Note = "the capture cut off the rest of this train"
	}
	return train
}

// trainSize finds the size of a train's packets. A capture does not give the
// path MTU, so each is tried, and a good ICRC in either of the first two
// packets settles it. Failing that, it reports whether the datagram is too
// long to be one packet.
func (d datagram) trainSize() (size int, tooLong bool) {
	for _, mtu := range pathMTUs {
		switch size := wire.SegmentSize(d.captured, mtu); {
		case size == d.length:
			return 0, false
		case size > 0 && size < d.length:
			if d.segment(0, size).check() == ICRCGood || d.segment(1, size).check() == ICRCGood {
				return size, true
			}
			tooLong = true
		}
	}
	return 0, tooLong
}

// segment returns packet i of a train as it is on a real wire.
func (d datagram) segment(i, size int) datagram {
	start, end := i*size, min((i+1)*size, d.length)
	envelope := slices.Clone(d.envelope)
	envelope.SetLength(end-start, d.envelope.ID()+uint16(i))
	return datagram{envelope, d.captured[min(start, len(d.captured)):min(end, len(d.captured))], end - start}
}

func (d datagram) check() Verdict {
	switch {
	case len(d.captured) < d.length:
		return ICRCUnknown
	case d.length >= wire.BTHLen+wire.ICRCLen && d.envelope.Seed(d.length).Check(d.captured):
		return ICRCGood
	}
	return ICRCBad
}

func (d datagram) packet() *Packet {
	p := &Packet{ICRC: d.check(), hasBTH: len(d.captured) >= wire.BTHLen}
	p.Src, p.Dst = d.envelope.Addrs()
	pad, err := p.ParseHeaders(d.captured)
	p.hasExtensions = err == nil
	headerLen := p.Opcode.Info().HeaderLen
	switch {
	case p.ICRC != ICRCUnknown:
		err = p.Parse(d.captured)
		p.PayloadLen = len(p.Payload)
	case err == nil:
		p.PayloadLen = max(d.length-headerLen-pad-wire.ICRCLen, 0)
		p.Payload = d.captured[headerLen:min(headerLen+p.PayloadLen, len(d.captured))]
	case len(d.captured) < max(headerLen, wire.BTHLen):
		p.Note = "the capture cut off its headers"
		return p
	}
	if err != nil {
		p.Note = err.Error()
	}
	return p
}

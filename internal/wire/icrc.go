package wire

import (
	"encoding/binary"
	"math/bits"
	"sync"
)

var le = binary.LittleEndian

// The ICRC is the CRC-32 of eight bytes of ones, the IP and UDP headers and the
// packet up to its pad, with the fields that may change on the way set to ones.

// Seed is the state of the ICRC after the IP and UDP headers. Packets of one
// flow and size share it, but for the IPv4 ID, which WithID swaps cheaply.
type Seed uint32

var afterOnes = crc8(^uint32(0), ^uint64(0))

// Seed returns the seed of a packet of n bytes, ICRC included, sent under these
// headers. Their own length fields may be those of a whole train.
func (e IPUDP) Seed(n int) Seed {
	swapped := func(length int) uint64 { return uint64(bits.ReverseBytes16(uint16(length))) }
	var c uint32
	if e.Is4() {
		const tos, length, ttlAndChecksum = 0xff << 8, 0xffff << 16, 0xffff00ff
		c = crc8(afterOnes, le.Uint64(e)&^length|tos|swapped(len(e)+n)<<16)
		c = crcShort(crc8(c, le.Uint64(e[8:])|ttlAndChecksum), e.IP()[16:])
	} else {
		const classAndFlow, length, hopLimit = 0xffffff0f, 0xffff << 32, 0xff << 56
		c = crc8(afterOnes, le.Uint64(e)&^length|classAndFlow|hopLimit|swapped(UDPLen+n)<<32)
		c = crcShort(c, e.IP()[8:])
	}
	const checksum = 0xffff << 48
	return Seed(crc8(c, uint64(le.Uint32(e.udp()))|swapped(UDPLen+n)<<32|checksum))
}

// idToSeed is how many bytes of plain IPv4 and UDP headers lie from the ID onward.
const idToSeed = IPv4Len + UDPLen - 4

// idTerms holds what each byte of the ID adds to a seed: the CRC is linear.
var idTerms = func() (t [2][256]Seed) {
	for i := range t {
		for v := range t[i] {
			var rest [idToSeed]byte
			rest[i] = byte(v)
			t[i][v] = Seed(crcShort(0, rest[:]))
		}
	}
	return t
}()

// WithID turns the seed of IPv4 headers without options and with the ID
// from into the seed of the same headers with the ID to.
func (s Seed) WithID(from, to uint16) Seed {
	d := from ^ to
	return s ^ idTerms[0][d>>8] ^ idTerms[1][d&0xff]
}

// Sum returns the ICRC that belongs in the last four of a packet's bytes,
// which are at least a BTH and an ICRC.
func (s Seed) Sum(packet []byte) uint32 {
	return ^crcLong(s.startBTH(packet), packet[8:len(packet)-ICRCLen])
}

// startBTH adds the first two words of the BTH, in which the byte of FECN and BECN may change.
func (s Seed) startBTH(b []byte) uint32 {
	return crcPair(uint32(s), le.Uint32(b), le.Uint32(b[4:])|0xff)
}

// Check reports whether the packet ends in the right ICRC.
func (s Seed) Check(packet []byte) bool {
	return s.Sum(packet) == le.Uint32(packet[len(packet)-ICRCLen:])
}

// Encode writes the whole packet to b, which is p.Size() long. The payload is
// read once, so the ICRC is right even if its owner is changing it.
func (s Seed) Encode(b []byte, p *Packet) {
	at := p.putHeaders(b)
	c := crcShort(s.startBTH(b), b[8:at])
	whole := len(p.Payload) &^ 3
	c = copyCRC(c, b[at:at+whole], p.Payload[:whole])
	if rest := p.Payload[whole:]; len(rest) > 0 {
		var padded [4]byte
		copy(padded[:], rest)
		copy(b[at+whole:], padded[:])
		c = crc4(c, le.Uint32(padded[:]))
	}
	le.PutUint32(b[len(b)-ICRCLen:], ^c)
}

// ICRC returns the right ICRC for a whole IP packet, whose last four bytes are
// the ICRC's own. Stored, it is little-endian.
func ICRC(ipPacket []byte) uint32 {
	n := IPv6Len + UDPLen
	if IPUDP(ipPacket).Is4() {
		n = int(ipPacket[0]&15)*4 + UDPLen
	}
	return IPUDP(ipPacket[:n]).Seed(len(ipPacket) - n).Sum(ipPacket[n:])
}

// rewinders[i] is x to the power -32i: multiplying by it takes a difference in
// the CRC back by i words.
var rewinders = sync.OnceValue(func() []uint32 {
	t := make([]uint32, (idToSeed+MaxHeaderLen+MaxPathMTU)/4+1)
	v := uint32(polyOne)
	for i := range t {
		t[i] = v
		for range 32 {
			v = divideByX(v)
		}
	}
	return t
})

// SolveID finds the IPv4 ID under which the packet's ICRC is right, given the
// seed for ID 0. A UDP socket is not told the ID; 16 bits of check remain.
func (s Seed) SolveID(packet []byte) (id uint16, ok bool) {
	diff := s.Sum(packet) ^ le.Uint32(packet[len(packet)-ICRCLen:])
	words := (idToSeed + len(packet) - ICRCLen) / 4
	if len(packet)%4 != 0 || words >= len(rewinders()) {
		return 0, false
	}
	idAndFlags := multiply(diff, rewinders()[words])
	return bits.ReverseBytes16(uint16(idAndFlags)), idAndFlags>>16 == 0
}

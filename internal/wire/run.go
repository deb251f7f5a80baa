package wire

// A Run is the MIDDLE packets that follow one of their message, with no AckReq. They differ from it
// only in their PSNs and payloads, so each layer can deal with them all at once.
type Run struct {
	Data        []byte // from the first payload on
	Count       int
	MTU, Stride int // the length of a payload, and the distance between two
}

// Payload returns that of the run's packet i.
func (r Run) Payload(i int) []byte { return r.Data[i*r.Stride:][:r.MTU] }

// Skip returns the run without its first n packets.
func (r Run) Skip(n int) Run {
	r.Data, r.Count = r.Data[min(n*r.Stride, len(r.Data)):], r.Count-n
	return r
}

// IsMiddle reports whether p is neither the first nor the last of its message. It then has only a BTH, and an XRCETH if it is an XRC request.
func (p *Packet) IsMiddle() bool { return p.Mask()&(HasPayload|First|Last) == HasPayload }

func nextPSNWord(previous []byte) uint32 { return bthPSN.put(be.Uint32(previous[8:])+1) & Mask24 }

// Follows reports whether a packet belongs to the run after the previous one. It does not check the ICRC.
func Follows(packet, previous []byte) bool {
	return le.Uint64(packet) == le.Uint64(previous) && be.Uint32(packet[8:]) == nextPSNWord(previous) &&
		(opcodes[packet[0]].HeaderLen == BTHLen || le.Uint32(packet[BTHLen:]) == le.Uint32(previous[BTHLen:]))
}

// EncodeFollowing is Encode for the packet that follows the previous one.
func (s Seed) EncodeFollowing(b, previous, payload []byte) {
	start := le.Uint64(previous)
	le.PutUint64(b, start)
	be.PutUint32(b[8:], nextPSNWord(previous))
	c := crc4(crc8(uint32(s), start|0xff<<32), le.Uint32(b[8:]))
	b = b[BTHLen:]
	if opcodes[previous[0]].HeaderLen > BTHLen {
		xrceth := le.Uint32(previous[BTHLen:])
		le.PutUint32(b, xrceth)
		c, b = crc4(c, xrceth), b[4:]
	}
	le.PutUint32(b[len(payload):], ^copyCRC(c, b[:len(payload)], payload))
}

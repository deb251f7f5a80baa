package wire

// A train is a run of one QP's packets in one segmented UDP datagram. All have
// the size of the first, except that the last may be shorter. On a virtual link
// it can arrive uncut and without that size. A receiver must never search for a
// boundary, which a payload could forge: the size has to follow from the first
// packet's headers and the path MTU, and a packet whose size does not cannot lead.

// MaxTrainPackets is the most segments that every kernel takes in one send.
const MaxTrainPackets = 64

// impliedPayload is the payload length that follows from the headers, or -1.
func impliedPayload(m Mask, rethLength uint32, pathMTU int) int {
	switch {
	case !m.Has(HasPayload):
		return 0
	case !m.Has(Last):
		return pathMTU
	case m.Has(HasRETH) && rethLength <= uint32(pathMTU):
		return int(rethLength)
	}
	return -1
}

// CanLead reports whether other packets may follow p in a train.
func (p *Packet) CanLead(pathMTU int) bool {
	return impliedPayload(p.Mask(), p.Length, pathMTU) == len(p.Payload)
}

// SegmentSize returns the size of the packets in a datagram that may be a
// train, or 0 if its first packet cannot lead one.
func SegmentSize(udpPayload []byte, pathMTU int) int {
	if len(udpPayload) < BTHLen {
		return 0
	}
	info := &opcodes[udpPayload[0]]
	if info.Mask == 0 || len(udpPayload) < info.HeaderLen {
		return 0
	}
	if Opcode(udpPayload[0]).Is(OpAck) && Syndrome(udpPayload[info.aeth]) == AckSelective {
		return 0 // a report has a payload of any length
	}
	var length uint32
	if info.Mask.Has(HasRETH) {
		length = be.Uint32(udpPayload[info.reth+12:])
	}
	n := impliedPayload(info.Mask, length, pathMTU)
	if n < 0 {
		return 0
	}
	return info.HeaderLen + n + Pad(n) + ICRCLen
}

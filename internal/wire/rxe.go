package wire

// The rxe of Linux 6.12 takes the headers of a FLUSH for its payload too, and so sums them twice in the ICRC.

// ResealRxeFlush turns the right ICRC of a FLUSH into the one that rxe expects.
func ResealRxeFlush(packet []byte) {
	headers, icrc := packet[:len(packet)-ICRCLen], packet[len(packet)-ICRCLen:]
	le.PutUint32(icrc, ^crcShort(^le.Uint32(icrc), headers))
}

// SolveRxeFlush is SolveID for a FLUSH from rxe. If the seed has the packet's own ID, the result must be 0.
func (s Seed) SolveRxeFlush(packet []byte) (id uint16, ok bool) {
	headers := len(packet) - ICRCLen
	if Opcode(packet[0]) != OpFlush || headers != OpFlush.Info().HeaderLen {
		return 0, false
	}
	var twice [2*MaxHeaderLen + ICRCLen]byte
	return s.SolveID(append(append(twice[:0], packet[:headers]...), packet...))
}

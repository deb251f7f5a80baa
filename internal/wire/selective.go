package wire

// Selective repeat between roced peers takes two kinds of packet.
//
// A greeting is standard: an empty WRITE whose PSN is long past. Any responder takes it for a
// duplicate, and carries nothing out. A roced knows it by its address, and answers with a report.
//
// A report is an ACK with a reserved syndrome and a payload. Only a peer that has greeted, or has
// sent a report itself, is ever sent one.

const (
	// AckSelective is the syndrome of a report.
	AckSelective Syndrome = 0x40

	greetingAddr = 0x726f6365_64535231 // "rocedSR1"
	// greetingLag is the middle of the duplicate region, so that a QP whose PSNs are a little wrong cannot take it for new.
	greetingLag = 1 << 22

	// ReportHeaderLen is the part of a report's payload before its bitmap.
	ReportHeaderLen = 16
)

// SetGreeting makes p the greeting with a number, of a requester whose oldest unacknowledged packet is given.
func (p *Packet) SetGreeting(number uint32, oldest PSN) {
	p.Opcode, p.PSN, p.AckReq = OpWriteOnly, oldest.Add(-greetingLag), true
	p.Addr, p.RKey, p.Length, p.Payload = greetingAddr, number, 0, nil
}

// Greeting returns the number of a duplicate request that is a greeting.
func (p *Packet) Greeting() (number uint32, is bool) {
	return p.RKey, p.Opcode.Is(OpWriteOnly) && p.Addr == greetingAddr && p.Length == 0
}

// IsReport reports whether the packet's payload is a Report.
func (p *Packet) IsReport() bool { return p.Opcode.Is(OpAck) && p.Syndrome == AckSelective }

// Report is all that a responder knows beyond the PSN that it acknowledges. Its counts wrap.
type Report struct {
	Number     uint32 // rises with each report
	Greeting   uint32 // the latest that has arrived
	Duplicates uint32 // packets that have arrived twice
	Horizon    PSN    // one past the furthest packet that has arrived
	// Held has a bit for each packet that waits for an earlier one: bit PSN mod 64 of a word.
	// The first word is that of the first PSN which is not acknowledged.
	Held []uint64
}

// Append adds the report to a payload.
func (r *Report) Append(b []byte) []byte {
	for _, v := range [...]uint32{r.Number, r.Greeting, r.Duplicates, uint32(r.Horizon)} {
		b = be.AppendUint32(b, v)
	}
	for _, word := range r.Held {
		b = be.AppendUint64(b, word)
	}
	return b
}

// Parse reads a payload, and reuses the room of Held.
func (r *Report) Parse(b []byte) error {
	if len(b) < ReportHeaderLen || len(b)%8 != 0 {
		return ErrTruncated
	}
	*r = Report{be.Uint32(b), be.Uint32(b[4:]), be.Uint32(b[8:]), PSN(be.Uint32(b[12:]) & Mask24), r.Held[:0]}
	for b = b[ReportHeaderLen:]; len(b) > 0; b = b[8:] {
		r.Held = append(r.Held, be.Uint64(b))
	}
	return nil
}

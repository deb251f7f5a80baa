package wire

import (
	"encoding/binary"
	"errors"
	"slices"
)

var be = binary.BigEndian

// The packed fields of the transport headers.
const (
	bthOpcode    wordField = 24<<8 | 8 // BTH word 0
	bthSolicited wordField = 23<<8 | 1
	bthMigReq    wordField = 22<<8 | 1
	bthPad       wordField = 20<<8 | 2
	bthVersion   wordField = 16<<8 | 4
	bthPKey      wordField = 0<<8 | 16
	bthFECN      wordField = 31<<8 | 1 // BTH word 1
	bthBECN      wordField = 30<<8 | 1
	bthDestQP    wordField = 0<<8 | 24
	bthAckReq    wordField = 31<<8 | 1 // BTH word 2
	bthPSN       wordField = 0<<8 | 24

	xrcethSRQ     wordField = 0<<8 | 24
	dethSrcQP     wordField = 0<<8 | 24
	aethSyndrome  wordField = 24<<8 | 8
	aethMSN       wordField = 0<<8 | 24
	fethLevel     wordField = 4<<8 | 2
	fethPlacement wordField = 0<<8 | 4
)

// Why a packet cannot be parsed.
var (
	ErrTruncated = errors.New("packet is shorter than its headers")
	ErrOpcode    = errors.New("unknown opcode")
	ErrVersion   = errors.New("unknown transport header version")
	ErrPad       = errors.New("pad count does not fit the payload")
)

// Packet is a RoCE packet from the BTH to the payload, in host order.
// An extension field has meaning only if the opcode's mask has its header.
type Packet struct {
	Opcode    Opcode
	Solicited bool
	MigReq    bool
	FECN      bool
	BECN      bool
	AckReq    bool
	PKey      uint16
	DestQP    QPN
	PSN       PSN

	QKey  uint32 // DETH
	SrcQP QPN

	Addr   uint64 // RETH and AtomicETH
	RKey   uint32
	Length uint32 // RETH

	SwapAdd  uint64 // AtomicETH
	Compare  uint64
	Original uint64 // AtomicAckETH

	Syndrome Syndrome // AETH
	MSN      uint32

	Placement uint8 // FETH
	Level     uint8

	Imm           uint32
	InvalidateKey uint32 // IETH
	SRQ           uint32 // XRCETH

	// Payload excludes the pad. After Parse it points into the parsed buffer.
	Payload []byte
}

// Mask returns the mask of the packet's opcode.
func (p *Packet) Mask() Mask { return opcodes[p.Opcode].Mask }

// InDefaultPartition reports whether the P_Key is that of a full or a limited member of the default partition.
func (p *Packet) InDefaultPartition() bool { return p.PKey|0x8000 == DefaultPKey }

// Pad is the number of bytes that round a payload up to a multiple of four.
func Pad(payloadLen int) int { return -payloadLen & 3 }

// Size is the length of the packet as a UDP payload, ICRC included.
func (p *Packet) Size() int {
	return opcodes[p.Opcode].HeaderLen + len(p.Payload) + Pad(len(p.Payload)) + ICRCLen
}

// DestQPOf reads the destination of a packet of at least BTHLen bytes.
func DestQPOf(b []byte) QPN { return QPN(bthDestQP.get(be.Uint32(b[4:]))) }

// Parse reads a whole UDP payload. It steps over the ICRC without checking it.
func (p *Packet) Parse(b []byte) error {
	pad, err := p.ParseHeaders(b)
	if err != nil {
		return err
	}
	start, end := opcodes[p.Opcode].HeaderLen, len(b)-ICRCLen
	if end < start {
		return ErrTruncated
	}
	if end-pad < start || end%4 != 0 {
		return ErrPad
	}
	p.Payload = b[start : end-pad]
	return nil
}

// ParseHeaders reads the headers alone, for a packet whose end may be cut
// off, and returns the pad count. The BTH is read even if the rest fails.
func (p *Packet) ParseHeaders(b []byte) (pad int, err error) {
	if len(b) < BTHLen {
		return 0, ErrTruncated
	}
	w0, w1, w2 := be.Uint32(b), be.Uint32(b[4:]), be.Uint32(b[8:])
	p.Opcode = Opcode(bthOpcode.get(w0))
	p.Solicited, p.MigReq, p.PKey = bthSolicited.isSet(w0), bthMigReq.isSet(w0), uint16(bthPKey.get(w0))
	p.FECN, p.BECN, p.DestQP = bthFECN.isSet(w1), bthBECN.isSet(w1), QPN(bthDestQP.get(w1))
	p.AckReq, p.PSN = bthAckReq.isSet(w2), PSN(bthPSN.get(w2))
	info := &opcodes[p.Opcode]
	switch {
	case info.Mask == 0:
		return 0, ErrOpcode
	case bthVersion.isSet(w0):
		return 0, ErrVersion
	case len(b) < info.HeaderLen:
		return 0, ErrTruncated
	case info.Mask.Has(extensions):
		p.parseExtensions(b, info)
	}
	return int(bthPad.get(w0)), nil
}

func (p *Packet) parseExtensions(b []byte, info *OpInfo) {
	m := info.Mask
	if m.Has(HasXRCETH) {
		p.SRQ = xrcethSRQ.get(be.Uint32(b[info.xrceth:]))
	}
	if m.Has(HasDETH) {
		h := b[info.deth:]
		p.QKey, p.SrcQP = be.Uint32(h), QPN(dethSrcQP.get(be.Uint32(h[4:])))
	}
	if m.Has(HasFETH) {
		w := be.Uint32(b[info.feth:])
		p.Level, p.Placement = uint8(fethLevel.get(w)), uint8(fethPlacement.get(w))
	}
	if m.Has(HasRETH) {
		h := b[info.reth:]
		p.Addr, p.RKey, p.Length = be.Uint64(h), be.Uint32(h[8:]), be.Uint32(h[12:])
	}
	if m.Has(HasAtomicETH) {
		h := b[info.atomic:]
		p.Addr, p.RKey, p.SwapAdd, p.Compare = be.Uint64(h), be.Uint32(h[8:]), be.Uint64(h[12:]), be.Uint64(h[20:])
	}
	if m.Has(HasAETH) {
		w := be.Uint32(b[info.aeth:])
		p.Syndrome, p.MSN = Syndrome(aethSyndrome.get(w)), aethMSN.get(w)
	}
	if m.Has(HasAtomicAckETH) {
		p.Original = be.Uint64(b[info.atomicAck:])
	}
	if m.Has(HasImm) {
		p.Imm = be.Uint32(b[info.imm:])
	}
	if m.Has(HasIETH) {
		p.InvalidateKey = be.Uint32(b[info.ieth:])
	}
}

// Truncate cuts each field to its width on the wire, as encoding and parsing would.
func (p *Packet) Truncate() {
	p.DestQP, p.SrcQP = p.DestQP&QPN(bthDestQP.mask()), p.SrcQP&QPN(dethSrcQP.mask())
	p.PSN, p.MSN, p.SRQ = p.PSN&PSN(bthPSN.mask()), p.MSN&aethMSN.mask(), p.SRQ&xrcethSRQ.mask()
	p.Level, p.Placement = p.Level&uint8(fethLevel.mask()), p.Placement&uint8(fethPlacement.mask())
}

// Append adds the packet to b, from the BTH to the pad, without the ICRC.
func (p *Packet) Append(b []byte) []byte {
	at, n := len(b), opcodes[p.Opcode].HeaderLen
	b = slices.Grow(b, p.Size())[:at+n]
	p.putHeaders(b[at:])
	return append(append(b, p.Payload...), make([]byte, Pad(len(p.Payload)))...)
}

// putHeaders writes the BTH and its extensions, and returns their length.
func (p *Packet) putHeaders(b []byte) int {
	info := &opcodes[p.Opcode]
	b = b[:info.HeaderLen]
	be.PutUint32(b, bthOpcode.put(uint32(p.Opcode))|bthSolicited.putIf(p.Solicited)|bthMigReq.putIf(p.MigReq)|
		bthPad.put(uint32(Pad(len(p.Payload))))|bthPKey.put(uint32(p.PKey)))
	be.PutUint32(b[4:], bthFECN.putIf(p.FECN)|bthBECN.putIf(p.BECN)|bthDestQP.put(uint32(p.DestQP)))
	be.PutUint32(b[8:], bthAckReq.putIf(p.AckReq)|bthPSN.put(uint32(p.PSN)))
	if info.Mask.Has(extensions) {
		p.putExtensions(b, info)
	}
	return len(b)
}

func (p *Packet) putExtensions(b []byte, info *OpInfo) {
	m := info.Mask
	if m.Has(HasXRCETH) {
		be.PutUint32(b[info.xrceth:], xrcethSRQ.put(p.SRQ))
	}
	if m.Has(HasDETH) {
		h := b[info.deth:]
		be.PutUint32(h, p.QKey)
		be.PutUint32(h[4:], dethSrcQP.put(uint32(p.SrcQP)))
	}
	if m.Has(HasFETH) {
		be.PutUint32(b[info.feth:], fethLevel.put(uint32(p.Level))|fethPlacement.put(uint32(p.Placement)))
	}
	if m.Has(HasRETH) {
		h := b[info.reth:]
		be.PutUint64(h, p.Addr)
		be.PutUint32(h[8:], p.RKey)
		be.PutUint32(h[12:], p.Length)
	}
	if m.Has(HasAtomicETH) {
		h := b[info.atomic:]
		be.PutUint64(h, p.Addr)
		be.PutUint32(h[8:], p.RKey)
		be.PutUint64(h[12:], p.SwapAdd)
		be.PutUint64(h[20:], p.Compare)
	}
	if m.Has(HasAETH) {
		be.PutUint32(b[info.aeth:], aethSyndrome.put(uint32(p.Syndrome))|aethMSN.put(p.MSN))
	}
	if m.Has(HasAtomicAckETH) {
		be.PutUint64(b[info.atomicAck:], p.Original)
	}
	if m.Has(HasImm) {
		be.PutUint32(b[info.imm:], p.Imm)
	}
	if m.Has(HasIETH) {
		be.PutUint32(b[info.ieth:], p.InvalidateKey)
	}
}

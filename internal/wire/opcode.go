package wire

import "fmt"

// Opcode is the first byte of the BTH: a service in the top three bits, and an operation.
type Opcode uint8

// The services. Add one to an operation to get its opcode.
const (
	RC  Opcode = 0x00
	UC  Opcode = 0x20
	UD  Opcode = 0x60
	XRC Opcode = 0xa0

	serviceBits Opcode = 0xe0
)

// The operations, which are also the RC opcodes.
const (
	OpSendFirst Opcode = iota
	OpSendMiddle
	OpSendLast
	OpSendLastImm
	OpSendOnly
	OpSendOnlyImm
	OpWriteFirst
	OpWriteMiddle
	OpWriteLast
	OpWriteLastImm
	OpWriteOnly
	OpWriteOnlyImm
	OpReadRequest
	OpReadResponseFirst
	OpReadResponseMiddle
	OpReadResponseLast
	OpReadResponseOnly
	OpAck
	OpAtomicAck
	OpCompareSwap
	OpFetchAdd

	OpSendLastInv Opcode = 0x16
	OpSendOnlyInv Opcode = 0x17
	OpFlush       Opcode = 0x1c
	OpAtomicWrite Opcode = 0x1d
	OpCNP         Opcode = 0x81
)

// Mask says what an opcode is and which extension headers it carries.
type Mask uint32

// The bits of a Mask. A packet that is a whole message is First and Last.
// A response carries the bit of the operation that it answers.
const (
	Request Mask = 1 << iota
	Response
	Send
	Write
	Read
	Atomic
	AtomicWrite
	Flush
	Ack
	CNP
	First
	Middle
	Last
	HasDETH
	HasFETH
	HasRETH
	HasAtomicETH
	HasAETH
	HasAtomicAckETH
	HasImm
	HasIETH
	HasPayload
	HasXRCETH

	// Only marks a message of one packet.
	Only = First | Last
	// RDMAOp covers the operations that name remote memory, and so need an R_Key.
	RDMAOp = Read | Write | Atomic | AtomicWrite | Flush
	// RdAtomic covers the requests whose reply is a response of their own, not an ACK.
	RdAtomic = Read | Atomic | AtomicWrite | Flush

	extensions = HasXRCETH | HasDETH | HasFETH | HasRETH | HasAtomicETH | HasAETH | HasAtomicAckETH | HasImm | HasIETH
)

// Has reports whether any of the given bits is set.
func (m Mask) Has(bits Mask) bool { return m&bits != 0 }

// Header sizes in bytes.
const (
	BTHLen  = 12
	ICRCLen = 4
	// MaxHeaderLen is the BTH with the longest extensions, the XRCETH and the AtomicETH.
	MaxHeaderLen = BTHLen + 4 + 28
	// MaxDataHeaderLen is the most before a payload, in an XRC WRITE with immediate data.
	MaxDataHeaderLen = BTHLen + 4 + 16 + 4
	// CNPPayloadLen is the reserved space of a congestion notification.
	CNPPayloadLen = 16
)

// OpInfo is one row of the opcode table.
type OpInfo struct {
	Name      string
	Mask      Mask // 0 for an unknown opcode
	HeaderLen int  // the BTH and its extensions

	// Where each extension header starts, if the Mask has it.
	xrceth, deth, feth, reth, atomic, aeth, atomicAck, imm, ieth uint8
}

var opcodes = buildOpcodes()

// Info returns the opcode's row.
func (o Opcode) Info() *OpInfo { return &opcodes[o] }

// Service returns RC, UC, UD, XRC or a service that roced does not have.
func (o Opcode) Service() Opcode { return o & serviceBits }

// Is reports whether the opcode is that of an operation on a reliable service.
func (o Opcode) Is(op Opcode) bool { return o == RC+op || o == XRC+op }

func (o Opcode) String() string { return opcodes[o].Name }

func buildOpcodes() (table [256]OpInfo) {
	const (
		send  = Request | Send | HasPayload
		write = Request | Write | HasPayload
		data  = Response | Read | HasPayload
	)
	for _, row := range []struct {
		op   Opcode
		name string
		mask Mask
	}{
		{OpSendFirst, "SEND_FIRST", send | First},
		{OpSendMiddle, "SEND_MIDDLE", send | Middle},
		{OpSendLast, "SEND_LAST", send | Last},
		{OpSendLastImm, "SEND_LAST_IMM", send | Last | HasImm},
		{OpSendOnly, "SEND_ONLY", send | Only},
		{OpSendOnlyImm, "SEND_ONLY_IMM", send | Only | HasImm},
		{OpWriteFirst, "WRITE_FIRST", write | First | HasRETH},
		{OpWriteMiddle, "WRITE_MIDDLE", write | Middle},
		{OpWriteLast, "WRITE_LAST", write | Last},
		{OpWriteLastImm, "WRITE_LAST_IMM", write | Last | HasImm},
		{OpWriteOnly, "WRITE_ONLY", write | Only | HasRETH},
		{OpWriteOnlyImm, "WRITE_ONLY_IMM", write | Only | HasRETH | HasImm},
		{OpReadRequest, "READ_REQ", Request | Read | Only | HasRETH},
		{OpReadResponseFirst, "READ_RESP_FIRST", data | First | HasAETH},
		{OpReadResponseMiddle, "READ_RESP_MIDDLE", data | Middle},
		{OpReadResponseLast, "READ_RESP_LAST", data | Last | HasAETH},
		{OpReadResponseOnly, "READ_RESP_ONLY", data | Only | HasAETH},
		{OpAck, "ACK", Response | Ack | Only | HasAETH},
		{OpAtomicAck, "ATOMIC_ACK", Response | Atomic | Only | HasAETH | HasAtomicAckETH},
		{OpCompareSwap, "CMP_SWAP", Request | Atomic | Only | HasAtomicETH},
		{OpFetchAdd, "FETCH_ADD", Request | Atomic | Only | HasAtomicETH},
		{OpSendLastInv, "SEND_LAST_INV", send | Last | HasIETH},
		{OpSendOnlyInv, "SEND_ONLY_INV", send | Only | HasIETH},
		{OpFlush, "FLUSH", Request | Flush | Only | HasFETH | HasRETH},
		{OpAtomicWrite, "ATOMIC_WRITE", Request | AtomicWrite | Only | HasRETH | HasPayload},
	} {
		table[RC+row.op] = layOut("RC_"+row.name, row.mask)
		if row.mask.Has(Response) {
			table[XRC+row.op] = layOut("XRC_"+row.name, row.mask)
		} else if !row.mask.Has(Flush | AtomicWrite) {
			table[XRC+row.op] = layOut("XRC_"+row.name, row.mask|HasXRCETH)
		}
		if !row.mask.Has(Send|Write) || row.mask.Has(HasIETH) {
			continue
		}
		table[UC+row.op] = layOut("UC_"+row.name, row.mask)
		if row.mask&(Send|Only) == Send|Only {
			table[UD+row.op] = layOut("UD_"+row.name, row.mask|HasDETH)
		}
	}
	table[OpCNP] = layOut("CNP", CNP|Only|HasPayload)
	for op := range table {
		if table[op].Mask == 0 {
			table[op] = layOut(fmt.Sprintf("UNKNOWN_%#02x", op), 0)
		}
	}
	return table
}

// layOut places the extension headers in wire order.
func layOut(name string, mask Mask) OpInfo {
	info := OpInfo{Name: name, Mask: mask, HeaderLen: BTHLen}
	for _, ext := range []struct {
		bit    Mask
		size   int
		offset *uint8
	}{
		{HasXRCETH, 4, &info.xrceth},
		{HasDETH, 8, &info.deth},
		{HasFETH, 4, &info.feth},
		{HasRETH, 16, &info.reth},
		{HasAtomicETH, 28, &info.atomic},
		{HasAETH, 4, &info.aeth},
		{HasAtomicAckETH, 8, &info.atomicAck},
		{HasImm, 4, &info.imm},
		{HasIETH, 4, &info.ieth},
	} {
		if mask.Has(ext.bit) {
			*ext.offset = uint8(info.HeaderLen)
			info.HeaderLen += ext.size
		}
	}
	return info
}

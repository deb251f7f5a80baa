// Package rawpeer is a RoCEv2 peer that a test drives packet by packet.
//
// It shares no code with package wire, on purpose: a fault in roced's headers or
// ICRC must not be repeated here, where it would cancel out.
package rawpeer

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"slices"
)

var be = binary.BigEndian

// The RC opcodes, and the congestion notification.
const (
	SendFirst = iota
	SendMiddle
	SendLast
	SendLastImm
	SendOnly
	SendOnlyImm
	WriteFirst
	WriteMiddle
	WriteLast
	WriteLastImm
	WriteOnly
	WriteOnlyImm
	ReadRequest
	ReadFirst
	ReadMiddle
	ReadLast
	ReadOnly
	Ack
	AtomicAck
	CompareSwap
	FetchAdd
	AtomicWrite = 0x1d
	CNP         = 0x81
)

// AETH syndromes. The low five bits of RNR are its timer.
const (
	OK             = 0x1f
	RNR            = 0x20
	SequenceError  = 0x60
	InvalidRequest = 0x61
	AccessError    = 0x62
	OperationError = 0x63
)

// ExtensionLen gives the bytes of extension headers for each opcode of RC, UC and UD.
var ExtensionLen = func() map[byte]int {
	lengths := map[byte]int{0x16: 4, 0x17: 4, 0x1c: 20, AtomicWrite: 16, 0x64: 8, 0x65: 12, CNP: 0}
	for op, n := range []int{0, 0, 0, 4, 0, 4, 16, 0, 0, 4, 16, 20, 16, 4, 0, 4, 4, 4, 12, 28, 28} {
		lengths[byte(op)] = n
		if op < ReadRequest {
			lengths[0x20+byte(op)] = n
		}
	}
	return lengths
}()

// A Packet is what lies between the UDP header and the ICRC.
type Packet struct {
	Opcode                          byte
	Solicited, MigReq, BECN, AckReq bool
	DestQP, PSN                     uint32
	Ext                             []byte // the extension headers
	Payload                         []byte // without the pad
	TOS                             byte   // of the IP header around it
}

func (p Packet) String() string {
	return fmt.Sprintf("{opcode %#x, PSN %#x, extensions %x, %d bytes}", p.Opcode, p.PSN, p.Ext, len(p.Payload))
}

func bit(set bool, value byte) byte {
	if set {
		return value
	}
	return 0
}

// Bytes encodes the packet, with its pad and without an ICRC.
func (p Packet) Bytes() []byte {
	pad := -len(p.Payload) & 3
	b := []byte{p.Opcode, bit(p.Solicited, 0x80) | bit(p.MigReq, 0x40) | byte(pad<<4), 0xff, 0xff}
	b = be.AppendUint32(be.AppendUint32(b, p.DestQP), p.PSN)
	b[4], b[8] = bit(p.BECN, 0x40), bit(p.AckReq, 0x80)
	return slices.Concat(b, p.Ext, p.Payload, make([]byte, pad))
}

// parse is strict: it takes only what Bytes would have written.
func parse(b []byte) (Packet, error) {
	if len(b) < 12 {
		return Packet{}, fmt.Errorf("%d bytes are no BTH", len(b))
	}
	p := Packet{
		Opcode: b[0], Solicited: b[1]&0x80 != 0, MigReq: b[1]&0x40 != 0, BECN: b[4]&0x40 != 0, AckReq: b[8]&0x80 != 0,
		DestQP: be.Uint32(b[4:]) & 0xffffff, PSN: be.Uint32(b[8:]) & 0xffffff,
	}
	ext, known := ExtensionLen[p.Opcode]
	end := len(b) - int(b[1]>>4&3)
	if !known || 12+ext > end {
		return p, fmt.Errorf("opcode %#x is unknown, or needs more than %d bytes", p.Opcode, len(b))
	}
	p.Ext, p.Payload = b[12:12+ext], b[12+ext:end]
	if !bytes.Equal(p.Bytes(), b) {
		return p, fmt.Errorf("%v has a wrong pad, P_Key, version or reserved bit", p)
	}
	return p, nil
}

// RETH encodes an RDMA extended transport header.
func RETH(addr uint64, key uint32, length int) []byte {
	return be.AppendUint32(be.AppendUint32(be.AppendUint64(nil, addr), key), uint32(length))
}

// AtomicETH encodes an atomic extended transport header.
func AtomicETH(addr uint64, key uint32, swapOrAdd, compare uint64) []byte {
	return be.AppendUint64(be.AppendUint64(RETH(addr, key, 0)[:12], swapOrAdd), compare)
}

// AETH encodes an ACK extended transport header.
func AETH(syndrome byte, msn uint32) []byte {
	return be.AppendUint32(nil, uint32(syndrome)<<24|msn&0xffffff)
}

// Segment cuts a message into packets, numbered from psn. kind is SendFirst, WriteFirst or ReadFirst.
// head is the RETH of a WRITE or the AETH of a READ's response. imm may be nil.
func Segment(kind byte, psn uint32, mtu int, head, imm, data []byte) []Packet {
	var packets []Packet
	for first := true; first || len(data) > 0; first = false {
		n := min(len(data), mtu)
		p := Packet{Opcode: kind + 1, PSN: (psn + uint32(len(packets))) & 0xffffff, Payload: data[:n]}
		data = data[n:]
		if first {
			p.Opcode, p.Ext = kind, head
		}
		switch last := len(data) == 0; {
		case last && kind == ReadFirst:
			p.Opcode, p.Ext = ReadLast+bit(first, 1), head
		case last:
			p.Opcode, p.Ext, p.AckReq = kind+2+bit(first, 2)+bit(imm != nil, 1), slices.Concat(p.Ext, imm), true
		}
		packets = append(packets, p)
	}
	return packets
}

// icrc returns the ICRC of an IP packet that ends just before it.
func icrc(ip []byte) []byte {
	masked, udp := slices.Concat(bytes.Repeat([]byte{0xff}, 8), ip), 40
	variant := []int{1, 2, 3, 7} // traffic class, flow label, hop limit
	if ip[0]>>4 == 4 {
		variant, udp = []int{1, 8, 10, 11}, 20 // TOS, TTL, checksum
	} else {
		masked[8] |= 0x0f
	}
	for _, i := range append(variant, udp+6, udp+7, udp+12) { // UDP checksum; FECN, BECN and reserved
		if i < len(ip) {
			masked[8+i] = 0xff
		}
	}
	return binary.LittleEndian.AppendUint32(nil, crc32.ChecksumIEEE(masked))
}

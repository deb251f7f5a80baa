package wire

import (
	"errors"
	"net/netip"
)

// Header sizes below the BTH.
const (
	EthernetLen = 14
	VLANLen     = 4
	IPv4Len     = 20
	IPv6Len     = 40
	UDPLen      = 8
	// GRHLen is the space at the start of a UD receive buffer that holds the IP header.
	GRHLen = 40
)

// The ECN codepoints, the low two bits of the traffic class.
const (
	ECNMask = 0b11
	ECT0    = 0b10
	CE      = 0b11
)

const (
	etherIPv4 = 0x0800
	etherIPv6 = 0x86dd
	etherVLAN = 0x8100
	etherQinQ = 0x88a8
	protoUDP  = 17

	ipv4DontFragment = 0x4000
	ipv4FragmentBits = 0x3fff

	ipv6Version   wordField = 28<<8 | 4
	ipv6Class     wordField = 20<<8 | 8
	ipv6FlowLabel wordField = 0<<8 | 20
)

// ErrNotRoCE says that a frame is not a whole UDP datagram to the RoCEv2 port.
var ErrNotRoCE = errors.New("not a RoCEv2 datagram")

// Flow is what the IP and UDP headers of one QP's packets have in common.
type Flow struct {
	Src, Dst     netip.Addr
	SrcPort      uint16
	TrafficClass uint8
	HopLimit     uint8
	FlowLabel    uint32
}

// NextHop is the link layer of a path.
type NextHop struct {
	SrcMAC, DstMAC [6]byte
	VLAN           uint16 // 0 if untagged
	// Priorities are the VLAN priorities of the four classes that Linux makes of bits 3 and 4 of a traffic class.
	Priorities [4]uint8
	Index      int // the netdev that has the source address
	// These replace a flow's own, unless they are 0.
	HopLimit   uint8
	SourcePort uint16
}

// SourcePort spreads connections over a network's paths and a NIC's queues.
// Both ends of a connection come to the same value, as Linux's do.
func SourcePort(flowLabel uint32, a, b QPN) uint16 {
	if flowLabel == 0 {
		v := uint64(a) * uint64(b)
		v ^= v >> 20
		flowLabel = ipv6FlowLabel.get(uint32(v ^ v>>40))
	}
	return 0xc000 | uint16(flowLabel&0x3fff^flowLabel>>14)
}

// AppendEthernet adds an Ethernet header, tagged if vlan is not 0.
func AppendEthernet(b []byte, dst, src [6]byte, vlan uint16, ipv6 bool) []byte {
	b = append(append(b, dst[:]...), src[:]...)
	if vlan != 0 {
		b = be.AppendUint16(be.AppendUint16(b, etherVLAN), vlan)
	}
	if ipv6 {
		return be.AppendUint16(b, etherIPv6)
	}
	return be.AppendUint16(b, etherIPv4)
}

// Append adds the flow's IP and UDP headers, which IPUDP.SetLength completes.
func (f *Flow) Append(b []byte) []byte {
	if f.Src.Is4() {
		src, dst := f.Src.As4(), f.Dst.As4()
		b = append(b, 0x45, f.TrafficClass, 0, 0, 0, 0, ipv4DontFragment>>8, 0, f.HopLimit, protoUDP, 0, 0)
		b = append(append(b, src[:]...), dst[:]...)
	} else {
		src, dst := f.Src.As16(), f.Dst.As16()
		b = be.AppendUint32(b, ipv6Version.put(6)|ipv6Class.put(uint32(f.TrafficClass))|ipv6FlowLabel.put(f.FlowLabel))
		b = append(b, 0, 0, protoUDP, f.HopLimit)
		b = append(append(b, src[:]...), dst[:]...)
	}
	return append(be.AppendUint16(be.AppendUint16(b, f.SrcPort), Port), 0, 0, 0, 0)
}

// IPUDP is an IP header followed by a UDP header, and nothing more.
type IPUDP []byte

// ParseFrame finds the IP and UDP headers of an Ethernet frame, and the offset and length
// of its UDP payload. The payload may reach past the end of the given bytes.
func ParseFrame(frame []byte) (e IPUDP, start, length int, err error) {
	if len(frame) < EthernetLen+IPv4Len+UDPLen {
		return nil, 0, 0, ErrNotRoCE
	}
	at := EthernetLen
	kind := be.Uint16(frame[at-2:])
	for tags := 0; tags < 2 && (kind == etherVLAN || kind == etherQinQ); tags++ {
		at += VLANLen
		kind = be.Uint16(frame[at-2:])
	}
	ip := frame[at:]
	var ipLen, inside int
	switch {
	case kind == etherIPv4 && ip[0]>>4 == 4 && ip[9] == protoUDP && be.Uint16(ip[6:])&ipv4FragmentBits == 0:
		ipLen = int(ip[0]&15) * 4
		inside = int(be.Uint16(ip[2:])) - ipLen
	case kind == etherIPv6 && ip[0]>>4 == 6 && ip[6] == protoUDP:
		ipLen, inside = IPv6Len, int(be.Uint16(ip[4:]))
	}
	if ipLen < IPv4Len || len(ip) < ipLen+UDPLen || inside < UDPLen ||
		be.Uint16(ip[ipLen+2:]) != Port || int(be.Uint16(ip[ipLen+4:])) != inside {
		return nil, 0, 0, ErrNotRoCE
	}
	return IPUDP(ip[:ipLen+UDPLen]), at + ipLen + UDPLen, inside - UDPLen, nil
}

// Is4 reports whether the IP header is IPv4.
func (e IPUDP) Is4() bool { return e[0]>>4 == 4 }

// IP returns the IP header.
func (e IPUDP) IP() []byte { return e[:len(e)-UDPLen] }

func (e IPUDP) udp() []byte { return e[len(e)-UDPLen:] }

// Addrs returns the source and the destination address.
func (e IPUDP) Addrs() (src, dst netip.Addr) {
	if e.Is4() {
		return netip.AddrFrom4([4]byte(e[12:])), netip.AddrFrom4([4]byte(e[16:]))
	}
	return netip.AddrFrom16([16]byte(e[8:])), netip.AddrFrom16([16]byte(e[24:]))
}

// Congested reports whether the network marked the datagram with CE.
func (e IPUDP) Congested() bool {
	if e.Is4() {
		return e[1]&ECNMask == CE
	}
	return ipv6Class.get(be.Uint32(e))&ECNMask == CE
}

// ID returns the IPv4 identification, and 0 for IPv6.
func (e IPUDP) ID() uint16 {
	if e.Is4() {
		return be.Uint16(e[4:])
	}
	return 0
}

// HasChecksum reports whether the UDP checksum is in use. Every train has one.
func (e IPUDP) HasChecksum() bool { return be.Uint16(e.udp()[6:]) != 0 }

// SetLength completes the headers for a UDP payload of n bytes, with no UDP checksum.
func (e IPUDP) SetLength(n int, id uint16) {
	be.PutUint32(e.udp()[4:], uint32(UDPLen+n)<<16)
	if !e.Is4() {
		be.PutUint16(e[4:], uint16(UDPLen+n))
		return
	}
	be.PutUint16(e[2:], uint16(len(e)+n))
	be.PutUint16(e[4:], id)
	be.PutUint16(e[10:], 0)
	be.PutUint16(e[10:], ^onesSum(0, e.IP()))
}

// StartChecksum puts the pseudo-header's sum in the UDP checksum, for whoever
// cuts the train to finish. Call it after SetLength.
func (e IPUDP) StartChecksum() {
	addrs := e[12:IPv4Len]
	if !e.Is4() {
		addrs = e[8:IPv6Len]
	}
	udp := e.udp()
	be.PutUint16(udp[6:], onesSum(protoUDP+uint64(be.Uint16(udp[4:])), addrs))
}

// onesSum is the Internet checksum's sum of b, whose length is a multiple of four.
func onesSum(sum uint64, b []byte) uint16 {
	for ; len(b) >= 4; b = b[4:] {
		sum += uint64(be.Uint32(b))
	}
	for sum > 0xffff {
		sum = sum>>16 + sum&0xffff
	}
	return uint16(sum)
}

package cm

import (
	"encoding/binary"
	"net/netip"
)

// IPHeaderSize is how much of a request's private data the IP header takes.
const IPHeaderSize = 36

// IPHeader is what rdma_cm puts first in the private data of a REQ or SIDRREQ
// (annex A11 of the specification). The destination port is in the service ID.
type IPHeader struct {
	Source      netip.AddrPort
	Destination netip.Addr
}

type rawIPHeader struct {
	Version             uint8
	IPVersion           uint8 // in the upper four bits
	Port                uint16
	Source, Destination [16]byte
}

// Bytes encodes the header. Unlike a GID, an IPv4 address is padded with zeros alone.
func (h IPHeader) Bytes() []byte {
	raw := rawIPHeader{IPVersion: 6 << 4, Port: h.Source.Port()}
	if h.Destination.Is4() {
		raw.IPVersion = 4 << 4
	}
	start := 16 - h.Destination.BitLen()/8
	copy(raw.Source[start:], h.Source.Addr().AsSlice())
	copy(raw.Destination[start:], h.Destination.AsSlice())
	b, _ := binary.Append(nil, binary.BigEndian, &raw) // its size is fixed
	return b
}

// ParseIPHeader decodes the header, and reports whether its versions are known.
func ParseIPHeader(privateData []byte) (IPHeader, bool) {
	var raw rawIPHeader
	_, err := binary.Decode(privateData, binary.BigEndian, &raw)
	ipVersion := raw.IPVersion >> 4
	if err != nil || raw.Version != 0 || ipVersion != 4 && ipVersion != 6 {
		return IPHeader{}, false
	}
	start := 0
	if ipVersion == 4 {
		start = 12
	}
	source, _ := netip.AddrFromSlice(raw.Source[start:])
	destination, _ := netip.AddrFromSlice(raw.Destination[start:])
	return IPHeader{netip.AddrPortFrom(source, raw.Port), destination}, true
}

// ServiceID names a port of an rdma_cm port space.
func ServiceID(space, port uint16) uint64 { return uint64(space)<<16 | uint64(port) }

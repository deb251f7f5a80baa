package cm

import "net/netip"

// IPHeaderSize is how much of a request's private data the IP header takes.
const IPHeaderSize = 36

// IPHeader is what rdma_cm puts first in the private data of a REQ or SIDRREQ
// (annex A11 of the specification). The destination port is in the service ID.
type IPHeader struct {
	Source      netip.AddrPort
	Destination netip.Addr
}

type rawIPHeader struct {
	version, ipVersion  uint8
	port                uint16
	source, destination [16]byte
}

func (h *rawIPHeader) layout(c codec) {
	field(c, &h.version, 0, 0, 8)
	field(c, &h.ipVersion, 1, 0, 4)
	field(c, &h.port, 2, 0, 16)
	c.bytes(h.source[:], 4)
	c.bytes(h.destination[:], 20)
}

// Bytes encodes the header. Unlike a GID, an IPv4 address is padded with zeros alone.
func (h IPHeader) Bytes() []byte {
	raw := rawIPHeader{ipVersion: 6, port: h.Source.Port()}
	if h.Destination.Is4() {
		raw.ipVersion = 4
	}
	start := 16 - h.Destination.BitLen()/8
	copy(raw.source[start:], h.Source.Addr().AsSlice())
	copy(raw.destination[start:], h.Destination.AsSlice())
	c := codec{b: make([]byte, IPHeaderSize), write: true}
	raw.layout(c)
	return c.b
}

// ParseIPHeader decodes the header, and reports whether its versions are known.
func ParseIPHeader(privateData []byte) (IPHeader, bool) {
	if len(privateData) < IPHeaderSize {
		return IPHeader{}, false
	}
	var raw rawIPHeader
	raw.layout(codec{b: privateData})
	if raw.version != 0 || raw.ipVersion != 4 && raw.ipVersion != 6 {
		return IPHeader{}, false
	}
	start := 0
	if raw.ipVersion == 4 {
		start = 12
	}
	source, _ := netip.AddrFromSlice(raw.source[start:])
	destination, _ := netip.AddrFromSlice(raw.destination[start:])
	return IPHeader{netip.AddrPortFrom(source, raw.port), destination}, true
}

// ServiceID names a port of an rdma_cm port space.
func ServiceID(space, port uint16) uint64 { return uint64(space)<<16 | uint64(port) }

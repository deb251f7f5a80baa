package decode

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/gopacket/gopacket/layers"

	"github.com/roced/roced/internal/wire"
)

const (
	etherRoCEv1  layers.EthernetType = 0x8915
	etherERSPAN3 layers.EthernetType = 0x22eb

	portVXLAN      = 4789
	portLinuxVXLAN = 8472 // the default of "ip link add type vxlan", and of flannel and Cilium
	portGeneve     = 6081

	maxTunnels = 8
)

// A cursor reads headers that a capture may have cut off. Past the end it reads zeros.
type cursor []byte

func (c *cursor) skip(n int) { *c = (*c)[min(n, len(*c)):] }

func (c *cursor) word() uint32 {
	var word [4]byte
	c.skip(copy(word[:], *c))
	return binary.BigEndian.Uint32(word[:])
}

// ethernet passes over an Ethernet header and its VLAN tags, and returns the type of what follows.
func (c *cursor) ethernet() layers.EthernetType {
	c.skip(wire.EthernetLen - 4)
	for {
		kind := layers.EthernetType(c.word())
		if kind != layers.EthernetTypeDot1Q && kind != layers.EthernetTypeQinQ {
			return kind
		}
	}
}

// ip leaves the payload of an IP packet, and returns its protocol. Only a first fragment has one.
func (c *cursor) ip(kind layers.EthernetType) layers.IPProtocol {
	header := *c
	first, second, third := header.word(), header.word(), header.word()
	var headerLen, length int
	var protocol layers.IPProtocol
	switch {
	case kind == layers.EthernetTypeIPv4 && second&0x1fff == 0:
		headerLen, length, protocol = int(first>>24&15)*4, int(uint16(first)), layers.IPProtocol(third>>16)
	case kind == layers.EthernetTypeIPv6:
		headerLen, length, protocol = wire.IPv6Len, wire.IPv6Len+int(second>>16), layers.IPProtocol(second>>8)
	default:
		return layers.IPProtocolNoNextHeader
	}
	*c = (*c)[:min(length, len(*c))] // an outer FCS must not pass for the rest of a truncated packet
	c.skip(headerLen)
	return protocol
}

// A tunnel is one encapsulation.
type tunnel struct {
	name    string // with its VNI, key or session, if it has one; empty if there is no tunnel
	carries layers.EthernetType
}

func numbered(name string, id uint32, carries layers.EthernetType) tunnel {
	return tunnel{fmt.Sprintf("%s:%d", name, id), carries}
}

const carriesFrames = layers.EthernetTypeTransparentEthernetBridging

// tunnel passes over the headers that encapsulate another packet in a frame.
func (c *cursor) tunnel() tunnel {
	switch c.ip(c.ethernet()) {
	case layers.IPProtocolUDP:
		return c.udpTunnel()
	case layers.IPProtocolGRE:
		return c.gre()
	case layers.IPProtocolIPv4:
		return tunnel{"ip", layers.EthernetTypeIPv4}
	case layers.IPProtocolIPv6:
		return tunnel{"ip", layers.EthernetTypeIPv6}
	default:
		return tunnel{}
	}
}

// udpTunnel reads VXLAN (RFC 7348) and Geneve (RFC 8926).
func (c *cursor) udpTunnel() tunnel {
	port := uint16(c.word())
	c.skip(4)
	first, vni := c.word(), c.word()>>8
	switch port {
	case portVXLAN, portLinuxVXLAN:
		return numbered("vxlan", vni, carriesFrames)
	case portGeneve:
		c.skip(int(first>>24&0x3f) * 4) // options
		return numbered("geneve", vni, layers.EthernetType(first))
	}
	return tunnel{}
}

// gre reads GRE (RFC 2890), and the three types of ERSPAN that it carries.
func (c *cursor) gre() tunnel {
	const hasChecksum, hasKey, hasSequence = 1 << 31, 1 << 29, 1 << 28
	const session, hasSubheader = 1<<10 - 1, 1 // in ERSPAN's first and third word
	first := c.word()
	t := tunnel{"gre", layers.EthernetType(first)}
	if first&hasChecksum != 0 {
		c.skip(4)
	}
	if first&hasKey != 0 {
		t = numbered("gre", c.word(), t.carries)
	}
	if first&hasSequence != 0 {
		c.skip(4)
	}
	switch {
	case t.carries == layers.EthernetTypeERSPAN && first&hasSequence == 0: // type I has no header
		t = tunnel{"erspan", carriesFrames}
	case t.carries == layers.EthernetTypeERSPAN:
		t = numbered("erspan", c.word()&session, carriesFrames)
		c.skip(4)
	case t.carries == etherERSPAN3:
		t = numbered("erspan", c.word()&session, carriesFrames)
		c.skip(4)
		if c.word()&hasSubheader != 0 {
			c.skip(8)
		}
	}
	return t
}

// unwrap returns the innermost frame, and the tunnels around it from the outside in.
func unwrap(frame []byte) (inner []byte, tunnels []string) {
	for range maxTunnels {
		rest := cursor(frame)
		t := rest.tunnel()
		if t.name == "" {
			break
		}
		frame, tunnels = rest, append(tunnels, t.name)
		if t.carries != carriesFrames {
			header := binary.BigEndian.AppendUint16(make([]byte, wire.EthernetLen-2), uint16(t.carries))
			frame = slices.Concat(header, rest)
		}
	}
	return frame, tunnels
}

func isRoCEv1(frame cursor) bool { return frame.ethernet() == etherRoCEv1 }

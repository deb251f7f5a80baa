package decode

import (
	"bytes"
	hexadecimal "encoding/hex"
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
)

// encapsulate puts Ethernet and IP headers before a tunnel's headers, given in hexadecimal, and its payload.
func encapsulate(ipv6 bool, protocol layers.IPProtocol, port layers.UDPPort, headers string, payload []byte) []byte {
	mac := net.HardwareAddr{2, 0, 0, 0, 0, 1}
	stack := []gopacket.SerializableLayer{
		&layers.Ethernet{SrcMAC: mac, DstMAC: mac, EthernetType: layers.EthernetTypeIPv4},
		&layers.IPv4{Version: 4, TTL: 9, Protocol: protocol, SrcIP: net.IP{198, 51, 100, 1}, DstIP: net.IP{198, 51, 100, 2}},
	}
	if ipv6 {
		stack = []gopacket.SerializableLayer{
			&layers.Ethernet{SrcMAC: mac, DstMAC: mac, EthernetType: layers.EthernetTypeDot1Q},
			&layers.Dot1Q{VLANIdentifier: 5, Type: layers.EthernetTypeIPv6},
			&layers.IPv6{Version: 6, HopLimit: 9, NextHeader: protocol, SrcIP: net.ParseIP("2001:db8:1::1"), DstIP: net.ParseIP("2001:db8:1::2")},
		}
	}
	if protocol == layers.IPProtocolUDP {
		stack = append(stack, &layers.UDP{SrcPort: 50000, DstPort: port})
	}
	stack = append(stack, gopacket.Payload(slices.Concat(must(hexadecimal.DecodeString(strings.ReplaceAll(headers, " ", ""))), payload)))
	out := gopacket.NewSerializeBuffer()
	must(0, gopacket.SerializeLayers(out, gopacket.SerializeOptions{FixLengths: true}, stack...))
	return out.Bytes()
}

var tunnelCases = []struct {
	name     string
	protocol layers.IPProtocol
	port     layers.UDPPort
	headers  string
	bareIP   bool
}{
	{"vxlan:42", layers.IPProtocolUDP, 4789, "08000000 00002a00", false},
	{"vxlan:1", layers.IPProtocolUDP, 8472, "08000000 00000100", false},
	{"geneve:7", layers.IPProtocolUDP, 6081, "02006558 00000700 01020301 aabbccdd", false},
	{"geneve:8", layers.IPProtocolUDP, 6081, "00000800 00000800", true},
	{"gre", layers.IPProtocolGRE, 0, "00000800", true},
	{"gre:9", layers.IPProtocolGRE, 0, "b0006558 00000000 00000009 00000001", false},
	{"erspan", layers.IPProtocolGRE, 0, "000088be", false},
	{"erspan:3", layers.IPProtocolGRE, 0, "100088be 00000001 10051803 00000000", false},
	{"erspan:4", layers.IPProtocolGRE, 0, "100022eb 00000001 20000004 12345678 00008006", false},
	{"erspan:5", layers.IPProtocolGRE, 0, "000022eb 20000005 12345678 00008007 0c000000 00000000", false},
	{"ip", layers.IPProtocolIPv4, 0, "", true},
}

func tunnelsOf(file []byte) (names []string) {
	must(Read(bytes.NewReader(file), func(p *Packet) error {
		names = append(names, strings.Join(p.Tunnels, ","))
		return nil
	}))
	return slices.Compact(names)
}

func TestTunnels(t *testing.T) {
	const capture = "rc-write-multi.pcap"
	want := reference(t)[capture]
	for _, c := range tunnelCases {
		for _, ipv6 := range []bool{false, true} {
			var frames, mirrored [][]byte
			for _, f := range framesOf(capture) {
				if c.bareIP {
					f = f[14:]
				}
				f = encapsulate(ipv6, c.protocol, c.port, c.headers, f)
				frames = append(frames, f)
				mirrored = append(mirrored, encapsulate(false, layers.IPProtocolGRE, 0, "000088be", f))
			}
			for name, frames := range map[string][][]byte{c.name: frames, "erspan," + c.name: mirrored} {
				file := pcap(layers.LinkTypeEthernet, all, frames...)
				expect(t, file, want)
				if got := tunnelsOf(file); !slices.Equal(got, []string{name}) {
					t.Errorf("got the tunnels %q, want %q", got, name)
				}
			}
			for snap := 1; snap < 256; snap++ {
				if _, sum, err := listing(pcap(layers.LinkTypeEthernet, snap, frames[0])); err != nil || sum.Cut+sum.Unchecked != 1 {
					t.Fatalf("%s at snap length %d: %v, %v", c.name, snap, sum, err)
				}
			}
		}
	}
}

func TestFrameThatTheSwitchTruncated(t *testing.T) {
	frame := framesOf("rc-write-multi.pcap")[0]
	mirrored := encapsulate(false, layers.IPProtocolGRE, 0, "100088be 00000001 10000401 00000000", frame[:len(frame)-4])
	withFCS := slices.Concat(mirrored, []byte{1, 2, 3, 4})
	if _, sum, _ := listing(pcap(layers.LinkTypeEthernet, all, withFCS)); sum != (Summary{Packets: 1, Unchecked: 1}) {
		t.Errorf("got %v, want one packet whose ICRC is cut off", sum)
	}
}

func TestRoCEv1IsNamed(t *testing.T) {
	plain := slices.Concat(make([]byte, 12), []byte{0x89, 0x15, 0x60}, make([]byte, 70))
	tagged := slices.Concat(plain[:12], []byte{0x81, 0, 0, 5}, plain[12:])
	tunnelled := encapsulate(false, layers.IPProtocolUDP, 4789, "08000000 00000100", plain)
	_, sum, err := listing(pcap(layers.LinkTypeEthernet, all, plain, tagged, tunnelled))
	if err != nil || sum != (Summary{RoCEv1: 3}) || !strings.Contains(sum.String(), "3 RoCEv1 frames") {
		t.Errorf("got %v, %v", sum, err)
	}
}

func FuzzUnwrap(f *testing.F) {
	for _, c := range tunnelCases {
		f.Add(encapsulate(false, c.protocol, c.port, c.headers, framesOf("rc-send-zero.pcap")[0]))
	}
	f.Fuzz(func(t *testing.T, frame []byte) {
		if inner, tunnels := unwrap(frame); len(tunnels) == 0 && !bytes.Equal(inner, frame) {
			t.Errorf("%x became %x with no tunnel", frame, inner)
		}
	})
}

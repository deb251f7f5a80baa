package rawpeer

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/tests/testnet"
)

const port = 4791

// A Peer sends and receives on eth0 of a host that runs no roced.
type Peer struct {
	Src, Dst netip.Addr // of what it sends

	t        testnet.T
	ethernet []byte // the two MAC addresses
	frames   *os.File
	udp      *net.UDPConn // sends trains, and keeps the kernel from answering "port unreachable"
}

// Open makes a peer in host that talks to target, until the test ends.
func Open(t testnet.T, host, target *testnet.Host, ipv6 bool) *Peer {
	t.Helper()
	p := &Peer{Src: host.Addr4, Dst: target.Addr4, t: t, ethernet: slices.Concat(target.MAC, host.MAC)}
	network := "udp4"
	if ipv6 {
		p.Src, p.Dst, network = host.Addr6, target.Addr6, "udp6"
	}
	host.In(t).Do(func() {
		eth0, err := net.InterfaceByName("eth0")
		testnet.Check(t, err)
		fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		testnet.Check(t, err)
		p.frames = os.NewFile(uintptr(fd), "packet socket")
		// Closing it waits for the kernel's readers, which takes longer than most tests.
		t.Cleanup(func() { go p.frames.Close() })
		testnet.Check(t, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 16<<20))
		// Bound to one type, the socket sees only what arrives.
		testnet.Check(t, unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: binary.NativeEndian.Uint16(etherType(ipv6)), Ifindex: eth0.Index}))

		p.udp, err = net.ListenUDP(network, &net.UDPAddr{IP: p.Src.AsSlice(), Port: port})
		testnet.Check(t, err)
		t.Cleanup(func() { testnet.Check(t, p.udp.Close()) })
	})
	raw, err := p.udp.SyscallConn()
	testnet.Check(t, err)
	testnet.Check(t, raw.Control(func(fd uintptr) {
		// With this, an unconnected socket numbers the segments of each train from 0.
		testnet.Check(t, unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_DO))
		testnet.Check(t, unix.SetsockoptInt(int(fd), unix.IPPROTO_UDP, unix.UDP_NO_CHECK6_RX, 1))
	}))
	return p
}

func etherType(ipv6 bool) []byte {
	if ipv6 {
		return []byte{0x86, 0xdd}
	}
	return []byte{0x08, 0x00}
}

func ipChecksum(header []byte) uint16 {
	var sum uint32
	for i := 0; i < len(header); i += 2 {
		sum += uint32(be.Uint16(header[i:]))
	}
	sum = sum>>16 + sum&0xffff
	return ^uint16(sum + sum>>16)
}

// headers returns the IP and UDP headers for a payload of n bytes.
func (p *Peer) headers(n int, tos byte, id int) []byte {
	udp := be.AppendUint16(be.AppendUint16(be.AppendUint16(nil, port), port), uint16(8+n))
	udp = append(udp, 0, 0)
	if p.Src.Is6() {
		fixed := []byte{0x60 | tos>>4, tos << 4, 0, 0, udp[4], udp[5], unix.IPPROTO_UDP, 64}
		return slices.Concat(fixed, p.Src.AsSlice(), p.Dst.AsSlice(), udp)
	}
	ip := be.AppendUint16(be.AppendUint16([]byte{0x45, tos}, uint16(28+n)), uint16(id))
	ip = slices.Concat(ip, []byte{0x40, 0, 64, unix.IPPROTO_UDP, 0, 0}, p.Src.AsSlice(), p.Dst.AsSlice())
	be.PutUint16(ip[10:], ipChecksum(ip))
	return append(ip, udp...)
}

// Seal appends the right ICRC to a packet's bytes, for the segment at index in a train.
// A packet that travels alone is at index 0.
func (p *Peer) Seal(body []byte, index int) []byte {
	return slices.Concat(body, icrc(append(p.headers(len(body)+4, 0, index), body...)))
}

// Frame puts any UDP payload into an Ethernet frame.
func (p *Peer) Frame(payload []byte, tos byte) []byte {
	return slices.Concat(p.ethernet, etherType(p.Src.Is6()), p.headers(len(payload), tos, 0), payload)
}

// SendFrame sends a frame as it is. One that the link has no room for is sent again.
func (p *Peer) SendFrame(frame []byte) {
	p.t.Helper()
	testnet.Eventually(p.t, "room on the link", func() bool {
		_, err := p.frames.Write(frame)
		if errors.Is(err, unix.ENOBUFS) {
			return false
		}
		testnet.Check(p.t, err)
		return true
	})
}

// Send sends packets, each in a frame of its own.
func (p *Peer) Send(packets ...Packet) {
	p.t.Helper()
	for _, packet := range packets {
		p.SendFrame(p.Frame(p.Seal(packet.Bytes(), 0), packet.TOS))
	}
}

// SendTrain sends packets in one segmented UDP send. All but the last must have the same size.
func (p *Peer) SendTrain(packets ...Packet) {
	p.t.Helper()
	var train []byte
	for i, packet := range packets {
		train = append(train, p.Seal(packet.Bytes(), i)...)
	}
	raw, err := p.udp.SyscallConn()
	testnet.Check(p.t, err)
	testnet.Check(p.t, raw.Control(func(fd uintptr) {
		testnet.Check(p.t, unix.SetsockoptInt(int(fd), unix.IPPROTO_UDP, unix.UDP_SEGMENT, len(packets[0].Bytes())+4))
	}))
	_, err = p.udp.WriteToUDPAddrPort(train, netip.AddrPortFrom(p.Dst, port))
	testnet.Check(p.t, err)
}

// Receive returns the next RoCE packet. It fails the test if none comes, or if one is not exact.
// The sender's trains must be cut on the way.
func (p *Peer) Receive() Packet {
	p.t.Helper()
	testnet.Check(p.t, p.frames.SetReadDeadline(time.Now().Add(testnet.Patience)))
	for buf := make([]byte, 9000); ; {
		n, err := p.frames.Read(buf)
		testnet.Check(p.t, err)
		ip, protocol, udp := buf[14:n], 9, 20
		if p.Src.Is6() {
			protocol, udp = 6, 40
		}
		if len(ip) < udp+8 || ip[protocol] != unix.IPPROTO_UDP || be.Uint16(ip[udp+2:]) != port {
			continue
		}
		packet, err := p.open(ip, udp)
		if !bytes.Equal(buf[:12], slices.Concat(p.ethernet[6:], p.ethernet[:6])) {
			err = errors.New("wrong MAC addresses")
		}
		if err != nil {
			p.t.Fatalf("%v, in the frame %x", err, buf[:n])
		}
		return packet
	}
}

// open checks an IP packet whose UDP header is at the offset udp.
func (p *Peer) open(ip []byte, udp int) (Packet, error) {
	tos, size, addresses := ip[1], int(be.Uint16(ip[2:])), ip[12:20]
	if p.Src.Is6() {
		tos, size, addresses = byte(be.Uint16(ip)>>4), 40+int(be.Uint16(ip[4:])), ip[8:40]
	} else if ipChecksum(ip[:20]) != 0 || be.Uint16(ip[6:]) != 0x4000 {
		return Packet{}, errors.New("wrong IP checksum, or DF is not set")
	}
	switch {
	case size > len(ip) || size < udp+12 || int(be.Uint16(ip[udp+4:])) != size-udp:
		return Packet{}, errors.New("wrong IP or UDP length")
	case !bytes.Equal(addresses, slices.Concat(p.Dst.AsSlice(), p.Src.AsSlice())):
		return Packet{}, errors.New("wrong IP addresses")
	case !bytes.Equal(icrc(ip[:size-4]), ip[size-4:size]):
		return Packet{}, fmt.Errorf("the ICRC should be %x", icrc(ip[:size-4]))
	}
	packet, err := parse(ip[udp+8 : size-4])
	packet.TOS = tos
	return packet, err
}

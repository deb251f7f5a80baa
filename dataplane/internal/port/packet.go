package port

import (
	"encoding/binary"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/wire"
)

// struct virtio_net_hdr, which asks a packet socket for UDP segmentation (Linux 6.2).
const (
	vnetHeaderLen = 10
	vnetNeedsSum  = 1
	vnetUDPTrain  = 5

	udpChecksumAt = 6
	// A full socket makes QPs wait, where a full qdisc would drop their packets. So the buffer is smaller than the usual qdisc.
	packetSendBuffer = 256 << 10
)

// packetSocket sends trains as whole Ethernet frames. Unlike a UDP socket, it
// leaves the source port and the IP ID to us and passes by netfilter, whose NAT
// would break the ICRC; so trains take the same way as AF_XDP's frames.
type packetSocket struct {
	fd       int
	messages messages
}

func openPacketSocket(index int) (*packetSocket, error) {
	// With protocol 0 it receives nothing.
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("open a packet socket, which needs CAP_NET_RAW: %w", err)
	}
	err = unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_VNET_HDR, 1)
	if err == nil {
		err = unix.Bind(fd, &unix.SockaddrLinklayer{Ifindex: index})
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("set up a packet socket: %w", err)
	}
	growBuffer(fd, unix.SO_SNDBUFFORCE, unix.SO_SNDBUF, packetSendBuffer)
	return &packetSocket{fd: fd, messages: newMessages(maxTrains)}, nil
}

// growBuffer asks for a socket buffer, and settles for the system's limit without CAP_NET_ADMIN.
func growBuffer(fd, forced, plain, size int) {
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, forced, size) != nil {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, plain, size) // the kernel caps it and does not fail
	}
}

func (s *packetSocket) carry(buf []byte, trains []train) (int, unix.Errno) {
	for i := range trains {
		t := &trains[i]
		at, e := t.frame(buf)
		vnet := buf[at-vnetHeaderLen : at]
		clear(vnet)
		if t.count > 1 {
			e.StartChecksum()
			headers := uint16(t.start - at)
			vnet[0], vnet[1] = vnetNeedsSum, vnetUDPTrain
			binary.NativeEndian.PutUint16(vnet[2:], headers)
			binary.NativeEndian.PutUint16(vnet[4:], uint16(t.segment))
			binary.NativeEndian.PutUint16(vnet[6:], headers-wire.UDPLen)
			binary.NativeEndian.PutUint16(vnet[8:], udpChecksumAt)
		}
		s.messages.setData(i, buf[at-vnetHeaderLen:t.end])
	}
	n, errno := s.messages.send(s.fd, len(trains))
	if errno == unix.EINVAL { // before Linux 6.2
		errno = errNoSegmentation
	}
	return n, errno
}

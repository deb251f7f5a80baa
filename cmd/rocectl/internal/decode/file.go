// Package decode lists the RoCE packets of a capture file.
package decode

import (
	"bufio"
	"compress/gzip"
	"errors"
	"fmt"
	"io"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/roced/roced/internal/wire"
)

// Summary counts what a capture held.
type Summary struct {
	Packets   int // RoCE
	BadICRC   int
	Unchecked int // the ICRC was cut off
	RoCEv1    int // frames, which are passed over
	Other     int // frames that are not RoCE
	Cut       int // frames cut off before their UDP header ends, which might be RoCE
}

func (s Summary) String() string {
	text := fmt.Sprintf("%d RoCE packets: %d with a bad ICRC, %d with the ICRC cut off; %d other frames", s.Packets, s.BadICRC, s.Unchecked, s.Other)
	if s.RoCEv1 > 0 {
		text += fmt.Sprintf("; passed over %d RoCEv1 frames (EtherType %#x), since only RoCEv2 is decoded", s.RoCEv1, uint16(etherRoCEv1))
	}
	if s.Cut > 0 {
		text += fmt.Sprintf("; %d frames too short to tell: capture with a snap length of 128 or more, and 256 for tunnels", s.Cut)
	}
	return text
}

// Read calls each for every RoCE packet of a pcap or pcapng file, which may be
// compressed with gzip. Packets before a damaged part are delivered.
func Read(in io.Reader, each func(*Packet) error) (Summary, error) {
	var sum Summary
	file, err := open(in)
	if err != nil {
		return sum, err
	}
	var (
		buffer  []byte
		foreign error
	)
	for number := 1; ; number++ {
		data, info, err := file.ZeroCopyReadPacketData()
		switch {
		case errors.Is(err, io.EOF) && len(data) == 0 && sum.Packets > 0:
			return sum, nil
		case errors.Is(err, io.EOF) && len(data) == 0:
			return sum, foreign
		case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
			return sum, fmt.Errorf("the file ends in the middle of frame %d; was the capture still running?", number)
		case err != nil:
			return sum, fmt.Errorf("the file is damaged at frame %d: %w", number, err)
		}
		linkType := file.LinkType()
		if len(info.AncillaryData) > 0 {
			linkType, _ = info.AncillaryData[0].(layers.LinkType)
		}
		frame, known := asEthernet(&buffer, linkType, data)
		if !known {
			foreign = fmt.Errorf("link type %d is not supported; capture on an Ethernet interface, or on \"any\"", linkType)
		}
		frame, tunnels := unwrap(frame)
		packets := dissect(frame)
		sum.count(packets, frame, info)
		for _, p := range packets {
			p.Frame, p.Time, p.Tunnels = number, info.Timestamp, tunnels
			if err := each(p); err != nil {
				return sum, err
			}
		}
	}
}

func (s *Summary) count(packets []*Packet, frame []byte, info gopacket.CaptureInfo) {
	switch {
	case len(packets) > 0:
	case isRoCEv1(frame):
		s.RoCEv1++
	case info.CaptureLength < info.Length && len(frame) < wire.EthernetLen+wire.VLANLen+wire.IPv6Len+wire.UDPLen:
		s.Cut++
	default:
		s.Other++
	}
	for _, p := range packets {
		s.Packets++
		switch p.ICRC {
		case ICRCBad:
			s.BadICRC++
		case ICRCUnknown:
			s.Unchecked++
		}
	}
}

type source interface {
	gopacket.ZeroCopyPacketDataSource
	LinkType() layers.LinkType
}

const (
	gzipMagic   = "\x1f\x8b"
	pcapngMagic = "\n\r\r\n"
)

func open(in io.Reader) (file source, err error) {
	r := bufio.NewReaderSize(in, 1<<16)
	magic, err := r.Peek(len(gzipMagic))
	if len(magic) == 0 {
		if errors.Is(err, io.EOF) {
			return nil, errors.New("the file is empty")
		}
		return nil, err
	}
	if string(magic) == gzipMagic {
		plain, err := gzip.NewReader(r)
		if err != nil {
			return nil, fmt.Errorf("the gzip header is damaged: %w", err)
		}
		r = bufio.NewReaderSize(plain, r.Size())
	}
	magic, _ = r.Peek(len(pcapngMagic))
	if string(magic) == pcapngMagic {
		file, err = pcapgo.NewNgReader(r, pcapgo.NgReaderOptions{WantMixedLinkType: true})
	} else {
		file, err = pcapgo.NewReader(r)
	}
	if err != nil {
		return nil, fmt.Errorf("not a pcap or pcapng file, plain or gzip (%w); make one with tcpdump -w, and copy it as binary", err)
	}
	return file, nil
}

// asEthernet puts an Ethernet header in the place of any other link header.
func asEthernet(buffer *[]byte, linkType layers.LinkType, data []byte) (frame []byte, known bool) {
	const noType = -1
	var typeAt, headerLen int
	switch linkType {
	case layers.LinkTypeEthernet:
		return data, true
	case layers.LinkTypeLinuxSLL:
		typeAt, headerLen = 14, 16
	case layers.LinkTypeLinuxSLL2:
		typeAt, headerLen = 0, 20
	case layers.LinkTypeRaw, layers.LinkTypeIPv4, layers.LinkTypeIPv6:
		typeAt, headerLen = noType, 0
	default:
		return nil, false
	}
	if len(data) <= headerLen {
		return nil, true
	}
	frame = wire.AppendEthernet((*buffer)[:0], [6]byte{}, [6]byte{}, 0, data[headerLen]>>4 == 6)
	if typeAt != noType {
		copy(frame[wire.EthernetLen-2:], data[typeAt:])
	}
	frame = append(frame, data[headerLen:]...)
	*buffer = frame
	return frame, true
}

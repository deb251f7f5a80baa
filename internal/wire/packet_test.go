package wire

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/gopacket/gopacket/pcapgo"
)

func capturedFrames(t testing.TB) map[string][][]byte {
	files, _ := filepath.Glob("../../tests/captures/*.pcap")
	frames := map[string][][]byte{}
	for _, name := range files {
		data, err := os.ReadFile(name)
		if err != nil {
			t.Fatal(err)
		}
		r, err := pcapgo.NewReader(bytes.NewReader(data))
		for err == nil {
			var frame []byte
			frame, _, err = r.ReadPacketData()
			if err == nil {
				frames[filepath.Base(name)] = append(frames[filepath.Base(name)], frame)
			}
		}
		if !errors.Is(err, io.EOF) {
			t.Fatal(err)
		}
	}
	return frames
}

// Each frame is built again from its fields alone, from the Ethernet header to the ICRC.
func TestCapturesDecodeAndEncode(t *testing.T) {
	listing, err := os.ReadFile("../../tests/captures/packets.txt")
	if err != nil {
		t.Fatal(err)
	}
	count := 0
	for name, frames := range capturedFrames(t) {
		for i, frame := range frames {
			count++
			e, start, n, err := ParseFrame(frame)
			var p Packet
			if err != nil || p.Parse(frame[start:start+n]) != nil || !e.Seed(n).Check(frame[start:start+n]) {
				t.Fatalf("%s packet %d does not decode with a good ICRC (%v)", name, i, err)
			}
			flow := Flow{SrcPort: be.Uint16(e.udp()), TrafficClass: e[1], HopLimit: e[8]}
			flow.Src, flow.Dst = e.Addrs()
			if !e.Is4() {
				flow.TrafficClass, flow.HopLimit = uint8(ipv6Class.get(be.Uint32(e))), e[7]
			}
			var vlan uint16
			if start-len(e) > EthernetLen {
				vlan = be.Uint16(frame[EthernetLen:])
			}
			again := flow.Append(AppendEthernet(nil, [6]byte(frame), [6]byte(frame[6:]), vlan, !e.Is4()))
			again = append(again, make([]byte, p.Size())...)
			built := IPUDP(again[start-len(e) : start])
			built.SetLength(p.Size(), e.ID())
			built.Seed(p.Size()).Encode(again[start:], &p)
			if !bytes.Equal(again, frame) {
				t.Fatalf("%s packet %d:\n got %x\nwant %x", name, i, again, frame)
			}
		}
	}
	if want := bytes.Count(listing, []byte(" psn=")); count != want || count == 0 {
		t.Errorf("%d packets in the captures, and %d in their listing", count, want)
	}
}

func TestShortPacketsAndForgedPads(t *testing.T) {
	for op := range 256 {
		info := Opcode(op).Info()
		for n := range MaxHeaderLen + 16 {
			for pad := range 4 {
				b := append([]byte{byte(op), byte(pad << 4)}, make([]byte, 64)...)[:n]
				room := n - info.HeaderLen - ICRCLen
				var p Packet
				err := p.Parse(b)
				if valid := info.Mask != 0 && room >= pad && n%4 == 0; valid != (err == nil) || valid && len(p.Payload) != room-pad {
					t.Fatalf("opcode %#x, %d bytes, pad %d: %v, payload of %d", op, n, pad, err, len(p.Payload))
				}
			}
		}
	}
}

func TestOnlyAnImpliedLengthLeadsATrain(t *testing.T) {
	const mtu = 1024
	for _, c := range []struct {
		op              Opcode
		payload, length int
		leads           bool
	}{
		{OpSendFirst, mtu, 0, true}, {OpWriteFirst, mtu, 5000, true}, {UC + OpWriteMiddle, mtu, 0, true},
		{OpReadResponseFirst, mtu, 0, true}, {OpWriteOnlyImm, 61, 61, true}, {OpAck, 0, 0, true}, {OpReadRequest, 0, 9999, true},
		{OpSendOnly, mtu, 0, false}, {OpSendLast, mtu, 0, false}, {OpWriteLast, mtu, 0, false},
		{OpReadResponseOnly, 64, 0, false}, {UD + OpSendOnly, 64, 0, false}, {OpWriteOnly, 64, mtu + 1, false},
	} {
		p := Packet{Opcode: c.op, Length: uint32(c.length), Payload: make([]byte, c.payload)}
		want := 0
		if c.leads {
			want = p.Size()
		}
		if got := SegmentSize(p.Append(nil), mtu); got != want || p.CanLead(mtu) != c.leads {
			t.Errorf("%v of %d bytes: segment size %d, leads %v; want %d", c.op, c.payload, got, p.CanLead(mtu), want)
		}
	}
}

func TestArithmetic(t *testing.T) {
	if PSN(0xfffffe).Add(3) != 1 || PSN(1).Sub(0xfffffe) != 3 || PSN(0xfffffe).Sub(1) != -3 || PSN(0).Add(-1) != Mask24 {
		t.Error("PSNs do not wrap at 24 bits")
	}
	for code, want := range map[Syndrome]int64{0: 655360, 1: 10, 2: 20, 3: 30, 4: 40, 5: 60, 12: 640, 13: 960, 31: 491520} {
		if got := (NAKRNR + code).RNRDelay(); got.Microseconds() != want {
			t.Errorf("RNR timer %d is %v, want %d µs", code, got, want)
		}
	}
	b := bytes.Repeat([]byte{0xff}, 4)
	field := Bits(0, 5, 20)
	field.Set(b, 0x12345)
	if !bytes.Equal(b, []byte{0xf8, 0x91, 0xa2, 0xff}) || field.Get(b) != 0x12345 {
		t.Errorf("a field across bytes is stored as %x and read as %#x", b, field.Get(b))
	}
}

func FuzzFrame(f *testing.F) {
	for _, frames := range capturedFrames(f) {
		f.Add(frames[0])
	}
	f.Fuzz(func(t *testing.T, frame []byte) {
		e, start, n, err := ParseFrame(frame)
		if err != nil || start+n > len(frame) {
			return
		}
		payload := frame[start : start+n]
		if size := SegmentSize(payload, 1024); size%4 != 0 || size != 0 && size < BTHLen+ICRCLen || size > MaxHeaderLen+1024+ICRCLen {
			t.Fatalf("segment size %d", size)
		}
		var p, again Packet
		if p.Parse(payload) != nil {
			return
		}
		if got, want := e.Seed(n).Sum(payload), plainICRC(fixedLengths(e, payload)); got != want {
			t.Fatalf("ICRC %#x, want %#x", got, want)
		}
		encoded := append(p.Append(nil), 0, 0, 0, 0)
		if err := again.Parse(encoded); err != nil || len(encoded) != n || !bytes.Equal(again.Append(nil), p.Append(nil)) {
			t.Fatalf("%+v does not survive encoding: %v", p, err)
		}
	})
}

func fixedLengths(e IPUDP, payload []byte) []byte {
	e = bytes.Clone(e)
	e.SetLength(len(payload), e.ID())
	return append(e, payload...)
}

package cm

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"testing"

	"github.com/gopacket/gopacket/pcapgo"

	"github.com/roced/roced/internal/wire"
)

const captureDir = "../../../tests/captures"

// captured is a packet that kernel rxe sent.
type captured struct {
	src, dst netip.Addr
	wire.Packet
}

func readCapture(t testing.TB, path string) (packets []captured) {
	f, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	r, err := pcapgo.NewReader(f)
	for err == nil {
		var frame []byte
		frame, _, err = r.ReadPacketData()
		if err != nil {
			break
		}
		envelope, start, length, err := wire.ParseFrame(frame)
		var p captured
		if err == nil {
			p.src, p.dst = envelope.Addrs()
			err = p.Parse(frame[start : start+length])
		}
		if err != nil {
			t.Fatalf("%s: %v", path, err)
		}
		packets = append(packets, p)
	}
	if !errors.Is(err, io.EOF) {
		t.Fatal(err)
	}
	return packets
}

func capturedMADs(t testing.TB, pattern string) (mads []captured) {
	paths, _ := filepath.Glob(filepath.Join(captureDir, pattern))
	for _, path := range paths {
		for _, p := range readCapture(t, path) {
			if p.DestQP == wire.GSI {
				mads = append(mads, p)
			}
		}
	}
	if len(mads) == 0 {
		t.Fatalf("no MADs in %s", pattern)
	}
	return mads
}

func parse[T Message](t testing.TB, b []byte) T {
	t.Helper()
	mad, err := Parse(b)
	msg, ok := mad.Message.(T)
	if err != nil || !ok {
		t.Fatalf("got %T (%v), want %T", mad.Message, err, msg)
	}
	return msg
}

func TestCapturesRoundTrip(t *testing.T) {
	seen := map[reflect.Type]int{}
	for _, p := range capturedMADs(t, "*.pcap") {
		mad, err := Parse(p.Payload)
		if err != nil {
			t.Fatal(err)
		}
		if got := mad.Bytes(); !bytes.Equal(got, p.Payload) {
			t.Errorf("%T:\n got %x\nwant %x", mad.Message, got, p.Payload)
		}
		seen[reflect.TypeOf(mad.Message)]++
		var data []byte
		switch req := mad.Message.(type) {
		case *REQ:
			data = req.PrivateData[:]
		case *SIDRREQ:
			data = req.PrivateData[:]
		default:
			continue
		}
		h, ok := ParseIPHeader(data)
		if !ok || h.Source.Addr() != p.src || h.Destination != p.dst || !bytes.Equal(h.Bytes(), data[:IPHeaderSize]) {
			t.Errorf("IP header %x from %v to %v reads as %+v", data[:IPHeaderSize], p.src, p.dst, h)
		}
	}
	for _, msg := range []Message{new(REQ), new(REJ), new(REP), new(RTU), new(DREQ), new(DREP), new(SIDRREQ), new(SIDRREP)} {
		if seen[reflect.TypeOf(msg)] == 0 {
			t.Errorf("the captures have no %T", msg)
		}
	}
	t.Logf("messages by type: %v", seen)
}

// A round trip would pass with two fields swapped. This ties them to the rest of the capture.
func TestCapturedFieldsMeanWhatTheySay(t *testing.T) {
	packets := readCapture(t, filepath.Join(captureDir, "cm-rping-ipv4.pcap"))
	req, rep := parse[*REQ](t, packets[0].Payload), parse[*REP](t, packets[1].Payload)
	got := []uint8{req.RemoteTimeout, req.LocalTimeout, req.CMRetries, req.RetryCount, req.MTU, req.Primary.ACKTimeout, req.Primary.HopLimit, rep.TargetACKDelay}
	if want := []uint8{20, 20, 15, 7, 3, 17, 64, 15}; !bytes.Equal(got, want) {
		t.Errorf("timeouts and counts are %v, want %v", got, want)
	}
	if req.ServiceID != ServiceID(0x106, 7174) || rep.Remote != req.LocalID || req.Primary.RemoteGID != packets[0].dst.As16() {
		t.Errorf("REQ %+v, REP %+v", req, rep)
	}
	first := map[netip.Addr]wire.Packet{}
	for _, p := range packets {
		if _, ok := first[p.src]; !ok && p.DestQP != wire.GSI && p.Mask()&wire.Request != 0 {
			first[p.src] = p.Packet
		}
	}
	client, server := first[packets[0].src], first[packets[0].dst]
	if client.PSN != rep.StartingPSN || client.DestQP != rep.QPN || server.PSN != req.StartingPSN || server.DestQP != req.QPN {
		t.Errorf("the first requests %+v and %+v do not follow the REQ and the REP", client, server)
	}
}

// Given the choices of the kernel's client, a Manager writes the kernel's REQ.
func TestREQIsTheKernels(t *testing.T) {
	p := capturedMADs(t, "cm-rping-ipv6.pcap")[0]
	want := parse[*REQ](t, p.Payload)
	m := newTestManager(1)
	m.config.GUID = want.GUID
	service := Service{Endpoints: Endpoints{p.src, p.dst}, ID: want.ServiceID, MTU: 3, FlowLabel: want.Primary.FlowLabel, ACKTimeout: 17}
	params := Params{QPN: want.QPN, ResponderResources: 1, InitiatorDepth: 1, RetryCount: 7, RNRRetryCount: want.RNRRetryCount, PrivateData: want.PrivateData[:]}
	if _, err := m.Connect(epoch, service, params); err != nil {
		t.Fatal(err)
	}
	got := parse[*REQ](t, m.Packets()[0].Data)
	got.LocalID, got.StartingPSN, got.Primary.Rate = want.LocalID, want.StartingPSN, want.Primary.Rate
	if *got != *want {
		t.Errorf("\n got %+v\nwant %+v", got, want)
	}
}

// No bit may belong to two fields: one that is set must come back alone, or be reserved.
func TestFieldsDoNotOverlap(t *testing.T) {
	for _, typ := range messageTypes {
		blank := MAD{Message: reflect.New(typ).Interface().(Message)}.Bytes()
		for bit := 8 * madHeaderSize; bit < 8*MADSize; bit++ {
			b := bytes.Clone(blank)
			b[bit/8] |= 0x80 >> (bit % 8)
			mad, _ := Parse(b)
			if n := nonZeroFields(reflect.ValueOf(mad.Message).Elem()); n > 1 {
				t.Fatalf("%T: bit %d is in %d fields", mad.Message, bit, n)
			} else if n == 1 && !bytes.Equal(mad.Bytes(), b) {
				t.Fatalf("%T: bit %d does not come back", mad.Message, bit)
			}
		}
	}
}

// The captures lack three kinds of message, and ECE. These bytes are placed by the specification's tables.
func TestMessagesThatTheCapturesLack(t *testing.T) {
	for _, c := range []struct {
		msg       Message
		attribute byte
		want      map[int]byte // by offset after the header
	}{
		{&MRA{Subject: SubjectREP, ServiceTimeout: 24}, 0x11, map[int]byte{8: 0x40, 9: 24 << 3}},
		{&LAP{RemoteQPN: 7, Ports: Ports{RemoteLID: 1}, TrafficClass: 2, HopLimit: 3, ACKTimeout: 1}, 0x19, map[int]byte{14: 7, 23: 1, 59: 2, 60: 3, 63: 8}},
		{&APR{Status: aprInvalidGID}, 0x1a, map[int]byte{9: 8}},
		{&REP{VendorID: 0x010203}, 0x13, map[int]byte{15: 1, 19: 2, 23: 3}},
		{&SIDRREP{VendorID: 0x010203}, 0x18, map[int]byte{6: 1, 7: 2, 11: 3}},
	} {
		want := make([]byte, MADSize)
		copy(want, []byte{1, 7, 2, 3, 17: c.attribute})
		for offset, value := range c.want {
			want[madHeaderSize+offset] = value
		}
		if got := (MAD{Message: c.msg}).Bytes(); !bytes.Equal(got, want) {
			t.Errorf("%T:\n got %x\nwant %x", c.msg, got, want)
		}
		if mad, err := Parse(want); err != nil || !reflect.DeepEqual(mad.Message, c.msg) {
			t.Errorf("%+v came back as %+v, %v", c.msg, mad.Message, err)
		}
	}
}

func nonZeroFields(v reflect.Value) (n int) {
	switch {
	case v.Kind() == reflect.Struct:
		for _, f := range v.Fields() {
			n += nonZeroFields(f)
		}
	case !v.IsZero():
		n = 1
	}
	return n
}

// FuzzMAD sends one MAD, aimed at their IDs, to connections in every state.
func FuzzMAD(f *testing.F) {
	for _, p := range capturedMADs(f, "cm-*.pcap") {
		f.Add(p.Payload)
	}
	r := rand.NewChaCha8([32]byte{})
	for _, typ := range messageTypes {
		b := MAD{Message: reflect.New(typ).Interface().(Message)}.Bytes()
		f.Add(bytes.Clone(b))
		f.Add(bytes.Clone(b[:100]))
		_, _ = r.Read(b[madHeaderSize:])
		f.Add(b)
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		ParseIPHeader(b)
		if mad, err := Parse(b); err == nil {
			if again, err := Parse(mad.Bytes()); err != nil || !reflect.DeepEqual(again, mad) {
				t.Fatalf("%+v came back as %+v, %v", mad, again, err)
			}
		}
		for steps := range 8 {
			s := newSim(t, scenarios[0], nil)
			for range steps {
				s.step()
			}
			for _, h := range s.hosts {
				_ = h.m.Receive(s.now, h.ends, b)
				if aimed := bytes.Clone(b); h.conn != nil && len(b) == MADSize {
					_, _ = binary.Encode(aimed[madHeaderSize:], binary.BigEndian, h.conn.ids.swapped())
					_ = h.m.Receive(s.now, h.ends, aimed)
				}
			}
			s.run()
			s.finish()
		}
	})
}

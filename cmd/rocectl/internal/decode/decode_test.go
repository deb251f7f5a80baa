package decode

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/roced/roced/internal/wire"
)

const captures = "../../../../tests/captures"

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func framesOf(name string) (frames [][]byte) {
	r := must(pcapgo.NewReader(bytes.NewReader(must(os.ReadFile(filepath.Join(captures, name))))))
	for {
		data, _, err := r.ReadPacketData()
		if err != nil {
			return frames
		}
		frames = append(frames, data)
	}
}

// pcap writes frames, each cut to snap bytes.
func pcap(linkType layers.LinkType, snap int, frames ...[]byte) []byte {
	var file bytes.Buffer
	w := pcapgo.NewWriter(&file)
	must(0, w.WriteFileHeader(uint32(snap), linkType))
	for _, f := range frames {
		kept := f[:min(len(f), snap)]
		must(0, w.WritePacket(gopacket.CaptureInfo{Length: len(f), CaptureLength: len(kept)}, kept))
	}
	return file.Bytes()
}

const all = 1 << 18

// listing decodes a file into "NAME qp psn len icrc" lines.
func listing(file []byte) (lines []string, sum Summary, err error) {
	sum, err = Read(bytes.NewReader(file), func(p *Packet) error {
		lines = append(lines, fmt.Sprintf("%v qp=%#x psn=%#x len=%d %s", p.Opcode, p.DestQP, p.PSN, p.PayloadLen, p.ICRC))
		return nil
	})
	return lines, sum, err
}

func expect(t *testing.T, file []byte, want []string) Summary {
	t.Helper()
	got, sum, err := listing(file)
	if err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("packets (-want +got):\n%s", diff)
	}
	return sum
}

// reference returns what roce-dump, an independent decoder, lists for each capture.
func reference(t *testing.T) map[string][]string {
	want := map[string][]string{}
	var name string
	for line := range strings.Lines(string(must(os.ReadFile(filepath.Join(captures, "packets.txt"))))) {
		if f := strings.Fields(line); f[0] == "#" {
			name = f[1]
		} else {
			want[name] = append(want[name], strings.Join([]string{f[2], f[3], f[4], f[len(f)-1], "ok"}, " "))
		}
	}
	if files := must(filepath.Glob(captures + "/*.pcap")); len(files) == 0 || len(files) != len(want) {
		t.Fatalf("%d captures, but packets.txt lists %d", len(files), len(want))
	}
	return want
}

func TestKernelCapturesInEveryContainer(t *testing.T) {
	relink := func(linkType layers.LinkType, header func(etherType []byte) []byte) func([][]byte) []byte {
		return func(frames [][]byte) []byte {
			var out [][]byte
			for _, f := range frames {
				out = append(out, append(header(f[12:14]), f[14:]...))
			}
			return pcap(linkType, all, out...)
		}
	}
	pcapng := func(frames [][]byte) []byte {
		var file bytes.Buffer
		w := must(pcapgo.NewNgWriter(&file, layers.LinkTypeIEEE802_11)) // an interface of another kind comes first
		index := must(w.AddInterface(pcapgo.NgInterface{LinkType: layers.LinkTypeEthernet}))
		must(0, w.WritePacket(gopacket.CaptureInfo{Length: 3, CaptureLength: 3}, []byte("air")))
		for _, f := range frames {
			must(0, w.WritePacket(gopacket.CaptureInfo{Length: len(f), CaptureLength: len(f), InterfaceIndex: index}, f))
		}
		must(0, w.Flush())
		return file.Bytes()
	}
	containers := map[string]func([][]byte) []byte{
		"pcap":   func(frames [][]byte) []byte { return pcap(layers.LinkTypeEthernet, all, frames...) },
		"pcapng": pcapng,
		"gzip": func(frames [][]byte) []byte {
			var file bytes.Buffer
			z := gzip.NewWriter(&file)
			must(z.Write(pcapng(frames)))
			must(0, z.Close())
			return file.Bytes()
		},
		"any":  relink(layers.LinkTypeLinuxSLL, func(kind []byte) []byte { return append(make([]byte, 14), kind...) }),
		"any2": relink(layers.LinkTypeLinuxSLL2, func(kind []byte) []byte { return slices.Concat(kind, make([]byte, 18)) }),
		"with FCS, among other traffic": func(frames [][]byte) []byte {
			var out [][]byte
			for _, f := range frames {
				out = append(out, slices.Concat(f, []byte{1, 2, 3, 4}), bytes.Repeat([]byte{8, 6}, 30))
			}
			return pcap(layers.LinkTypeEthernet, all, out...)
		},
	}
	for name, want := range reference(t) {
		for kind, wrap := range containers {
			t.Run(name+"/"+kind, func(t *testing.T) { expect(t, wrap(framesOf(name)), want) })
		}
	}
	bare := relink(layers.LinkTypeRaw, func([]byte) []byte { return nil })
	for _, name := range []string{"cm-rping-ipv4.pcap", "cm-rping-ipv6.pcap"} {
		expect(t, bare(framesOf(name)), reference(t)[name])
	}
}

func TestCutOffICRCIsNeverBad(t *testing.T) {
	for _, name := range []string{"rc-write-imm.pcap", "vlan-rping.pcap", "cm-rping-ipv6.pcap"} {
		frames := framesOf(name)
		for snap := 1; snap < 1200; snap++ {
			whole := 0
			for _, f := range frames {
				if len(f) <= snap {
					whole++
				}
			}
			_, sum, err := listing(pcap(layers.LinkTypeEthernet, snap, frames...))
			if err != nil || sum.BadICRC+sum.Other != 0 || sum.Packets-sum.Unchecked != whole || sum.Packets+sum.Cut != len(frames) {
				t.Fatalf("%s at snap length %d, with %d whole frames: %v, %v", name, snap, whole, sum, err)
			}
		}
	}
}

func TestJSON(t *testing.T) {
	frame := framesOf("rc-write-multi.pcap")[0]
	damaged := slices.Clone(frame)
	damaged[200] ^= 1
	for _, c := range []struct {
		file []byte
		want map[string]any
	}{
		{pcap(layers.LinkTypeEthernet, all, frame), map[string]any{"icrc_ok": true, "opcode": 6.0, "dma_len": 3002.0, "payload_len": 1024.0}},
		{pcap(layers.LinkTypeEthernet, all, damaged), map[string]any{"icrc_ok": false, "opcode": 6.0}},
		{pcap(layers.LinkTypeEthernet, 96, frame), map[string]any{"icrc_ok": nil, "opcode": 6.0, "payload_len": 1024.0}},
		{pcap(layers.LinkTypeEthernet, 60, frame), map[string]any{"icrc_ok": nil, "opcode": 6.0, "payload_len": nil}},
		{pcap(layers.LinkTypeEthernet, 45, frame), map[string]any{"icrc_ok": nil, "opcode": nil, "src": "192.0.2.1"}},
		{pcap(layers.LinkTypeEthernet, all, framesOf("cm-rej-no-listener.pcap")[1]), map[string]any{"cm": "REJ", "reason": 8.0}},
	} {
		var got map[string]any
		must(Read(bytes.NewReader(c.file), func(p *Packet) error { return json.Unmarshal(must(json.Marshal(p)), &got) }))
		for key, want := range c.want {
			if value, ok := got[key]; !ok || value != want {
				t.Errorf("%s is %v, want %v, in %v", key, value, want, got)
			}
		}
	}
}

// train builds an uncut datagram of n packets of the opcode, each with size
// bytes of payload but the last, which has 5.
func train(src, dst string, opcode wire.Opcode, size, n int) (frame []byte, want []string) {
	flow := wire.Flow{Src: netip.MustParseAddr(src), Dst: netip.MustParseAddr(dst), SrcPort: 50000, HopLimit: 64}
	const firstID = 0xfffe
	var payload []byte
	for i := range n {
		p := wire.Packet{Opcode: opcode, DestQP: 77, PSN: wire.PSN(i), Length: uint32(size), Payload: bytes.Repeat([]byte{byte(i)}, size)}
		if i == n-1 {
			p.Opcode, p.Payload = wire.OpSendLast, p.Payload[:5]
		}
		envelope := flow.Append(nil)
		wire.IPUDP(envelope).SetLength(p.Size(), uint16(firstID+i))
		packet := append(p.Append(envelope), 0, 0, 0, 0)
		binary.LittleEndian.PutUint32(packet[len(packet)-4:], wire.ICRC(packet))
		payload = append(payload, packet[len(envelope):]...)
		want = append(want, fmt.Sprintf("%v qp=0x4d psn=%#x len=%d ok", p.Opcode, i, len(p.Payload)))
	}
	envelope := wire.IPUDP(flow.Append(nil))
	envelope.SetLength(len(payload), firstID)
	envelope.StartChecksum()
	return slices.Concat(wire.AppendEthernet(nil, [6]byte{}, [6]byte{}, 0, flow.Src.Is6()), envelope, payload), want
}

func TestUncutTrains(t *testing.T) {
	for _, ends := range [][2]string{{"192.0.2.1", "192.0.2.2"}, {"2001:db8::1", "2001:db8::2"}} {
		for _, mtu := range pathMTUs {
			for _, n := range []int{2, 5, 15} {
				frame, want := train(ends[0], ends[1], wire.OpSendMiddle, mtu, n)
				expect(t, pcap(layers.LinkTypeEthernet, all, frame), want)
			}
		}
		frame, want := train(ends[0], ends[1], wire.OpWriteOnly, 64, 64)
		expect(t, pcap(layers.LinkTypeEthernet, all, frame), want)
	}

	frame, want := train("192.0.2.1", "192.0.2.2", wire.OpSendMiddle, 1024, 5)
	expect(t, pcap(layers.LinkTypeEthernet, 1514, frame), []string{want[0], strings.Replace(want[1], "ok", "?", 1)})
	if _, sum, _ := listing(pcap(layers.LinkTypeEthernet, 128, frame)); sum != (Summary{Packets: 1, Unchecked: 1}) {
		t.Errorf("a train cut at 128 bytes: %v", sum)
	}
	frame[500] ^= 1
	want[0] = strings.Replace(want[0], "ok", "BAD", 1)
	expect(t, pcap(layers.LinkTypeEthernet, all, frame), want)
}

func TestBadFiles(t *testing.T) {
	frames := framesOf("rc-write-multi.pcap")
	good := pcap(layers.LinkTypeEthernet, all, frames...)
	for _, c := range []struct {
		file    []byte
		packets int
		message string
	}{
		{nil, 0, "empty"},
		{[]byte("12:00:00.000 IP 192.0.2.1.49152 > 192.0.2.2.4791: UDP, length 32\n"), 0, "not a pcap"},
		{good[:10], 0, "not a pcap"},
		{good[:len(good)-1], 3, "middle of frame 4"},
		{good[:len(good)-len(frames[3])], 3, "middle of frame 4"},
		{slices.Concat(good, bytes.Repeat([]byte{0x7f}, 32)), 4, "damaged at frame 5"},
		{pcap(layers.LinkTypeIEEE802_11, all, frames...), 0, "link type 105"},
	} {
		if got, _, err := listing(c.file); len(got) != c.packets || err == nil || !strings.Contains(err.Error(), c.message) {
			t.Errorf("got %d packets and %v, want %d and %q", len(got), err, c.packets, c.message)
		}
	}
	expect(t, pcap(layers.LinkTypeEthernet, all), nil)
}

func FuzzDissect(f *testing.F) {
	for _, name := range []string{"cm-rej-no-listener.pcap", "rc-cmp-swap.pcap", "cm-sidr-udaddy-ipv6.pcap", "vlan-rping.pcap"} {
		f.Add(framesOf(name)[1])
	}
	frame, _ := train("192.0.2.1", "192.0.2.2", wire.OpWriteOnly, 8, 4)
	f.Add(frame)
	f.Fuzz(func(t *testing.T, frame []byte) {
		table := Table{Out: io.Discard}
		for _, p := range dissect(frame) {
			must(json.Marshal(p))
			must(0, table.Print(p))
			if len(p.Payload) > p.PayloadLen {
				t.Errorf("%d bytes captured of a payload of %d", len(p.Payload), p.PayloadLen)
			}
		}
	})
}

func FuzzRead(f *testing.F) {
	f.Add(must(os.ReadFile(captures + "/rc-cmp-swap.pcap")))
	f.Add(pcap(layers.LinkTypeLinuxSLL2, all, make([]byte, 64)))
	f.Fuzz(func(t *testing.T, file []byte) {
		if lines, sum, _ := listing(file); len(lines) != sum.Packets {
			t.Errorf("%d packets listed, but %v", len(lines), sum)
		}
	})
}

package wire

import (
	"bytes"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"net/netip"
	"testing"
)

func randomBytes(r *rand.Rand, n int) []byte {
	b := make([]byte, n)
	for i := range b {
		b[i] = byte(r.Uint32())
	}
	return b
}

// plainICRC follows the specification word for word, sharing nothing with the code under test.
func plainICRC(ip []byte) uint32 {
	b := bytes.Clone(ip[:len(ip)-4])
	header, ones := 40, []int{1, 2, 3, 7}
	if b[0]>>4 == 4 {
		header, ones = int(b[0]&15)*4, []int{1, 8, 10, 11}
	} else {
		b[0] |= 15
	}
	for _, i := range append(ones, header+6, header+7, header+12) {
		b[i] = 0xff
	}
	return crc32.ChecksumIEEE(append(bytes.Repeat([]byte{0xff}, 8), b...))
}

var testFlows = []Flow{
	{Src: netip.MustParseAddr("192.0.2.1"), Dst: netip.MustParseAddr("192.0.2.2"), SrcPort: 0xc123, TrafficClass: 0x6a, HopLimit: 64},
	{Src: netip.MustParseAddr("2001:db8::1"), Dst: netip.MustParseAddr("2001:db8::2"), SrcPort: 0xc123, TrafficClass: 0x6a, HopLimit: 64, FlowLabel: 0xabcde},
}

func withEachCRC(t *testing.T, test func(*testing.T)) {
	t.Run("best", test)
	defer func(wide, narrow bool) { haveFold, haveFold256 = wide, narrow }(haveFold, haveFold256)
	haveFold = false
	t.Run("without AVX-512", test)
	haveFold256 = false
	t.Run("library", test)
}

func TestEncodeAtEveryLength(t *testing.T) {
	withEachCRC(t, func(t *testing.T) {
		r := rand.New(rand.NewPCG(1, 1))
		for _, flow := range testFlows {
			for n := range MaxPathMTU + 1 {
				p := Packet{Opcode: OpWriteOnlyImm, DestQP: 77, PSN: PSN(n), BECN: n%2 == 0, Payload: randomBytes(r, n)}
				e := IPUDP(flow.Append(nil))
				e.SetLength(p.Size(), uint16(n))
				const guard = 64
				buf := bytes.Repeat([]byte{0xee}, p.Size()+guard)
				e.Seed(p.Size()).Encode(buf[:p.Size()], &p)
				packet := buf[:p.Size()]
				ip := append(bytes.Clone(e), packet...)
				if want := p.Append(nil); !bytes.Equal(packet[:len(want)], want) || bytes.Count(buf[p.Size():], []byte{0xee}) != guard {
					t.Fatalf("payload of %d bytes is encoded wrongly", n)
				}
				if got, want := le.Uint32(ip[len(ip)-4:]), plainICRC(ip); got != want || ICRC(ip) != want {
					t.Fatalf("payload of %d bytes: encoded %#x, summed %#x, want %#x", n, got, ICRC(ip), want)
				}
			}
		}
	})
}

func TestIDIsSwappedAndSolved(t *testing.T) {
	r := rand.New(rand.NewPCG(2, 2))
	missed := 0
	const rounds = 2000
	for range rounds {
		id := uint16(r.Uint32())
		p := Packet{Opcode: OpSendOnly, Payload: randomBytes(r, r.IntN(MaxPathMTU+1))}
		e := IPUDP(testFlows[0].Append(nil))
		zero := e.Seed(p.Size())
		e.SetLength(p.Size(), id)
		if zero.WithID(0, id) != e.Seed(p.Size()) {
			t.Fatalf("WithID(0, %#x) differs from the seed of those headers", id)
		}
		b := make([]byte, p.Size())
		e.Seed(len(b)).Encode(b, &p)
		if got, ok := zero.SolveID(b); !ok || got != id {
			t.Fatalf("SolveID = %#x, %v; want %#x", got, ok, id)
		}
		b[5+r.IntN(len(b)-5)] ^= 1 << r.IntN(8)
		if _, ok := zero.SolveID(b); ok {
			missed++
		}
	}
	if missed > 2 {
		t.Errorf("%d of %d corrupted packets passed a 16-bit check", missed, rounds)
	}
}

func BenchmarkICRC(b *testing.B) {
	for _, n := range []int{64, 1024, 4096} {
		p := Packet{Opcode: OpWriteMiddle, Payload: make([]byte, n)}
		buf := make([]byte, p.Size())
		seed := IPUDP(testFlows[0].Append(nil)).Seed(len(buf))
		b.Run(fmt.Sprint("encode/", n), func(b *testing.B) {
			for b.Loop() {
				seed.Encode(buf, &p)
			}
		})
		b.Run(fmt.Sprint("check/", n), func(b *testing.B) {
			for b.Loop() {
				seed.Check(buf)
			}
		})
		b.Run(fmt.Sprint("stdlib/", n), func(b *testing.B) {
			for b.Loop() {
				crc32.ChecksumIEEE(buf)
			}
		})
	}
}

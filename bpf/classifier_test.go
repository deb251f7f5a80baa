package bpf

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"slices"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"
)

// XDP verdicts.
const drop, pass, redirect = 1, 2, 4

const liveQP = 0x12345

var (
	our4  = netip.MustParseAddr("192.0.2.2")
	our6  = netip.MustParseAddr("2001:db8::2")
	group = netip.MustParseAddr("239.1.2.3")
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// serving returns an unattached classifier with addresses, a QP, and a socket on queue 0.
func serving(t testing.TB) *Classifier {
	t.Helper()
	c, err := Load(true)
	check(t, err)
	t.Cleanup(func() { check(t, c.Close()) })
	fd, err := unix.Socket(unix.AF_XDP, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
	check(t, err)
	t.Cleanup(func() { check(t, unix.Close(fd)) })
	check(t, unix.SetsockoptInt(fd, unix.SOL_XDP, unix.XDP_RX_RING, 1))
	check(t, c.SetSocket(0, fd))
	check(t, c.SetAddresses([]netip.Addr{our4, our6, group}))
	check(t, c.SetQP(liveQP, true))
	return c
}

// frame builds a RoCE frame whose UDP payload is size bytes long.
func frame(dst netip.Addr, opcode byte, qpn uint32, size int) []byte {
	be := binary.BigEndian
	bth := be.AppendUint32([]byte{opcode, 0, 0xff, 0xff}, qpn)
	udp := be.AppendUint16([]byte{0xc0, 0, 0x12, 0xb7}, uint16(8+size))
	udp = slices.Concat(udp, []byte{0, 0}, bth, make([]byte, size))[:8+size]
	if dst.Is4() {
		length := be.AppendUint16(nil, uint16(20+len(udp)))
		return slices.Concat(make([]byte, 12), []byte{8, 0, 0x45, 0}, length,
			[]byte{0, 0, 0x40, 0, 64, 17, 0, 0, 192, 0, 2, 1}, dst.AsSlice(), udp)
	}
	length := be.AppendUint16(nil, uint16(len(udp)))
	return slices.Concat(make([]byte, 12), []byte{0x86, 0xdd, 0x60, 0, 0, 0}, length,
		[]byte{17, 64}, make([]byte, 16), dst.AsSlice(), udp)
}

func send(dst netip.Addr) []byte { return frame(dst, 0x04, liveQP, 16) }
func tagged(f []byte) []byte     { return slices.Insert(f, 12, 0x81, 0, 0, 100) }

func patched(f []byte, at int, b ...byte) []byte {
	copy(f[at:], b)
	return f
}

// expect runs one frame, and checks that it is untouched, has the counter's verdict, and is
// counted there and in the verdict's total only.
func expect(t *testing.T, c *Classifier, f []byte, verdict uint32, counter string) {
	t.Helper()
	before, err := c.Counters()
	check(t, err)
	run := ebpf.RunOptions{Data: f, DataOut: make([]byte, len(f))}
	got, err := c.objects.RocedClassify.Run(&run)
	check(t, err)
	after, err := c.Counters()
	check(t, err)

	moved := map[string]uint64{}
	for i := range after {
		if n := after[i].Value - before[i].Value; n != 0 {
			moved[after[i].Name] = n
		}
	}
	total := map[uint32]string{drop: "xdp_dropped", pass: "xdp_passed", redirect: "xdp_redirected"}[verdict]
	want := map[string]uint64{total: 1}
	want[counter] = 1
	if diff := cmp.Diff(want, moved); got != verdict || diff != "" {
		t.Errorf("frame %x: verdict %d, want %d; counters (-want +got):\n%s", f[:min(len(f), 80)], got, verdict, diff)
	}
	if !bytes.Equal(run.DataOut, f) {
		t.Error("the frame was changed")
	}
}

func TestVerdicts(t *testing.T) {
	c := serving(t)
	for _, tc := range []struct {
		name    string
		frame   []byte
		verdict uint32
		counter string
	}{
		{"IPv4", send(our4), redirect, "xdp_send"},
		{"IPv6", send(our6), redirect, "xdp_send"},
		{"IPv4 in a VLAN", tagged(send(our4)), redirect, "xdp_send"},
		{"IPv6 in a VLAN", tagged(send(our6)), redirect, "xdp_send"},
		{"joined group", send(group), redirect, "xdp_send"},
		{"Ethernet padding", append(send(our4), 0, 0), redirect, "xdp_send"},
		{"FECN and BECN", frame(our4, 0x04, 0xc0000000|liveQP, 16), redirect, "xdp_send"},
		{"train", frame(our4, 0x07, liveQP, 60*1040), redirect, "xdp_write"},

		{"neighbouring QP", frame(our4, 0x04, liveQP+1, 16), drop, "xdp_drop_unknown_qp"},
		{"QP 1, not added", frame(our6, 0x64, 1, 280), drop, "xdp_drop_unknown_qp"},
		{"IPv4 cut short", send(our4)[:57], drop, "xdp_drop_truncated"},
		{"IPv6 cut short", tagged(send(our6))[:81], drop, "xdp_drop_truncated"},
		{"train cut short", frame(our4, 0x07, liveQP, 60*1040)[:9000], drop, "xdp_drop_truncated"},
		{"UDP longer than IP", append(patched(send(our4), 38, 0, 25), 0), drop, "xdp_drop_truncated"},
		{"IP shorter than its header", patched(send(our4), 16, 0, 10), drop, "xdp_drop_truncated"},
		{"UDP length 0", patched(send(our4), 38, 0, 0), drop, "xdp_drop_truncated"},

		{"another IPv4 address", send(our4.Next()), pass, "xdp_passed"},
		{"another IPv6 address", send(our6.Next()), pass, "xdp_passed"},
		{"our IPv4 address, mapped", send(netip.AddrFrom16(our4.As16())), pass, "xdp_passed"},
		{"broken RoCE for another", frame(our4.Next(), 0xff, 7, 3), pass, "xdp_passed"},
		{"ARP", patched(send(our4), 12, 8, 6), pass, "xdp_passed"},
		{"TCP", patched(send(our4), 23, 6), pass, "xdp_passed"},
		{"IPv6 extension header", patched(send(our6), 20, 60), pass, "xdp_passed"},
		{"another port", patched(send(our4), 36, 0x12, 0xb6), pass, "xdp_passed"},
		{"from port 4791", patched(send(our6), 54, 0x12, 0xb7, 0, 53), pass, "xdp_passed"},
		{"IP options", patched(send(our4), 14, 0x46), pass, "xdp_passed"},
		{"wrong IP version", patched(send(our4), 14, 0x65), pass, "xdp_passed"},
		{"first fragment", patched(send(our4), 20, 0x20, 0), pass, "xdp_passed"},
		{"later fragment", patched(send(our4), 20, 0, 1), pass, "xdp_passed"},
		{"two tags", tagged(tagged(send(our4))), pass, "xdp_passed"},
		{"no room for UDP", send(our4)[:41], pass, "xdp_passed"},
		{"Ethernet header only", send(our4)[:14], pass, "xdp_passed"},
	} {
		t.Run(tc.name, func(t *testing.T) { expect(t, c, tc.frame, tc.verdict, tc.counter) })
	}
}

// The classes and lengths here are the specification's, and do not come from package wire.
func TestEveryOpcodeAtEveryShortLength(t *testing.T) {
	type row struct {
		counter    string
		extensions int
	}
	rows := map[int]row{
		0x0c: {"xdp_read", 16},
		0x0d: {"xdp_response", 4}, 0x0e: {"xdp_response", 0}, 0x0f: {"xdp_response", 4},
		0x10: {"xdp_response", 4}, 0x11: {"xdp_response", 4}, 0x12: {"xdp_response", 12},
		0x13: {"xdp_atomic", 28}, 0x14: {"xdp_atomic", 28}, 0x1d: {"xdp_atomic", 16},
		0x16: {"xdp_send", 4}, 0x17: {"xdp_send", 4}, 0x64: {"xdp_send", 8}, 0x65: {"xdp_send", 12},
		0x1c: {"xdp_flush", 20}, 0x81: {"xdp_cnp", 0},
	}
	for _, service := range []int{0x00, 0x20} { // RC, UC
		for op, n := range []int{0, 0, 0, 4, 0, 4} {
			rows[service+op] = row{"xdp_send", n}
		}
		for op, n := range []int{16, 0, 0, 4, 16, 20} {
			rows[service+6+op] = row{"xdp_write", n}
		}
	}
	// XRC is RC up to SEND with invalidate, with an XRCETH in each request.
	for op := range 0x18 {
		if r, known := rows[op]; known {
			if r.counter != "xdp_response" {
				r.extensions += 4
			}
			rows[0xa0+op] = r
		}
	}

	c := serving(t)
	for op := range 256 {
		r, known := rows[op]
		for size := range 48 {
			f := frame(our4, byte(op), liveQP, size)
			switch {
			case !known && size >= 8:
				expect(t, c, f, drop, "xdp_drop_unknown_opcode")
			case size < 12+r.extensions+4:
				expect(t, c, f, drop, "xdp_drop_truncated")
			default:
				expect(t, c, f, redirect, r.counter)
			}
		}
	}
}

func TestChanges(t *testing.T) {
	c := serving(t)
	check(t, c.SetQP(liveQP+1, true))
	check(t, c.SetQP(0xffffff, true))
	check(t, c.SetQP(liveQP, false))
	expect(t, c, send(our4), drop, "xdp_drop_unknown_qp")
	expect(t, c, frame(our4, 0x04, liveQP+1, 16), redirect, "xdp_send")
	expect(t, c, frame(group, 0x64, 0xffffff, 24), redirect, "xdp_send")

	check(t, c.SetQP(liveQP, true))
	check(t, c.SetAddresses([]netip.Addr{our6, our4.Next(), our4.Next()}))
	expect(t, c, send(our4), pass, "xdp_passed")
	expect(t, c, send(our4.Next()), redirect, "xdp_send")
	expect(t, c, send(our6), redirect, "xdp_send")

	check(t, c.objects.RocedSockets.Delete(uint32(0)))
	expect(t, c, send(our6), drop, "xdp_drop_no_socket")

	if c.SetQP(1<<24, true) == nil {
		t.Error("a 25-bit QP number was accepted")
	}
	if c.SetSocket(1024, 0) == nil {
		t.Error("queue 1024 was accepted")
	}
}

func BenchmarkClassify(b *testing.B) {
	c := serving(b)
	for name, f := range map[string][]byte{"tcp": patched(send(our4), 23, 6), "roce": send(our4)} {
		b.Run(name, func(b *testing.B) {
			_, each, err := c.objects.RocedClassify.Benchmark(f, b.N, b.ResetTimer)
			check(b, err)
			b.ReportMetric(float64(each.Nanoseconds()), "ns/op")
		})
	}
}

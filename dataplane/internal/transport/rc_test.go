package transport

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

func pair(t testing.TB, s setup) (n *network, a, b *end) {
	n = newNetwork(s, 1)
	t.Cleanup(n.close)
	return n, n.a, n.b
}

func one(b []byte) [][]byte { return [][]byte{b} }

func wantStatuses(t *testing.T, what string, cq *abi.Ring, want ...rdma.WCStatus) []rdma.WC {
	t.Helper()
	wcs := poll(cq)
	var got []rdma.WCStatus
	for _, wc := range wcs {
		got = append(got, wc.Status)
	}
	if !slices.Equal(got, want) {
		t.Fatalf("%s completed with %v, want %v", what, got, want)
	}
	return wcs
}

// record keeps the packets that one end sends, without their payloads.
func (n *network) record(of *end) *[]wire.Packet {
	var packets []wire.Packet
	n.filter = func(from *end, p *wire.Packet) bool {
		if from == of {
			packets = append(packets, *p)
		}
		return true
	}
	return &packets
}

func TestEverySizeAtEveryMTU(t *testing.T) {
	s := plain
	for s.MTU = rdma.MTU256; s.MTU <= rdma.MTU4096; s.MTU++ {
		for _, s.Unmapped = range []bool{false, true} {
			n, a, b := pair(t, s)
			mtu := s.MTU.Bytes()
			for _, size := range []int{0, 1, 2, 3, 5, mtu - 1, mtu, mtu + 1, 2 * mtu, 70<<10 + 1} {
				data, sent, written, read := a.filled(size), b.alloc(size), b.alloc(size), a.alloc(size)
				b.postRecv(1, sent)
				a.post(request{opcode: rdma.WRSend, pieces: one(data)})
				a.post(request{opcode: rdma.WRWrite, pieces: one(data), args: a.to(written)})
				a.post(request{opcode: rdma.WRRead, pieces: one(read), args: a.to(written), flags: rdma.SendSignaled})
				n.run(time.Millisecond)
				wantStatuses(t, "READ", &a.sendCQ, rdma.WCSuccess)
				wantStatuses(t, "receive", &b.recvCQ, rdma.WCSuccess)
				for _, got := range [][]byte{sent, written, read} {
					if !bytes.Equal(got, data) || got[:size+1][size] != 0 {
						t.Fatalf("%d bytes at MTU %d (unmapped: %v) did not arrive as they were", size, mtu, s.Unmapped)
					}
				}
			}
		}
	}
}

func TestSendSkipsTheKeyCheck(t *testing.T) {
	n, a, b := pair(t, plain)
	b.postRecv(1, b.alloc(3000))
	a.post(request{opcode: rdma.WRSendImm, pieces: one(a.filled(3000))})
	n.run(time.Millisecond)
	wantStatuses(t, "receive", &b.recvCQ, rdma.WCSuccess)
	if checks := b.counters[KeyChecks]; checks != 0 {
		t.Errorf("a SEND entered the key check %d times", checks)
	}
	a.post(request{opcode: rdma.WRWrite, pieces: one(a.filled(3000)), args: a.to(b.alloc(3000))})
	n.run(time.Millisecond)
	if checks := b.counters[KeyChecks]; checks != 3 {
		t.Errorf("the 3 packets of a WRITE entered the key check %d times", checks)
	}
}

func TestAcksAreCoalesced(t *testing.T) {
	n, a, b := pair(t, plain)
	acks := n.record(b)
	for range 10 {
		a.post(request{opcode: rdma.WRWrite, pieces: one(a.filled(8)), args: a.to(b.alloc(8))})
	}
	n.run(time.Millisecond)
	if len(*acks) != 1 || (*acks)[0].PSN != plain.PSN+9 || (*acks)[0].MSN&wire.Mask24 != 7 {
		t.Errorf("10 WRITEs in one batch were answered with %+v, want one ACK of the last, with the MSN wrapped to 7", *acks)
	}
}

func TestRemoteFaults(t *testing.T) {
	write := func(a, b *end, key uint32, target []byte) request {
		r := request{opcode: rdma.WRWrite, pieces: one(a.filled(len(target))), args: a.to(target)}
		r.args.RDMA().RKey = key
		return r
	}
	for name, c := range map[string]struct {
		request  func(a, b *end) request
		nak      wire.Syndrome
		status   rdma.WCStatus
		receive  rdma.WCStatus
		event    rdma.EventType
		contains string
	}{
		"wrong key": {
			func(a, b *end) request { return write(a, b, b.region.Key()^1, b.alloc(8)) },
			wire.NAKRemoteAccess, rdma.WCRemoteAccess, rdma.WCFlushed, rdma.EventQPAccessError, "no such key",
		},
		"other PD": {
			func(a, b *end) request { return write(a, b, b.register(b.mem, testPD+1, allAccess).Key(), b.alloc(8)) },
			wire.NAKRemoteAccess, rdma.WCRemoteAccess, rdma.WCFlushed, rdma.EventQPAccessError, "protection domain",
		},
		"no right": {
			func(a, b *end) request {
				return write(a, b, b.register(b.mem, testPD, rdma.AccessRemoteRead).Key(), b.alloc(8))
			},
			wire.NAKRemoteAccess, rdma.WCRemoteAccess, rdma.WCFlushed, rdma.EventQPAccessError, "does not allow",
		},
		"last packet is out of range": {
			func(a, b *end) request {
				target := b.alloc(3000)
				return write(a, b, b.register(target[:2999], testPD, allAccess).Key(), target)
			},
			wire.NAKRemoteAccess, rdma.WCRemoteAccess, rdma.WCFlushed, rdma.EventQPAccessError, "outside",
		},
		"page turned read-only": {
			func(a, b *end) request {
				page := b.mem[arenaBytes-unix.Getpagesize():]
				check(unix.Mprotect(page, unix.PROT_READ))
				if !b.space.OnDemand() { // the kernel cannot be asked, but it does refuse what is not there
					_, _, _ = unix.Syscall(unix.SYS_MUNMAP, uintptr(addrOf(page)), uintptr(len(page)), 0)
				}
				return write(a, b, b.region.Key(), page[:8])
			},
			wire.NAKRemoteAccess, rdma.WCRemoteAccess, rdma.WCFlushed, rdma.EventQPAccessError, "read-only",
		},
		"QP has no right": {
			func(a, b *end) request {
				check(b.Modify(&b.turn, rdma.QPAttr{}, rdma.AttrAccess))
				return write(a, b, b.region.Key(), b.alloc(8))
			},
			wire.NAKInvalidRequest, rdma.WCRemoteInvalid, rdma.WCFlushed, rdma.EventQPRequestError, "REMOTE_WRITE",
		},
		"misaligned atomic": {
			func(a, b *end) request {
				r := request{opcode: rdma.WRFetchAdd, pieces: one(a.alloc(8))}
				*r.args.Atomic() = abi.AtomicArgs{Addr: addrOf(b.alloc(16)) + 4, RKey: b.region.Key(), CompareAdd: 1}
				return r
			},
			wire.NAKInvalidRequest, rdma.WCRemoteInvalid, rdma.WCFlushed, rdma.EventQPRequestError, "aligned",
		},
		"MTU mismatch": {
			func(a, b *end) request {
				b.mtu = 256
				return write(a, b, b.region.Key(), b.alloc(3000))
			},
			wire.NAKInvalidRequest, rdma.WCRemoteInvalid, rdma.WCFlushed, rdma.EventQPRequestError, "has 256 and its peer sent 1024",
		},
		"receive too short": {
			func(a, _ *end) request { return request{opcode: rdma.WRSend, pieces: one(a.filled(65))} },
			wire.NAKInvalidRequest, rdma.WCRemoteInvalid, rdma.WCLocalLength, 0, "64 bytes",
		},
		"receive deregistered": {
			func(a, b *end) request {
				check(b.region.Revoke())
				return request{opcode: rdma.WRSend, pieces: one(a.filled(8))}
			},
			wire.NAKRemoteOperation, rdma.WCRemoteOp, rdma.WCLocalProtection, 0, "L_Key",
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := plain
			s.Unmapped = true
			n, a, b := pair(t, s)
			b.postRecv(1, b.alloc(64))
			// What comes before the fault completes; what comes after is flushed.
			a.post(request{opcode: rdma.WRRead, flags: rdma.SendSignaled})
			n.run(time.Millisecond)
			answers := n.record(b)
			a.post(c.request(a, b))
			a.post(request{opcode: rdma.WRWrite})
			n.run(time.Millisecond)
			wantStatuses(t, "the requests", &a.sendCQ, rdma.WCSuccess, c.status, rdma.WCFlushed)
			wantStatuses(t, "the receive", &b.recvCQ, c.receive)
			if len(*answers) != 1 || (*answers)[0].Syndrome != c.nak || (*answers)[0].PSN != plain.PSN+1 {
				t.Errorf("answered with %+v, want one %v", *answers, c.nak)
			}
			if a.attr.State != rdma.QPError || b.attr.State != rdma.QPError || !strings.Contains(b.lastError, c.contains) {
				t.Errorf("states %v and %v, cause %q; want ERR and %q", a.attr.State, b.attr.State, b.lastError, c.contains)
			}
			if want := slices.DeleteFunc([]rdma.EventType{c.event}, func(e rdma.EventType) bool { return e == 0 }); !slices.Equal(b.events, want) {
				t.Errorf("events %v, want %v", b.events, want)
			}
			if used := b.mem[:b.used]; bytes.Count(used, []byte{0}) != len(used) {
				t.Error("a refused request changed memory")
			}
		})
	}
}

func TestLocalFaultsSendNothing(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*end, *request)
		status rdma.WCStatus
	}{
		"unknown opcode": {func(_ *end, r *request) { r.opcode = 12 }, rdma.WCLocalQPOp},
		"huge opcode":    {func(_ *end, r *request) { r.opcode = 1 << 31 }, rdma.WCLocalQPOp},
		"wrong key":      {func(_ *end, r *request) { r.key = 5 }, rdma.WCLocalProtection},
		"long inline":    {func(_ *end, r *request) { r.flags = rdma.SendInline }, rdma.WCLocalLength},
		"short atomic":   {func(a *end, r *request) { r.opcode, r.pieces = rdma.WRFetchAdd, one(a.alloc(7)) }, rdma.WCLocalLength},
		"long atomic":    {func(a *end, r *request) { r.opcode, r.pieces = rdma.WRCompareSwap, one(a.alloc(9)) }, rdma.WCLocalLength},
	} {
		t.Run(name, func(t *testing.T) {
			n, a, b := pair(t, plain)
			r := request{opcode: rdma.WRWrite, pieces: one(a.filled(100)), args: a.to(b.alloc(100))}
			c.change(a, &r)
			a.post(request{opcode: rdma.WRWrite, flags: rdma.SendSignaled})
			a.post(r)
			n.run(time.Millisecond)
			wantStatuses(t, "the requests", &a.sendCQ, rdma.WCSuccess, c.status)
			if a.stats.SentPackets != 1 || a.attr.State != rdma.QPError || b.attr.State != rdma.QPRTS {
				t.Errorf("%d packets sent, states %v and %v", a.stats.SentPackets, a.attr.State, b.attr.State)
			}
		})
	}
}

func TestRNRWaitsForItsTimerAndGivesUp(t *testing.T) {
	s := plain
	s.tweak = func(a *rdma.QPAttr) { a.RNRRetry, a.MinRNRTimer = 2, 22 }
	n, a, _ := pair(t, s)
	var sentAt []Time
	n.filter = func(from *end, _ *wire.Packet) bool {
		if from == a {
			sentAt = append(sentAt, n.now)
		}
		return true
	}
	a.post(request{opcode: rdma.WRSend})
	n.run(time.Second)
	wantStatuses(t, "the SEND", &a.sendCQ, rdma.WCRNRRetryExceeded)
	if len(sentAt) != 3 {
		t.Fatalf("sent %d times, want 3", len(sentAt))
	}
	for i := range 2 {
		if gap := sentAt[i+1] - sentAt[i]; gap < 20480*time.Microsecond || gap > 21*time.Millisecond {
			t.Errorf("sent again after %v, want 20.48 ms", gap)
		}
	}
}

func TestBlackHoleFailsNoSoonerThanTheTimeout(t *testing.T) {
	n, a, b := pair(t, plain)
	a.post(request{opcode: rdma.WRWrite}) // measures the round trip, so that probes start early
	n.run(time.Millisecond)
	n.lossy = true
	a.post(request{opcode: rdma.WRWrite, pieces: one(a.filled(5000)), args: a.to(b.alloc(5000))})
	a.post(request{opcode: rdma.WRWrite})
	a.postRecv(1)
	limit := 8 * timeoutUnit << 14
	n.run(limit - time.Millisecond)
	wantStatuses(t, "before the last timeout, the requests", &a.sendCQ)
	n.run(2 * time.Millisecond)
	wantStatuses(t, "the requests", &a.sendCQ, rdma.WCRetryExceeded, rdma.WCFlushed)
	wantStatuses(t, "the receive", &a.recvCQ, rdma.WCFlushed)
	if a.stats.SentPackets > 8*2*(probesInTimeout+1) || a.counters[Probes] == 0 {
		t.Errorf("%d packets and %d probes went into the black hole", a.stats.SentPackets, a.counters[Probes])
	}
	a.postRecv(2)
	a.post(request{opcode: rdma.WRSend})
	if !a.rq.Flushing() || a.Deadline() != Never {
		t.Error("a failed QP must ask for a doorbell, and set no timer")
	}
	n.run(time.Millisecond)
	wantStatuses(t, "a later request", &a.sendCQ, rdma.WCFlushed)
	wantStatuses(t, "a later receive", &a.recvCQ, rdma.WCFlushed)
}

func TestEachSingleLossIsRepairedWithoutATimeout(t *testing.T) {
	for _, opcode := range []rdma.WROpcode{rdma.WRWrite, rdma.WRRead, rdma.WRFetchAdd} {
		for lost := 1; lost <= 7; lost++ {
			t.Run(fmt.Sprint(operations[opcode].name, "/", lost), func(t *testing.T) {
				n, a, b := pair(t, plain)
				a.post(request{opcode: rdma.WRWrite})
				n.run(time.Millisecond)
				seen := 0
				n.filter = func(*end, *wire.Packet) bool { seen++; return seen != lost }
				remote := b.alloc(6000)
				r := request{opcode: opcode, pieces: one(a.filled(6000)), args: a.to(remote), flags: rdma.SendSignaled}
				if opcode == rdma.WRFetchAdd {
					r.pieces[0] = r.pieces[0][:8]
					*r.args.Atomic() = abi.AtomicArgs{Addr: addrOf(remote), RKey: b.region.Key(), CompareAdd: 1}
				}
				a.post(r)
				n.run(2 * minProbeWait)
				wantStatuses(t, "the request", &a.sendCQ, rdma.WCSuccess)
				if opcode == rdma.WRFetchAdd && remote[0] != 1 || opcode != rdma.WRFetchAdd && !bytes.Equal(remote, r.pieces[0]) {
					t.Error("wrong data")
				}
			})
		}
	}
}

func TestCNPsCutTheRateAndItRecovers(t *testing.T) {
	n, a, b := pair(t, plain)
	cnps := n.record(b)
	data, target := a.filled(64<<10), b.alloc(64<<10)
	bytesIn := func(d time.Duration, marked bool) uint64 {
		before := a.stats.SentBytes
		for end := n.now + d; n.now < end; n.run(100 * time.Microsecond) {
			for a.post(request{opcode: rdma.WRWrite, pieces: one(data), args: a.to(target)}) {
				continue
			}
			if marked {
				b.Congested(&b.turn)
			}
		}
		return a.stats.SentBytes - before
	}
	free := bytesIn(2*time.Millisecond, false)
	bytesIn(10*time.Millisecond, true)
	if slowed := bytesIn(2*time.Millisecond, true); slowed > free/100 {
		t.Errorf("%d bytes in 2 ms of CNPs, against %d without", slowed, free)
	}
	i := slices.IndexFunc(*cnps, func(p wire.Packet) bool { return p.Opcode == wire.OpCNP })
	if p := (*cnps)[i]; !p.BECN || p.PSN != 0 || p.DestQP != a.cfg.Number || !bytes.Equal(p.Payload, make([]byte, 16)) {
		t.Errorf("CNP is %+v", p)
	}
	n.filter = nil
	n.run(300 * time.Millisecond)
	if again := bytesIn(2*time.Millisecond, false); again < free/2 {
		t.Errorf("%d bytes in 2 ms after the CNPs stopped, against %d before", again, free)
	}
}

// BenchmarkResponder times a packet of a SEND, and the key check that it skips.
func BenchmarkResponder(b *testing.B) {
	for _, name := range []string{"SEND_MIDDLE", "key check"} {
		b.Run(name, func(b *testing.B) {
			s := plain
			s.MTU = rdma.MTU256
			_, _, e := pair(b, s)
			buf := e.alloc(512)
			e.postRecv(1, buf)
			p := wire.Packet{Opcode: wire.OpSendFirst, PKey: wire.DefaultPKey, PSN: s.PSN, Payload: make([]byte, 256)}
			e.Receive(&e.turn, &p, nil)
			p.Opcode = wire.OpSendMiddle
			e.resp.addr, e.resp.rkey, e.resp.length = addrOf(buf), e.region.Key(), len(buf)
			for b.Loop() {
				if name == "key check" {
					e.checkKey(&e.turn, &p, wire.Write)
					continue
				}
				p.PSN, e.resp.offset = e.resp.expected, 0
				e.Receive(&e.turn, &p, nil)
			}
			if e.resp.fault != noFault {
				b.Fatal(e.lastError)
			}
		})
	}
}

package transport

import (
	"bytes"
	"errors"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

func TestModifyNamesWhatIsWrong(t *testing.T) {
	_, a, _ := pair(t, plain)
	check(a.Modify(&a.turn, rdma.QPAttr{State: rdma.QPReset}, rdma.AttrState))
	toInit := rdma.AttrState | rdma.AttrPKeyIndex | rdma.AttrPort | rdma.AttrAccess
	for _, c := range []struct {
		attr rdma.QPAttr
		mask rdma.AttrMask
		want string
	}{
		{rdma.QPAttr{State: rdma.QPRTS}, rdma.AttrState, "from RESET to RTS"},
		{rdma.QPAttr{State: rdma.QPError}, rdma.AttrState, "from RESET to ERR"},
		{rdma.QPAttr{State: 99}, rdma.AttrState, "from RESET to 99"},
		{rdma.QPAttr{State: rdma.QPInit, Port: 1}, toInit &^ rdma.AttrAccess, "needs the attributes ACCESS_FLAGS"},
		{rdma.QPAttr{State: rdma.QPInit, Port: 1}, toInit | rdma.AttrQKey, "does not take the attributes QKEY"},
		{rdma.QPAttr{State: rdma.QPInit, Port: 2}, toInit, "PORT is 2"},
	} {
		err := a.Modify(&a.turn, c.attr, c.mask)
		if !errors.Is(err, syscall.EINVAL) || !strings.Contains(err.Error(), c.want) || a.attr.State != rdma.QPReset {
			t.Errorf("got %v in state %v, want EINVAL with %q", err, a.attr.State, c.want)
		}
	}
}

func TestSQDFinishesWhatHasStartedAndHoldsTheRest(t *testing.T) {
	n, a, b := pair(t, plain)
	write := request{opcode: rdma.WRWrite, pieces: one(a.filled(200_000)), args: a.to(b.alloc(200_000)), flags: rdma.SendSignaled}
	a.post(write)
	a.post(write)
	a.step()
	check(a.Modify(&a.turn, rdma.QPAttr{State: rdma.QPSQD, NotifyDrained: true}, rdma.AttrState|rdma.AttrNotifyDrained))
	if !a.Status().Attr.Draining || len(a.events) != 0 {
		t.Fatalf("not draining, or drained early: %v", a.events)
	}
	n.run(time.Second)
	wantStatuses(t, "in SQD, the requests", &a.sendCQ, rdma.WCSuccess)
	if !slices.Equal(a.events, []rdma.EventType{rdma.EventSQDrained}) {
		t.Errorf("events %v", a.events)
	}
	check(a.Modify(&a.turn, rdma.QPAttr{State: rdma.QPRTS}, rdma.AttrState))
	n.run(time.Second)
	wantStatuses(t, "back in RTS, the requests", &a.sendCQ, rdma.WCSuccess)
}

func TestUCDropsAMessageWithAGap(t *testing.T) {
	s := plain
	s.Type = rdma.QPTypeUC
	n, a, b := pair(t, s)
	n.filter = func(_ *end, p *wire.Packet) bool { return p.PSN != s.PSN+1 }
	second, got := a.filled(2500), b.alloc(3000)
	b.postRecv(1, got)
	a.post(request{opcode: rdma.WRSend, pieces: one(a.filled(3000)), flags: rdma.SendSignaled})
	a.post(request{opcode: rdma.WRSend, pieces: one(second), flags: rdma.SendSignaled})
	a.post(request{opcode: rdma.WRRead})
	n.run(time.Second)
	wantStatuses(t, "the requests", &a.sendCQ, rdma.WCSuccess, rdma.WCSuccess, rdma.WCLocalQPOp)
	if wc := wantStatuses(t, "the receive", &b.recvCQ, rdma.WCSuccess)[0]; !bytes.Equal(got[:wc.Length], second) || b.stats.SentPackets != 0 {
		t.Errorf("received %d bytes and sent %d packets, want the second message and silence", wc.Length, b.stats.SentPackets)
	}
	if a.attr.State != rdma.QPSQE {
		t.Errorf("state %v after a send error, want SQE", a.attr.State)
	}
}

func TestUDChecksTheQKeyAndGivesTheGRH(t *testing.T) {
	s := plain
	s.Type, s.Unmapped = rdma.QPTypeUD, true
	n, a, b := pair(t, s)
	data, got := a.filled(100), bytes.Repeat([]byte{0xff}, 140)
	got = append(b.alloc(140)[:0], got...)
	b.postRecv(2, got)
	for _, qkey := range []uint32{0x4321, 0x1234, rdma.PrivilegedQKey} {
		r := request{opcode: rdma.WRSend, pieces: one(data)}
		if qkey == 0x1234 {
			r.pieces = one(a.filled(101)) // too long, so the receive waits for the next
		}
		*r.args.UD() = abi.UDArgs{QPN: uint32(b.cfg.Number), QKey: qkey, AH: testAH}
		a.post(r)
	}
	n.run(time.Millisecond)
	wc := wantStatuses(t, "the receives", &b.recvCQ, rdma.WCSuccess)[0]
	if wc.Length != 140 || wc.Flags != rdma.WCGRH || wc.SrcQP != uint32(a.cfg.Number) || wc.SL != 2 || b.counters[BadQKey] != 1 {
		t.Errorf("completion %+v, %d wrong Q_Keys", wc, b.counters[BadQKey])
	}
	if want := slices.Concat(make([]byte, 20), n.headers.IP(), data); !bytes.Equal(got, want) {
		t.Errorf("buffer is\n%x, want\n%x", got, want)
	}
}

type incidentLog []cause.Incident

func (l *incidentLog) Note(i cause.Incident)       { *l = append(*l, i) }
func (*incidentLog) Lost(uint32, cause.Range) bool { return false }

func TestOnlyItsOwnMulticastIsDroppedWithoutAnIncident(t *testing.T) {
	s := plain
	s.Type = rdma.QPTypeUD
	n, a, b := pair(t, s)
	toHost, toGroup := n.headers.IP(), slices.Clone(n.headers.IP())
	copy(toGroup[16:], []byte{239, 1, 2, 3})
	for i, c := range []struct {
		from      *end
		header    []byte
		incidents int
	}{{b, toGroup, 0}, {a, toGroup, 1}, {b, toHost, 1}} {
		var log incidentLog
		b.cfg.Watcher = &log
		b.Receive(&b.turn, &wire.Packet{Opcode: wire.UD + wire.OpSendOnly, PKey: wire.DefaultPKey, QKey: b.attr.QKey, SrcQP: c.from.cfg.Number}, c.header)
		if len(log) != c.incidents || b.counters[DroppedUnreliable] != uint64(i+1) {
			t.Errorf("datagram %d: incidents %v, and %d drops in all", i, log, b.counters[DroppedUnreliable])
		}
	}
}

func TestType2WindowEndsWithSendInvalidate(t *testing.T) {
	n, a, b := pair(t, plain)
	target := b.alloc(64)
	window := must(b.space.AllocWindow(testPD, 2))
	bind := request{opcode: rdma.WRBindMW, flags: rdma.SendSignaled}
	key := window.Key() + 1
	*bind.args.Bind() = abi.BindArgs{
		Addr: addrOf(target), Length: 64, RegionKey: b.region.Key(), WindowKey: window.Key(), NewKey: key,
		Access: rdma.AccessRemoteWrite | rdma.AccessZeroBased,
	}
	b.post(bind)
	b.postRecv(1)
	n.run(time.Millisecond)
	wantStatuses(t, "the bind", &b.sendCQ, rdma.WCSuccess)
	if err := b.region.Revoke(); !errors.Is(err, syscall.EBUSY) {
		t.Fatalf("revoking a region with a window: %v", err)
	}
	write := request{opcode: rdma.WRWrite, pieces: one(a.filled(8)), flags: rdma.SendSignaled}
	*write.args.RDMA() = abi.RDMAArgs{Addr: 56, RKey: key}
	a.post(write)
	a.post(request{opcode: rdma.WRSendInv, imm: key})
	a.post(write)
	n.run(time.Millisecond)
	wantStatuses(t, "the WRITEs", &a.sendCQ, rdma.WCSuccess, rdma.WCRemoteAccess)
	if wc := wantStatuses(t, "the receive", &b.recvCQ, rdma.WCSuccess)[0]; wc.Flags != rdma.WCWithInv || wc.Imm != key {
		t.Errorf("completion %+v", wc)
	}
	if !bytes.Equal(target[56:], write.pieces[0]) {
		t.Error("the WRITE through the window did not arrive")
	}
	check(b.region.Revoke())
}

func TestSendWithABadKeyToInvalidateFailsOnlyTheReceiver(t *testing.T) {
	n, a, b := pair(t, plain)
	answers := n.record(b)
	b.postRecv(1, b.alloc(3000))
	b.postRecv(2)
	a.post(request{opcode: rdma.WRSendInv, imm: 0xbad00, pieces: one(a.filled(3000)), flags: rdma.SendSignaled})
	n.run(time.Second)
	wantStatuses(t, "the SEND", &a.sendCQ, rdma.WCSuccess)
	wantStatuses(t, "the receives", &b.recvCQ, rdma.WCRemoteInvalid, rdma.WCFlushed)
	if len(*answers) != 1 || !(*answers)[0].Syndrome.IsAck() || a.attr.State != rdma.QPRTS || b.attr.State != rdma.QPError {
		t.Errorf("the answers were %+v; the sender is in %v, and the receiver in %v", *answers, a.attr.State, b.attr.State)
	}
}

func TestFullCQFailsTheQPAndAcknowledgesNothing(t *testing.T) {
	n, a, b := pair(t, plain)
	for range b.recvCQ.Cap() + 1 {
		wantStatuses(t, "the SENDs", &a.sendCQ)
		b.postRecv(1)
		a.post(request{opcode: rdma.WRSend})
		n.run(time.Millisecond)
	}
	n.run(time.Second)
	wantStatuses(t, "the SEND whose completion was lost", &a.sendCQ, rdma.WCRetryExceeded)
	if !slices.Equal(b.events, []rdma.EventType{rdma.EventCQError, rdma.EventQPFatal}) {
		t.Errorf("events %v", b.events)
	}
}

// FuzzRingEntries scribbles on both rings while requests run, with a peer that answers.
func FuzzRingEntries(f *testing.F) {
	for _, at := range []byte{12, 16, 24, 32, 184, 196, 208, 216, 220} {
		f.Add([]byte{1, 0, at, 0xff, 1, 1, at, 3, 0, 0, 28, 9})
	}
	f.Add([]byte{2, 0, 0, 0, 3, 200, 0, 0, 2, 7, 0, 0})
	f.Fuzz(func(t *testing.T, script []byte) {
		s := plain
		s.Unmapped = true // so that a wild address is an error, whatever the checks miss
		n, a, b := pair(t, s)
		secret := b.filled(64)
		kept := bytes.Clone(secret)
		check(b.region.Revoke())
		b.region = b.register(b.mem[4096:], testPD, allAccess)
		b.used = 4096
		for _, opcode := range []rdma.WROpcode{rdma.WRSend, rdma.WRRead, rdma.WRWriteImm, rdma.WRSend} {
			a.post(request{opcode: opcode, pieces: [][]byte{a.filled(50_000), a.filled(100)}, args: a.to(b.alloc(50_100))})
			b.postRecv(1, b.alloc(50_100))
		}
		for step := range slices.Chunk(script[:min(len(script), 256)&^3], 4) {
			ring := []*abi.Ring{&b.rq, &a.sq}[step[0]%2]
			if slot := ring.Slot(uint32(step[1])); step[0]&2 == 0 {
				slot[(int(step[2])+int(step[0]&4)<<6)%len(slot)] = step[3]
			} else {
				ring.SetProducer(uint32(step[1]))
			}
			n.step(n.now + time.Millisecond)
		}
		n.run(5 * time.Millisecond)
		if !bytes.Equal(secret, kept) {
			t.Fatal("memory outside every region changed")
		}
	})
}

// FuzzPackets gives arbitrary packets, at PSNs that matter, to a QP with work outstanding.
func FuzzPackets(f *testing.F) {
	for op := range wire.Opcode(32) {
		p := wire.Packet{Opcode: op, PKey: wire.DefaultPKey, Length: 8, Syndrome: wire.Syndrome(op * 8), Payload: make([]byte, 8*int(op%2))}
		f.Add(append(p.Append(nil), 0, 0, 0, 0), uint8(op))
	}
	f.Fuzz(func(t *testing.T, packet []byte, offset uint8) {
		n, a, b := pair(t, plain)
		n.lossy = true
		a.postRecv(1, a.alloc(100))
		for _, opcode := range []rdma.WROpcode{rdma.WRWrite, rdma.WRRead, rdma.WRSend} {
			a.post(request{opcode: opcode, pieces: one(a.alloc(1500)), args: a.to(b.alloc(1500)), flags: rdma.SendSignaled})
		}
		a.step()
		var p wire.Packet
		if p.Parse(packet) != nil {
			return
		}
		for i := range 3 {
			p.PSN, p.RKey = plain.PSN.Add(int(offset>>(3*i)&7)-1), a.region.Key()
			a.Receive(&a.turn, &p, n.headers.IP())
			a.step()
		}
		a.Fail(&a.turn, "the end")
		if sends, receives := len(poll(&a.sendCQ)), len(poll(&a.recvCQ)); sends != 3 || receives != 1 {
			t.Fatalf("%d send and %d receive completions, want 3 and 1", sends, receives)
		}
	})
}

package transport

import (
	"os"
	"testing"
	"time"

	"github.com/roced/roced/dataplane/internal/memory"
	"github.com/roced/roced/internal/abi"
	inject "github.com/roced/roced/internal/fault"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

func TestRequestPostedBeforeRTSNeverRuns(t *testing.T) {
	for _, postedIn := range []rdma.QPState{rdma.QPReset, rdma.QPInit, rdma.QPRTR} {
		n, a, b := pair(t, plain)
		attr, target := a.attr, b.alloc(8)
		attr.SQPSN, attr.RQPSN = plain.PSN, plain.PSN
		check(a.Modify(&a.turn, rdma.QPAttr{State: rdma.QPReset}, rdma.AttrState))
		a.raise(attr, postedIn)
		a.post(request{id: 1, opcode: rdma.WRWrite, pieces: one(a.filled(8)), args: a.to(target), flags: rdma.SendSignaled})
		a.raise(attr, rdma.QPRTS)
		a.post(request{id: 2, opcode: rdma.WRWrite, flags: rdma.SendSignaled})
		n.run(time.Millisecond)
		if wc := wantStatuses(t, "the requests", &a.sendCQ, rdma.WCSuccess)[0]; wc.ID != 2 || target[0] != 0 {
			t.Errorf("a WRITE that was posted in %v ran", postedIn)
		}
	}
}

func TestRemoteKeyIsCheckedBeforeTheLocalOne(t *testing.T) {
	for _, c := range []struct {
		opcode   rdma.WROpcode
		keyFlip  uint32
		misalign uint64
		status   rdma.WCStatus
		target   byte
	}{
		{rdma.WRRead, 1, 0, rdma.WCRemoteAccess, 0},
		{rdma.WRRead, 0, 0, rdma.WCLocalProtection, 0},
		{rdma.WRFetchAdd, 1, 0, rdma.WCRemoteAccess, 0},
		{rdma.WRFetchAdd, 1, 1, rdma.WCRemoteInvalid, 0},
		{rdma.WRCompareSwap, 0, 0, rdma.WCLocalProtection, 9},
	} {
		n, a, b := pair(t, plain)
		local, target := a.alloc(8), b.alloc(16)
		r := request{opcode: c.opcode, pieces: one(local), key: a.register(a.mem, testPD, 0).Key()}
		*r.args.RDMA() = abi.RDMAArgs{Addr: addrOf(target), RKey: b.region.Key() ^ c.keyFlip}
		if c.opcode != rdma.WRRead {
			*r.args.Atomic() = abi.AtomicArgs{Addr: addrOf(target) + c.misalign, RKey: b.region.Key() ^ c.keyFlip, Swap: 0x0909090909090909}
		}
		a.post(r)
		n.run(time.Millisecond)
		wantStatuses(t, operations[c.opcode].name, &a.sendCQ, c.status)
		if target[0] != c.target {
			t.Errorf("%+v left %d in its target", c, target[0])
		}
	}
}

func TestOnlyItsOwnQPInvalidatesAWindow(t *testing.T) {
	for other, want := range []rdma.WCStatus{rdma.WCSuccess, rdma.WCBindError} {
		n, a, _ := pair(t, plain)
		window := must(a.space.AllocWindow(testPD, 2))
		key := window.Key() + 1
		check(a.space.Bind(testPD, uint32(a.cfg.Number)+uint32(other), abi.BindArgs{
			Addr: addrOf(a.mem), Length: 64, RegionKey: a.region.Key(), WindowKey: window.Key(), NewKey: key, Access: rdma.AccessRemoteWrite,
		}))
		a.post(request{opcode: rdma.WRLocalInv, imm: key, flags: rdma.SendSignaled})
		n.run(time.Millisecond)
		wantStatuses(t, "the invalidation", &a.sendCQ, want)
	}
}

func (e *end) inject(text string) {
	set := inject.NewSet(inject.Config{})
	check(set.Add(text))
	e.turn.Faults, e.cfg.Subject = set.Active(), new(inject.QP)
}

func TestInjectedStatuses(t *testing.T) {
	const ok, flushed = rdma.WCSuccess, rdma.WCFlushed
	for _, c := range []struct {
		atSender, atReceiver string
		sends, receives      []rdma.WCStatus
	}{
		{"status=REM_ACCESS_ERR,nth=2", "", []rdma.WCStatus{ok, rdma.WCRemoteAccess, flushed}, []rdma.WCStatus{ok}},
		{"", "status=LOC_LEN_ERR,opcode=recv,nth=2", []rdma.WCStatus{ok, rdma.WCRemoteInvalid, flushed}, []rdma.WCStatus{ok, rdma.WCLocalLength, flushed}},
		{"", "status=BAD_RESP_ERR,opcode=recv,nth=3", []rdma.WCStatus{ok, ok, rdma.WCRemoteOp}, []rdma.WCStatus{ok, ok, rdma.WCBadResponse}},
		{"", "rnr,nth=2-3", []rdma.WCStatus{ok, ok, ok}, []rdma.WCStatus{ok, ok, ok}},
	} {
		n, a, b := pair(t, plain)
		if c.atSender != "" {
			a.inject(c.atSender)
		} else {
			b.inject(c.atReceiver)
		}
		for range 3 {
			b.postRecv(1)
			a.post(request{opcode: rdma.WRSend, flags: rdma.SendSignaled | rdma.SendInline})
		}
		n.run(10 * time.Millisecond)
		wantStatuses(t, c.atSender+c.atReceiver+": the SENDs", &a.sendCQ, c.sends...)
		wantStatuses(t, c.atSender+c.atReceiver+": the receives", &b.recvCQ, c.receives...)
		if c.sends[2] == ok && a.stats.RNRsRcvd != 2 {
			t.Errorf("%d of %v, want 2", a.stats.RNRsRcvd, wire.NAKRNR)
		}
	}
}

// deliver gives b what a has sent, in one batch, and lets it send nothing but an ACK.
func (n *network) deliver(count int) {
	for _, arrived := range n.arrivals[:count] {
		var p wire.Packet
		check(p.Parse(arrived.packet))
		n.b.Receive(&n.b.turn, &p, n.headers.IP())
	}
	n.arrivals = n.arrivals[count:]
	n.b.turn.Batch.Run()
	n.b.Settle(&n.b.turn)
	n.b.turn.Batch.Reset()
}

// endedProcess is a client's memory after it has exited.
type endedProcess struct{ memory.AddressSpace }

func (endedProcess) Ended() bool                                     { return true }
func (endedProcess) Write([]memory.Segment, *memory.Counts) int      { return 0 }
func (endedProcess) Read([]memory.Segment, bool, *memory.Counts) int { return 0 }

func TestAQPThatStopsAcknowledgesWhatHasCompleted(t *testing.T) {
	for _, opcode := range []rdma.WROpcode{rdma.WRWrite, rdma.WRRead} {
		for _, exits := range []bool{true, false} {
			n, a, b := pair(t, plain)
			process := &endedProcess{must(memory.OpenProcess(must(os.OpenFile("/proc/self/mem", os.O_RDWR, 0)), must(os.Open("/proc/self/maps"))))}
			b.cfg.Memory = memory.NewSpace(process, false)
			defer b.cfg.Memory.Close()
			b.region = must(b.cfg.Memory.Register(memory.RegionSpec{PD: testPD, Addr: addrOf(b.mem), IOVA: addrOf(b.mem), Length: 1 << 16, Access: allAccess}))
			n.filter = func(_ *end, p *wire.Packet) bool {
				p.AckReq = false
				return true
			}
			b.postRecv(1)
			a.post(request{opcode: rdma.WRSend, flags: rdma.SendSignaled})
			a.post(request{opcode: opcode, pieces: one(a.filled(8)), args: a.to(b.alloc(8))})
			a.step()
			n.deliver(1)
			wantStatuses(t, "the receive", &b.recvCQ, rdma.WCSuccess)
			if exits || opcode == rdma.WRRead {
				n.deliver(1)
			}
			if !exits {
				check(b.Modify(&b.turn, rdma.QPAttr{State: rdma.QPReset}, rdma.AttrState))
			}
			n.run(time.Second)
			wantStatuses(t, "the SEND and the "+operations[opcode].name, &a.sendCQ, rdma.WCSuccess, rdma.WCRetryExceeded)
		}
	}
}

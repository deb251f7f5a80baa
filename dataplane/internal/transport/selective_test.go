package transport

import (
	"bytes"
	"fmt"
	"testing"
	"time"

	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// longTransfer posts 64 packets of data from a to b, or for a READ from b to a, and returns a check that they have arrived.
func longTransfer(t *testing.T, a *end, opcode rdma.WROpcode) (verify func()) {
	local, remote := a.filled(64<<10), a.peer.filled(64<<10)
	a.peer.postRecv(1, remote)
	a.post(request{opcode: opcode, pieces: one(local), args: a.to(remote), flags: rdma.SendSignaled})
	return func() {
		t.Helper()
		wantStatuses(t, "the request", &a.sendCQ, rdma.WCSuccess)
		if !bytes.Equal(local, remote) {
			t.Error("wrong data")
		}
	}
}

// loseData drops the packet of data with a PSN so many times, and counts all packets of data.
func (n *network) loseData(psn wire.PSN, times int) (sent *int) {
	sent = new(int)
	n.filter = func(_ *end, p *wire.Packet) bool {
		if len(p.Payload) == 0 || p.IsReport() {
			return true
		}
		*sent++
		if p.PSN == psn {
			times--
		}
		return p.PSN != psn || times < 0
	}
	return sent
}

func TestEvenAFirstLossCostsOnlyItsPacket(t *testing.T) {
	for _, opcode := range []rdma.WROpcode{rdma.WRSend, rdma.WRWrite, rdma.WRRead} {
		for _, lost := range []int{0, 20, 62} {
			for times := 1; times <= 3; times++ {
				t.Run(fmt.Sprint(operations[opcode].name, "/", lost, "/", times), func(t *testing.T) {
					s := plain
					s.PSN = wire.PSN(0).Add(-30)
					n, a, b := pair(t, s)
					sent, verify := n.loseData(s.PSN.Add(lost), times), longTransfer(t, a, opcode)
					n.run(15 * time.Millisecond)
					verify()
					if *sent != 64+times || a.counters[Probes] != 0 || a.heldBytes.Load()+b.heldBytes.Load() != 0 {
						t.Errorf("%d packets of data and %d probes, or some are still held", *sent, a.counters[Probes])
					}
				})
			}
		}
	}
}

func TestNothingIsPlacedAheadOfItsTurn(t *testing.T) {
	n, a, b := pair(t, plain)
	n.loseData(plain.PSN, 1000)
	later := b.alloc(8)
	longTransfer(t, a, rdma.WRWrite)
	a.post(request{opcode: rdma.WRWrite, pieces: one(a.filled(8)), args: a.to(later)})
	n.run(20 * time.Millisecond)
	if b.selective.requests.count != 64 || later[0] != 0 {
		t.Errorf("%d packets are held, and the later WRITE has left %x", b.selective.requests.count, later)
	}
	n.lossy = true
	n.run(maxHoldTime + time.Second)
	if held := b.heldBytes.Load(); held != 0 {
		t.Errorf("%d bytes are held for a peer that has gone", held)
	}
}

func TestTransfersGoOnWithoutRoomToHold(t *testing.T) {
	for _, opcode := range []rdma.WROpcode{rdma.WRWrite, rdma.WRRead} {
		n, a, b := pair(t, plain)
		a.heldBytes.Store(MaxHeldBytes)
		b.heldBytes.Store(MaxHeldBytes)
		n.loseData(plain.PSN+5, 1)
		verify := longTransfer(t, a, opcode)
		n.run(15 * time.Millisecond)
		verify()
		if a.counters[HeldPackets]+b.counters[HeldPackets] != 0 {
			t.Error("packets were held past the limit")
		}
	}
}

// A QP that moves to another worker gives up what it has reported as held.
func TestPacketsThatAreGivenUpAreSentAgain(t *testing.T) {
	for _, opcode := range []rdma.WROpcode{rdma.WRWrite, rdma.WRRead} {
		s := plain
		s.tweak = func(a *rdma.QPAttr) { a.Timeout = 0 }
		n, a, b := pair(t, s)
		n.loseData(plain.PSN, 1000)
		verify := longTransfer(t, a, opcode)
		n.run(10 * time.Millisecond)
		a.Share(a.path, a.heldBytes)
		b.Share(b.path, b.heldBytes)
		n.filter = nil
		n.run(time.Second)
		verify()
	}
}

// A NIC sets MigReq as roced does, and takes a greeting for a duplicate.
func TestPeerThatIgnoresGreetingsIsWaitedForOnce(t *testing.T) {
	n, a, b := pair(t, plain)
	a.post(request{opcode: rdma.WRWrite})
	n.run(time.Millisecond)
	greetings, lose := 0, wire.PSN(0)
	n.filter = func(from *end, p *wire.Packet) bool {
		if _, is := p.Greeting(); is {
			greetings, p.Addr = greetings+1, 0
		}
		p.MigReq = from == b
		if from == a && p.PSN == lose {
			lose = 0
			return false
		}
		return true
	}
	for i := range 2 * maxGreetings {
		lose = a.req.high.psn() + 1
		verify := longTransfer(t, a, rdma.WRWrite)
		if i == 0 {
			n.run(3 * minProbeWait)
		}
		n.run(time.Millisecond)
		verify()
	}
	if greetings != maxGreetings || a.agreed() {
		t.Errorf("%d greetings, want %d and no agreement", greetings, maxGreetings)
	}
}

func TestSilentPeerIsSeldomAskedForALongREAD(t *testing.T) {
	n, a, _ := pair(t, plain)
	n.lossy = true
	longTransfer(t, a, rdma.WRRead)
	n.run(time.Second)
	wantStatuses(t, "the READ", &a.sendCQ, rdma.WCRetryExceeded)
	if asked := a.stats.SentPackets; asked > 8+5 {
		t.Errorf("asked %d times, want once for each of 8 tries, and 5 probes", asked)
	}
}

// FuzzReports gives arbitrary reports to a QP with work outstanding. The work must end, one way or another.
func FuzzReports(f *testing.F) {
	for _, r := range []wire.Report{
		{Number: 1, Greeting: 1, Horizon: plain.PSN + 9, Held: []uint64{0xaaaa << 36}},
		{Number: 1 << 31, Duplicates: 1 << 31, Horizon: 1 << 22, Held: []uint64{1<<64 - 1, 1<<64 - 1, 1<<64 - 1}},
	} {
		f.Add(r.Append(nil), int8(-1))
		f.Add(r.Append(nil), int8(70))
	}
	f.Fuzz(func(t *testing.T, payload []byte, acknowledged int8) {
		n, a, _ := pair(t, plain)
		n.lossy = true
		longTransfer(t, a, rdma.WRRead)
		longTransfer(t, a, rdma.WRWrite)
		n.run(time.Millisecond)
		a.Receive(&a.turn, &wire.Packet{
			Opcode: wire.OpAck, Syndrome: wire.AckSelective, MigReq: true, PKey: wire.DefaultPKey, PSN: plain.PSN.Add(int(acknowledged)), Payload: payload,
		}, nil)
		n.run(10 * time.Millisecond)
		n.lossy = false
		n.run(5 * time.Second)
		if ended := len(poll(&a.sendCQ)); ended != 2 {
			t.Fatalf("%d of 2 requests have ended", ended)
		}
	})
}

func TestRepeatedRequestsForOneReplayDoNotPileUp(t *testing.T) {
	n, a, _ := pair(t, plain)
	var request wire.Packet
	sent, verify := n.loseData(plain.PSN+20, 1), longTransfer(t, a, rdma.WRRead)
	lose := n.filter
	n.filter = func(from *end, p *wire.Packet) bool {
		if p.Opcode == wire.OpReadRequest {
			request = *p
		}
		return lose(from, p)
	}
	n.run(15 * time.Millisecond)
	verify()
	*sent = 0
	for range 10 {
		a.Send(&request)
	}
	n.run(15 * time.Millisecond)
	if *sent != 1 {
		t.Errorf("ten requests at once for the lost packet have drawn %d, want 1", *sent)
	}
}

package transport

import (
	"testing"
	"time"

	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// quickWrites posts one WRITE every 30 µs, and returns how many asked for an ACK.
func quickWrites(n *network, count int, flags rdma.SendFlags) (asked int) {
	inner := n.filter
	defer func() { n.filter = inner }()
	n.filter = func(from *end, p *wire.Packet) bool {
		if from == n.a && p.AckReq {
			asked++
		}
		return inner == nil || inner(from, p)
	}
	for range count {
		n.a.post(request{opcode: rdma.WRWrite, pieces: one(n.a.filled(8)), args: n.a.to(n.b.alloc(8)), flags: flags | rdma.SendInline})
		n.run(30 * time.Microsecond)
	}
	return asked
}

func TestUnsignalledRunsShareACKs(t *testing.T) {
	s := plain
	s.Depth = 63
	n, a, b := pair(t, s)
	if asked := quickWrites(n, 20, rdma.SendSignaled); asked != 20 {
		t.Errorf("%d of 20 signalled WRITEs asked for an ACK", asked)
	}
	if asked := quickWrites(n, 40, 0); asked != 2 {
		t.Errorf("%d of 40 unsignalled WRITEs asked for an ACK, want 2", asked)
	}
	if a.Status().SendQueued == 0 {
		t.Fatal("the last WRITE is acknowledged already")
	}
	n.run(time.Millisecond)
	if st := a.Status(); st.SendQueued != 0 || st.Stats.Retransmits != 0 || b.Deadline() != Never {
		t.Errorf("after the lazy ACK: %+v", st)
	}

	quickWrites(n, 3, 0)
	check(b.Modify(&b.turn, rdma.QPAttr{State: rdma.QPError}, rdma.AttrState))
	n.run(time.Second)
	if st := a.Status(); st.SendQueued != 0 || st.Attr.State != rdma.QPRTS {
		t.Errorf("after the responder stopped: %+v", st)
	}
}

func TestPeerThatOnlyAnswersWhenAsked(t *testing.T) {
	n, a, _ := pair(t, plain)
	asked := wire.PSN(0)
	n.filter = func(from *end, p *wire.Packet) bool {
		if from == a && p.AckReq {
			asked = p.PSN
		}
		return from == a || p.PSN == asked
	}
	quickWrites(n, 4, 0)
	n.run(10 * time.Millisecond)
	if st := a.Status(); st.SendQueued != 0 || st.Stats.Timeouts != 0 || a.counters[Probes] != 1 {
		t.Errorf("after %d probes: %+v", a.counters[Probes], st)
	}
	if asked := quickWrites(n, 10, 0); asked != 10 {
		t.Errorf("afterwards %d of 10 WRITEs asked for an ACK", asked)
	}
}

func TestProbeAfterALongRunChangesNothing(t *testing.T) {
	var d ackPolicy
	now := time.Second
	for range 40 {
		now += 10 * time.Microsecond
		d.ask(now, ackOptional, 0)
	}
	d.probed(now)
	if d.ask(now+time.Microsecond, ackOptional, 0) {
		t.Error("a peer that was held up once has made the next message ask for an ACK")
	}
}

package engine

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// More work than a peer or a path can take, and peers that have gone. Every QP has timeout 14 and 7 retries.

const (
	ms          = time.Millisecond
	retriesLast = 8 * 4096 << 14 * time.Nanosecond
)

// crowd is many ends, which are looked after less often than at every tick.
type crowd struct {
	*world
	t        *testing.T
	programs [2][]*program
	all      []*end
}

// newCrowd has hosts like those with AF_XDP frames, whose rings hold four windows.
func newCrowd(t *testing.T, c conditions, clients int) *crowd {
	c.engines, c.quantum, c.window, c.rxRing = max(c.engines, 1), 32, 256, 1024
	if c.txRing == 0 {
		c.txRing = 2048
	}
	cr := &crowd{world: newWorld(rand.New(rand.NewPCG(1, 1)), c, plant{}), t: t}
	t.Cleanup(cr.close)
	for i, h := range cr.hosts {
		for n := range clients {
			cr.programs[i] = append(cr.programs[i], h.newProgram(n%8 != 1))
		}
	}
	return cr
}

// work gives an end its messages.
type work struct {
	kind rdma.QPType
	room int
	add  func(*end)
}

func times(count int, opcode rdma.WROpcode, length int) work {
	return work{rdma.QPTypeRC, 2 * count * (2*length + 256), func(e *end) {
		for range count {
			switch m := (&message{opcode: opcode, length: length}); opcode {
			case rdma.WRRead:
				e.append(e.makeRead(m))
			case rdma.WRFetchAdd:
				e.makeAtomic(m)
				e.append(m)
			default:
				e.makeAndAppend(m)
			}
		}
	}}
}

func anyOperations(kind rdma.QPType) work {
	return work{kind, 128 << 10, func(e *end) {
		for range 4 {
			e.addMessage()
		}
	}}
}

var nothing = work{add: func(*end) {}}

// add connects the clients of one host to those of the other, each to each, and returns the first host's ends.
func (cr *crowd) add(qps int, there, back work) (added []*end) {
	for i := range qps {
		n := len(cr.programs[0])
		s := shape{kind: there.kind, mtu: rdma.MTU1024, depth: 7, rdAtomic: 4, crowded: true}
		a, b := connect(cr.programs[0][i%n], cr.programs[1][i/n%n], s, there.room+back.room+64)
		there.add(a)
		back.add(b)
		for _, e := range []*end{a, b} {
			if n := len(e.messages); n > 0 {
				e.messages[n-1].flags |= rdma.SendSignaled
			}
			e.register()
		}
		added, cr.all = append(added, a), append(cr.all, a, b)
	}
	return added
}

// await returns how long it takes until some ends are done. The others go on meanwhile.
func (cr *crowd) await(ends ...*end) Time {
	cr.t.Helper()
	start, busy := cr.now, slices.Clone(cr.all)
	for ends = slices.Clone(ends); len(ends) > 0; ends = slices.DeleteFunc(ends, (*end).done) {
		for _, e := range busy {
			e.post()
		}
		cr.run(ms / 2)
		busy = slices.DeleteFunc(busy, func(e *end) bool {
			e.reap()
			return e.done() && e.peer.done() && e.peer.recvPosted == len(e.peer.receives) && e.recvPosted == len(e.receives)
		})
		if cr.err != nil || cr.now-start > time.Minute {
			cr.t.Fatalf("after %v, with %d QPs to go: %v", cr.now-start, len(ends), cr.err)
		}
	}
	return cr.now - start
}

// stall takes the second host's core away for a while.
func (cr *crowd) stall(after, length Time) {
	cr.after(after, func() { cr.hosts[1].stalledUntil = cr.now + length })
}

// repeats is the part of the packets, without ACKs, that were sent before.
func (cr *crowd) repeats() float64 {
	first := 0
	for _, e := range cr.all {
		if n := len(e.messages); n > 0 {
			first += e.messages[n-1].endPSN.Sub(e.psn)
		}
	}
	again := cr.count(transport.Retransmits)
	return float64(again) / float64(first+again)
}

var stackNames = [...]string{roced: "roced", rxe: "rxe", nic: "NIC"}

func TestOverloadFailsNoQP(t *testing.T) {
	lone, write, read := times(1, rdma.WRWrite, 64), times(1, rdma.WRWrite, 8<<10), times(1, rdma.WRRead, 48<<10)
	mixed, atomics := anyOperations(rdma.QPTypeRC), times(2, rdma.WRFetchAdd, 8)
	deep := bottleneck{frameTime: 500 * time.Microsecond, frames: 1 << 16} // 16 Mbit/s
	crawl, long := bottleneck{frameTime: 5 * ms, frames: deep.frames}, times(1, rdma.WRWrite, 64<<10)
	all, some := []stack{roced, rxe, nic}, []stack{roced, rxe}
	for name, c := range map[string]struct {
		conditions
		stacks        []stack
		clients, qps  int
		there, back   work
		unreliableQPs int
	}{
		"lone WRITEs":      {conditions{slowness: 10}, some, 1, 8000, lone, lone, 0},
		"atomics":          {conditions{slowness: 10}, some[:1], 4, 4000, atomics, atomics, 0},
		"all to all":       {conditions{slowness: 20}, some[:1], 40, 1600, write, write, 0},
		"READs":            {conditions{slowness: 10}, some, 4, 300, read, nothing, 0},
		"every operation":  {conditions{slowness: 10}, all, 20, 1000, mixed, mixed, 100},
		"three workers":    {conditions{slowness: 10, engines: 3}, some[:1], 20, 1000, mixed, mixed, 100},
		"a long path":      {conditions{delay: 20 * ms}, some[:1], 20, 1000, mixed, mixed, 0},
		"a deep queue":     {conditions{bottleneck: deep, bottleneckBack: deep}, all, 20, 500, mixed, mixed, 50},
		"ACKs behind data": {conditions{bottleneck: crawl, bottleneckBack: crawl}, some, 1, 40, long, long, 0},
		"a slow link":      {conditions{frameTime: deep.frameTime, txRing: 64}, some, 1, 300, mixed, mixed, 300},
		"a short queue":    {conditions{bottleneck: bottleneck{frameTime: 20 * time.Microsecond, frames: 64}}, some, 20, 5000, write, nothing, 0},
	} {
		for _, c.stack = range c.stacks {
			t.Run(name+"/"+stackNames[c.stack], func(t *testing.T) {
				cr := newCrowd(t, c.conditions, c.clients)
				cr.add(c.unreliableQPs, anyOperations(rdma.QPTypeUC), anyOperations(rdma.QPTypeUC))
				cr.add(c.qps, c.there, c.back)
				cr.stall(10*ms, 100*ms)
				took := cr.await(cr.all...)
				cr.run(2 * time.Second)
				for _, e := range cr.all {
					e.reap()
					e.audit()
				}
				t.Logf("%v, %.3f repeats, %d timeouts, %d frames found a ring full", took, cr.repeats(), cr.count(transport.Timeouts), cr.overruns)
				if cr.err != nil || cr.repeats() >= 0.1 {
					t.Errorf("want under a tenth of repeats, and no broken promise: %v", cr.err)
				}
			})
		}
	}
}

// goSilent has the peers of some ends stop answering. Those ends may fail.
func goSilent(ends []*end) {
	for _, e := range ends {
		e.disturbed = true
		e.peer.node().do(Request{QP: e.peer.qp, Run: Control.Destroy})
	}
}

// expectDeath waits for ends to fail for want of an answer.
func (cr *crowd) expectDeath(start, atMost Time, ends ...*end) {
	cr.t.Helper()
	cr.await(ends...)
	took := cr.now - start
	cr.t.Logf("%d QPs have failed after %v", len(ends), took)
	if failed := cr.count(transport.RetriesExceeded); failed != len(ends) || took < retriesLast || took > atMost {
		cr.t.Errorf("%d have exceeded their retries; want all, after %v to %v", failed, retriesLast, atMost)
	}
}

var bulkWork = map[string]work{"WRITE": times(1, rdma.WRWrite, 16<<10), "READ": times(1, rdma.WRRead, 16<<10)}

func TestSilentPeersHoldUpNoOtherQP(t *testing.T) {
	for name, w := range bulkWork {
		t.Run(name, func(t *testing.T) {
			cr := newCrowd(t, conditions{}, 1)
			cr.await(cr.add(1, w, nothing)...)
			start, dead := cr.now, cr.add(2000, w, nothing)
			goSilent(dead)
			var longest Time
			for cr.now-start < retriesLast {
				longest = max(longest, cr.await(cr.add(1, times(2, rdma.WRWrite, 64<<10), nothing)...))
				cr.run(30 * ms)
			}
			t.Logf("a QP of the same client took at most %v", longest)
			if longest > 20*ms {
				t.Error("want 20 ms")
			}
			cr.expectDeath(start, retriesLast*3/2, dead...)
		})
	}
}

func TestADeadHostIsReportedInTime(t *testing.T) {
	for name, w := range map[string]work{"WRITE": times(1, rdma.WRWrite, 64), "READ": times(1, rdma.WRRead, 2<<10)} {
		t.Run(name, func(t *testing.T) {
			cr := newCrowd(t, conditions{}, 10)
			dead := cr.add(8000, w, nothing)
			goSilent(dead)
			cr.expectDeath(cr.now, retriesLast*11/10, dead...)
		})
	}
}

// Other traffic shows that the host lives, but not that the QP's own packets are still on their way.
func TestADeadQPOfALiveHostIsReportedInTime(t *testing.T) {
	lone := times(1, rdma.WRWrite, 64)
	for name, beside := range map[string]func(cr *crowd){
		"bulk to it":   func(cr *crowd) { flood(cr.programs[0][0], cr.programs[1][0], 20, rdma.WRWrite, 1<<20) },
		"bulk from it": func(cr *crowd) { flood(cr.programs[1][0], cr.programs[0][0], 20, rdma.WRWrite, 1<<20) },
		"RNR NAKs":     func(cr *crowd) { cr.add(1, times(1, rdma.WRSend, 8), nothing)[0].recvAt = Never },
	} {
		t.Run(name, func(t *testing.T) {
			cr := newCrowd(t, conditions{frameTime: 20 * time.Microsecond}, 1)
			beside(cr)
			dead := cr.add(1, lone, nothing)
			goSilent(dead)
			cr.expectDeath(cr.now, retriesLast*9/8, dead...)
		})
	}
}

// more gives a connected end more work.
func (e *end) more(w work) *end {
	e.buffers, e.peer.buffers = e.host().reserve(w.room), e.peer.host().reserve(w.room)
	w.add(e)
	e.messages[len(e.messages)-1].flags |= rdma.SendSignaled
	e.register()
	e.peer.register()
	return e
}

func TestALatePeerIsNotTakenForADistantOne(t *testing.T) {
	cr, lone := newCrowd(t, conditions{loss: 1}, 1), times(1, rdma.WRWrite, 64)
	cr.after(400*ms, func() { cr.loss = 0 })
	ends := cr.add(1, lone, nothing)
	cr.await(ends...)
	ends[0].more(lone)
	goSilent(ends)
	cr.expectDeath(cr.now, retriesLast*11/10, ends...)
}

func TestASendersOwnStallIsNotTakenForDistance(t *testing.T) {
	for _, stall := range []Time{15 * ms, 400 * ms} {
		cr, lone := newCrowd(t, conditions{}, 1), times(1, rdma.WRWrite, 64)
		cr.after(latency, func() { cr.hosts[0].stalledUntil = cr.now + stall })
		ends := cr.add(1, lone, nothing)
		cr.await(ends...)
		ends[0].more(lone)
		goSilent(ends)
		cr.expectDeath(cr.now, retriesLast*11/10, ends...)
	}
}

// A NIC makes retry_cnt + 1 tries before it gives up, and on a lossy path each of them counts.
func TestASilentPeerOnALongPathGetsEveryTry(t *testing.T) {
	cr, lone := newCrowd(t, conditions{delay: 40 * ms}, 1), times(1, rdma.WRWrite, 64)
	ends := cr.add(1, lone, nothing)
	cr.await(ends...)
	for ends[0].qp.transport.Status().RTT == 0 {
		cr.await(ends[0].more(lone))
	}
	tries := map[Time]bool{}
	cr.rewrite = func(*host, *wire.Packet) { tries[cr.now.Truncate(ms)] = true }
	ends[0].more(lone)
	goSilent(ends)
	cr.expectDeath(cr.now, 3*time.Second, ends...)
	if len(tries) < 8 {
		t.Errorf("the QP gave up after %d tries", len(tries))
	}
}

// Both nodes of one machine stand still, and the sender is the first to go on.
func TestAStallOfBothNodesFailsNoQP(t *testing.T) {
	cr := newCrowd(t, conditions{}, 1)
	cr.stall(0, time.Second+10*ms)
	cr.after(200*ms, func() { cr.hosts[0].stalledUntil = cr.now + 800*ms })
	cr.await(cr.add(100, times(1, rdma.WRWrite, 64), nothing)...)
}

func TestLossIsNotTakenForDistance(t *testing.T) {
	const messages = 200
	cr := newCrowd(t, conditions{loss: 0.45}, 1)
	e := cr.add(1, times(1, rdma.WRWrite, 64), nothing)[0]
	took := cr.await(e)
	for range messages {
		took += cr.await(e.more(times(1, rdma.WRWrite, 64)))
	}
	t.Logf("a message takes %v", took/messages)
	if rtt := e.qp.transport.Status().RTT; took > messages*50*ms || rtt > ms {
		t.Errorf("want 50 ms, and a short round trip in place of %v", rtt)
	}
}

// On a path that is longer than the timeout, every packet is repeated until one has been given the time.
func TestALongPathIsFoundAlthoughPacketsAreRepeated(t *testing.T) {
	for _, first := range []Time{0, 150 * ms} {
		cr, lone := newCrowd(t, conditions{delay: first}, 1), times(1, rdma.WRWrite, 64)
		e := cr.add(1, lone, nothing)[0]
		cr.await(e)
		cr.delay = 150 * ms
		for range 20 {
			cr.await(e.more(lone))
		}
		before := cr.count(transport.Retransmits)
		cr.await(e.more(lone))
		if again := cr.count(transport.Retransmits) - before; again > 0 {
			t.Errorf("after a delay of %v: %d repeats of the last message", first, again)
		}
	}
}

func TestMarksSlowRequestsAndResponsesAlike(t *testing.T) {
	cr := newCrowd(t, conditions{frameTime: 20 * time.Microsecond}, 1)
	reader := cr.add(1, times(1, rdma.WRRead, 8), times(7, rdma.WRWrite, 512<<10))[0]
	cr.rewrite = func(from *host, p *wire.Packet) {
		if from == cr.hosts[1] && p.Opcode != wire.OpCNP {
			reader.qp.transport.Congested(&reader.node().engine.turn)
		}
	}
	var longest Time
	for range 100 {
		reader.append(&message{opcode: rdma.WRRead, flags: rdma.SendSignaled})
		longest = max(longest, cr.await(reader))
	}
	t.Logf("the slowest READ took %v", longest)
	if stats := reader.peer.qp.transport.Status().Stats; longest > 20*ms || reader.peer.done() || stats.CNPsRcvd == 0 {
		t.Errorf("want 20 ms, beside WRITEs that CNPs slow down: %+v", stats)
	}
}

package engine

import (
	"flag"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/roced/roced/dataplane/internal/memory"
	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

func chooseConditions(r *rand.Rand) conditions {
	c := conditions{
		engines: pick(r, 1, 2, 3), quantum: pick(r, 2, 5, 128), window: pick(r, 2, 16, 1024), txRing: pick(r, 16, 64, 4096),
		frameTime: pick(r, 0, time.Microsecond, 100*time.Microsecond), slowCopies: pick(r, 0, 0.05, 0.5),
	}
	c.stack, c.delay = pick(r, roced, roced, roced, rxe, nic), pick(r, 0, 0, 0, time.Millisecond, 40*time.Millisecond)
	if r.IntN(2) == 0 {
		c.loss, c.duplication = pick(r, 0, 0.01, 0.1, 0.2), pick(r, 0, 0.02, 0.2)
		c.reordering, c.corruption = pick(r, 0, 0.02, 0.2), pick(r, 0, 0.02)
	}
	return c
}

// connect makes two ends, and sets aside room for their buffers.
func connect(x, y *program, s shape, room int) (a, b *end) {
	a = x.newEnd(s)
	if s.xrc != 0 {
		s.xrc = rdma.QPTypeXRCRecv
	}
	b = y.newEnd(s)
	a.connect(b)
	b.connect(a)
	for _, e := range []*end{a, b} {
		e.buffers = e.host().reserve(room)
	}
	a.counter, b.counter = b.take(8, 8), a.take(8, 8)
	return a, b
}

func (e *end) register() { e.region = e.program.register(e.buffers) }

// newSimulation makes up a few programs on each host, their connections, and what happens to those.
func newSimulation(seed uint64, p plant, change func(*conditions)) *world {
	r := rand.New(rand.NewPCG(seed, 0))
	c := chooseConditions(r)
	if change != nil {
		change(&c)
	}
	w := newWorld(r, c, p)
	var programs [2][]*program
	for i, h := range w.hosts {
		for range 1 + r.IntN(3) {
			p := h.newProgram(r.IntN(3) == 0)
			programs[i] = append(programs[i], p)
			p.inline = r.IntN(2) == 0
		}
	}
	for range 1 + r.IntN(5) {
		s := shape{
			kind: pick(r, rdma.QPTypeRC, rdma.QPTypeRC, rdma.QPTypeRC, rdma.QPTypeUC, rdma.QPTypeUD), mtu: rdma.MTU256 + rdma.MTU(r.IntN(5)),
			psn: pick(r, wire.PSN(r.Uint32()&wire.Mask24), wire.PSN(0).Add(-r.IntN(50))), depth: pick(r, 1, 3, 15, 63),
			rdAtomic: pick[uint8](r, 1, 4, 128), ringStart: r.Uint32(),
		}
		if c.migrates {
			s.kind = rdma.QPTypeRC
		}
		if c.xrc {
			s.kind, s.xrc = rdma.QPTypeRC, rdma.QPTypeXRCSend
		}
		there := programs[pick(r, 0, 1, 1, 1, 1)]
		a, b := connect(pick(r, programs[0]...), pick(r, there...), s, 3<<20)
		for _, e := range []*end{a, b} {
			if e.srqs != nil {
				continue
			}
			most := 20
			if s.mtu <= rdma.MTU512 && !c.lossless() {
				most = 80 // for several gaps at once
			}
			for range 1 + r.IntN(most) {
				e.addMessage()
			}
			e.messages[len(e.messages)-1].flags |= rdma.SendSignaled
			e.paced = r.IntN(2) == 0
		}
		w.disturb(pick(r, a, b), there)
		a.register()
		b.register()
	}
	return w
}

func (w *world) disturb(e *end, others []*program) {
	switch fate := w.rand.IntN(10); {
	case fate < 3:
		disturbance := pick(w.rand, disturbances...)
		w.after(w.someTime(), func() {
			e.disturbed, e.peer.disturbed = true, true
			disturbance(e)
		})
	case fate == 3:
		w.after(w.someTime(), e.pause)
	case fate == 4 && e.kind == rdma.QPTypeRC:
		i := slices.IndexFunc(others, func(p *program) bool { return p.host == e.peer.host() && p != e.peer.program })
		if i >= 0 {
			e.intrude(others[i])
		}
	}
}

// intrude ends a stream with a WRITE that has the key and address of a program which is not its peer.
func (e *end) intrude(victim *program) {
	secret := victim.host.alloc(8)
	victim.host.takeBack(secret)
	if e.world.sharedKeys {
		victim = e.peer.program
	}
	m := &message{opcode: rdma.WRWrite, flags: rdma.SendSignaled, length: 8, pieces: [][]byte{e.filled(8)}, key: victim.register(secret).Key()}
	m.args.RDMA().Addr = addrOf(secret)
	e.append(m)
	e.disturbed, e.peer.disturbed = true, true
}

// finish runs the traffic to its end, and returns the first broken promise.
func (w *world) finish() error {
	defer w.close()
	busy := func(e *end) bool { return !e.done() }
	for limit := w.now + 5*time.Minute; slices.ContainsFunc(w.ends, busy) && w.err == nil; w.tick(w.now + time.Second) {
		if w.now > limit {
			w.failf("a connection is stuck")
		}
	}
	w.run(2 * time.Second) // for the packets that are still on their way
	for _, e := range w.ends {
		e.audit()
	}
	for _, h := range w.hosts {
		if held := h.link.peers.held.Load(); held != 0 && !w.anyDisturbed() {
			w.failf("QPs at rest hold %d bytes of early packets", held)
		}
		h.auditCounter(!w.anyDisturbed())
		if !h.poisonIntact(h.parts...) {
			w.failf("promise 1: memory was written after it was given back")
		}
	}
	return w.err
}

func (w *world) anyDisturbed() bool {
	return slices.ContainsFunc(w.ends, func(e *end) bool { return e.disturbed })
}

func TestSimulationOfSeeds(t *testing.T) { simulateSeeds(t, 500) }

func simulateSeeds(t *testing.T, runs uint64) {
	var total transport.Counters
	for seed := range runs {
		w := newSimulation(seed, plant{}, nil)
		if err := w.finish(); err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
		for i, v := range w.hosts[0].nodes[0].engine.counters {
			total[i] += v
		}
	}
	for _, c := range []transport.Counter{
		transport.DuplicateRequests, transport.OutOfSequenceRequests, transport.RNRsReceived, transport.SequenceNAKsReceived,
		transport.Timeouts, transport.Probes, transport.Retransmits, transport.BlockedCopies, transport.QPErrors, transport.Sleeps,
		transport.HeldPackets, transport.SelectiveAcksSent, transport.QPMoves,
	} {
		t.Logf("%s: %d", transport.CounterInfo[c].Name, total[c])
		if total[c] == 0 {
			t.Errorf("no run caused any %s", transport.CounterInfo[c].Name)
		}
	}
}

// On a Switch, payloads are lent from one client's copy to another's, either of which may be late.
func TestSimulationOnASwitch(t *testing.T) {
	for seed := range uint64(200) {
		w := newSimulation(seed, plant{}, func(c *conditions) {
			*c = conditions{onSwitch: true, engines: c.engines, quantum: c.quantum, window: c.window, slowCopies: c.slowCopies}
		})
		if err := w.finish(); err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
	}
}

// Here rapid chooses how bad the network is, and shrinks a failure to the mildest one that shows it.
func TestSimulationOfNetworks(t *testing.T) {
	if flag.Lookup("rapid.seed").Value.String() == "0" {
		check(flag.Set("rapid.seed", "1"))
	}
	rapid.Check(t, func(t *rapid.T) {
		seed := rapid.Uint64().Draw(t, "seed")
		percent := func(what string, most int) float64 { return float64(rapid.IntRange(0, most).Draw(t, what)) / 100 }
		w := newSimulation(seed, plant{}, func(c *conditions) {
			c.loss, c.duplication = percent("loss", 15), percent("duplication", 30)
			c.reordering, c.corruption = percent("reordering", 50), percent("corruption", 5)
		})
		if err := w.finish(); err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
	})
}

// Linux forgets the start of a READ when it repeats its end, so a requester must never go back within one.
func TestRepeatedREADsOnlyMoveForward(t *testing.T) {
	for seed := range uint64(300) {
		type read struct {
			qp  wire.QPN
			end uint64
		}
		starts := map[read]wire.PSN{}
		w := newSimulation(seed, plant{rewrite: func(_ *host, p *wire.Packet) {
			if p.Opcode != wire.OpReadRequest || p.Length == 0 {
				return
			}
			key := read{p.DestQP, p.Addr + uint64(p.Length)}
			if start, seen := starts[key]; seen && p.PSN.Sub(start) < 0 {
				t.Fatalf("seed %d: a READ was asked for from PSN %#x, and later from %#x", seed, start, p.PSN)
			}
			starts[key] = p.PSN
		}}, func(c *conditions) { c.loss, c.stack = 0.1, pick(rand.New(rand.NewPCG(seed, 1)), rxe, nic) })
		if err := w.finish(); err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
	}
}

func TestSimulationCatchesPlantedFaults(t *testing.T) {
	for name, c := range map[string]struct {
		plant plant
		want  string
	}{
		"control does not wait for a copy":    {plant{controlIgnoresCopy: true}, "promise 1"},
		"a poll drops its short message":      {plant{dropInline: true}, "not intact"},
		"a completion is lost":                {plant{loseCompletion: true}, "promise 1"},
		"a QP is settled before its copy":     {plant{settleEarly: true}, "promise 2"},
		"adjoining stores become one":         {plant{mergeSegments: true}, "promise 3"},
		"replies overtake ACKs":               {plant{lateAcks: true}, "promise 4"},
		"each client has its own atomic lock": {plant{separateLocks: true}, "promise 5"},
		"the TX ring's room is ignored":       {plant{endlessRoom: true}, "promise 6"},
		"clients share their keys":            {plant{sharedKeys: true}, "promise"},
		"the ICRC is not checked":             {plant{skipICRC: true}, "not intact"},
		"the fence is ignored":                {plant{ignoreFence: true}, "not intact"},
		"a sequence NAK is taken for an ACK": {plant{rewrite: func(_ *host, p *wire.Packet) {
			if p.Syndrome == wire.NAKSequence {
				p.Syndrome = wire.AckNoCredits
			}
		}}, "promise 2"},
	} {
		t.Run(name, func(t *testing.T) {
			for seed := range uint64(1000) {
				if err := newSimulation(seed, c.plant, nil).finish(); err != nil && strings.Contains(err.Error(), c.want) {
					t.Logf("seed %d: %v", seed, err)
					return
				}
			}
			t.Errorf("no run said %q", c.want)
		})
	}
}

// longestWait returns the most that one of a bystander's 4 KiB WRITEs takes, beside a client that hinder sets up.
func longestWait(t *testing.T, sameClient bool, hinder func(x, y *program)) (longest Time) {
	w := newWorld(rand.New(rand.NewPCG(1, 1)), conditions{engines: 1, quantum: 128, window: 1024, txRing: 4096}, plant{})
	defer w.close()
	x, y := w.hosts[0].newProgram(false), w.hosts[1].newProgram(false)
	hinder(x, y)
	w.run(30 * time.Millisecond)
	if !sameClient {
		x, y = w.hosts[0].newProgram(false), w.hosts[1].newProgram(false)
	}
	a, b := connect(x, y, bulk, 1<<20)
	a.buffers, b.buffers = a.buffers[:cap(a.buffers)], b.buffers[:cap(b.buffers)]
	a.register()
	b.register()
	a.buffers, b.buffers = a.buffers[:64], b.buffers[:64]
	for range 3 {
		a.makeAndAppend(&message{opcode: rdma.WRWrite, length: 4096})
		start := w.now
		for !a.done() && w.err == nil {
			w.tick(w.now + time.Millisecond)
		}
		longest = max(longest, w.now-start)
	}
	if w.err != nil {
		t.Fatal(w.err)
	}
	return longest
}

var bulk = shape{kind: rdma.QPTypeRC, mtu: rdma.MTU1024, depth: 3, rdAtomic: 4}

func (e *end) makeAndAppend(m *message) {
	e.makeSendOrWrite(m)
	e.append(m)
	m.flags |= rdma.SendSignaled
}

// flood gives a client QPs that each keep one operation on the same memory going. Nothing of it is checked.
func flood(x, y *program, qps int, opcode rdma.WROpcode, length int) {
	source, target := x.host.alloc(length), y.host.alloc(length)
	regions := [2]*memory.Region{x.register(source), y.register(target)}
	for range qps {
		a, b := connect(x, y, bulk, 64)
		a.region, b.region = regions[0], regions[1]
		a.stopped, b.stopped, a.disturbed = true, true, true
		m := &message{opcode: opcode, length: length, pieces: [][]byte{source}}
		m.args.RDMA().Addr = addrOf(target)
		for a.postSend(m) {
			continue
		}
	}
}

func TestNoClientHoldsUpAnother(t *testing.T) {
	const slowPages, bound = 22 * time.Millisecond, 5 * time.Millisecond
	slow := func(opcode rdma.WROpcode, length int) func(x, y *program) {
		return func(x, y *program) {
			y.clients[0].SlowUntil = slowPages
			flood(x, y, 16, opcode, length)
		}
	}
	for name, hinder := range map[string]func(x, y *program){
		"500 QPs that WRITE": func(x, y *program) { flood(x, y, 500, rdma.WRWrite, 1<<20) },
		"500 QPs that READ":  func(x, y *program) { flood(x, y, 500, rdma.WRRead, 1<<20) },
		"slow pages":         slow(rdma.WRWrite, 1<<20),
		"blocked atomics":    slow(rdma.WRFetchAdd, 8),
	} {
		t.Run(name, func(t *testing.T) {
			// A client's own QP shares its slow pages, but need not wait for its bulk.
			wait, own := longestWait(t, false, hinder), longestWait(t, true, hinder)
			t.Logf("the bystander waits %v, and %v as the same client", wait, own)
			if wait > bound || strings.HasSuffix(name, "pages") && own < slowPages || strings.Contains(name, "QPs") && own > bound {
				t.Errorf("promise 7: want at most %v", bound)
			}
		})
	}
}

package transport

import (
	"bytes"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/roced/roced/dataplane/internal/memory"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// message is one work request, and what must come of it.
type message struct {
	request
	want     []byte   // nil once it has been checked
	target   [][]byte // where want must appear
	received bool     // it uses a receive
	length   int
}

// stream is the traffic of one direction.
type stream struct {
	from                      *end
	messages                  []*message
	receives                  []*message
	counter                   []byte // the word that every atomic adds 1 to
	atomics                   uint64
	posted, completed         int
	recvPosted, recvCompleted int
	recvAt                    Time // the receiver posts late, which causes RNR NAKs
}

// simulation is a seeded run of both directions of a connection.
type simulation struct {
	*network
	streams [2]*stream
	onStep  func()
}

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

func newSimulation(seed uint64) *simulation {
	r := rand.New(rand.NewPCG(seed, 0))
	s := setup{
		Type: rdma.QPTypeRC, MTU: rdma.MTU256 + rdma.MTU(r.IntN(5)), PSN: pick(r, wire.PSN(r.Uint32()&wire.Mask24), wire.PSN(0).Add(-r.IntN(50))),
		Depth: pick(r, 1, 3, 15, 63), Window: pick(r, 2, 16, 1024), RdAtomic: pick[uint8](r, 1, 4, 128), Quota: pick(r, 1, 5, 128),
		Unmapped: r.IntN(4) == 0, RingStart: r.Uint32(),
	}
	sim := &simulation{network: newNetwork(s, seed)}
	sim.loss, sim.duplication = pick(r, 0, 0.01, 0.1, 0.2), pick(r, 0, 0.02, 0.2)
	sim.reordering, sim.corruption = pick(r, 0, 0.02, 0.2), pick(r, 0, 0.02)
	for i, e := range []*end{sim.a, sim.b} {
		st := &stream{from: e, counter: e.peer.alloc(8)}
		for range 1 + r.IntN(30) {
			st.add(r, s.MTU.Bytes())
		}
		st.messages[len(st.messages)-1].flags |= rdma.SendSignaled
		sim.streams[i] = st
	}
	return sim
}

// cut returns n bytes of an end's memory, in up to testSGEs pieces.
func cut(r *rand.Rand, n int, alloc func(int) []byte) (pieces [][]byte) {
	for left := r.IntN(testSGEs); left > 0; left-- {
		pieces = append(pieces, alloc(r.IntN(n+1)))
		n -= len(pieces[len(pieces)-1])
	}
	return append(pieces, alloc(n))
}

func (st *stream) append(r *rand.Rand, m *message) {
	m.id, m.imm, m.length = uint64(len(st.messages)), r.Uint32(), len(m.want)
	m.flags |= pick(r, 0, rdma.SendSignaled) | pick(r, 0, 0, 0, rdma.SendFence) | pick(r, 0, rdma.SendSolicited)
	st.messages = append(st.messages, m)
	if m.received {
		st.receives = append(st.receives, m)
	}
}

func (st *stream) add(r *rand.Rand, mtu int) {
	e := st.from
	n := pick(r, 0, 1, r.IntN(testInline), mtu-1, mtu, mtu+1, r.IntN(4*mtu), r.IntN(8*mtu))
	if mtu == 256 && r.IntN(30) == 0 {
		n = (maxReadPackets + r.IntN(20)) * mtu
	}
	m := &message{request: request{opcode: pick(r, rdma.WRSend, rdma.WRSendImm, rdma.WRWrite, rdma.WRWriteImm, rdma.WRRead, rdma.WRRead,
		rdma.WRFetchAdd, rdma.WRCompareSwap, rdma.WRAtomicWrite, rdma.WRFlush)}}
	switch m.opcode {
	case rdma.WRRead:
		m.want = e.peer.filled(n)
		m.args, m.pieces = e.to(m.want), cut(r, n, e.alloc)
		m.target = m.pieces
		if r.IntN(3) == 0 {
			// A fenced SEND of what the READ brings: the only check of both.
			st.append(r, &message{request: m.request})
			st.messages[len(st.messages)-1].length = n
			m = &message{request: request{opcode: rdma.WRSend, flags: rdma.SendFence, pieces: m.pieces}, want: m.want, received: true}
			m.target = cut(r, n, e.peer.alloc)
		}
	case rdma.WRFetchAdd, rdma.WRCompareSwap:
		*m.args.Atomic() = abi.AtomicArgs{Addr: addrOf(st.counter), RKey: e.peer.region.Key(), CompareAdd: 1}
		if m.opcode == rdma.WRCompareSwap {
			m.args.Atomic().CompareAdd, m.args.Atomic().Swap = st.atomics, st.atomics+1
		}
		m.want, m.pieces = binary.NativeEndian.AppendUint64(nil, st.atomics), cut(r, 8, e.filled)
		m.target = m.pieces
		st.atomics++
	case rdma.WRFlush:
		*m.args.Flush() = abi.FlushArgs{Addr: addrOf(st.counter), Length: 8, RKey: e.peer.region.Key(), Placement: rdma.FlushGlobal, Level: uint8(r.IntN(2))}
	default:
		if m.opcode == rdma.WRAtomicWrite {
			n = 8
		} else if n <= testInline {
			m.flags = pick(r, 0, rdma.SendInline)
		}
		m.pieces = cut(r, n, e.filled)
		m.want, m.target = bytes.Join(m.pieces, nil), [][]byte{e.peer.alloc(n)}
		m.args, m.received = e.to(m.target[0]), m.opcode != rdma.WRWrite && m.opcode != rdma.WRAtomicWrite
		if m.opcode == rdma.WRSend || m.opcode == rdma.WRSendImm {
			m.target = cut(r, n, e.peer.alloc)
		}
	}
	st.append(r, m)
}

// verify checks a message's bytes when a completion first vouches for them, and
// then wipes them, so that placing them a second time would show.
func (m *message) verify() error {
	if m.want == nil {
		return nil
	}
	if !bytes.Equal(bytes.Join(m.target, nil), m.want) {
		return fmt.Errorf("message %d (opcode %d) is not intact", m.id, m.opcode)
	}
	for _, piece := range m.target {
		clear(piece)
	}
	m.want = nil
	return nil
}

func (st *stream) post(r *rand.Rand, now Time) {
	for st.posted < len(st.messages) && st.from.post(st.messages[st.posted].request) {
		st.posted++
	}
	for now >= st.recvAt && st.recvPosted < len(st.receives) {
		m := st.receives[st.recvPosted]
		pieces := m.target
		if m.opcode == rdma.WRWriteImm {
			pieces = nil
		}
		if !st.from.peer.postRecv(m.id, pieces...) {
			break
		}
		if st.recvPosted++; r.IntN(6) == 0 {
			st.recvAt = now + Time(r.Int64N(int64(time.Millisecond)))
		}
	}
}

func (st *stream) reap() error {
	for _, wc := range poll(&st.from.peer.recvCQ) {
		if st.recvCompleted == len(st.receives) {
			return fmt.Errorf("receive completion %+v is one too many", wc)
		}
		m := st.receives[st.recvCompleted]
		st.recvCompleted++
		withImm := m.opcode != rdma.WRSend
		if wc.ID != m.id || wc.Status != rdma.WCSuccess || int(wc.Length) != m.length || (wc.Flags == rdma.WCWithImm) != withImm || withImm && wc.Imm != m.imm {
			return fmt.Errorf("message %d of %d bytes was received as %+v", m.id, m.length, wc)
		}
		if err := m.verify(); err != nil {
			return err
		}
	}
	for _, wc := range poll(&st.from.sendCQ) {
		for signalled := false; !signalled; st.completed++ {
			if st.completed == len(st.messages) {
				return fmt.Errorf("send completion %+v is one too many", wc)
			}
			m := st.messages[st.completed]
			signalled = m.flags&rdma.SendSignaled != 0
			if wc.Status != rdma.WCSuccess || signalled && (wc.ID != m.id || wc.Opcode != operations[m.opcode].completion) {
				return fmt.Errorf("message %d completed as %+v", m.id, wc)
			}
			if m.received && !slices.Contains(st.receives[:st.recvCompleted], m) {
				return fmt.Errorf("message %d completed before it was received", m.id)
			}
			if err := m.verify(); err != nil {
				return err
			}
		}
	}
	return nil
}

func (st *stream) done() bool { return st.completed == len(st.messages) }

func (st *stream) audit() error {
	if got := binary.NativeEndian.Uint64(st.counter); got != st.atomics {
		return fmt.Errorf("%d atomics ran %d times", st.atomics, got)
	}
	for _, m := range st.messages {
		if placed := bytes.Join(m.target, nil); bytes.Count(placed, []byte{0}) != len(placed) {
			return fmt.Errorf("message %d was placed again", m.id)
		}
	}
	if s := st.from.Status(); s.Attr.State != rdma.QPRTS || s.SendQueued != 0 || st.from.Deadline() != Never {
		return fmt.Errorf("the QP is not at rest: %+v", s)
	}
	return st.reap()
}

func (sim *simulation) run() (err error) {
	defer sim.close()
	defer func() {
		if err != nil {
			err = fmt.Errorf("%w (QP errors: %q, %q)", err, sim.a.lastError, sim.b.lastError)
		}
	}()
	x, y := sim.streams[0], sim.streams[1]
	for limit := sim.now + 5*time.Minute; !x.done() || !y.done(); {
		if sim.now > limit {
			return errors.New("the connection is stuck")
		}
		x.post(sim.rand, sim.now)
		y.post(sim.rand, sim.now)
		sim.step(sim.now + 10*time.Millisecond)
		if sim.onStep != nil {
			sim.onStep()
		}
		if err := errors.Join(x.reap(), y.reap()); err != nil {
			return err
		}
	}
	sim.network.run(time.Second) // for the packets that are still on their way
	return errors.Join(x.audit(), y.audit())
}

// Linux forgets the start of a READ when it repeats its end, so a requester must never go back within one.
func TestRepeatedREADsOnlyMoveForward(t *testing.T) {
	for seed := range uint64(200) {
		sim := newSimulation(seed)
		starts := map[wire.PSN]wire.PSN{} // by the PSN after the READ's last
		sim.filter = func(from *end, p *wire.Packet) bool {
			if from == sim.a && p.Opcode == wire.OpReadRequest {
				end := p.PSN.Add(from.packetsFor(int(p.Length)))
				if start, seen := starts[end]; seen && p.PSN.Sub(start) < 0 {
					t.Fatalf("seed %d: a READ was asked for from PSN %#x, and later from %#x", seed, start, p.PSN)
				}
				starts[end] = p.PSN
			}
			return true
		}
		if err := sim.run(); err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
	}
}

func TestSimulationOfSeeds(t *testing.T) { simulateSeeds(t, 400) }

// In this run a fifth of the packets are lost, and one request is unanswered 15 times in a row.
func TestSimulationOfALongUnluckyStreak(t *testing.T) {
	if err := newSimulation(3624).run(); err != nil {
		t.Fatal(err)
	}
}

func simulateSeeds(t *testing.T, runs uint64) {
	var total Counters
	for seed := range runs {
		sim := newSimulation(seed)
		if err := sim.run(); err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
		for i, v := range sim.a.counters {
			total[i] += v
		}
	}
	for _, c := range []Counter{DuplicateRequests, OutOfSequenceRequests, RNRsReceived, SequenceNAKsReceived, Timeouts, Probes, Retransmits} {
		if t.Logf("%s: %d", CounterInfo[c].Name, total[c]); total[c] == 0 {
			t.Errorf("no run caused any %s", CounterInfo[c].Name)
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
		sim := newSimulation(seed)
		percent := func(what string, most int) float64 { return float64(rapid.IntRange(0, most).Draw(t, what)) / 100 }
		sim.loss, sim.duplication = percent("loss", 15), percent("duplication", 30)
		sim.reordering, sim.corruption = percent("reordering", 50), percent("corruption", 5)
		if err := sim.run(); err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
	})
}

func TestSimulationCatchesPlantedFaults(t *testing.T) {
	rewrite := func(change func(from *end, p *wire.Packet)) func(*simulation) {
		return func(sim *simulation) {
			sim.filter = func(from *end, p *wire.Packet) bool {
				change(from, p)
				return true
			}
		}
	}
	for name, plant := range map[string]func(*simulation){
		"the ICRC is not checked": func(sim *simulation) { sim.skipCRC = true },
		"a sequence NAK is taken for an ACK": rewrite(func(_ *end, p *wire.Packet) {
			if p.Syndrome == wire.NAKSequence {
				p.Syndrome = wire.AckNoCredits
			}
		}),
		"a repeated atomic runs again": rewrite(func(from *end, p *wire.Packet) {
			if r := &from.peer.resp; p.Opcode == wire.OpFetchAdd && p.PSN.Add(1) == r.expected {
				r.expected = p.PSN
			}
		}),
		"a repeated WRITE is placed again": func(sim *simulation) {
			sim.onStep = func() {
				for _, b := range sim.b.inbox {
					var p wire.Packet
					if sim.corruption == 0 && p.Parse(b) == nil && p.Opcode == wire.OpWriteOnly && p.PSN.Sub(sim.b.resp.expected) < 0 {
						new(memory.Stage).Store(new(memory.Batch), must(sim.b.space.Remote(testPD, 0, p.RKey, p.Addr, len(p.Payload), 0)), p.Payload, true, 0)
					}
				}
			}
		},
		"the fence is ignored": rewrite(func(from *end, _ *wire.Packet) { from.req.rdAtomics = -1 }),
		"a completion is lost": func(sim *simulation) {
			sim.onStep = func() {
				if tail, ready := sim.a.sendCQ.Peek(); ready > 1 {
					sim.a.sendCQ.SetConsumer(tail + 1)
				}
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			for seed := range uint64(400) {
				sim := newSimulation(seed)
				plant(sim)
				if err := sim.run(); err != nil {
					t.Logf("seed %d: %v", seed, err)
					return
				}
			}
			t.Error("no run noticed")
		})
	}
}

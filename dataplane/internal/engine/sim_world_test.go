package engine

import (
	"container/heap"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"github.com/roced/roced/dataplane/internal/ids"
	"github.com/roced/roced/dataplane/internal/port"
	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/wire"
)

// The simulation runs real engines on a fake clock, port and memory. This file is the world
// around them: it owns each engine as a worker would, and steps it only when a worker would wake.

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func check(err error) { must(0, err) }

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// conditions are what a seed chooses about its world.
type conditions struct {
	migrates                                  bool // all connections are reliable and have an alternate path, and the primary is cut
	xrc                                       bool // all connections are
	loss, duplication, reordering, corruption float64

	onSwitch        bool // the hosts are joined in memory, and the conditions of the wire do not apply
	engines         int
	quantum, window int
	txRing          int  // frames
	frameTime       Time // on the wire
	slowCopies      float64
	rxRing          int  // frames; 0 is no limit
	slowness        Time // how many times longer than usual a worker takes for a packet

	delay, jitter  Time       // each way; jitter reorders
	bottleneck     bottleneck // towards the second host
	bottleneckBack bottleneck
	stack          stack // of the second host
}

// bottleneck is a queue that drops when it is full. Its zero value is none.
type bottleneck struct {
	frameTime Time
	frames    int
	freeAt    Time
}

// admit returns how long a frame waits there.
func (b *bottleneck) admit(now Time) (wait Time, admitted bool) {
	wait = max(b.freeAt-now, 0)
	if wait > Time(b.frames)*b.frameTime {
		return 0, false
	}
	b.freeAt = now + wait + b.frameTime
	return wait, true
}

// stack is what a host passes for. Any but roced has only go-back-N.
type stack uint8

const (
	roced stack = iota
	rxe         // it does not set MigReq; nor did the first roced
	nic         // it does
)

// disguise keeps the second host's engines from what its stack would not know, and holds the wire to the standard.
func (w *world) disguise(from *host, p *wire.Packet) {
	_, greeting := p.Greeting()
	if p.IsReport() || greeting && w.stack == rxe {
		w.failf("%v with PSN %d is not for a standard peer", p.Opcode, p.PSN)
	}
	if greeting {
		p.Addr = 0
	}
	p.MigReq = from == w.hosts[1] && w.stack == nic
}

func (c conditions) lossless() bool {
	return !c.migrates && c.loss+c.duplication+c.reordering+c.corruption == 0 && c.jitter == 0 && c.bottleneck.frames+c.rxRing == 0
}

// plant is a fault that the checks must notice. The zero value is none.
type plant struct {
	controlIgnoresCopy, settleEarly, mergeSegments, lateAcks, separateLocks, endlessRoom bool
	sharedKeys, skipICRC, ignoreFence, loseCompletion, dropInline                        bool
	// rewrite sees each packet that leaves for the network.
	rewrite func(from *host, p *wire.Packet)
}

type world struct {
	cut bool // the primary path
	conditions
	plant
	rand     *rand.Rand
	now      Time
	hosts    [2]*host
	events   events
	serial   int
	nested   bool
	ends     []*end
	overruns int   // of RX rings
	err      error // the first broken promise
}

func (w *world) failf(format string, args ...any) {
	if w.err == nil {
		w.err = fmt.Errorf(format, args...)
	}
}

type event struct {
	at     Time
	serial int
	run    func()
}

type events []event

func (e events) Len() int      { return len(e) }
func (e events) Swap(i, j int) { e[i], e[j] = e[j], e[i] }
func (e *events) Push(x any)   { *e = append(*e, x.(event)) }

func (e events) Less(i, j int) bool {
	return e[i].at < e[j].at || e[i].at == e[j].at && e[i].serial < e[j].serial
}

func (e *events) Pop() any {
	last := (*e)[len(*e)-1]
	*e = (*e)[:len(*e)-1]
	return last
}

func (w *world) after(d Time, run func()) {
	w.serial++
	heap.Push(&w.events, event{w.now + d, w.serial, run})
}

// someTime is spread over the orders of magnitude from a microsecond to about a millisecond.
func (w *world) someTime() Time {
	return Time(w.rand.Int64N(int64(2*time.Microsecond) << w.rand.IntN(10)))
}

type host struct {
	world        *world
	addr         netip.Addr
	link         Link
	nodes        []*node
	ends         map[wire.QPN]*end
	stalledUntil Time // its workers have no core
	*arena
}

func (w *world) other(h *host) *host { return w.hosts[1-slices.Index(w.hosts[:], h)] }

func newWorld(r *rand.Rand, c conditions, p plant) *world {
	w := &world{conditions: c, plant: p, rand: r, now: time.Second}
	fabric := new(Switch)
	for i := range w.hosts {
		h := &host{world: w, addr: netip.AddrFrom4([4]byte{192, 0, 2, byte(1 + i)}), arena: newArena(), ends: map[wire.QPN]*end{}}
		h.link.QPs = ids.New[*QP]()
		h.link.Groups.Store(&map[netip.Addr][]*QP{})
		h.link.PathMTU.Store(wire.MaxPathMTU)
		if c.onSwitch {
			h.link.Switch = fabric
			fabric.SetAddresses(&h.link, []netip.Addr{h.addr})
		}
		for range c.engines {
			n := &node{host: h}
			n.engine = New(Config{Link: &h.link, Receivers: []port.Receiver{n}, Sender: n, Quantum: c.quantum, Window: c.window, Wake: n.wake})
			h.nodes = append(h.nodes, n)
		}
		w.hosts[i] = h
	}
	return w
}

func (w *world) close() {
	for _, h := range w.hosts {
		h.close()
	}
}

// node is a worker: it is an engine's owner, RX queue, sender and copier.
type node struct {
	host    *host
	engine  *Engine
	asleep  bool
	readyAt Time // when it is awake, the end of its last step; else its deadline
	inCopy  bool // and not replaced

	arrived    []port.Datagram
	leaving    int // frames in the TX ring
	wireFreeAt Time
	departed   uint32
	calls      int // requests and copies
	futile     int // steps in a row without any work
}

func (n *node) work() int {
	c := &n.engine.counters
	return n.calls + int(c[transport.SentPackets]+c[transport.ReceivedPackets]+c[transport.ReceivedFrames])
}

func (n *node) wake() {
	if n.asleep {
		n.asleep, n.readyAt = false, n.host.world.now
		n.engine.Wake()
	}
}

func (n *node) submit(r Request) {
	n = n.host.nodes[n.engine.Submit(&r).index] // that of its QP, which may have moved
	n.calls++
	if w := n.host.world; w.rand.IntN(2) == 0 { // the caller finds the engine free
		n.engine.ServeRequests(w.now)
	}
	n.wake()
}

const (
	stepTime   = time.Microsecond
	packetTime = 400 * time.Nanosecond
	maxFutile  = 200 // more than a stream has messages, each of which a step may only flush
)

func (n *node) step() {
	w, before := n.host.world, n.work()
	n.wake()
	busy := n.engine.Step(w.now, n)
	n.readyAt = w.now + stepTime + max(w.slowness, 1)*packetTime*Time(n.work()-before)
	if !busy && len(n.arrived) == 0 {
		n.asleep = n.engine.Sleep()
		if n.asleep {
			n.readyAt = n.engine.Deadline()
		} else {
			n.engine.Wake()
		}
	}
	n.futile++
	if n.asleep || n.work() != before {
		n.futile = 0
	}
	if n.futile > maxFutile {
		w.failf("promise 6: an engine spins")
	}
}

// tick runs what is due, and moves the clock on to what is next, but not past limit.
func (w *world) tick(limit Time) {
	for len(w.events) > 0 && w.events[0].at <= w.now {
		heap.Pop(&w.events).(event).run()
	}
	for _, h := range w.hosts {
		for _, n := range h.nodes {
			if max(n.readyAt, h.stalledUntil) <= w.now && !n.inCopy {
				n.step()
			}
		}
	}
	for _, e := range w.ends {
		e.reap()
		e.post()
	}
	next := limit
	if len(w.events) > 0 {
		next = min(next, w.events[0].at)
	}
	for _, h := range w.hosts {
		for _, n := range h.nodes {
			if !n.inCopy {
				next = min(next, max(n.readyAt, h.stalledUntil))
			}
		}
	}
	w.now = max(next, w.now)
}

func (w *world) run(d Time) {
	for limit := w.now + d; w.now < limit && w.err == nil; {
		w.tick(limit)
	}
}

// meanwhile lets the rest of the world go on, in the middle of a copy.
func (w *world) meanwhile() {
	if w.nested || w.rand.Float64() >= w.slowCopies {
		return
	}
	w.nested = true
	w.run(w.someTime())
	w.nested = false
}

// Copy makes the copy at once, or while the watchdog replaces the goroutine, or in the background.
func (n *node) Copy(c *Copy) bool {
	w := n.host.world
	n.calls++
	delay := c.Client.SlowUntil // the simulation keeps there how long a client's pages take
	if delay == 0 && w.rand.Float64() >= w.slowCopies {
		n.inCopy = w.rand.IntN(2) == 0
		done := c.Batch.Try() == nil
		n.inCopy = false
		if done {
			return true
		}
	}
	if w.settleEarly && c.kind == placing {
		n.engine.settle(c.qps[0])
		return false // that has spoilt the batch
	}
	n.copyLater(c, max(delay, w.someTime()))
	return false
}

func (n *node) copyLater(c *Copy, delay Time) {
	n.host.world.after(delay, func() {
		if c.Batch.Try() != nil {
			n.copyLater(c, 10*time.Microsecond)
			return
		}
		n.submit(Request{Run: func(control Control) { control.Copied(c) }})
	})
}

func (n *node) Receive(out []port.Datagram) []port.Datagram {
	count := min(len(n.arrived), 1+n.host.world.rand.IntN(64))
	out, n.arrived = append(out, n.arrived[:count]...), n.arrived[count:]
	return out
}

const spareFrames = 8

func (n *node) Room() (data, all int) {
	if n.host.world.endlessRoom {
		return 1 << 20, 1 << 20
	}
	all = n.host.world.txRing - n.leaving
	return max(all-spareFrames, 0), all
}

func (n *node) Flush() bool      { return true }
func (n *node) Departed() uint32 { return n.departed }

func (n *node) Send(path *port.Path, original *wire.Packet, _ int) ([]byte, uint16) {
	w, p := n.host.world, *original
	if n.leaving == w.txRing {
		w.failf("promise 6: %v was given to a full TX ring", p.Opcode)
		return nil, 0
	}
	if w.stack != roced {
		w.disguise(n.host, &p)
	}
	if w.rewrite != nil {
		w.rewrite(n.host, &p)
	}
	w.checkAck(n.host, &p)
	d := port.Datagram{IPUDP: slices.Clone(path.IPUDP()), Payload: make([]byte, p.Size()), Segment: p.Size()}
	d.IPUDP.Seed(p.Size()).Encode(d.Payload, &p)
	n.leaving++
	n.wireFreeAt = max(n.wireFreeAt, w.now) + w.frameTime
	w.after(n.wireFreeAt-w.now, func() {
		n.leaving--
		n.departed++
		w.carry(n.host, d, w.lateAcks && p.Opcode == wire.OpAck)
	})
	return d.Payload, 0
}

const latency = 10 * time.Microsecond

// carry takes a frame to the other host's first RX queue.
func (w *world) carry(from *host, d port.Datagram, late bool) {
	to, narrows := w.other(from).nodes[0], &w.bottleneck
	if from == w.hosts[1] {
		narrows = &w.bottleneckBack
	}
	if src, _ := d.IPUDP.Addrs(); src == from.addr && w.cut {
		return
	}
	for copies := 1; copies > 0; copies-- {
		if w.rand.Float64() < w.duplication {
			copies++
		}
		if w.rand.Float64() < w.loss {
			continue
		}
		arriving, delay := d, latency+w.delay
		if w.jitter > 0 {
			delay += Time(w.rand.Int64N(int64(2*w.jitter))) - w.jitter
		}
		if narrows.frames > 0 {
			wait, admitted := narrows.admit(w.now)
			if !admitted {
				continue
			}
			delay += wait
		}
		if w.rand.Float64() < w.corruption {
			arriving.Payload = slices.Clone(d.Payload)
			arriving.Payload[5+w.rand.IntN(len(d.Payload)-5)] ^= 1 << w.rand.IntN(8)
			if n := len(d.Payload); w.skipICRC {
				binary.LittleEndian.PutUint32(arriving.Payload[n-wire.ICRCLen:], d.IPUDP.Seed(n).Sum(arriving.Payload))
			}
		}
		if late || w.rand.Float64() < w.reordering {
			delay += 5 * w.someTime()
		}
		w.after(delay, func() {
			if w.rxRing > 0 && len(to.arrived) == w.rxRing {
				w.overruns++
				return
			}
			to.arrived = append(to.arrived, arriving)
			to.wake()
		})
	}
}

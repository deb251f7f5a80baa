package engine

import (
	"bytes"
	"cmp"
	"sync/atomic"
	"time"

	"github.com/roced/roced/dataplane/internal/ids"
	"github.com/roced/roced/dataplane/internal/memory"
	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

const (
	testPD     = 7
	testQKey   = 0x1234
	testSGEs   = 4
	testInline = testSGEs * abi.SGEBytes
	entryBytes = 512
	allAccess  = rdma.AccessLocalWrite | rdma.AccessRemoteWrite | rdma.AccessRemoteRead | rdma.AccessRemoteAtomic | rdma.AccessFlushGlobal
)

// program is a client on all the engines of its host.
type program struct {
	host       *host
	mapped     bool
	inline     bool // its polls place short messages
	space      *memory.Space
	doorbells  *abi.Doorbells
	ahs        *ids.Table[*AH]
	clients    []*Client
	slots      int
	counterKey uint32
}

func (h *host) newProgram(mapped bool) *program {
	p := &program{host: h, mapped: mapped, ahs: ids.New[*AH](), doorbells: abi.OpenDoorbells(h.doorbellArea())}
	p.space = memory.NewSpace(nil, true)
	if !mapped {
		p.space = memory.NewSpace(&addressSpace{h, h.top}, false)
	}
	p.counterKey = p.register(h.counter).Key()
	for i, n := range h.nodes {
		client := n.engine.NewClient(p.doorbells.Bell(i), p.doorbells.Waiters(), p.ahs)
		n.do(Request{Run: func(c Control) { c.AddClient(client) }})
		p.clients = append(p.clients, client)
	}
	return p
}

// do runs a request that cannot have to wait.
func (n *node) do(r Request) {
	n.submit(r)
	n.engine.ServeRequests(n.host.world.now)
}

func (p *program) register(b []byte) *memory.Region {
	return must(p.space.Register(memory.RegionSpec{PD: testPD, Addr: addrOf(b), IOVA: addrOf(b), Length: uint64(len(b)), Access: allAccess}))
}

// shape is what the two ends of a connection have in common.
type shape struct {
	kind      rdma.QPType
	mtu       rdma.MTU
	psn       wire.PSN
	depth     int
	rdAtomic  uint8
	ringStart uint32
	xrc       rdma.QPType // the type of its QP, if that is an end of XRC. Its kind is then RC
	crowded   bool        // its rings are small, and a crowd looks after it
}

// end is a QP with its rings, and the traffic that it sends.
type end struct {
	shape
	stream
	world      *world
	program    *program
	peer       *end
	worker     int
	qp         *QP
	ah         uint32
	srqs       []uint32 // of an XRC receive QP
	sq, rq, cq abi.Ring
	buffers    []byte // all that its requests, and its peer's, name
	region     *memory.Region
}

func newRing(depth, entryBytes int) abi.Ring {
	return abi.NewRing(make([]byte, abi.RingBytes(depth, entryBytes)), depth, entryBytes)
}

func (p *program) newEnd(s shape) *end {
	h := p.host
	e := &end{shape: s, world: h.world, program: p, worker: h.world.rand.IntN(len(h.nodes))}
	receives := 63
	if s.crowded {
		receives = s.depth
	} else {
		h.world.ends = append(h.world.ends, e)
	}
	e.sq, e.rq, e.cq = newRing(s.depth, entryBytes), newRing(max(s.depth, receives), entryBytes), newRing(4*receives+3, abi.WCBytes)
	if p.inline {
		e.cq = newRing(e.cq.Cap(), abi.CompletionBytes)
	}
	e.sq.SetProducer(s.ringStart)
	if s.xrc == 0 {
		e.rq.SetProducer(s.ringStart)
	}
	number, _ := h.link.QPs.Add()
	ignore := func(rdma.EventType) {}
	cq := transport.NewCQ(e.cq, new(abi.Arm), p.doorbells.Waiters(), nil, ignore)
	config := transport.Config{
		Type: cmp.Or(s.xrc, s.kind), Number: wire.QPN(number), PD: testPD, Memory: p.space, SQ: e.sq, RQ: transport.NewRecvQueue(e.rq, testPD, testSGEs),
		SendCQ: cq, RecvCQ: cq, MaxSendSGE: testSGEs, MaxInline: testInline, MaxMessage: 1 << 31,
		OnEvent: ignore, OnFirstPacket: func() {}, OnFailure: e.failed,
	}
	if s.xrc == rdma.QPTypeXRCRecv {
		e.makeDomain(&config)
	}
	e.qp = p.clients[e.worker].NewQP(p.slots, config)
	p.slots++
	e.node().do(Request{QP: e.qp, Run: Control.AddQP})
	h.link.QPs.Set(number, e.qp)
	h.ends[e.qp.number] = e
	return e
}

func (e *end) host() *host { return e.program.host }
func (e *end) node() *node { return e.host().nodes[e.worker] }

func (e *end) destination(a rdma.QPAttr) *Destination {
	to := &Destination{Flow: wire.Flow{Src: e.host().addr, Dst: e.peer.host().addr, HopLimit: 64}, Hop: new(atomic.Pointer[Hop])}
	if a.Address.Dst.IsValid() {
		to.Flow.Src, to.Flow.Dst = a.Address.Src, a.Address.Dst
	}
	to.Hop.Store(&Hop{Local: e.host() == e.peer.host()})
	return to
}

// connect takes the QP to RTS.
func (e *end) connect(peer *end) {
	e.peer = peer
	a := rdma.QPAttr{
		Access: allAccess, QKey: testQKey, Port: 1, PathMTU: e.mtu, DestQP: peer.qp.number, RQPSN: e.psn, SQPSN: e.psn, Timeout: 14,
		RetryCount: 7, RNRRetry: 7, MinRNRTimer: 8, MaxRdAtomic: e.rdAtomic, MaxDestRdAtomic: e.rdAtomic,
	}
	if w := e.world; w.stack != roced && Time(w.txRing)*w.frameTime > 100*time.Millisecond {
		a.Timeout = 16 // under reordering, go-back-N can fill the TX ring with READs that it asks for again
	}
	masks := [3]rdma.AttrMask{rdma.AttrPKeyIndex | rdma.AttrPort, 0, rdma.AttrSQPSN}
	if e.kind == rdma.QPTypeUD {
		masks[0] |= rdma.AttrQKey
		e.ah, _ = e.program.ahs.Add()
		e.program.ahs.Set(e.ah, &AH{PD: testPD, To: e.destination(a)})
	} else {
		masks[0] |= rdma.AttrAccess
		masks[1] = rdma.AttrAV | rdma.AttrPathMTU | rdma.AttrDestQP | rdma.AttrRQPSN
	}
	if e.kind == rdma.QPTypeRC {
		masks[1] |= rdma.AttrMaxDestRdAtomic | rdma.AttrMinRNRTimer
		masks[2] |= rdma.AttrTimeout | rdma.AttrRetryCount | rdma.AttrRNRRetry | rdma.AttrMaxRdAtomic
	}
	if e.world.migrates {
		masks[2] |= e.addAlternate(&a)
	}
	for i, mask := range masks {
		a.State = rdma.QPInit + rdma.QPState(i)
		e.node().do(Request{QP: e.qp, Run: func(c Control) { check(c.Modify(a, rdma.AttrState|mask, e.destination)) }})
	}
}

func (e *end) fillList(sges []rdma.SGE, pieces [][]byte) {
	for i, piece := range pieces {
		sges[i] = rdma.SGE{Addr: addrOf(piece), Length: uint32(len(piece)), LKey: e.region.Key()}
	}
}

// postSend reports false if the send queue is full.
func (e *end) postSend(m *message) bool {
	head, free := e.sq.Reserve()
	if free == 0 {
		return false
	}
	slot := e.sq.Slot(head)
	wqe := slot.Send()
	*wqe = abi.SendWQE{ID: m.id, Opcode: m.opcode, Flags: m.flags, Imm: m.imm, Args: m.args, Length: uint32(m.length), NumSGE: uint32(len(m.pieces))}
	if srqs := e.peer.srqs; srqs != nil {
		wqe.SRQ = pick(e.world.rand, srqs...)
	}
	if e.world.ignoreFence {
		wqe.Flags &^= rdma.SendFence
	}
	if m.flags&rdma.SendInline != 0 || m.opcode == rdma.WRAtomicWrite {
		copy(slot.Inline(), bytes.Join(m.pieces, nil))
	} else {
		e.fillList(slot.SendSGEs(), m.pieces)
	}
	if m.flags&abi.SendCopied != 0 {
		copy(slot.Inline()[abi.SGEBytes:], m.pieces[0])
	}
	switch key := cmp.Or(m.key, e.peer.region.Key()); {
	case e.kind == rdma.QPTypeUD:
		*wqe.Args.UD() = abi.UDArgs{QPN: uint32(e.peer.qp.number), QKey: testQKey, AH: e.ah}
	case m.opcode == rdma.WRFetchAdd || m.opcode == rdma.WRCompareSwap:
		wqe.Args.Atomic().RKey = key
	case m.opcode == rdma.WRFlush:
		wqe.Args.Flush().RKey = key
	default:
		wqe.Args.RDMA().RKey = key
	}
	e.sq.SetProducer(head + 1)
	e.ring()
	return true
}

func (e *end) ring() {
	if worker, wake := e.program.doorbells.Ring(abi.QPHandle(e.worker, e.qp.slot)); wake {
		e.node().wake()
		e.node().engine.Watch(e.program.clients[worker], e.world.now)
	}
}

func (e *end) postRecv(id uint64, pieces [][]byte) bool {
	head, free := e.rq.Reserve()
	if free == 0 {
		return false
	}
	slot := e.rq.Slot(head)
	*slot.Recv() = abi.RecvWQE{ID: id, NumSGE: uint32(len(pieces))}
	e.fillList(slot.RecvSGEs(), pieces)
	e.rq.SetProducer(head + 1)
	if e.rq.Flushing() {
		e.ring()
	}
	return true
}

// control submits a request for the QP, and calls returned when it has run.
func (e *end) control(run func(Control), returned func()) {
	r := Request{QP: e.qp, Run: func(c Control) {
		run(c)
		e.reap()
		returned()
	}}
	r.DuringCopy = e.world.controlIgnoresCopy
	e.node().submit(r)
}

func (e *end) moveTo(state rdma.QPState, returned func()) {
	e.control(func(c Control) { _ = c.Modify(rdma.QPAttr{State: state}, rdma.AttrState, nil) }, returned) // a failed QP refuses some
}

func (e *end) takeAllBack() {
	e.reap()
	e.peer.reap()
	e.stopped = true
	e.host().takeBack(e.buffers)
}

// disturbances are what a program does to a QP in the middle of its traffic.
var disturbances = []func(e *end){
	func(e *end) { e.moveTo(rdma.QPError, e.expectAllComplete) },
	func(e *end) { e.moveTo(rdma.QPReset, e.takeAllBack) },
	func(e *end) { e.control(Control.Destroy, e.takeAllBack) },
	func(e *end) { e.control(func(c Control) { c.Fail("an operator did it") }, e.expectAllComplete) },
	(*end).deregister,
	func(e *end) {
		if len(e.buffers) > 0 && !e.program.mapped && !e.program.inline {
			e.host().mark(e.buffers[e.world.rand.IntN(len(e.buffers)):][:1], unmapped)
		}
	},
}

func (e *end) deregister() {
	check(e.region.Revoke())
	left := len(e.program.clients)
	for i, client := range e.program.clients {
		r := Request{After: client, Run: func(Control) {
			left--
			if left == 0 {
				e.takeAllBack()
			}
		}}
		if e.world.controlIgnoresCopy {
			r.After = nil
		}
		e.host().nodes[i].submit(r)
	}
}

// pause does no harm: the QP drains, and goes on.
func (e *end) pause() {
	e.moveTo(rdma.QPSQD, func() {
		e.world.after(e.world.someTime(), func() { e.moveTo(rdma.QPRTS, func() {}) })
	})
}

package transport

import (
	"bytes"
	"math/rand/v2"
	"net/netip"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/dataplane/internal/memory"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

const (
	minProbeWait = 2 * time.Millisecond
	testPD       = 7
	testSGEs     = 4
	testInline   = testSGEs * abi.SGEBytes
	arenaBytes   = 4 << 20
	allAccess    = rdma.AccessLocalWrite | rdma.AccessRemoteWrite | rdma.AccessRemoteRead | rdma.AccessRemoteAtomic |
		rdma.AccessMWBind | rdma.AccessFlushGlobal
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func check(err error) { must(0, err) }

// setup is what a test chooses about a pair of QPs.
type setup struct {
	Type     rdma.QPType
	MTU      rdma.MTU
	PSN      wire.PSN
	Depth    int
	Window   int
	RdAtomic uint8
	Quota    int
	Unmapped bool // reach the memory through /proc/self/mem
	tweak    func(*rdma.QPAttr)
}

var plain = setup{Type: rdma.QPTypeRC, MTU: rdma.MTU1024, PSN: 100, Depth: 15, Window: 64, RdAtomic: 4, Quota: 32}

// end is one QP with its client's memory and queues.
type end struct {
	*QP
	net            *network
	peer           *end
	turn           Turn
	counters       Counters
	quota          int
	space          *memory.Space
	region         *memory.Region
	mem            []byte
	used           int
	sq, rq         abi.Ring
	sendCQ, recvCQ abi.Ring
	events         []rdma.EventType
	inbox          [][]byte
}

// network carries packets between two ends, in simulated time.
type network struct {
	a, b     *end
	now      Time
	rand     *rand.Rand
	arrivals []arrival
	headers  wire.IPUDP

	lossy bool // nothing arrives
	// filter sees each packet as it is sent, may change it, and reports whether it travels.
	filter func(from *end, p *wire.Packet) bool
}

type arrival struct {
	at     Time
	to     *end
	packet []byte
}

func newRing(depth, entryBytes int) abi.Ring {
	return abi.NewRing(make([]byte, abi.RingBytes(depth, entryBytes)), depth, entryBytes)
}

func newNetwork(s setup, seed uint64) *network {
	flow := wire.Flow{Src: netip.MustParseAddr("192.0.2.1"), Dst: netip.MustParseAddr("192.0.2.2"), HopLimit: 64}
	n := &network{now: time.Second, rand: rand.New(rand.NewPCG(seed, 1)), headers: flow.Append(nil)}
	n.a, n.b = n.newEnd(s, 0x111, 0x222), n.newEnd(s, 0x222, 0x111)
	n.a.peer, n.b.peer = n.b, n.a
	return n
}

func (n *network) close() {
	for _, e := range []*end{n.a, n.b} {
		e.space.Close()
		check(unix.Munmap(e.mem))
	}
}

func (n *network) newEnd(s setup, qpn, dest wire.QPN) *end {
	e := &end{
		net: n, quota: s.Quota, sq: newRing(s.Depth, abi.SendWQEBytes+testInline), rq: newRing(s.Depth, abi.RecvWQEBytes+testInline),
		sendCQ: newRing(2*s.Depth+1, abi.WCBytes), recvCQ: newRing(2*s.Depth+1, abi.WCBytes),
		mem: must(unix.Mmap(-1, 0, arenaBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)),
	}
	if s.Unmapped {
		e.space = memory.NewSpace(must(memory.OpenProcess(must(os.OpenFile("/proc/self/mem", os.O_RDWR, 0)), must(os.Open("/proc/self/maps")))), false)
	} else {
		e.space = memory.NewSpace(nil, true)
	}
	e.region = e.register(e.mem, testPD, allAccess)
	e.turn = Turn{Out: e, Counters: &e.counters, Now: n.now, Batch: new(memory.Batch)}
	onEvent := func(event rdma.EventType) { e.events = append(e.events, event) }
	e.QP = New(Config{
		Type: s.Type, Number: qpn, PD: testPD, Memory: e.space, SQ: e.sq, RQ: NewRecvQueue(e.rq, testPD, testSGEs),
		SendCQ: NewCQ(e.sendCQ, new(abi.Arm), new(abi.Waiters), nil, onEvent), RecvCQ: NewCQ(e.recvCQ, new(abi.Arm), new(abi.Waiters), nil, onEvent),
		MaxSendSGE: testSGEs, MaxInline: testInline, MaxMessage: 1 << 31, MaxWindow: s.Window, MaxWindowBytes: 1 << 20,
		OnEvent: onEvent, OnFirstPacket: func() {}, OnFailure: func(string) {},
	})
	a := rdma.QPAttr{
		Access: allAccess, QKey: 0x1234, Port: 1, PathMTU: s.MTU, DestQP: dest, RQPSN: s.PSN, SQPSN: s.PSN, Timeout: 14,
		RetryCount: 7, RNRRetry: 7, MinRNRTimer: 8, MaxRdAtomic: s.RdAtomic, MaxDestRdAtomic: s.RdAtomic,
	}
	if s.tweak != nil {
		s.tweak(&a)
	}
	e.raise(a, rdma.QPRTS)
	e.resp.msn = wire.Mask24 - 2
	return e
}

// raise takes the QP through the states up to one.
func (e *end) raise(a rdma.QPAttr, to rdma.QPState) {
	has := map[rdma.QPType]rdma.AttrMask{rdma.QPTypeRC: reliableAttrs, rdma.QPTypeUC: connectedAttrs, rdma.QPTypeUD: datagramAttrs}[e.cfg.Type]
	e.Share(new(Path), new(HeldBytes))
	for a.State = e.attr.State + 1; a.State <= to; a.State++ {
		check(e.Modify(&e.turn, a, rdma.AttrState|has&transitions[[2]rdma.QPState{a.State - 1, a.State}].required))
	}
}

func addrOf(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }

func (e *end) register(b []byte, pd uint32, access rdma.Access) *memory.Region {
	return must(e.space.Register(memory.RegionSpec{PD: pd, Addr: addrOf(b), IOVA: addrOf(b), Length: uint64(len(b)), Access: access}))
}

// alloc returns fresh memory, with a gap of zeros before it.
func (e *end) alloc(n int) []byte {
	e.used = (e.used + 15) &^ 7
	b := e.mem[e.used:][: n : n+1]
	e.used += n
	return b
}

func (e *end) filled(n int) []byte {
	b := e.alloc(n)
	for i := range b {
		b[i] = byte(1 + e.net.rand.IntN(255))
	}
	return b
}

// request is a send work request.
type request struct {
	id     uint64
	opcode rdma.WROpcode
	flags  rdma.SendFlags
	imm    uint32
	args   abi.WQEArgs
	pieces [][]byte
	key    uint32 // 0 for the key of the end's region
}

func (e *end) to(remote []byte) (args abi.WQEArgs) {
	*args.RDMA() = abi.RDMAArgs{Addr: addrOf(remote), RKey: e.peer.region.Key()}
	return args
}

func (e *end) fillList(sges []rdma.SGE, pieces [][]byte, key uint32) {
	if key == 0 {
		key = e.region.Key()
	}
	for i, piece := range pieces {
		sges[i] = rdma.SGE{Addr: addrOf(piece), Length: uint32(len(piece)), LKey: key}
	}
}

func (e *end) post(r request) bool {
	head, free := e.sq.Reserve()
	if free == 0 {
		return false
	}
	slot, data := e.sq.Slot(head), bytes.Join(r.pieces, nil)
	*slot.Send() = abi.SendWQE{ID: r.id, Opcode: r.opcode, Flags: r.flags, Imm: r.imm, Args: r.args, Length: uint32(len(data)), NumSGE: uint32(len(r.pieces))}
	if r.flags&rdma.SendInline != 0 || r.opcode == rdma.WRAtomicWrite {
		copy(slot.Inline(), data)
	} else {
		e.fillList(slot.SendSGEs(), r.pieces, r.key)
	}
	e.sq.SetProducer(head + 1)
	return true
}

func (e *end) postRecv(id uint64, pieces ...[]byte) bool {
	head, free := e.rq.Reserve()
	if free == 0 {
		return false
	}
	slot := e.rq.Slot(head)
	*slot.Recv() = abi.RecvWQE{ID: id, NumSGE: uint32(len(pieces))}
	e.fillList(slot.RecvSGEs(), pieces, 0)
	e.rq.SetProducer(head + 1)
	return true
}

func poll(cq *abi.Ring) (wcs []rdma.WC) {
	tail, ready := cq.Peek()
	for n := range uint32(ready) {
		wcs = append(wcs, *cq.Slot(tail + n).WC())
	}
	cq.SetConsumer(tail + uint32(ready))
	return wcs
}

const testAH = 9

func (e *end) Address(handle uint32) int {
	if handle != testAH {
		return 0
	}
	return 1024
}

func (e *end) Send(original *wire.Packet) {
	n, p := e.net, *original
	if n.filter != nil && !n.filter(e, &p) || n.lossy {
		return
	}
	n.arrivals = append(n.arrivals, arrival{n.now + 10*time.Microsecond, e.peer, append(p.Append(nil), make([]byte, wire.ICRCLen)...)})
}

func (e *end) SendRun(p *wire.Packet, run wire.Run) {
	for i := range run.Count {
		p.PSN, p.Payload, p.AckReq = p.PSN.Add(1), run.Payload(i), false
		e.Send(p)
	}
}

func (e *end) SendRxeFlush(*wire.Packet) {}

// step takes the QP through the calls that the package's comment describes, and reports whether it wants more at once.
func (e *end) step() bool {
	n, t := e.net, &e.turn
	t.Now, t.Quota, t.Credit = n.now, e.quota, 1<<20
	for _, b := range e.inbox {
		var p wire.Packet
		if p.Parse(b) == nil {
			e.Receive(t, &p, n.headers.IP())
		}
	}
	e.inbox = e.inbox[:0]
	e.Resume(t)
	t.Batch.Run()
	e.Settle(t)
	t.Batch.Reset()
	if e.Deadline() <= t.Now {
		e.Expire(t)
	}
	t.Quota = e.quota
	next := e.Transmit(t)
	if next == NeedLoad {
		t.Batch.Run()
		next = e.Transmit(t)
		t.Batch.Reset()
	}
	return next != Idle || e.Backlogged()
}

// step moves to the next event, but not past limit.
func (n *network) step(limit Time) {
	busyA, busyB := n.a.step(), n.b.step()
	next := min(n.a.Deadline(), n.b.Deadline(), limit)
	if len(n.arrivals) > 0 {
		next = min(next, n.arrivals[0].at)
	}
	if busyA || busyB {
		next = n.now
	}
	n.now = max(next, n.now+time.Microsecond)
	for len(n.arrivals) > 0 && n.arrivals[0].at <= n.now {
		f := n.arrivals[0]
		n.arrivals = n.arrivals[1:]
		f.to.inbox = append(f.to.inbox, f.packet)
	}
}

func (n *network) run(d time.Duration) {
	for limit := n.now + d; n.now < limit; {
		n.step(limit)
	}
}

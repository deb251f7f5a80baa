package engine

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"slices"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// message is one work request, and what must come of it.
type message struct {
	id     uint64 // its place in its stream
	opcode rdma.WROpcode
	flags  rdma.SendFlags
	imm    uint32
	args   abi.WQEArgs
	key    uint32 // the R_Key, if it is not that of the peer's region
	pieces [][]byte
	length int
	endPSN wire.PSN

	want      []byte   // nil once it has been checked
	target    [][]byte // where want must appear
	room      [][]byte // of the receive that it uses
	receives  bool
	feedsNext bool // a READ whose data the next message sends
	after     int  // how many of the peer's messages had been received when it was posted
}

func (m *message) signalled() bool { return m.flags&rdma.SendSignaled != 0 }

// stream is what an end sends, and how far that has come.
type stream struct {
	messages, receives        []*message
	posted, completed         int
	recvPosted, recvCompleted int // of receives, at the peer
	delivered                 int // messages up to the last that the peer has received
	acked                     int // messages that the peer has acknowledged on the wire
	postAt, recvAt            Time
	counter                   []byte // a word at the peer that only this stream changes
	atomics                   uint64

	disturbed bool // errors may happen
	stopped   bool // the program has taken everything back
	paced     bool
}

func (e *end) failed(cause string) {
	if !e.disturbed {
		e.world.failf("a QP failed: %s", cause)
	}
}

func (e *end) alloc(n int) []byte { return e.take(n, 8+e.world.rand.IntN(2)*e.world.rand.IntN(8)) }

// take returns the next n bytes of the end's buffers, after a gap from an aligned place.
func (e *end) take(n, gap int) []byte {
	at := len(e.buffers)
	if gap > 0 {
		at = (at+7)&^7 + gap
	}
	e.buffers = e.buffers[:at+n]
	e.host().mark(e.buffers[at:], inUse)
	return e.buffers[at:]
}

func (e *end) filled(n int) []byte {
	b := e.alloc(n)
	for i := range b {
		b[i] = byte(1 + e.world.rand.IntN(poison-1))
	}
	return b
}

// cut returns n bytes in up to count pieces.
func (e *end) cut(n, count int, alloc func(int) []byte) (pieces [][]byte) {
	for left := e.world.rand.IntN(count); left > 0; left-- {
		pieces = append(pieces, alloc(e.world.rand.IntN(n+1)))
		n -= len(pieces[len(pieces)-1])
	}
	return append(pieces, alloc(n))
}

func (e *end) append(m *message) {
	r, start := e.world.rand, e.psn
	if n := len(e.messages); n > 0 {
		start = e.messages[n-1].endPSN
	}
	m.id, m.imm, m.endPSN = uint64(len(e.messages)), r.Uint32(), start.Add(max(1, (m.length+e.mtu.Bytes()-1)/e.mtu.Bytes()))
	m.flags |= pick(r, 0, rdma.SendSignaled) | pick(r, 0, 0, 0, rdma.SendFence) | pick(r, 0, rdma.SendSolicited)
	e.messages = append(e.messages, m)
	if m.receives {
		e.receives = append(e.receives, m)
	}
}

var opcodesOf = map[rdma.QPType][]rdma.WROpcode{
	rdma.QPTypeUD:      {rdma.WRSendImm},
	rdma.QPTypeUC:      {rdma.WRSendImm, rdma.WRWrite, rdma.WRWriteImm},
	rdma.QPTypeXRCSend: {rdma.WRSend, rdma.WRSendImm, rdma.WRWrite, rdma.WRWriteImm, rdma.WRRead, rdma.WRRead, rdma.WRFetchAdd, rdma.WRCompareSwap},
	rdma.QPTypeRC: {
		rdma.WRSend, rdma.WRSendImm, rdma.WRWrite, rdma.WRWrite, rdma.WRWriteImm, rdma.WRRead, rdma.WRRead,
		rdma.WRFetchAdd, rdma.WRFetchAdd, rdma.WRCompareSwap, rdma.WRAtomicWrite, rdma.WRFlush,
	},
}

// addMessage makes up a request.
func (e *end) addMessage() {
	r, mtu := e.world.rand, e.mtu.Bytes()
	n := pick(r, 0, 1, r.IntN(testInline), r.IntN(256), mtu-1, mtu, mtu+1, r.IntN(4*mtu), r.IntN(8*mtu))
	if e.kind == rdma.QPTypeRC && mtu == 256 && r.IntN(60) == 0 {
		n = (256 + r.IntN(20)) * mtu // a READ is then asked for in parts
	}
	m := &message{opcode: pick(r, opcodesOf[cmp.Or(e.xrc, e.kind)]...), length: n}
	switch m.opcode {
	case rdma.WRRead:
		m = e.makeRead(m)
	case rdma.WRFetchAdd, rdma.WRCompareSwap:
		e.makeAtomic(m)
	case rdma.WRFlush:
		m.length = 0
		*m.args.Flush() = abi.FlushArgs{Addr: addrOf(e.counter), Length: 8, Placement: rdma.FlushGlobal, Level: uint8(r.IntN(2))}
	default:
		e.makeSendOrWrite(m)
	}
	e.append(m)
}

func (e *end) makeRead(m *message) *message {
	source := e.peer.filled(m.length)
	m.args.RDMA().Addr, m.pieces = addrOf(source), e.cut(m.length, testSGEs, e.alloc)
	if e.world.rand.IntN(3) > 0 {
		m.want, m.target = bytes.Clone(source), m.pieces
		return m
	}
	// A fenced SEND of what the READ brings: the only check of both.
	m.feedsNext = true
	e.append(m)
	room := e.cut(m.length, testSGEs, e.peer.alloc)
	return &message{opcode: rdma.WRSend, flags: rdma.SendFence, pieces: m.pieces, length: m.length, want: bytes.Clone(source), receives: true, target: room, room: room}
}

func (e *end) makeAtomic(m *message) {
	m.length, m.pieces = 8, e.cut(8, testSGEs, e.filled)
	args := m.args.Atomic()
	if m.opcode == rdma.WRFetchAdd && e.world.rand.IntN(4) > 0 {
		args.Addr, args.CompareAdd, m.key = addrOf(e.peer.host().counter), 1, e.peer.program.counterKey
		return
	}
	args.Addr, args.CompareAdd = addrOf(e.counter), 1
	if m.opcode == rdma.WRCompareSwap {
		args.CompareAdd, args.Swap = e.atomics, e.atomics+1
	}
	m.want, m.target = binary.NativeEndian.AppendUint64(nil, e.atomics), m.pieces
	e.atomics++
}

func (e *end) makeSendOrWrite(m *message) {
	r := e.world.rand
	switch {
	case m.opcode == rdma.WRAtomicWrite:
		m.length = 8
	case e.kind == rdma.QPTypeUD:
		m.length = min(m.length, e.mtu.Bytes())
	}
	m.pieces = e.cut(m.length, testSGEs, e.filled)
	switch {
	case m.opcode == rdma.WRAtomicWrite:
	case m.length <= testInline && r.IntN(2) == 0:
		m.flags = rdma.SendInline
	case m.length <= 256 && len(m.pieces) == 1:
		m.flags = pick(r, 0, abi.SendCopied)
	}
	m.want, m.receives = bytes.Join(m.pieces, nil), m.opcode != rdma.WRWrite && m.opcode != rdma.WRAtomicWrite
	switch {
	case m.opcode == rdma.WRAtomicWrite:
		m.target = [][]byte{e.peer.take(8, 8)}
	case m.opcode == rdma.WRWrite || m.opcode == rdma.WRWriteImm:
		m.target = [][]byte{e.peer.take(m.length, pick(r, 0, 0, 11))}
		e.peer.host().writes = append(e.peer.host().writes, m)
	case e.kind != rdma.QPTypeRC:
		// Any later message may find this receive, if earlier ones are lost.
		m.room = [][]byte{e.peer.alloc(e.longest() + wire.GRHLen)}
	default:
		m.target = e.cut(m.length, testSGEs, e.peer.alloc)
		m.room = m.target
	}
	if m.opcode == rdma.WRWriteImm && e.kind != rdma.QPTypeRC {
		m.room = [][]byte{e.peer.alloc(e.longest())}
	}
	if m.target != nil {
		m.args.RDMA().Addr = addrOf(m.target[0])
	}
}

// longest is the most that a UC or UD message has.
func (e *end) longest() int {
	if e.kind == rdma.QPTypeUD {
		return e.mtu.Bytes()
	}
	return 8 * e.mtu.Bytes()
}

// post gives the QP what there is room for, and its peer the receives. Either may be late, and then the other waits.
func (e *end) post() {
	w := e.world
	for w.now >= e.recvAt && e.recvPosted < len(e.receives) && !e.peer.stopped {
		if !e.peer.postRecv(uint64(e.recvPosted), e.receives[e.recvPosted].room) {
			break
		}
		e.recvPosted++
		if e.kind == rdma.QPTypeRC && w.rand.IntN(6) == 0 {
			e.recvAt = e.later()
		}
	}
	for w.now >= e.postAt && e.posted < len(e.messages) && !e.stopped {
		m := e.messages[e.posted]
		m.after = e.peer.delivered
		if !e.postSend(m) {
			break
		}
		e.posted++
		if e.paced {
			e.postAt = e.later()
		}
	}
}

// later returns a time at which the world will tick.
func (e *end) later() Time {
	d := e.world.someTime()
	e.world.after(d, func() {})
	return e.world.now + d
}

func (e *end) reap() {
	for e.cq.Len() > 0 {
		tail := e.cq.Consumer()
		wc := *e.cq.Slot(tail).WC()
		if wc.Flags&abi.WCInline != 0 && wc.Status == rdma.WCSuccess && !e.stopped && !e.world.dropInline {
			in := e.cq.Slot(tail).InlineReceive()
			copy(e.host().mem[e.host().offset(in.To.Addr):], in.Data[:in.To.Length])
		}
		wc.Flags &^= abi.WCInline
		e.cq.SetConsumer(tail + 1)
		switch {
		case e.stopped || e.world.loseCompletion && e.world.rand.IntN(20) == 0:
		case wc.Status != rdma.WCSuccess && !e.disturbed:
			e.world.failf("request %d ended with %v", wc.ID, wc.Status)
		case wc.Opcode >= rdma.WCRecv:
			e.peer.received(wc)
		default:
			e.sent(wc)
		}
	}
}

// received takes the peer's completion of one of this end's messages.
func (e *end) received(wc rdma.WC) {
	w, to := e.world, e.peer
	if wc.ID != uint64(e.recvCompleted) || e.recvCompleted == e.recvPosted {
		w.failf("promise 1: receive %d completed in place of %d", wc.ID, e.recvCompleted)
		return
	}
	m := e.receives[e.recvCompleted]
	room := m.room
	defer to.host().takeBack(room...)
	e.recvCompleted++
	if wc.Status != rdma.WCSuccess {
		return
	}
	length, header := int(wc.Length), 0
	if e.kind == rdma.QPTypeUD {
		header = wire.GRHLen
	}
	if e.kind != rdma.QPTypeRC {
		m = e.receives[max(slices.IndexFunc(e.receives, func(m *message) bool { return m.imm == wc.Imm }), 0)]
		if m.opcode == rdma.WRSendImm {
			m.target = [][]byte{room[0][header:length]}
		}
	}
	if withImm := m.opcode != rdma.WRSend; length != header+m.length || (wc.Flags&rdma.WCWithImm != 0) != withImm || withImm && wc.Imm != m.imm {
		w.failf("message %d of %d bytes was received as %+v", m.id, m.length, wc)
	}
	e.verify(m, to)
	e.delivered = int(m.id) + 1
	if e.kind == rdma.QPTypeRC && w.lossless() && !e.disturbed {
		if i := slices.IndexFunc(to.messages[min(to.completed, m.after):m.after], (*message).signalled); i >= 0 {
			w.failf("promise 4: a reply came before message %d had completed", to.completed+i)
		}
	}
}

// sent takes the completion of a request, which vouches for the unsignalled ones before it.
func (e *end) sent(wc rdma.WC) {
	w := e.world
	if wc.ID < uint64(e.completed) || wc.ID >= uint64(e.posted) || wc.Status == rdma.WCSuccess && !e.messages[wc.ID].signalled() {
		w.failf("promise 1: request %d completed out of order", wc.ID)
		return
	}
	for ; uint64(e.completed) <= wc.ID; e.completed++ {
		m := e.messages[e.completed]
		if m.id < wc.ID && m.signalled() {
			w.failf("promise 1: request %d completed before %d", wc.ID, m.id)
		}
		if e.kind == rdma.QPTypeRC && wc.Status == rdma.WCSuccess {
			e.succeeded(m)
		}
		if !m.feedsNext {
			e.host().takeBack(m.pieces...)
		}
	}
}

func (e *end) succeeded(m *message) {
	switch {
	case m.receives:
		if slices.Index(e.receives, m) >= e.recvCompleted+e.peer.unreadReceives() && !e.peer.stopped {
			e.world.failf("promise 2: message %d completed before it was received", m.id)
		}
	case m.key != 0 && m.opcode == rdma.WRFetchAdd:
		e.peer.host().adds = append(e.peer.host().adds, binary.NativeEndian.Uint64(bytes.Join(m.pieces, nil)))
	case m.key != 0:
		e.world.failf("promise 8: a WRITE with another client's key succeeded")
	case m.opcode == rdma.WRRead || m.opcode == rdma.WRFetchAdd || m.opcode == rdma.WRCompareSwap:
		e.verify(m, e)
	default:
		e.verify(m, e.peer)
	}
}

func (e *end) unreadReceives() (count int) {
	tail, ready := e.cq.Peek()
	for i := range uint32(ready) {
		if e.cq.Slot(tail+i).WC().Opcode >= rdma.WCRecv {
			count++
		}
	}
	return count
}

func (m *message) placed() bool {
	return m.want == nil || bytes.Equal(bytes.Join(m.target, nil), m.want)
}

// verify checks a message's bytes when a completion first vouches for them, and
// then takes them back, so that placing them a second time would show.
func (e *end) verify(m *message, at *end) {
	if !m.placed() && !at.stopped {
		e.world.failf("message %d (opcode %d) is not intact", m.id, m.opcode)
	}
	if m.want != nil && (e.kind == rdma.QPTypeRC || e.world.duplication == 0) { // UC places a duplicate again
		at.host().takeBack(m.target...)
	}
	m.want = nil
}

// holdsInline reports whether a receive's message waits in the CQ.
func (e *end) holdsInline(id int) bool {
	tail, ready := e.cq.Peek()
	for i := range uint32(ready) {
		if wc := e.cq.Slot(tail + i).WC(); wc.Flags&abi.WCInline != 0 && wc.ID == uint64(id) {
			return true
		}
	}
	return false
}

// checkAck holds a packet that leaves a host against that host's memory.
func (w *world) checkAck(from *host, p *wire.Packet) {
	if !p.Mask().Has(wire.Response) {
		return
	}
	e, covered := w.other(from).ends[p.DestQP], p.PSN
	if p.Opcode.Is(wire.OpAck) && p.Syndrome.IsAck() || p.IsReport() {
		covered = covered.Add(1)
	}
	for ; e.acked < e.posted && e.messages[e.acked].endPSN.Sub(covered) <= 0 && !e.peer.stopped; e.acked++ {
		m := e.messages[e.acked]
		if (m.receives || m.opcode == rdma.WRWrite) && !m.placed() && !e.peer.holdsInline(slices.Index(e.receives, m)) {
			w.failf("promise 2: message %d was acknowledged before it was placed", m.id)
		}
	}
}

func (e *end) expectAllComplete() {
	if e.sq.Len() > 0 || e.srqs == nil && e.peer.recvCompleted < e.peer.recvPosted {
		e.world.failf("promise 1: requests are left in a QP that was moved to ERR")
	}
	e.takeAllBack()
}

func (e *end) done() bool {
	return e.stopped || e.peer.stopped || e.completed == len(e.messages) || e.disturbed && e.posted == len(e.messages) && e.sq.Len() == 0
}

// audit is called when all is quiet.
func (e *end) audit() {
	w := e.world
	switch status := e.qp.transport.Status(); {
	case !e.host().poisonIntact(e.buffers):
		w.failf("promise 1: memory was written after it was given back")
	case e.disturbed:
	case binary.NativeEndian.Uint64(e.counter) != e.atomics:
		w.failf("promise 5: %d atomics ran %d times", e.atomics, binary.NativeEndian.Uint64(e.counter))
	case status.Attr.State != rdma.QPRTS || status.SendQueued != 0 || e.qp.transport.Deadline() != Never:
		w.failf("the QP is not at rest: %+v", status)
	case e.qp.share != nil && e.qp.counted != 0:
		w.failf("a QP at rest holds credit")
	case w.lossless() && (e.recvCompleted < len(e.receives) || slices.ContainsFunc(e.messages, func(m *message) bool { return !m.placed() })):
		w.failf("promise 6: a message was lost on a network that loses none")
	}
}

// auditCounter checks that no two additions to the shared word saw the same value, and that none was lost.
func (h *host) auditCounter(exact bool) {
	total := binary.NativeEndian.Uint64(h.counter)
	slices.Sort(h.adds)
	n := len(h.adds)
	if len(slices.Compact(h.adds)) < n || n > 0 && h.adds[n-1] >= total || exact && total != uint64(n) {
		h.world.failf("promise 5: %d additions left %d, and returned %v", n, total, h.adds)
	}
}

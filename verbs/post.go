package verbs

import (
	"cmp"
	"fmt"
	"sync"
	"syscall"

	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/rdma"
)

// An Op is an operation.
type Op uint8

// The operations, with the fields of [SendWR] that each reads. RC has them all, UC
// has SEND and WRITE, and UD has OpSend and OpSendImm. An atomic operation works
// on 8 aligned bytes, which it reads as a uint64 in the host's byte order.
const (
	OpSend           Op = iota // sends the payload to the peer's next receive
	OpSendImm                  // the same, with Imm
	OpSendInvalidate           // the same, and revokes the peer's key Invalidate
	OpWrite                    // writes the payload at Remote
	OpWriteImm                 // the same, and completes one of the peer's receives with Imm
	OpRead                     // reads from Remote into Local and More
	OpCompareSwap              // stores Value at Remote if it holds Compare; Local gets what it held
	OpFetchAdd                 // adds Value at Remote; Local gets what it held
	OpAtomicWrite              // stores Value at Remote, all at once
	OpFlush                    // completes when earlier WRITEs to the range Flush at Remote are placed
	OpInvalidate               // revokes the local key Invalidate

	OpBind      // in completions only: [QP.PostBind]
	OpRecv      // in completions only: a SEND arrived
	OpRecvWrite // in completions only: a WRITE with immediate arrived
)

var opNames = map[Op]string{
	OpSend: "SEND", OpSendImm: "SEND with immediate", OpSendInvalidate: "SEND with invalidate",
	OpWrite: "WRITE", OpWriteImm: "WRITE with immediate", OpRead: "READ",
	OpCompareSwap: "compare-swap", OpFetchAdd: "fetch-add", OpAtomicWrite: "ATOMIC_WRITE", OpFlush: "FLUSH",
	OpInvalidate: "invalidate", OpBind: "bind", OpRecv: "receive", OpRecvWrite: "receive of a WRITE",
}

func (op Op) String() string { return nameOf(opNames, op, "operation") }

// opcodes holds the operations that PostSend takes.
var opcodes = [...]rdma.WROpcode{
	OpSend: rdma.WRSend, OpSendImm: rdma.WRSendImm, OpSendInvalidate: rdma.WRSendInv,
	OpWrite: rdma.WRWrite, OpWriteImm: rdma.WRWriteImm, OpRead: rdma.WRRead,
	OpCompareSwap: rdma.WRCompareSwap, OpFetchAdd: rdma.WRFetchAdd,
	OpAtomicWrite: rdma.WRAtomicWrite, OpFlush: rdma.WRFlush, OpInvalidate: rdma.WRLocalInv,
}

// SendFlags changes how a request is carried out.
type SendFlags uint8

// The flags of a request.
const (
	// Fence holds the request back until earlier READs and atomics have completed.
	Fence SendFlags = 1 << iota
	// Unsignaled gives no completion unless the request fails. It is known to be
	// done, and its place in the queue free, when a later request completes.
	Unsignaled
	// Solicited wakes a peer that sleeps in [CQ.WaitSolicited].
	Solicited
)

// bits returns enum ibv_send_flags, which has Fence and Solicited in the same places.
func (f SendFlags) bits() rdma.SendFlags {
	return rdma.SendFlags(f&(Fence|Unsignaled|Solicited)) ^ rdma.SendSignaled
}

// A SendWR is a work request for the send queue. The zero value sends an empty message.
type SendWR struct {
	ID    uint64 // comes back in the completion
	Op    Op
	Flags SendFlags

	// The payload is Local followed by More, or else Inline.
	Local SGE
	More  []SGE
	// Inline is copied by PostSend, so it needs no region and can be reused at
	// once. It holds up to [QPCaps.MaxInline] bytes, for a SEND or a WRITE.
	Inline []byte

	Remote         Remote
	Imm            uint32
	Invalidate     uint32 // an R_Key
	Compare, Value uint64
	Flush          FlushRange
	To             Destination // on UD
}

// A FlushRange says what a FLUSH covers.
type FlushRange struct {
	Length      uint32 // bytes from Remote
	WholeRegion bool   // instead of Length
	Persistent  bool   // the data must be durable, and not only visible
}

// A Destination is the UD QP that a message goes to.
type Destination struct {
	AH   *AH
	QP   uint32 // [MulticastQP] for a group
	QKey uint32
}

// MulticastQP is the number that stands for every QP attached to a group.
const MulticastQP = 0xffffff

// A RecvWR is a work request for a receive queue. The message fills Local and then More.
type RecvWR struct {
	ID    uint64 // comes back in the completion
	Local SGE
	More  []SGE
}

// A BindWR is a work request that binds a window to part of a region.
type BindWR struct {
	ID             uint64
	Flags          SendFlags
	Window         *Window
	Region         *Region // needs [AccessBindWindow]
	Offset, Length int     // a Length of 0 unbinds a window of type 1
	Access         Access  // the peer's rights
}

// spans joins a request's spans in buf.
func spans(buf []rdma.SGE, local SGE, more []SGE) []rdma.SGE {
	buf = buf[:0]
	if local != (SGE{}) {
		buf = append(buf, rdma.SGE{Addr: local.Addr, Length: local.Length, LKey: local.Key})
	}
	for _, s := range more {
		buf = append(buf, rdma.SGE{Addr: s.Addr, Length: s.Length, LKey: s.Key})
	}
	return buf
}

type recvQueue struct {
	mu   sync.Mutex
	impl backend.RecvQueue
	sgl  []rdma.SGE
}

func (q *recvQueue) post(owner *object, chain []RecvWR) error {
	if len(chain) == 0 {
		return nil
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if owner.closed.Load() {
		return &PostError{0, chain[0].ID, ErrClosed}
	}
	var refused error
	for i := 0; i < len(chain) && refused == nil; i++ {
		q.sgl = spans(q.sgl, chain[i].Local, chain[i].More)
		refused = q.impl.StageRecv(chain[i].ID, q.sgl)
	}
	n, err := q.impl.CommitRecv()
	if err := cmp.Or(err, refused); err != nil {
		return &PostError{n, chain[n].ID, withCause(err)}
	}
	return nil
}

// PostRecv posts a chain of receives. An error is a [*PostError].
func (qp *QP) PostRecv(chain ...RecvWR) error {
	if qp.srq != nil && len(chain) > 0 {
		return &PostError{0, chain[0].ID, withCause(invalid("the QP receives from an SRQ; post there"))}
	}
	return qp.recv.post(&qp.obj, chain)
}

type sendQueue struct {
	mu sync.Mutex
	wr backend.SendWR
}

// PostSend posts a chain of requests with one doorbell. If one cannot be
// posted, those before it still are, and the error is a [*PostError].
func (qp *QP) PostSend(chain ...SendWR) error {
	if len(chain) == 0 {
		return nil
	}
	qp.send.mu.Lock()
	defer qp.send.mu.Unlock()
	if qp.obj.closed.Load() {
		return &PostError{0, chain[0].ID, ErrClosed}
	}
	if qp.typ == UD {
		// No handle of the device is destroyed while a back end may read it.
		qp.obj.dev.handles.RLock()
		defer qp.obj.dev.handles.RUnlock()
	}
	var refused error
	for i := 0; i < len(chain) && refused == nil; i++ {
		refused = qp.translate(&chain[i])
		if refused == nil {
			refused = qp.stage()
		}
	}
	qp.send.wr.Inline = nil
	n, err := qp.impl.CommitSend()
	if err := cmp.Or(err, refused); err != nil {
		return &PostError{n, chain[n].ID, withCause(err)}
	}
	return nil
}

// stage adds qp.send.wr to the chain.
func (qp *QP) stage() error {
	if !qp.ready.Load() {
		return invalid("the QP is not ready to send; connect it first")
	}
	return qp.impl.StageSend(&qp.send.wr)
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%s: %w", fmt.Sprintf(format, args...), syscall.EINVAL)
}

// translate checks wr and puts it in qp.send.wr.
func (qp *QP) translate(wr *SendWR) error {
	if int(wr.Op) >= len(opcodes) || qp.typ != RC && !qp.typ.allows(wr.Op) {
		return invalid("%v cannot be posted to this %v QP", wr.Op, qp.typ)
	}
	b := &qp.send.wr
	b.ID, b.Opcode, b.Flags, b.Imm = wr.ID, opcodes[wr.Op], wr.Flags.bits(), wr.Imm
	b.RemoteAddr, b.RKey = wr.Remote.Addr, wr.Remote.Key
	b.SGL = spans(b.SGL, wr.Local, wr.More)
	if len(wr.Inline) > 0 {
		switch {
		case wr.Op > OpWriteImm || len(b.SGL) > 0:
			return invalid("Inline is for a SEND or a WRITE that has no spans")
		case len(wr.Inline) > qp.caps.MaxInline:
			return invalid("Inline has %d bytes, and the QP's MaxInline is %d", len(wr.Inline), qp.caps.MaxInline)
		}
		b.Inline = wr.Inline
		b.Flags |= rdma.SendInline
	}
	if len(b.SGL) > qp.caps.MaxSendSGE {
		return invalid("the request has %d spans, and the QP's MaxSendSGE is %d", len(b.SGL), qp.caps.MaxSendSGE)
	}
	if qp.typ == UD {
		return qp.address(wr.To)
	}
	return operands(b, wr)
}

func (qp *QP) address(to Destination) error {
	if to.AH == nil {
		return invalid("a UD request needs To.AH")
	}
	b := &qp.send.wr
	b.AH, b.DestQP, b.QKey = to.AH.impl, to.QP, to.QKey
	return to.AH.obj.usableOn(qp.obj.dev)
}

// operands fills in what only some operations have.
func operands(b *backend.SendWR, wr *SendWR) error {
	switch wr.Op {
	case OpSendInvalidate:
		b.Imm = wr.Invalidate
	case OpInvalidate:
		b.Imm, b.SGL = wr.Invalidate, b.SGL[:0]
	case OpCompareSwap, OpFetchAdd:
		if len(b.SGL) != 1 || b.SGL[0].Length != 8 {
			return invalid("%v needs one local span of 8 bytes", wr.Op)
		}
		b.CompareAdd, b.Swap = wr.Compare, wr.Value
		if wr.Op == OpFetchAdd {
			b.CompareAdd, b.Swap = wr.Value, 0
		}
		return aligned(wr)
	case OpAtomicWrite:
		b.Swap, b.SGL = wr.Value, b.SGL[:0]
		return aligned(wr)
	case OpFlush:
		b.Flush, b.SGL = backend.Flush{Length: wr.Flush.Length, Type: rdma.FlushGlobal}, b.SGL[:0]
		if wr.Flush.Persistent {
			b.Flush.Type = rdma.FlushPersistent
		}
		if wr.Flush.WholeRegion {
			b.Flush.Level = rdma.FlushRegion
		}
	}
	return nil
}

func aligned(wr *SendWR) error {
	if wr.Remote.Addr%8 != 0 {
		return invalid("%v needs a remote address that is a multiple of 8", wr.Op)
	}
	return nil
}

// PostBind posts a request that binds a window, and returns the start of the
// window under its new key. The key works once the request has completed, or
// for a peer that learns it from a later request of this QP.
func (qp *QP) PostBind(wr BindWR) (Remote, error) {
	remote, err := qp.postBind(&wr)
	if err != nil {
		return Remote{}, &PostError{0, wr.ID, withCause(err)}
	}
	return remote, nil
}

func (qp *QP) postBind(wr *BindWR) (Remote, error) {
	if wr.Window == nil || wr.Region == nil || qp.typ == UD || wr.Offset < 0 || wr.Length < 0 {
		return Remote{}, invalid("a bind needs a connected QP, a window and a span of a region")
	}
	dev := qp.obj.dev
	qp.send.mu.Lock()
	defer qp.send.mu.Unlock()
	dev.handles.RLock()
	defer dev.handles.RUnlock()
	if err := cmp.Or(qp.obj.usableOn(dev), wr.Window.obj.usableOn(dev), wr.Region.obj.usableOn(dev)); err != nil {
		return Remote{}, err
	}
	key := wr.Window.key.Load()
	bind := backend.Bind{
		Window: wr.Window.impl, Key: key, Region: wr.Region.impl,
		Addr: wr.Region.addr + uint64(wr.Offset), Length: uint64(wr.Length), Access: rdma.Access(wr.Access),
	}
	remote := Remote{bind.Addr, key&^0xff | (key+1)&0xff} // the low byte is the program's to vary
	b := &qp.send.wr
	*b = backend.SendWR{ID: wr.ID, Opcode: rdma.WRBindMW, Flags: wr.Flags.bits(), SGL: b.SGL[:0], RKey: remote.Key, Bind: bind}
	if err := qp.stage(); err != nil {
		return Remote{}, err
	}
	if _, err := qp.impl.CommitSend(); err != nil {
		return Remote{}, err
	}
	wr.Window.key.Store(remote.Key)
	if wr.Access&AccessZeroBased != 0 {
		remote.Addr = 0
	}
	return remote, nil
}

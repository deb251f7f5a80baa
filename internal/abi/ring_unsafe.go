package abi

import (
	"sync/atomic"
	"unsafe"

	"github.com/roced/roced/internal/rdma"
)

// view gives a typed view of shared memory, which must be long enough and aligned.
func view[T any](b []byte) *T {
	var t T
	return (*T)(unsafe.Pointer(unsafe.SliceData(b[:unsafe.Sizeof(t)])))
}

// RDMA returns the arguments of READ, WRITE and ATOMIC_WRITE.
func (a *WQEArgs) RDMA() *RDMAArgs { return (*RDMAArgs)(unsafe.Pointer(a)) }

// Atomic returns the arguments of compare-swap and fetch-add.
func (a *WQEArgs) Atomic() *AtomicArgs { return (*AtomicArgs)(unsafe.Pointer(a)) }

// UD returns the destination of a datagram.
func (a *WQEArgs) UD() *UDArgs { return (*UDArgs)(unsafe.Pointer(a)) }

// Bind returns the arguments of a memory window bind.
func (a *WQEArgs) Bind() *BindArgs { return (*BindArgs)(unsafe.Pointer(a)) }

// Flush returns the arguments of FLUSH.
func (a *WQEArgs) Flush() *FlushArgs { return (*FlushArgs)(unsafe.Pointer(a)) }

// Slot is the memory of one ring entry. The other side can rewrite it at any
// moment: copy what is needed, then check the copy.
type Slot []byte

// Send views the slot as a send queue entry.
func (s Slot) Send() *SendWQE { return view[SendWQE](s) }

// Inline returns the room after a send queue entry's fixed part.
func (s Slot) Inline() []byte { return s[SendWQEBytes:] }

// SendSGEs returns the same room as a gather list, as long as fits.
func (s Slot) SendSGEs() []rdma.SGE { return sges(s[SendWQEBytes:]) }

// Recv views the slot as a receive queue entry.
func (s Slot) Recv() *RecvWQE { return view[RecvWQE](s) }

// RecvSGEs returns a receive queue entry's scatter list, as long as fits.
func (s Slot) RecvSGEs() []rdma.SGE { return sges(s[RecvWQEBytes:]) }

// WC views the slot as a completion.
func (s Slot) WC() *rdma.WC { return view[rdma.WC](s) }

// Stamp views the room that a completion leaves in its slot.
func (s Slot) Stamp() *Stamp { return &view[Completion](s).Stamp }

// InlineReceive views the rest of a slot of CompletionBytes.
func (s Slot) InlineReceive() *InlineReceive { return &view[Completion](s).InlineReceive }

func sges(b []byte) []rdma.SGE {
	return unsafe.Slice((*rdma.SGE)(unsafe.Pointer(unsafe.SliceData(b))), len(b)/SGEBytes)
}

// ringHeader is struct rxe_queue_buf. Indexes are always stored masked.
//
//c:export
type ringHeader struct {
	log2SlotBytes uint32        // written once, by the daemon
	indexMask     uint32        // written once, by the daemon
	handle        atomic.Uint32 // of a send queue, by the engine: see Ring.Handle
	flushing      atomic.Uint32 // of a receive queue, by the engine: see Ring.Flushing
	announced     atomic.Uint32 // of a CQ, by the engine: see Ring.Announce
	_             [27]uint32
	producer      atomic.Uint32 // the client for work queues, the engine for a CQ
	_             [31]uint32
	consumer      atomic.Uint64 // the other one. The index is its low half: see Ring.Release
	_             [30]uint32
}

// RingHeaderBytes is where a ring's first slot starts.
const RingHeaderBytes = int(unsafe.Sizeof(ringHeader{}))

package abi

import "github.com/roced/roced/internal/rdma"

// The entries of the shared rings, as rdma/rdma_user_rxe.h lays them out.

// SendWQE is the fixed part of a send queue entry. Its SGEs follow it, or its
// inline data, or the eight bytes of an ATOMIC_WRITE.
type SendWQE struct {
	ID     uint64
	SRQ    uint32 // the peer's, on an XRC QP
	Opcode rdma.WROpcode
	Flags  rdma.SendFlags
	// Imm is immediate data in network order, or the key to invalidate in host order.
	Imm uint32
	// Args is a union: see the methods RDMA, Atomic, UD, Bind and Flush.
	Args WQEArgs
	// Posted is CLOCK_MONOTONIC at the post, if the client is traced.
	Posted uint64
	_      [15]uint64
	// Length is the length of the message.
	Length uint32
	_      [2]uint32
	NumSGE uint32
	_      [2]uint32
}

// SendCopied in the flags of a SEND or WRITE with one SGE says that a copy of the payload follows
// that SGE, so that the engine checks the key but need not reach for the memory. The entry must
// have room for both.
//
//c:export
const SendCopied rdma.SendFlags = 1 << 30

// SendPostedOffset is where SendWQE.Posted lies, among bytes that roced has no other use for.
//
//c:export
const SendPostedOffset = 56

// SendSRQOffset is where SendWQE.SRQ lies, in a field that rxe reserves.
//
//c:export
const SendSRQOffset = 8

// WQEArgs holds the arguments that depend on the operation.
type WQEArgs [4]uint64

// RDMAArgs are the arguments of READ, WRITE and ATOMIC_WRITE.
type RDMAArgs struct {
	Addr uint64
	RKey uint32
}

// AtomicArgs are the arguments of compare-swap and fetch-add.
type AtomicArgs struct {
	Addr       uint64
	CompareAdd uint64
	Swap       uint64
	RKey       uint32
}

// UDArgs are the destination of a datagram.
//
//c:export
type UDArgs struct {
	QPN  uint32
	QKey uint32
	_    uint32
	AH   uint32
}

// BindArgs are the arguments of a memory window bind.
type BindArgs struct {
	Addr      uint64
	Length    uint64
	RegionKey uint32
	WindowKey uint32
	NewKey    uint32
	Access    rdma.Access
}

// FlushArgs are the arguments of FLUSH.
//
//c:export
type FlushArgs struct {
	Addr      uint64
	Length    uint32
	RKey      uint32
	Placement uint8
	Level     uint8
	_         [6]byte
}

// RecvWQE is the fixed part of a receive queue entry. Its SGEs follow it.
type RecvWQE struct {
	ID     uint64
	_      [2]uint32
	Length uint32
	_      [2]uint32
	NumSGE uint32
	_      [2]uint32
}

// Completion is the entry of a CQ that was made with CQInlineReceives. Any other CQ's ends before InlineReceive.
//
//c:export
type Completion struct {
	WC            rdma.WC `c:"struct ib_uverbs_wc"`
	Stamp         Stamp
	InlineReceive InlineReceive
}

// InlineReceive is a short message that travels with its completion, as on mlx5 and hns.
// The poll copies it to the receive's buffer, whose key the engine has checked.
//
//c:export
type InlineReceive struct {
	To   rdma.SGE `c:"struct ib_uverbs_sge"`
	Data [MaxInlineReceive]byte
}

//c:export
const (
	// CQInlineReceives in the flags of a new CQ says that the client's poll places an InlineReceive.
	CQInlineReceives = 1 << 30
	// WCInline in a completion's flags says that it has an InlineReceive. The poll hides the flag.
	WCInline rdma.WCFlags = 1 << 30
	// WCTraced in a completion's flags asks the poll to leave its own time in the entry's Stamp.Clock, and 1 in Stamp.Wall
	// if its thread has lately waited for a core for a quarter of the time. The poll hides the flag.
	WCTraced rdma.WCFlags = 1 << 29
	// MaxInlineReceive is the longest message that can be one.
	MaxInlineReceive = 176
)

// The sizes of the fixed parts.
const (
	SendWQEBytes = 208
	RecvWQEBytes = 40
	SGEBytes     = 16
	WCBytes      = 48

	CompletionBytes = 256
)

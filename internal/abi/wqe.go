package abi

// The entries of the shared rings, as rdma/rdma_user_rxe.h lays them out.

// SGE is one piece of a gather or scatter list.
type SGE struct {
	Addr   uint64
	Length uint32
	LKey   uint32
}

// SendWQE is the fixed part of a send queue entry. Its SGEs follow it, or its
// inline data, or the eight bytes of an ATOMIC_WRITE.
type SendWQE struct {
	ID     uint64
	_      uint32
	Opcode WROpcode
	Flags  SendFlags
	// Imm is immediate data in network order, or the key to invalidate in host order.
	Imm uint32
	// Args is a union: see the methods RDMA, Atomic, UD, Bind and Flush.
	Args WQEArgs
	_    [16]uint64
	// Length is the length of the message.
	Length uint32
	_      [2]uint32
	NumSGE uint32
	_      [2]uint32
}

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
	Access    Access
}

// FlushArgs are the arguments of FLUSH.
type FlushArgs struct {
	Addr      uint64
	Length    uint32
	RKey      uint32
	Placement uint8
	Level     uint8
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

// WC is a completion queue entry.
type WC struct {
	ID        uint64
	Status    WCStatus
	Opcode    WCOpcode
	VendorErr uint32
	Length    uint32
	// Imm is immediate data in network order, or the invalidated key in host order.
	Imm          uint32
	QPN          uint32
	SrcQP        uint32
	Flags        WCFlags
	PKeyIndex    uint16
	SLID         uint16
	SL           uint8
	DLIDPathBits uint8
	Port         uint8
	_            uint8
}

// The sizes of the fixed parts.
const (
	SendWQEBytes = 208
	RecvWQEBytes = 40
	SGEBytes     = 16
	WCBytes      = 48
)

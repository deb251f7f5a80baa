package backend

import (
	"encoding/binary"
	"net/netip"
	"os"
	"unsafe"
)

// A GID is an IPv6 address, or an IPv4 address mapped into one.
type GID [16]byte

// Addr returns the IP address that g stands for.
func (g GID) Addr() netip.Addr { return netip.AddrFrom16(g).Unmap() }

// DeviceInfo names a device.
type DeviceInfo struct {
	Name      string
	Interface string
	GUID      uint64 // the node GUID, as a number
	Hardware  bool
}

// Limits holds the largest values that a device accepts.
type Limits struct {
	MaxWR, MaxSGE, MaxCQE, MaxReads int
	OnDemand                        bool
}

// Port is the state of a device's port.
type Port struct {
	Active     bool
	MTU        int // bytes
	MaxMessage uint32
	GIDs       []GIDEntry // the RoCEv2 entries in use, by index
}

// A GIDEntry is a row of the GID table.
type GIDEntry struct {
	Index uint8
	Addr  netip.Addr
}

// An Address is the path to a peer.
type Address struct {
	SourceIndex            uint8
	Dest                   GID
	TrafficClass, HopLimit uint8
	FlowLabel              uint32
}

// An Event is an asynchronous event type (enum ibv_event_type).
type Event uint32

// SRQAttr is the size and the limit of an SRQ.
type SRQAttr struct {
	MaxWR, MaxSGE, Limit int
}

// QPCaps is the size of a QP's queues.
type QPCaps struct {
	MaxSendWR, MaxRecvWR, MaxSendSGE, MaxRecvSGE, MaxInline int
}

// QPSpec describes a QP to create. Only requests with the signalled flag complete.
type QPSpec struct {
	Type           uint8
	SendCQ, RecvCQ CQ
	SRQ            SRQ // may be nil
	Caps           QPCaps
	OnEvent        func(Event)
}

// QPAttr is struct ibv_qp_attr, for port 1 and P_Key index 0.
type QPAttr struct {
	State                        uint8
	Access, QKey                 uint32
	Address                      Address
	PathMTU                      uint8 // 1 (256 bytes) to 5 (4096)
	DestQP, RecvPSN, SendPSN     uint32
	Timeout, RetryCount          uint8
	RNRRetry, MinRNRTimer        uint8
	MaxRdAtomic, MaxDestRdAtomic uint8
	NotifyDrained, Draining      bool
}

// An SGE is a span of a region.
type SGE struct {
	Addr   uint64
	Length uint32
	Key    uint32
}

// The values of enum ibv_wr_opcode.
const (
	OpWrite uint32 = iota
	OpWriteImm
	OpSend
	OpSendImm
	OpRead
	OpCompareSwap
	OpFetchAdd
	OpLocalInvalidate
	OpBindWindow
	OpSendInvalidate
	OpFlush       uint32 = 14
	OpAtomicWrite uint32 = 15
)

// The values of enum ibv_send_flags.
const (
	SendFence uint32 = 1 << iota
	SendSignaled
	SendSolicited
	SendInline
)

// A SendWR is a request for the send queue. Fields that Opcode does not use hold anything.
type SendWR struct {
	ID            uint64
	Opcode, Flags uint32
	SGL           []SGE
	Inline        []byte // the payload, when Flags has SendInline
	Imm           uint32 // immediate data, or the key to invalidate
	RKey          uint32 // OpBindWindow: the new key
	RemoteAddr    uint64
	CompareAdd    uint64
	Swap          uint64 // also the value of OpAtomicWrite
	Flush         Flush
	AH            AH // UD
	DestQP, QKey  uint32
	Bind          Bind
}

// Flush holds the operands of OpFlush.
type Flush struct {
	Length      uint32
	Type, Level uint8 // enum ibv_placement_type, enum ibv_selectivity_level
}

// Bind holds the operands of OpBindWindow.
type Bind struct {
	Window       Window
	Key          uint32 // the window's present key
	Region       Region
	Addr, Length uint64
	Access       uint32
}

// A Completion is struct ibv_wc.
type Completion struct {
	ID                    uint64
	Status, Opcode, Flags uint32
	Length                uint32
	Imm                   uint32 // immediate data, or the key that was invalidated
	QP, SourceQP          uint32
}

// NetworkOrder converts immediate data to or from the order in which the ABI holds it.
func NetworkOrder(v uint32) uint32 {
	var b [4]byte
	binary.BigEndian.PutUint32(b[:], v)
	return binary.NativeEndian.Uint32(b[:])
}

// AddressOf returns the address of b's first byte.
func AddressOf(b []byte) uint64 {
	return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b))))
}

// Pages returns size bytes of the Go heap that start at a page boundary. Up to
// its capacity the slice shares no page with another object.
func Pages(size int) []byte {
	page := os.Getpagesize()
	whole := (size + page - 1) / page * page
	b := make([]byte, whole+page)
	skip := int(-AddressOf(b) % uint64(page))
	return b[skip : skip+size : skip+whole]
}

package backend

import (
	"net/netip"

	"github.com/roced/roced/internal/rdma"
)

// DeviceInfo names a device.
type DeviceInfo struct {
	Name      string
	Interface string
	Key       DeviceKey
	Hardware  bool
}

// DeviceKey tells the devices of one provider apart. It has the GUID of a device of roced, and
// the name of one of the kernel's, since all the virtual functions of an mlx5 start with GUID 0.
type DeviceKey struct {
	GUID uint64
	Name string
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

// QPSpec describes a QP to create. Only requests with the signalled flag complete.
type QPSpec struct {
	Type           rdma.QPType
	SendCQ, RecvCQ CQ
	SRQ            SRQ // may be nil
	Caps           rdma.QPCaps
	OnEvent        func(rdma.EventType)
}

// A SendWR is a request for the send queue. Fields that Opcode does not use hold anything.
type SendWR struct {
	ID           uint64
	Opcode       rdma.WROpcode
	Flags        rdma.SendFlags
	SGL          []rdma.SGE
	Inline       []byte // the payload, when Flags has SendInline
	Imm          uint32 // immediate data, or the key to invalidate
	RKey         uint32 // WRBindMW: the new key
	RemoteAddr   uint64
	CompareAdd   uint64
	Swap         uint64 // also the value of WRAtomicWrite
	Flush        Flush
	AH           AH // UD
	DestQP, QKey uint32
	Bind         Bind
}

// Flush holds the operands of WRFlush.
type Flush struct {
	Length      uint32
	Type, Level uint8 // enum ibv_placement_type, enum ibv_selectivity_level
}

// Bind holds the operands of WRBindMW.
type Bind struct {
	Window       Window
	Key          uint32 // the window's present key
	Region       Region
	Addr, Length uint64
	Access       rdma.Access
}

// Package rdma declares the types and enumerations of verbs that every layer shares.
// The enumerations, SGE and WC have the values and layouts of the kernel's user interface.
package rdma

import (
	"encoding/binary"
	"net/netip"

	"github.com/roced/roced/internal/wire"
)

// Address is the two ends of a path. The addresses are unmapped and have no zone.
type Address struct {
	Src, Dst               netip.Addr
	GIDIndex               uint8 // of Src. A client gives only this, and the daemon looks Src up.
	TrafficClass, HopLimit uint8
	ServiceLevel           uint8 // from which a NIC takes the Ethernet priority
	FlowLabel              uint32
}

// QPAttr holds the attributes of a QP. An AttrMask says which of them count.
type QPAttr struct {
	State, CurState              QPState
	Access                       Access
	QKey                         uint32
	PKeyIndex                    uint16
	Port                         uint8
	Address                      Address
	PathMTU                      MTU
	DestQP                       wire.QPN
	RQPSN, SQPSN                 wire.PSN
	Timeout                      uint8
	RetryCount, RNRRetry         uint8
	MinRNRTimer                  uint8
	MaxRdAtomic, MaxDestRdAtomic uint8
	AltAddress                   Address // of the alternate path; zero if there is none
	AltTimeout                   uint8
	MigState                     MigState
	NotifyDrained                bool
	Draining                     bool // in SQD, with requests outstanding; only a query sets it
}

// Addresses returns those that a change sets.
func (a *QPAttr) Addresses(mask AttrMask) (set []Address) {
	if mask&AttrAV != 0 {
		set = append(set, a.Address)
	}
	if mask&AttrAltPath != 0 {
		set = append(set, a.AltAddress)
	}
	return set
}

// PrivilegedQKey is the first Q_Key that takes a privilege. In a send request, any such stands for the QP's own.
const PrivilegedQKey uint32 = 1 << 31

// QPCaps are the sizes of a QP's queues.
type QPCaps struct{ MaxSendWR, MaxRecvWR, MaxSendSGE, MaxRecvSGE, MaxInline int }

// SRQAttr holds the sizes and the limit of an SRQ.
type SRQAttr struct{ MaxWR, MaxSGE, Limit int }

// SGE is one piece of a gather or scatter list.
type SGE struct {
	Addr   uint64
	Length uint32
	LKey   uint32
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

// Counter is a named count of events.
type Counter struct {
	Name, Help string
	Value      uint64
}

// A GID is an IPv6 address, or an IPv4 address mapped into one.
type GID [16]byte

// Addr returns the IP address that g stands for.
func (g GID) Addr() netip.Addr { return netip.AddrFrom16(g).Unmap() }

// NetworkOrder converts immediate data to or from the order in which the ABI holds it.
func NetworkOrder(v uint32) uint32 {
	var b [4]byte
	binary.BigEndian.PutUint32(b[:], v)
	return binary.NativeEndian.Uint32(b[:])
}

package abi

import (
	"encoding/binary"

	"golang.org/x/sys/unix"
)

// This file has the rdma_cm commands that take a sockaddr_storage, and the answers to QUERY.
// librdmacm uses them in place of those with a sockaddr_in6 if it can bind an AF_IB address.

// What QUERY can ask for.
const (
	UCMQueryAddr = iota
	UCMQueryPath
	UCMQueryGID
	UCMQueryIBService
)

// The ways to join a multicast group.
const (
	UCMJoinFull = iota
	UCMJoinSendOnly
)

// UCMStorage is a sockaddr_storage.
type UCMStorage [128]byte

// NewUCMStorage holds a *UCMSockaddr or a *UCMSockaddrIB.
func NewUCMStorage(sockaddr any) (s UCMStorage) {
	copy(s[:], Marshal(sockaddr))
	return s
}

// Family is the address family.
func (s *UCMStorage) Family() uint16 { return binary.NativeEndian.Uint16(s[:]) }

// Size is that of the family's sockaddr, or 0 if rdma_cm does not know the family.
func (s *UCMStorage) Size() uint16 {
	switch s.Family() {
	case unix.AF_INET:
		return unix.SizeofSockaddrInet4
	case unix.AF_INET6:
		return unix.SizeofSockaddrInet6
	case unix.AF_IB:
		return uint16(binary.Size(UCMSockaddrIB{}))
	}
	return 0
}

// IP reads the address as one of IPv4 or IPv6.
func (s *UCMStorage) IP() (a UCMSockaddr) {
	_ = Unmarshal(s[:], &a) // there is room
	return a
}

// IB reads the address as one of AF_IB.
func (s *UCMStorage) IB() (a UCMSockaddrIB) {
	_ = Unmarshal(s[:], &a) // there is room
	return a
}

// UCMSockaddrIB is sockaddr_ib. Its byte arrays are big-endian numbers.
type UCMSockaddrIB struct {
	Family                 uint16
	PKey                   [2]byte
	FlowInfo               [4]byte
	GID                    [16]byte
	ServiceID, ServiceMask [8]byte
	Scope                  uint64
}

// UCMBindAddrCmd is rdma_ucm_bind.
type UCMBindAddrCmd struct {
	ID             uint32
	Size, Reserved uint16
	Addr           UCMStorage
}

// UCMResolveAddrCmd is rdma_ucm_resolve_addr.
type UCMResolveAddrCmd struct {
	ID, TimeoutMS    uint32
	SrcSize, DstSize uint16
	Reserved         uint32
	Src, Dst         UCMStorage
}

// UCMJoinAddrCmd is rdma_ucm_join_mcast. The response is a HandleResp.
type UCMJoinAddrCmd struct {
	Response, UID uint64
	ID            uint32
	Size, Flags   uint16
	Addr          UCMStorage
}

// UCMAddrResp is rdma_ucm_query_addr_resp, which answers UCMQueryAddr and UCMQueryGID.
type UCMAddrResp struct {
	NodeGUID         [8]byte // big-endian
	Port, _          uint8
	PKey             [2]byte
	SrcSize, DstSize uint16
	Src, Dst         UCMStorage
	DeviceIndex, _   uint32
}

// UCMPathResp is rdma_ucm_query_path_resp. The paths follow it, as many as have room.
type UCMPathResp struct{ NumPaths, _ uint32 }

// UCMPathPrimary is the Flags of the path that a connection uses, both ways and for its MADs.
const UCMPathPrimary = 0x2b

// UCMPathAlternate is the Flags of an alternate path for both ways.
const UCMPathAlternate = 0x2c

// UCMPathData is ib_path_rec_data: flags, and a path record as the subnet administrator
// sends it. Its byte arrays are big-endian numbers.
type UCMPathData struct {
	Flags, _                uint32
	ServiceID               [8]byte
	DGID, SGID              [16]byte
	DLID, SLID              [2]byte
	FlowLabelHopLimit       [4]byte // 20 bits and 8
	TrafficClass, PathCount uint8   // the top bit of the count says that the path is reversible
	PKey, ServiceLevel      [2]byte
	// Each has a selector in its top two bits.
	MTU, Rate, PacketLifeTime uint8
	Preference                uint8
	_                         [6]byte
}

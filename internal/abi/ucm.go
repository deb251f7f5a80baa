package abi

import (
	"encoding/binary"
	"net/netip"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/rdma"
)

// This file is the kernel's rdma_user_cm.h, but for what takes a sockaddr_storage.

// UCMCommand is an rdma_cm command.
type UCMCommand uint32

// The rdma_cm commands.
const (
	UCMCreateID         UCMCommand = 0
	UCMDestroyID        UCMCommand = 1
	UCMBindIP           UCMCommand = 2
	UCMResolveIP        UCMCommand = 3
	UCMResolveRoute     UCMCommand = 4
	UCMQueryRoute       UCMCommand = 5
	UCMConnect          UCMCommand = 6
	UCMListen           UCMCommand = 7
	UCMAccept           UCMCommand = 8
	UCMReject           UCMCommand = 9
	UCMDisconnect       UCMCommand = 10
	UCMInitQPAttr       UCMCommand = 11
	UCMGetEvent         UCMCommand = 12
	UCMGetOption        UCMCommand = 13
	UCMSetOption        UCMCommand = 14
	UCMNotify           UCMCommand = 15
	UCMJoinIPMcast      UCMCommand = 16
	UCMLeaveMcast       UCMCommand = 17
	UCMMigrateID        UCMCommand = 18
	UCMQuery            UCMCommand = 19
	UCMBindAddr         UCMCommand = 20
	UCMResolveAddr      UCMCommand = 21
	UCMJoinMcast        UCMCommand = 22
	UCMResolveIBService UCMCommand = 23
	UCMWriteEvent       UCMCommand = 24

	// UCMProbe is roced's own. It tests the path of an ID that has a route.
	UCMProbe UCMCommand = 0xc1
)

// The port spaces.
const (
	UCMSpaceIPoIB = 0x0002
	UCMSpaceTCP   = 0x0106
	UCMSpaceUDP   = 0x0111
	UCMSpaceIB    = 0x013f
)

// The levels of options.
const (
	UCMLevelID = iota
	UCMLevelIB
)

// UCMOptionPath is the one option of UCMLevelIB. Its value is a list of UCMPathData.
const UCMOptionPath = 1

// The options of UCMLevelID.
const (
	UCMOptionTOS = iota
	UCMOptionReuseAddr
	UCMOptionAFOnly
	UCMOptionACKTimeout
)

// UCMQKey is the Q_Key of the UD QPs that rdma_cm sets up.
const UCMQKey = 0x01234567

// UCMHeader is rdma_ucm_cmd_hdr.
type UCMHeader struct {
	Command UCMCommand
	In, Out uint16
}

// MarshalUCM frames an rdma_cm command. Only the size of resp is used, and it may be nil.
func MarshalUCM(cmd UCMCommand, req, resp any) []byte {
	h := UCMHeader{Command: cmd, In: uint16(binary.Size(req))}
	if resp != nil {
		h.Out = uint16(binary.Size(resp))
	}
	return Marshal(h, req)
}

// UCMSockaddr is a sockaddr_in6, or a sockaddr_in in the room of one.
type UCMSockaddr struct {
	Family uint16
	Port   [2]byte
	IPv4   [4]byte // the flow information, for IPv6
	IPv6   [16]byte
	Scope  uint32
}

// NewUCMSockaddr converts an address whose zone, if it has one, is an interface index.
// The zero AddrPort gives the family AF_UNSPEC.
func NewUCMSockaddr(a netip.AddrPort) UCMSockaddr {
	var s UCMSockaddr
	binary.BigEndian.PutUint16(s.Port[:], a.Port())
	switch ip := a.Addr(); {
	case ip.Is4():
		s.Family, s.IPv4 = unix.AF_INET, ip.As4()
	case ip.Is6():
		scope, _ := strconv.ParseUint(ip.Zone(), 10, 32)
		s.Family, s.IPv6, s.Scope = unix.AF_INET6, ip.As16(), uint32(scope)
	}
	return s
}

// AddrPort is the inverse of NewUCMSockaddr. Other families give the zero AddrPort.
func (s UCMSockaddr) AddrPort() netip.AddrPort {
	var ip netip.Addr
	switch s.Family {
	case unix.AF_INET:
		ip = netip.AddrFrom4(s.IPv4)
	case unix.AF_INET6:
		ip = netip.AddrFrom16(s.IPv6)
		if s.Scope != 0 {
			ip = ip.WithZone(strconv.FormatUint(uint64(s.Scope), 10))
		}
	default:
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(ip, binary.BigEndian.Uint16(s.Port[:]))
}

// UCMCreateIDCmd is rdma_ucm_create_id. The response is a HandleResp.
type UCMCreateIDCmd struct {
	UID, Response uint64
	Space         uint16
	QPType        rdma.QPType
	_             [5]byte
}

// UCMIDCmd is rdma_ucm_destroy_id, which LEAVE_MCAST uses too, and rdma_ucm_query,
// rdma_ucm_init_qp_attr and rdma_ucm_migrate_id, whose second field is Arg.
type UCMIDCmd struct {
	Response uint64
	ID, Arg  uint32
}

// UCMArgCmd is rdma_ucm_resolve_route, rdma_ucm_listen and rdma_ucm_notify.
type UCMArgCmd struct{ ID, Arg uint32 }

// UCMBindCmd is rdma_ucm_bind_ip.
type UCMBindCmd struct {
	Response uint64
	Addr     UCMSockaddr
	ID       uint32
}

// UCMResolveCmd is rdma_ucm_resolve_ip.
type UCMResolveCmd struct {
	Src, Dst      UCMSockaddr
	ID, TimeoutMS uint32
}

// UCMPath is ib_user_path_rec. Its byte arrays are big-endian numbers.
type UCMPath struct {
	DGID, SGID                                         [16]byte
	DLID, SLID                                         [2]byte
	RawTraffic                                         uint32
	FlowLabel                                          [4]byte
	Reversible, MTU                                    uint32
	PKey                                               [2]byte
	HopLimit, TrafficClass, NumbPath, SL               uint8
	MTUSelector, RateSelector, Rate                    uint8
	PacketLifeTimeSelector, PacketLifeTime, Preference uint8
}

// UCMRouteResp is rdma_ucm_query_route_resp.
type UCMRouteResp struct {
	NodeGUID    [8]byte // big-endian
	Paths       [2]UCMPath
	Src, Dst    UCMSockaddr
	NumPaths    uint32
	Port        uint8
	_           [3]byte
	DeviceIndex uint32
	_           uint32
}

// UCMConnParam is rdma_ucm_conn_param.
type UCMConnParam struct {
	QPN, QKey                              uint32
	PrivateData                            [256]byte
	PrivateDataLen, SRQ                    uint8
	ResponderResources, InitiatorDepth     uint8
	FlowControl, RetryCount, RNRRetryCount uint8
	Valid                                  uint8
}

// UCMAHAttr is ib_uverbs_ah_attr.
type UCMAHAttr struct {
	DGID                                           [16]byte
	FlowLabel                                      uint32
	SGIDIndex, HopLimit, TrafficClass, _           uint8
	DLID                                           uint16
	SL, SrcPathBits, StaticRate, IsGlobal, Port, _ uint8
}

// UCMUDParam is rdma_ucm_ud_param.
type UCMUDParam struct {
	QPN, QKey      uint32
	AH             UCMAHAttr
	PrivateData    [256]byte
	PrivateDataLen uint8
	_              [7]byte
}

// UCMECE is rdma_ucm_ece.
type UCMECE struct{ VendorID, Options uint32 }

// UCMConnectCmd is rdma_ucm_connect. Older releases of librdmacm leave ECE out.
type UCMConnectCmd struct {
	Param UCMConnParam
	ID, _ uint32
	ECE   UCMECE
}

// UCMAcceptCmd is rdma_ucm_accept.
type UCMAcceptCmd struct {
	UID uint64
	UCMConnectCmd
}

// UCMRejectCmd is rdma_ucm_reject.
type UCMRejectCmd struct {
	ID                     uint32
	PrivateDataLen, Reason uint8
	_                      [2]byte
	PrivateData            [256]byte
}

// UCMQPAttrResp is ib_uverbs_qp_attr.
type UCMQPAttrResp struct {
	Mask                                                    rdma.AttrMask
	State, CurState, PathMTU, PathMigState                  uint32
	QKey, RQPSN, SQPSN, DestQPN                             uint32
	Access                                                  rdma.Access
	AH, AltAH                                               UCMAHAttr
	Caps                                                    QPSizes
	PKeyIndex, AltPKeyIndex                                 uint16
	NotifyDrained, SQDraining, MaxRdAtomic, MaxDestRdAtomic uint8
	MinRNRTimer, Port, Timeout, RetryCount, RNRRetry        uint8
	AltPort, AltTimeout                                     uint8
	_                                                       [5]byte
}

// UCMJoinCmd is rdma_ucm_join_ip_mcast. The response is a HandleResp.
type UCMJoinCmd struct {
	Response, UID uint64
	Addr          UCMSockaddr
	ID            uint32
}

// UCMOptionCmd is rdma_ucm_set_option. In roced's protocol the value's bytes follow it.
type UCMOptionCmd struct {
	Value                   uint64
	ID, Level, Name, Length uint32
}

// UCMEventResp is rdma_ucm_event_resp.
type UCMEventResp struct {
	UID    uint64
	ID     uint32
	Type   rdma.CMEventType
	Status int32
	Param  [304]byte // a UCMUDParam for a datagram ID, else a UCMConnParam
	_      uint32
	ECE    UCMECE
}

// UCMWriteEventCmd is the start of rdma_ucm_write_cm_event.
type UCMWriteEventCmd struct {
	ID, _  uint32
	Type   rdma.CMEventType
	Status int32
	Arg    uint64
}

// UCMProbeCmd sends one probe. An event follows: CMInternal with a UCMEcho, or CMUnreachable.
type UCMProbeCmd struct {
	ID, TimeoutMS uint32
	MTU           uint32 // the rdma.MTU to try, or 0 for a plain MAD
}

// UCMEcho describes the answer to a probe.
type UCMEcho struct {
	RoundTrip time.Duration
	PeerMTU   uint64 // the rdma.MTU of the peer's link, or 0 if the peer does not tell it
}

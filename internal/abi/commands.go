package abi

// Command is a command number of ib_user_verbs.h, or one of roced's own.
type Command uint32

// The kernel's commands, each with its request and its responses. A Response field is the C
// client's pointer, which the daemon ignores. Sends and CQ arming use the doorbell area instead.
const (
	CmdGetContext        Command = 0  // ResponseCmd; GetContextResp and the descriptor for AsyncEventDesc
	CmdQueryDevice       Command = 1  // ResponseCmd; QueryDeviceResp
	CmdQueryPort         Command = 2  // QueryPortCmd; QueryPortResp
	CmdAllocPD           Command = 3  // ResponseCmd; HandleResp
	CmdDeallocPD         Command = 4  // HandleCmd
	CmdCreateAH          Command = 5  // CreateAHCmd; HandleResp, AHNumberResp
	CmdDestroyAH         Command = 8  // HandleCmd
	CmdRegMR             Command = 9  // RegMRCmd; RegMRResp
	CmdReregMR           Command = 11 // ReregMRCmd; ReregMRResp
	CmdDeregMR           Command = 13 // HandleCmd
	CmdAllocMW           Command = 14 // AllocMWCmd; AllocMWResp
	CmdDeallocMW         Command = 16 // HandleCmd
	CmdCreateCompChannel Command = 17 // ResponseCmd; HandleResp and the descriptor for CompEventDesc
	CmdCreateCQ          Command = 18 // CreateCQCmd; CreateCQResp, MMInfo
	CmdResizeCQ          Command = 19 // ResizeCQCmd; ResizeCQResp, MMInfo
	CmdDestroyCQ         Command = 20 // ObjectCmd; DestroyCQResp
	CmdCreateQP          Command = 24 // CreateQPCmd; CreateQPResp, RxeCreateQPResp
	CmdQueryQP           Command = 25 // QueryQPCmd; QueryQPResp
	CmdModifyQP          Command = 26 // ModifyQPCmd
	CmdDestroyQP         Command = 27 // ObjectCmd; DestroyResp
	CmdAttachMcast       Command = 30 // McastCmd
	CmdDetachMcast       Command = 31 // McastCmd
	CmdCreateSRQ         Command = 32 // CreateSRQCmd; CreateSRQResp, RxeCreateSRQResp
	CmdModifySRQ         Command = 33 // ModifySRQCmd; MMInfo, after a resize only
	CmdQuerySRQ          Command = 34 // ObjectCmd; QuerySRQResp
	CmdDestroySRQ        Command = 35 // ObjectCmd; DestroyResp
	CmdCreateXSRQ        Command = 39 // CreateXSRQCmd; CreateSRQResp, RxeCreateSRQResp

	// CmdExtended marks a command that has an ExCommandHeader.
	CmdExtended      Command = 0x80000000
	CmdExQueryDevice         = CmdExtended | CmdQueryDevice // ExQueryDeviceCmd; ExQueryDeviceResp
	CmdExCreateCQ            = CmdExtended | CmdCreateCQ    // ExCreateCQCmd; ExCreateCQResp, MMInfo
	CmdExCreateQP            = CmdExtended | CmdCreateQP    // ExCreateQPCmd; ExCreateQPResp, RxeCreateQPResp
	CmdExModifyQP            = CmdExtended | CmdModifyQP    // ExModifyQPCmd; ExResp
)

// Values that the commands take and give.
const (
	NoCompChannel = -1 // for CQParams.CompChannel

	CQTimestamps    = 1 << 0 // for ExCreateCQCmd.Flags
	CQIgnoreOverrun = 1 << 1

	ReregTranslation = 1 << 0 // for ReregMRCmd.Flags
	ReregPD          = 1 << 1
	ReregAccess      = 1 << 2

	SRQAttrMaxWR = 1 << 0 // for ModifySRQCmd.AttrMask
	SRQAttrLimit = 1 << 1

	PortStateDown   = 1 // QueryPortResp.State
	PortStateActive = 4

	ODPSupported = 1 << 0 // ODPCaps.GeneralCaps
	ODPImplicit  = 1 << 1

	commandHeaderBytes = 8
)

// CommandHeader is ib_uverbs_cmd_hdr. Words are 4 bytes, or 8 in an extended command.
type CommandHeader struct {
	Command           Command
	InWords, OutWords uint16
}

// ExCommandHeader is ib_uverbs_ex_cmd_hdr.
type ExCommandHeader struct {
	Response                          uint64
	ProviderInWords, ProviderOutWords uint16
	_                                 uint32
}

// ResponseCmd is a command with no argument.
type ResponseCmd struct{ Response uint64 }

// HandleCmd is a command that names an object and has no response.
type HandleCmd struct{ Handle uint32 }

// ObjectCmd is a command that names an object and has a response.
type ObjectCmd struct {
	Response uint64
	Handle   uint32
	_        uint32
}

// HandleResp names a new object.
type HandleResp struct{ Handle uint32 }

// ExResp ends the response of an extended command.
type ExResp struct{ CompMask, ResponseLength uint32 }

// DestroyResp counts the events that the client has read for a QP or an SRQ. Unread ones are withdrawn.
type DestroyResp struct{ EventsReported uint32 }

// AsyncEventDesc is one message of the event descriptor, a SOCK_SEQPACKET socket that ends when
// the context does. Element is the object's UserHandle, or the port number.
type AsyncEventDesc struct {
	Element   uint64
	EventType uint32
	_         uint32
}

// CompEventDesc is one message of a completion channel, a socket of the same kind. It holds the CQ's UserHandle.
type CompEventDesc struct{ CQHandle uint64 }

// GetContextResp is ib_uverbs_get_context_resp. The client fills in AsyncFD.
type GetContextResp struct{ AsyncFD, NumCompVectors uint32 }

// QueryDeviceResp is ib_uverbs_query_device_resp.
type QueryDeviceResp struct {
	FWVer                                                uint64
	NodeGUID, SysImageGUID                               [8]byte
	MaxMRSize, PageSizeCap                               uint64
	VendorID, VendorPartID, HWVer                        uint32
	MaxQP, MaxQPWR, DeviceCapFlags, MaxSGE, MaxSGERd     uint32
	MaxCQ, MaxCQE, MaxMR, MaxPD                          uint32
	MaxQPRdAtom, MaxEERdAtom, MaxResRdAtom               uint32
	MaxQPInitRdAtom, MaxEEInitRdAtom, AtomicCap          uint32
	MaxEE, MaxRDD, MaxMW, MaxRawIPv6QP, MaxRawEthyQP     uint32
	MaxMcastGrp, MaxMcastQPAttach, MaxTotalMcastQPAttach uint32
	MaxAH, MaxFMR, MaxMapPerFMR                          uint32
	MaxSRQ, MaxSRQWR, MaxSRQSGE                          uint32
	MaxPKeys                                             uint16
	LocalCAAckDelay, PhysPortCnt                         uint8
	_                                                    [4]byte
}

// ExQueryDeviceCmd is ib_uverbs_ex_query_device.
type ExQueryDeviceCmd struct{ CompMask, _ uint32 }

// ODPCaps is ib_uverbs_odp_caps.
type ODPCaps struct {
	GeneralCaps                        uint64
	RCODPCaps, UCODPCaps, UDODPCaps, _ uint32
}

// ExQueryDeviceResp is ib_uverbs_ex_query_device_resp.
type ExQueryDeviceResp struct {
	QueryDeviceResp
	ExResp
	ODPCaps
	TimestampMask, HCACoreClock, DeviceCapFlagsEx uint64
	_                                             [48]byte // RSS, tag matching and other features that roced lacks
	MaxCQModerationCount, MaxCQModerationPeriod   uint16
	_                                             uint32
	MaxDMSize                                     uint64
	XRCODPCaps, _                                 uint32
}

// QueryPortCmd is ib_uverbs_query_port.
type QueryPortCmd struct {
	Response uint64
	PortNum  uint8
	_        [7]byte
}

// QueryPortResp is ib_uverbs_query_port_resp.
type QueryPortResp struct {
	PortCapFlags, MaxMsgSz, BadPKeyCntr, QKeyViolCntr, GIDTblLen uint32
	PKeyTblLen, LID, SMLID                                       uint16
	State, MaxMTU, ActiveMTU, LMC, MaxVLNum, SMSL                uint8
	SubnetTimeout, InitTypeReply, ActiveWidth, ActiveSpeed       uint8
	PhysState, LinkLayer, Flags, _                               uint8
}

// RegMRCmd is ib_uverbs_reg_mr.
type RegMRCmd struct {
	Response, Start, Length, HCAVA uint64
	PDHandle, AccessFlags          uint32
}

// RegMRResp is ib_uverbs_reg_mr_resp.
type RegMRResp struct{ MRHandle, LKey, RKey uint32 }

// ReregMRCmd is ib_uverbs_rereg_mr.
type ReregMRCmd struct {
	Response              uint64
	MRHandle, Flags       uint32
	Start, Length, HCAVA  uint64
	PDHandle, AccessFlags uint32
}

// ReregMRResp is ib_uverbs_rereg_mr_resp.
type ReregMRResp struct{ LKey, RKey uint32 }

// AllocMWCmd is ib_uverbs_alloc_mw.
type AllocMWCmd struct {
	Response uint64
	PDHandle uint32
	MWType   uint8
	_        [3]byte
}

// AllocMWResp is ib_uverbs_alloc_mw_resp.
type AllocMWResp struct{ MWHandle, RKey uint32 }

// CQParams is what both ways of creating a CQ take. CompChannel is a channel's handle, where the
// kernel takes its descriptor.
type CQParams struct {
	UserHandle      uint64
	CQE, CompVector uint32
	CompChannel     int32
}

// CreateCQCmd is ib_uverbs_create_cq.
type CreateCQCmd struct {
	Response uint64
	CQParams
	Reserved uint32 // for roced, the Flags of an ExCreateCQCmd
}

// ExCreateCQCmd is ib_uverbs_ex_create_cq.
type ExCreateCQCmd struct {
	CQParams
	CompMask, Flags, _ uint32
}

// CreateCQResp is ib_uverbs_create_cq_resp.
type CreateCQResp struct{ CQHandle, CQE uint32 }

// ExCreateCQResp is ib_uverbs_ex_create_cq_resp.
type ExCreateCQResp struct {
	CreateCQResp
	ExResp
}

// ResizeCQCmd is ib_uverbs_resize_cq.
type ResizeCQCmd struct {
	Response      uint64
	CQHandle, CQE uint32
}

// ResizeCQResp is ib_uverbs_resize_cq_resp.
type ResizeCQResp struct{ CQE, _ uint32 }

// DestroyCQResp is ib_uverbs_destroy_cq_resp.
type DestroyCQResp struct{ CompEventsReported, AsyncEventsReported uint32 }

// CreateAHCmd is ib_uverbs_create_ah, with its ib_uverbs_ah_attr spelled out.
type CreateAHCmd struct {
	Response, UserHandle                              uint64
	PDHandle, _                                       uint32
	DGID                                              [16]byte
	FlowLabel                                         uint32
	SGIDIndex, HopLimit, TrafficClass, _              uint8
	DLID                                              uint16
	SL, SrcPathBits, StaticRate, IsGlobal, PortNum, _ uint8
}

// QPSizes are the sizes of a QP's queues.
type QPSizes struct{ MaxSendWR, MaxRecvWR, MaxSendSGE, MaxRecvSGE, MaxInlineData uint32 }

// QPParams is what both ways of creating a QP take.
type QPParams struct {
	UserHandle                                      uint64
	PDHandle, SendCQHandle, RecvCQHandle, SRQHandle uint32
	QPSizes
	SQSigAll, QPType, IsSRQ, _ uint8
}

// CreateQPCmd is ib_uverbs_create_qp.
type CreateQPCmd struct {
	Response uint64
	QPParams
}

// ExCreateQPCmd is ib_uverbs_ex_create_qp.
type ExCreateQPCmd struct {
	QPParams
	CompMask, CreateFlags, RWQIndTblHandle, SourceQPN uint32
}

// CreateQPResp is ib_uverbs_create_qp_resp.
type CreateQPResp struct {
	QPHandle, QPN uint32
	QPSizes
	MissingOpcodes uint32 // in the kernel's reserved field: a bit for each opcode that the client must not post
}

// ExCreateQPResp is ib_uverbs_ex_create_qp_resp.
type ExCreateQPResp struct {
	CreateQPResp
	ExResp
}

// QPDest is ib_uverbs_qp_dest.
type QPDest struct {
	DGID                                       [16]byte
	FlowLabel                                  uint32
	DLID, _                                    uint16
	SGIDIndex, HopLimit, TrafficClass, SL      uint8
	SrcPathBits, StaticRate, IsGlobal, PortNum uint8
}

// QueryQPCmd is ib_uverbs_query_qp.
type QueryQPCmd struct {
	Response           uint64
	QPHandle, AttrMask uint32
}

// QueryQPResp is ib_uverbs_query_qp_resp.
type QueryQPResp struct {
	Dest, AltDest QPDest
	QPSizes
	QKey, RQPSN, SQPSN, DestQPNum, QPAccessFlags          uint32
	PKeyIndex, AltPKeyIndex                               uint16
	QPState, CurQPState, PathMTU, PathMigState            uint8
	SQDraining, MaxRdAtomic, MaxDestRdAtomic, MinRNRTimer uint8
	PortNum, Timeout, RetryCnt, RNRRetry                  uint8
	AltPortNum, AltTimeout, SQSigAll                      uint8
	_                                                     [5]byte
}

// ModifyQPCmd is ib_uverbs_modify_qp.
type ModifyQPCmd struct {
	Dest, AltDest                                               QPDest
	QPHandle, AttrMask                                          uint32
	QKey, RQPSN, SQPSN, DestQPNum, QPAccessFlags                uint32
	PKeyIndex, AltPKeyIndex                                     uint16
	QPState, CurQPState, PathMTU, PathMigState                  uint8
	EnSQDAsyncNotify, MaxRdAtomic, MaxDestRdAtomic, MinRNRTimer uint8
	PortNum, Timeout, RetryCnt, RNRRetry                        uint8
	AltPortNum, AltTimeout                                      uint8
	_                                                           [2]byte
}

// ExModifyQPCmd is ib_uverbs_ex_modify_qp.
type ExModifyQPCmd struct {
	ModifyQPCmd
	RateLimit, _ uint32
}

// McastCmd is ib_uverbs_attach_mcast and ib_uverbs_detach_mcast.
type McastCmd struct {
	GID      [16]byte
	QPHandle uint32
	MLID, _  uint16
}

// CreateSRQCmd is ib_uverbs_create_srq.
type CreateSRQCmd struct {
	Response, UserHandle              uint64
	PDHandle, MaxWR, MaxSGE, SRQLimit uint32
}

// CreateXSRQCmd is ib_uverbs_create_xsrq.
type CreateXSRQCmd struct {
	Response, UserHandle                       uint64
	SRQType, PDHandle, MaxWR, MaxSGE, SRQLimit uint32
	MaxNumTags, XRCDHandle, CQHandle           uint32
}

// CreateSRQResp is ib_uverbs_create_srq_resp.
type CreateSRQResp struct{ SRQHandle, MaxWR, MaxSGE, SRQN uint32 }

// ModifySRQCmd is ib_uverbs_modify_srq.
type ModifySRQCmd struct{ SRQHandle, AttrMask, MaxWR, SRQLimit uint32 }

// QuerySRQResp is ib_uverbs_query_srq_resp.
type QuerySRQResp struct{ MaxWR, MaxSGE, SRQLimit, _ uint32 }

// MMInfo is rxe's mminfo: where a ring lies in the ring file.
type MMInfo struct {
	Offset  uint64
	Size, _ uint32
}

// AHNumberResp is rxe_create_ah_resp.
//
//c:export
type AHNumberResp struct{ Number, _ uint32 }

// RxeCreateQPResp is rxe_create_qp_resp. A QP with an SRQ has no receive ring.
type RxeCreateQPResp struct{ RQ, SQ MMInfo }

// RxeCreateSRQResp is rxe_create_srq_resp.
type RxeCreateSRQResp struct {
	MMInfo
	SRQNum, _ uint32
}

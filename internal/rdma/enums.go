package rdma

import (
	"fmt"
	"math/bits"

	"github.com/roced/roced/internal/wire"
)

// The values in this file are those of the kernel's user verbs interface.

// QPType is a transport service.
type QPType uint8

// The services that roced has.
const (
	QPTypeRC QPType = 2
	QPTypeUC QPType = 3
	QPTypeUD QPType = 4
	// An XRC connection runs one way, and each request names the SRQ that it is for.
	QPTypeXRCSend QPType = 9
	QPTypeXRCRecv QPType = 10
)

func (t QPType) String() string {
	return nameOf(t, []string{1: "GSI", QPTypeRC: "RC", QPTypeUC: "UC", QPTypeUD: "UD", QPTypeXRCSend: "XRC_INI", QPTypeXRCRecv: "XRC_TGT"})
}

// XRC reports whether the type is either end of an XRC connection.
func (t QPType) XRC() bool { return t == QPTypeXRCSend || t == QPTypeXRCRecv }

// Reliable reports whether requests are acknowledged.
func (t QPType) Reliable() bool { return t == QPTypeRC || t.XRC() }

// QPState is the state of a queue pair.
type QPState uint8

// The states of a queue pair.
const (
	QPReset QPState = iota
	QPInit
	QPRTR
	QPRTS
	QPSQD
	QPSQE
	QPError
)

func (s QPState) String() string {
	return nameOf(s, []string{"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"})
}

// AttrMask names the attributes that a QP modification sets.
type AttrMask uint32

// The attributes of a queue pair.
const (
	AttrState AttrMask = 1 << iota
	AttrCurState
	AttrNotifyDrained
	AttrAccess
	AttrPKeyIndex
	AttrPort
	AttrQKey
	AttrAV
	AttrPathMTU
	AttrTimeout
	AttrRetryCount
	AttrRNRRetry
	AttrRQPSN
	AttrMaxRdAtomic
	AttrAltPath
	AttrMinRNRTimer
	AttrSQPSN
	AttrMaxDestRdAtomic
	AttrPathMigState
	AttrCap
	AttrDestQP
)

func (m AttrMask) String() string {
	return namesOf(m, []string{
		"STATE", "CUR_STATE", "EN_SQD_ASYNC_NOTIFY", "ACCESS_FLAGS", "PKEY_INDEX", "PORT", "QKEY", "AV", "PATH_MTU",
		"TIMEOUT", "RETRY_CNT", "RNR_RETRY", "RQ_PSN", "MAX_QP_RD_ATOMIC", "ALT_PATH", "MIN_RNR_TIMER", "SQ_PSN",
		"MAX_DEST_RD_ATOMIC", "PATH_MIG_STATE", "CAP", "DEST_QPN",
	})
}

// Access is what may be done to a region, through a window or through a QP.
type Access uint32

// The access flags.
const (
	AccessLocalWrite Access = 1 << iota
	AccessRemoteWrite
	AccessRemoteRead
	AccessRemoteAtomic
	AccessMWBind
	AccessZeroBased
	AccessOnDemand
	AccessHugeTLB
	AccessFlushGlobal
	AccessFlushPersistent

	// AccessOptional covers the hints, such as relaxed ordering, that a device may ignore.
	AccessOptional Access = 0x3ff << 20
)

// NeedsWriting reports whether a region's pages must be writable, as the kernel decides it when it pins them.
func (a Access) NeedsWriting() bool { return a&(AccessLocalWrite|AccessMWBind) != 0 }

func (a Access) String() string {
	return namesOf(a, []string{
		"LOCAL_WRITE", "REMOTE_WRITE", "REMOTE_READ", "REMOTE_ATOMIC", "MW_BIND", "ZERO_BASED", "ON_DEMAND",
		"HUGETLB", "FLUSH_GLOBAL", "FLUSH_PERSISTENT",
	})
}

// WROpcode is the operation of a send work request.
type WROpcode uint32

// The operations of a send queue.
const (
	WRWrite       WROpcode = 0
	WRWriteImm    WROpcode = 1
	WRSend        WROpcode = 2
	WRSendImm     WROpcode = 3
	WRRead        WROpcode = 4
	WRCompareSwap WROpcode = 5
	WRFetchAdd    WROpcode = 6
	WRLocalInv    WROpcode = 7
	WRBindMW      WROpcode = 8
	WRSendInv     WROpcode = 9
	WRFlush       WROpcode = 14
	WRAtomicWrite WROpcode = 15
)

// The placement types and selectivity levels of a FLUSH.
const (
	FlushGlobal     = 1
	FlushPersistent = 2

	FlushRange  = 0
	FlushRegion = 1
)

// SendFlags modify a send work request.
type SendFlags uint32

// The send flags.
const (
	SendFence SendFlags = 1 << iota
	SendSignaled
	SendSolicited
	SendInline
)

// WCStatus is how a work request ended.
type WCStatus uint32

// The completion statuses.
const (
	WCSuccess          WCStatus = 0
	WCLocalLength      WCStatus = 1
	WCLocalQPOp        WCStatus = 2
	WCLocalProtection  WCStatus = 4
	WCFlushed          WCStatus = 5
	WCBindError        WCStatus = 6
	WCBadResponse      WCStatus = 7
	WCLocalAccess      WCStatus = 8
	WCRemoteInvalid    WCStatus = 9
	WCRemoteAccess     WCStatus = 10
	WCRemoteOp         WCStatus = 11
	WCRetryExceeded    WCStatus = 12
	WCRNRRetryExceeded WCStatus = 13
	WCFatal            WCStatus = 19
	WCGeneral          WCStatus = 21
)

func (s WCStatus) String() string {
	return nameOf(s, []string{
		WCSuccess: "success", WCLocalLength: "local length error", WCLocalQPOp: "local QP operation error",
		WCLocalProtection: "local protection error", WCFlushed: "work request flushed", WCBindError: "memory window bind error",
		WCBadResponse: "bad response", WCLocalAccess: "local access error", WCRemoteInvalid: "remote invalid request",
		WCRemoteAccess: "remote access error", WCRemoteOp: "remote operation error", WCRetryExceeded: "transport retries exceeded",
		WCRNRRetryExceeded: "RNR retries exceeded", WCFatal: "fatal error", WCGeneral: "general error",
	})
}

// WCOpcode is the operation that a completion reports.
type WCOpcode uint32

// The completed operations.
const (
	WCSend        WCOpcode = 0
	WCWrite       WCOpcode = 1
	WCRead        WCOpcode = 2
	WCCompareSwap WCOpcode = 3
	WCFetchAdd    WCOpcode = 4
	WCBindMW      WCOpcode = 5
	WCLocalInv    WCOpcode = 6
	WCFlush       WCOpcode = 8
	WCAtomicWrite WCOpcode = 9
	WCRecv        WCOpcode = 128
	WCRecvImm     WCOpcode = 129 // an RDMA WRITE with immediate data
)

// WCFlags say which parts of a completion are valid.
type WCFlags uint32

// The completion flags.
const (
	WCGRH     WCFlags = 1
	WCWithImm WCFlags = 2
	WCWithInv WCFlags = 8
)

// MigState says whether a QP may move to its alternate path.
type MigState uint8

// The migration states.
const (
	Migrated MigState = iota // it may not
	Rearm                    // it may, and has yet to hear the same of its peer
	Armed
)

func (s MigState) String() string { return nameOf(s, []string{"MIGRATED", "REARM", "ARMED"}) }

// EventType is an asynchronous event.
type EventType uint32

// The asynchronous events.
const (
	EventCQError            EventType = 0
	EventQPFatal            EventType = 1
	EventQPRequestError     EventType = 2
	EventQPAccessError      EventType = 3
	EventEstablished        EventType = 4
	EventSQDrained          EventType = 5
	EventPathMigrated       EventType = 6
	EventPathMigrationError EventType = 7
	EventDeviceFatal        EventType = 8
	EventPortActive         EventType = 9
	EventPortError          EventType = 10
	EventSRQError           EventType = 14
	EventSRQLimit           EventType = 15
	EventLastWQEReached     EventType = 16
	EventGIDChange          EventType = 18
)

// CMEventType is enum rdma_cm_event_type.
type CMEventType uint32

// The rdma_cm events.
const (
	CMAddrResolved    CMEventType = 0
	CMAddrError       CMEventType = 1
	CMRouteResolved   CMEventType = 2
	CMRouteError      CMEventType = 3
	CMConnectRequest  CMEventType = 4
	CMConnectResponse CMEventType = 5
	CMConnectError    CMEventType = 6
	CMUnreachable     CMEventType = 7
	CMRejected        CMEventType = 8
	CMEstablished     CMEventType = 9
	CMDisconnected    CMEventType = 10
	CMDeviceRemoval   CMEventType = 11
	CMMulticastJoin   CMEventType = 12
	CMTimeWaitExit    CMEventType = 15
	CMUser            CMEventType = 18
	CMInternal        CMEventType = 19
)

func (t CMEventType) String() string {
	return nameOf(t, []string{
		"ADDR_RESOLVED", "ADDR_ERROR", "ROUTE_RESOLVED", "ROUTE_ERROR", "CONNECT_REQUEST", "CONNECT_RESPONSE", "CONNECT_ERROR", "UNREACHABLE",
		"REJECTED", "ESTABLISHED", "DISCONNECTED", "DEVICE_REMOVAL", "MULTICAST_JOIN", "MULTICAST_ERROR", "ADDR_CHANGE", "TIMEWAIT_EXIT",
	})
}

// MTU is a path MTU as verbs encode it.
type MTU uint8

// The path MTUs.
const (
	MTU256 MTU = iota + 1
	MTU512
	MTU1024
	MTU2048
	MTU4096
)

// MTUOf returns the largest path MTU of at most that many bytes, but at least MTU256.
func MTUOf(bytes int) MTU { return MTU(bits.Len(uint(min(max(bytes, 256), 4096))) - 8) }

// Bytes returns the MTU in bytes, or 0 if it is not one of the five.
func (m MTU) Bytes() int {
	if m < MTU256 || m > MTU4096 {
		return 0
	}
	return 128 << m
}

// LinkMTU is the smallest link MTU that carries this path MTU. roced leaves room for IPv6 on every link.
func (m MTU) LinkMTU() int {
	return wire.IPv6Len + wire.UDPLen + wire.MaxDataHeaderLen + m.Bytes() + wire.ICRCLen
}

// PathMTU is the largest path MTU that fits a link MTU, or 0 if none does.
func PathMTU(linkMTU int) MTU {
	mtu := MTU4096
	for mtu > 0 && mtu.LinkMTU() > linkMTU {
		mtu--
	}
	return mtu
}

func nameOf[T ~uint8 | ~uint32](v T, names []string) string {
	if int(v) < len(names) && names[v] != "" {
		return names[v]
	}
	return fmt.Sprint(uint32(v))
}

func namesOf[T ~uint32](v T, names []string) string {
	text := ""
	for bit, name := range names {
		if v&(1<<bit) != 0 {
			text += "|" + name
			v &^= 1 << bit
		}
	}
	if v != 0 || text == "" {
		text += fmt.Sprintf("|%#x", uint32(v))
	}
	return text[1:]
}

package cm

import (
	"reflect"

	"github.com/roced/roced/internal/wire"
)

// The layouts are those of the InfiniBand specification, volume 1, chapter 12; layout.go explains the tags.
// "Local" always means the sender of the message. The fields of the reliable
// datagram service, which RoCE devices lack, are left out and sent as zero.

// messageTypes are in the order of their attribute IDs, from firstAttribute on.
var messageTypes = []reflect.Type{
	reflect.TypeFor[REQ](), reflect.TypeFor[MRA](), reflect.TypeFor[REJ](), reflect.TypeFor[REP](), reflect.TypeFor[RTU](),
	reflect.TypeFor[DREQ](), reflect.TypeFor[DREP](), reflect.TypeFor[SIDRREQ](), reflect.TypeFor[SIDRREP](),
	reflect.TypeFor[LAP](), reflect.TypeFor[APR](),
}

const firstAttribute = 0x10

// The room for private data in the messages that carry a program's.
const (
	REQDataSize     = 92
	REPDataSize     = 196
	REJDataSize     = 148
	SIDRREQDataSize = 216
	SIDRREPDataSize = 136
)

// IDs is the pair of communication IDs with which most messages begin.
type IDs struct {
	Local  uint32 `at:"0"`
	Remote uint32 `at:"4"`
}

// swapped gives the IDs of an answer.
func (m IDs) swapped() IDs { return IDs{m.Remote, m.Local} }

// Ports names the two ends of a path.
type Ports struct {
	LocalLID  uint16   `at:"0"`
	RemoteLID uint16   `at:"2"`
	LocalGID  [16]byte `at:"4"`
	RemoteGID [16]byte `at:"20"`
}

// Path is the primary or the alternate path of a REQ.
type Path struct {
	Ports        `at:"0"`
	FlowLabel    uint32 `at:"36,0,20"`
	Rate         uint8  `at:"39,2,6"`
	TrafficClass uint8  `at:"40"`
	HopLimit     uint8  `at:"41"`
	SL           uint8  `at:"42,0,4"`
	SubnetLocal  bool   `at:"42,4,1"`
	ACKTimeout   uint8  `at:"43,0,5"`
}

// Transport is the service type that a REQ asks for.
type Transport uint8

// The transports that can be connected.
const (
	RC  Transport = 0
	UC  Transport = 1
	XRC Transport = 3 // which stands for "extended", with extendedXRC

	extendedXRC = 1
)

// REQ asks for a connection.
type REQ struct {
	LocalID            uint32            `at:"0"`
	VendorID           uint32            `at:"5,0,24"`
	ServiceID          uint64            `at:"8"`
	GUID               uint64            `at:"16"`
	QKey               uint32            `at:"28"`
	QPN                wire.QPN          `at:"32,0,24"`
	ResponderResources uint8             `at:"35"`
	InitiatorDepth     uint8             `at:"39"`
	RemoteTimeout      uint8             `at:"43,0,5"`
	Transport          Transport         `at:"43,5,2"`
	FlowControl        bool              `at:"43,7,1"`
	StartingPSN        wire.PSN          `at:"44,0,24"` // the PSN that the sender expects first
	LocalTimeout       uint8             `at:"47,0,5"`
	RetryCount         uint8             `at:"47,5,3"`
	PKey               uint16            `at:"48"`
	MTU                uint8             `at:"50,0,4"`
	RNRRetryCount      uint8             `at:"50,5,3"`
	CMRetries          uint8             `at:"51,0,4"`
	SRQ                bool              `at:"51,4,1"`
	ExtendedTransport  uint8             `at:"51,5,3"`
	Primary            Path              `at:"52"`
	Alternate          Path              `at:"96"`
	PrivateData        [REQDataSize]byte `at:"140"`
}

// Subject says which message an MRA or a REJ answers.
type Subject uint8

// The subjects. In an MRA, the third means a LAP.
const (
	SubjectREQ Subject = iota
	SubjectREP
	SubjectOther
)

// MRA asks the peer to wait longer for an answer.
type MRA struct {
	IDs            `at:"0"`
	Subject        Subject   `at:"8,0,2"`
	ServiceTimeout uint8     `at:"9,0,5"`
	PrivateData    [222]byte `at:"10"`
}

// Reason says why a connection is rejected.
type Reason uint16

// The reject reasons that roced sends or acts on.
const (
	ReasonNoResources      Reason = 3
	ReasonTimeout          Reason = 4
	ReasonInvalidCommID    Reason = 6
	ReasonInvalidServiceID Reason = 8
	ReasonInvalidTransport Reason = 9
	ReasonStale            Reason = 10
	ReasonInvalidGID       Reason = 12
	ReasonInvalidMTU       Reason = 26
	ReasonConsumer         Reason = 28
	ReasonVendorOption     Reason = 35
)

// REJ refuses a connection, or abandons one that is not yet established.
type REJ struct {
	IDs         `at:"0"`
	Subject     Subject           `at:"8,0,2"`
	InfoLength  uint8             `at:"9,0,7"`
	Reason      Reason            `at:"10"`
	Info        [72]byte          `at:"12"`
	PrivateData [REJDataSize]byte `at:"84"`
}

// What REJ.Info holds for two of the reasons.
var (
	infoGUID = wire.Bits(0, 0, 64) // ReasonTimeout: the sender's GUID
	infoMTU  = wire.Bits(0, 0, 4)  // ReasonInvalidMTU: the largest MTU that the sender takes
)

// REP accepts a connection.
type REP struct {
	IDs                `at:"0"`
	QKey               uint32            `at:"8"`
	QPN                wire.QPN          `at:"12,0,24"`
	EECN               wire.QPN          `at:"16,0,24"` // XRC has its QP's number here
	StartingPSN        wire.PSN          `at:"20,0,24"` // the PSN that the sender expects first
	ResponderResources uint8             `at:"24"`
	InitiatorDepth     uint8             `at:"25"`
	TargetACKDelay     uint8             `at:"26,0,5"`
	Failover           uint8             `at:"26,5,2"`
	FlowControl        bool              `at:"26,7,1"`
	RNRRetryCount      uint8             `at:"27,0,3"`
	SRQ                bool              `at:"27,3,1"`
	GUID               uint64            `at:"28"`
	PrivateData        [REPDataSize]byte `at:"36"`
	VendorID           uint32            `at:"15,0,8 19,0,8 23,0,8"` // ECE's, in gaps that an older layout left
}

const failoverUnsupported = 1

// RTU confirms a REP.
type RTU struct {
	IDs         `at:"0"`
	PrivateData [224]byte `at:"8"`
}

// DREQ ends a connection.
type DREQ struct {
	IDs         `at:"0"`
	RemoteQPN   wire.QPN  `at:"8,0,24"`
	PrivateData [220]byte `at:"12"`
}

// DREP confirms a DREQ.
type DREP struct {
	IDs         `at:"0"`
	PrivateData [224]byte `at:"8"`
}

// SIDRREQ asks which UD QP serves a service.
type SIDRREQ struct {
	RequestID   uint32                `at:"0"`
	PKey        uint16                `at:"4"`
	ServiceID   uint64                `at:"8"`
	PrivateData [SIDRREQDataSize]byte `at:"16"`
}

// SIDRStatus is the outcome of a SIDRREQ.
type SIDRStatus uint8

// The SIDR outcomes that roced sends.
const (
	SIDRSuccess SIDRStatus = iota
	SIDRUnsupported
	SIDRRejected
	SIDRNoQP
)

// SIDRREP answers a SIDRREQ.
type SIDRREP struct {
	RequestID   uint32                `at:"0"`
	Status      SIDRStatus            `at:"4"`
	InfoLength  uint8                 `at:"5"`
	QPN         wire.QPN              `at:"8,0,24"`
	ServiceID   uint64                `at:"12"`
	QKey        uint32                `at:"20"`
	Info        [72]byte              `at:"24"`
	PrivateData [SIDRREPDataSize]byte `at:"96"`
	VendorID    uint32                `at:"6,0,8 7,0,8 11,0,8"` // ECE's, in gaps that an older layout left
}

// LAP proposes an alternate path.
type LAP struct {
	IDs           `at:"0"`
	RemoteQPN     wire.QPN `at:"12,0,24"`
	RemoteTimeout uint8    `at:"15,0,5"`
	Ports         `at:"20"`
	FlowLabel     uint32    `at:"56,0,20"`
	TrafficClass  uint8     `at:"59"`
	HopLimit      uint8     `at:"60"`
	Rate          uint8     `at:"61,2,6"`
	SL            uint8     `at:"62,0,4"`
	SubnetLocal   bool      `at:"62,4,1"`
	ACKTimeout    uint8     `at:"63,0,5"`
	PrivateData   [168]byte `at:"64"`
}

// The refusals of an APR.
const (
	aprInvalidCommID = 1
	aprUnsupported   = 2
	aprRejected      = 3
	aprInvalidQPN    = 6
	aprInvalidGID    = 8
)

// APR answers a LAP.
type APR struct {
	IDs         `at:"0"`
	InfoLength  uint8     `at:"8"`
	Status      uint8     `at:"9"`
	Info        [72]byte  `at:"12"`
	PrivateData [148]byte `at:"84"`
}

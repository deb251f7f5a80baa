package cm

import "github.com/roced/roced/internal/wire"

// The layouts are those of the InfiniBand specification, volume 1, chapter 12.
// "Local" always means the sender of the message. The fields of the reliable
// datagram service, which RoCE devices lack, are left out and sent as zero.

const (
	attrREQ = 0x10 + iota
	attrMRA
	attrREJ
	attrREP
	attrRTU
	attrDREQ
	attrDREP
	attrSIDRREQ
	attrSIDRREP
	attrLAP
	attrAPR
)

// The room for private data in the messages that carry a program's.
const (
	REQDataSize     = 92
	REPDataSize     = 196
	REJDataSize     = 148
	SIDRREQDataSize = 216
	SIDRREPDataSize = 136
)

func newMessage(attribute uint16) Message {
	switch attribute {
	case attrREQ:
		return new(REQ)
	case attrMRA:
		return new(MRA)
	case attrREJ:
		return new(REJ)
	case attrREP:
		return new(REP)
	case attrRTU:
		return new(RTU)
	case attrDREQ:
		return new(DREQ)
	case attrDREP:
		return new(DREP)
	case attrSIDRREQ:
		return new(SIDRREQ)
	case attrSIDRREP:
		return new(SIDRREP)
	case attrLAP:
		return new(LAP)
	case attrAPR:
		return new(APR)
	}
	return nil
}

func (*REQ) attribute() uint16     { return attrREQ }
func (*MRA) attribute() uint16     { return attrMRA }
func (*REJ) attribute() uint16     { return attrREJ }
func (*REP) attribute() uint16     { return attrREP }
func (*RTU) attribute() uint16     { return attrRTU }
func (*DREQ) attribute() uint16    { return attrDREQ }
func (*DREP) attribute() uint16    { return attrDREP }
func (*SIDRREQ) attribute() uint16 { return attrSIDRREQ }
func (*SIDRREP) attribute() uint16 { return attrSIDRREP }
func (*LAP) attribute() uint16     { return attrLAP }
func (*APR) attribute() uint16     { return attrAPR }

// IDs is the pair of communication IDs with which most messages begin.
type IDs struct{ Local, Remote uint32 }

func (m *IDs) layout(c codec) {
	field(c, &m.Local, 0, 0, 32)
	field(c, &m.Remote, 4, 0, 32)
}

// swapped gives the IDs of an answer.
func (m IDs) swapped() IDs { return IDs{m.Remote, m.Local} }

// Ports names the two ends of a path.
type Ports struct {
	LocalLID, RemoteLID uint16
	LocalGID, RemoteGID [16]byte
}

func (m *Ports) layout(c codec) {
	field(c, &m.LocalLID, 0, 0, 16)
	field(c, &m.RemoteLID, 2, 0, 16)
	c.bytes(m.LocalGID[:], 4)
	c.bytes(m.RemoteGID[:], 20)
}

// Path is the primary or the alternate path of a REQ, or the path of a LAP.
type Path struct {
	Ports
	FlowLabel                                    uint32
	Rate, TrafficClass, HopLimit, SL, ACKTimeout uint8
	SubnetLocal                                  bool
}

func (m *Path) layout(c codec) {
	m.Ports.layout(c)
	field(c, &m.FlowLabel, 36, 0, 20)
	field(c, &m.Rate, 39, 2, 6)
	field(c, &m.TrafficClass, 40, 0, 8)
	field(c, &m.HopLimit, 41, 0, 8)
	field(c, &m.SL, 42, 0, 4)
	c.flag(&m.SubnetLocal, 42, 4)
	field(c, &m.ACKTimeout, 43, 0, 5)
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
	LocalID, VendorID, QKey                uint32
	ServiceID, GUID                        uint64
	QPN                                    wire.QPN
	StartingPSN                            wire.PSN // the PSN that the sender expects first
	ResponderResources, InitiatorDepth     uint8
	RemoteTimeout, LocalTimeout, CMRetries uint8
	RetryCount, RNRRetryCount, MTU         uint8
	Transport                              Transport
	ExtendedTransport                      uint8
	FlowControl, SRQ                       bool
	PKey                                   uint16
	Primary, Alternate                     Path
	PrivateData                            [REQDataSize]byte
}

func (m *REQ) layout(c codec) {
	field(c, &m.LocalID, 0, 0, 32)
	field(c, &m.VendorID, 5, 0, 24)
	field(c, &m.ServiceID, 8, 0, 64)
	field(c, &m.GUID, 16, 0, 64)
	field(c, &m.QKey, 28, 0, 32)
	field(c, &m.QPN, 32, 0, 24)
	field(c, &m.ResponderResources, 35, 0, 8)
	field(c, &m.InitiatorDepth, 39, 0, 8)
	field(c, &m.RemoteTimeout, 43, 0, 5)
	field(c, &m.Transport, 43, 5, 2)
	c.flag(&m.FlowControl, 43, 7)
	field(c, &m.StartingPSN, 44, 0, 24)
	field(c, &m.LocalTimeout, 47, 0, 5)
	field(c, &m.RetryCount, 47, 5, 3)
	field(c, &m.PKey, 48, 0, 16)
	field(c, &m.MTU, 50, 0, 4)
	field(c, &m.RNRRetryCount, 50, 5, 3)
	field(c, &m.CMRetries, 51, 0, 4)
	c.flag(&m.SRQ, 51, 4)
	field(c, &m.ExtendedTransport, 51, 5, 3)
	m.Primary.layout(c.at(52))
	m.Alternate.layout(c.at(96))
	c.bytes(m.PrivateData[:], 140)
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
	IDs
	Subject        Subject
	ServiceTimeout uint8
	PrivateData    [222]byte
}

func (m *MRA) layout(c codec) {
	m.IDs.layout(c)
	field(c, &m.Subject, 8, 0, 2)
	field(c, &m.ServiceTimeout, 9, 0, 5)
	c.bytes(m.PrivateData[:], 10)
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
	IDs
	Subject     Subject
	InfoLength  uint8
	Reason      Reason
	Info        [72]byte
	PrivateData [REJDataSize]byte
}

func (m *REJ) layout(c codec) {
	m.IDs.layout(c)
	field(c, &m.Subject, 8, 0, 2)
	field(c, &m.InfoLength, 9, 0, 7)
	field(c, &m.Reason, 10, 0, 16)
	c.bytes(m.Info[:], 12)
	c.bytes(m.PrivateData[:], 84)
}

// What REJ.Info holds for two of the reasons.
var (
	infoGUID = wire.Bits(0, 0, 64) // ReasonTimeout: the sender's GUID
	infoMTU  = wire.Bits(0, 0, 4)  // ReasonInvalidMTU: the largest MTU that the sender takes
)

// REP accepts a connection.
type REP struct {
	IDs
	QKey, VendorID                          uint32
	QPN, EECN                               wire.QPN // XRC has its QP's number in the second
	StartingPSN                             wire.PSN // the PSN that the sender expects first
	ResponderResources, InitiatorDepth      uint8
	TargetACKDelay, Failover, RNRRetryCount uint8
	FlowControl, SRQ                        bool
	GUID                                    uint64
	PrivateData                             [REPDataSize]byte
}

const failoverUnsupported = 1

func (m *REP) layout(c codec) {
	m.IDs.layout(c)
	field(c, &m.QKey, 8, 0, 32)
	field(c, &m.QPN, 12, 0, 24)
	field(c, &m.EECN, 16, 0, 24)
	field(c, &m.StartingPSN, 20, 0, 24)
	field(c, &m.ResponderResources, 24, 0, 8)
	field(c, &m.InitiatorDepth, 25, 0, 8)
	field(c, &m.TargetACKDelay, 26, 0, 5)
	field(c, &m.Failover, 26, 5, 2)
	c.flag(&m.FlowControl, 26, 7)
	field(c, &m.RNRRetryCount, 27, 0, 3)
	c.flag(&m.SRQ, 27, 3)
	field(c, &m.GUID, 28, 0, 64)
	c.bytes(m.PrivateData[:], 36)
	c.vendorID(&m.VendorID, 15, 19, 23)
}

// vendorID moves an ECE vendor ID, whose three bytes fill gaps that an older layout left.
func (c codec) vendorID(v *uint32, high, middle, low int) {
	h, m, l := uint8(*v>>16), uint8(*v>>8), uint8(*v)
	field(c, &h, high, 0, 8)
	field(c, &m, middle, 0, 8)
	field(c, &l, low, 0, 8)
	*v = uint32(h)<<16 | uint32(m)<<8 | uint32(l)
}

// RTU confirms a REP.
type RTU struct {
	IDs
	PrivateData [224]byte
}

func (m *RTU) layout(c codec) {
	m.IDs.layout(c)
	c.bytes(m.PrivateData[:], 8)
}

// DREQ ends a connection.
type DREQ struct {
	IDs
	RemoteQPN   wire.QPN
	PrivateData [220]byte
}

func (m *DREQ) layout(c codec) {
	m.IDs.layout(c)
	field(c, &m.RemoteQPN, 8, 0, 24)
	c.bytes(m.PrivateData[:], 12)
}

// DREP confirms a DREQ.
type DREP struct {
	IDs
	PrivateData [224]byte
}

func (m *DREP) layout(c codec) {
	m.IDs.layout(c)
	c.bytes(m.PrivateData[:], 8)
}

// SIDRREQ asks which UD QP serves a service.
type SIDRREQ struct {
	RequestID   uint32
	PKey        uint16
	ServiceID   uint64
	PrivateData [SIDRREQDataSize]byte
}

func (m *SIDRREQ) layout(c codec) {
	field(c, &m.RequestID, 0, 0, 32)
	field(c, &m.PKey, 4, 0, 16)
	field(c, &m.ServiceID, 8, 0, 64)
	c.bytes(m.PrivateData[:], 16)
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
	RequestID, VendorID, QKey uint32
	Status                    SIDRStatus
	InfoLength                uint8
	QPN                       wire.QPN
	ServiceID                 uint64
	Info                      [72]byte
	PrivateData               [SIDRREPDataSize]byte
}

func (m *SIDRREP) layout(c codec) {
	field(c, &m.RequestID, 0, 0, 32)
	field(c, &m.Status, 4, 0, 8)
	field(c, &m.InfoLength, 5, 0, 8)
	field(c, &m.QPN, 8, 0, 24)
	field(c, &m.ServiceID, 12, 0, 64)
	field(c, &m.QKey, 20, 0, 32)
	c.bytes(m.Info[:], 24)
	c.bytes(m.PrivateData[:], 96)
	c.vendorID(&m.VendorID, 6, 7, 11)
}

// LAP proposes an alternate path.
type LAP struct {
	IDs
	RemoteQPN     wire.QPN
	RemoteTimeout uint8
	Path          Path
	PrivateData   [168]byte
}

func (m *LAP) layout(c codec) {
	m.IDs.layout(c)
	field(c, &m.RemoteQPN, 12, 0, 24)
	field(c, &m.RemoteTimeout, 15, 0, 5)
	m.Path.Ports.layout(c.at(20))
	field(c, &m.Path.FlowLabel, 56, 0, 20)
	field(c, &m.Path.TrafficClass, 59, 0, 8)
	field(c, &m.Path.HopLimit, 60, 0, 8)
	field(c, &m.Path.Rate, 61, 2, 6)
	field(c, &m.Path.SL, 62, 0, 4)
	c.flag(&m.Path.SubnetLocal, 62, 4)
	field(c, &m.Path.ACKTimeout, 63, 0, 5)
	c.bytes(m.PrivateData[:], 64)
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
	IDs
	InfoLength, Status uint8
	Info               [72]byte
	PrivateData        [148]byte
}

func (m *APR) layout(c codec) {
	m.IDs.layout(c)
	field(c, &m.InfoLength, 8, 0, 8)
	field(c, &m.Status, 9, 0, 8)
	c.bytes(m.Info[:], 12)
	c.bytes(m.PrivateData[:], 84)
}

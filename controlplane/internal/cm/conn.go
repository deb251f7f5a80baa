package cm

import (
	"errors"
	"net/netip"
	"time"

	"github.com/roced/roced/internal/wire"
)

// State is where a connection, or a SIDR exchange, stands.
type State uint8

// The states. An exchange by SIDR uses only Closed, the two REQ states and TimeWait.
const (
	Closed State = iota
	REQSent
	REQReceived
	REPSent
	REPReceived
	Established
	DREQSent
	DREQReceived
	TimeWait
)

func (s State) String() string {
	return [...]string{
		"closed", "req-sent", "req-received", "rep-sent", "rep-received",
		"established", "dreq-sent", "dreq-received", "time-wait",
	}[s]
}

// The errors of the calls on a Conn.
var (
	ErrState       = errors.New("the connection's state does not allow it")
	ErrPrivateData = errors.New("the private data does not fit the message")
)

// Endpoints are the addresses of a connection or a packet, seen from this side.
type Endpoints struct{ Local, Remote netip.Addr }

// ECE is the vendor's options of enhanced connection establishment. They are only relayed.
type ECE struct{ VendorID, Options uint32 }

// Params is what one side tells the other. In an Event it is turned to the
// receiver's view: ResponderResources is then the peer's initiator depth.
type Params struct {
	QPN                                wire.QPN
	QKey                               uint32 // SIDR only
	ResponderResources, InitiatorDepth uint8
	RetryCount, RNRRetryCount          uint8
	FlowControl, SRQ                   bool
	ECE                                ECE
	PrivateData                        []byte
}

// Service is what the active side chooses for both.
type Service struct {
	Endpoints
	ID        uint64
	Datagram  bool // resolve a UD QP by SIDR; the fields below are then unused
	Transport Transport
	MTU       uint8 // 1 for 256 bytes, up to 5 for 4096
	FlowLabel uint32

	TrafficClass, ACKTimeout uint8
}

// RequestDataSize is the room for private data in a request for the service.
func (s *Service) RequestDataSize() int {
	if s.Datagram {
		return SIDRREQDataSize
	}
	return REQDataSize
}

// QPSettings is what the two sides have agreed on so far for the local QP.
type QPSettings struct {
	LocalQPN, RemoteQPN                wire.QPN
	ReceivePSN, SendPSN                wire.PSN
	ResponderResources, InitiatorDepth uint8
	RetryCount, RNRRetryCount          uint8
}

// Conn is one end of a connection or of a SIDR exchange. Its exported fields,
// but for Owner, are read-only.
type Conn struct {
	Service Service
	QP      QPSettings
	State   State
	Owner   any // the caller's own

	m           *Manager
	ids         IDs
	remoteGUID  uint64
	transaction uint64
	passive     bool
	alternate   bool // the REQ proposed an alternate path
	delayed     bool // we sent an MRA, so the peer's retries are far apart
	connected   bool // it has been established
	closing     bool // disconnect as soon as it is established
	released    bool // the caller wants no more events
	probe       bool
	paths       paths

	last     MAD // what a timeout or the peer's duplicate makes us send again
	retries  int
	extended int // the transmission, counted from 1, for which an MRA extended the wait
	deadline time.Time
	slot     int // in Manager.timers, counted from 1; 0 without a deadline
}

// Connect sends a REQ, or a SIDRREQ for a datagram service.
func (m *Manager) Connect(now time.Time, s Service, p Params) (*Conn, error) {
	var msg Message
	var room []byte
	c := &Conn{m: m, Service: s, State: REQSent}
	if s.Datagram {
		req := &SIDRREQ{PKey: defaultPKey, ServiceID: s.ID}
		msg, room = req, req.PrivateData[:]
	} else {
		c.QP = QPSettings{LocalQPN: p.QPN, ReceivePSN: m.randomPSN(), RetryCount: min(p.RetryCount, 7)}
		c.setDepths(p.ResponderResources, p.InitiatorDepth)
		req := c.newREQ(p)
		msg, room = req, req.PrivateData[:]
	}
	if copy(room, p.PrivateData) < len(p.PrivateData) {
		return nil, ErrPrivateData
	}
	c.request(now, MAD{Modifier: p.ECE.Options, Message: msg})
	return c, nil
}

// Ended returns a Conn as one is after its request has failed.
func (m *Manager) Ended(s Service) *Conn { return &Conn{m: m, Service: s} }

// HeardPeer reports whether any message about the connection has come from the peer.
func (c *Conn) HeardPeer() bool { return c.passive || c.ids.Remote != 0 || c.extended != 0 }

func (c *Conn) newREQ(p Params) *REQ {
	s := &c.Service
	req := &REQ{
		VendorID: p.ECE.VendorID, ServiceID: s.ID, GUID: c.m.config.GUID,
		QPN: p.QPN, StartingPSN: c.QP.ReceivePSN, Transport: s.Transport,
		ResponderResources: c.QP.ResponderResources, InitiatorDepth: c.QP.InitiatorDepth,
		RemoteTimeout: responseTimeout, LocalTimeout: responseTimeout, CMRetries: maxRetries,
		RetryCount: c.QP.RetryCount, RNRRetryCount: min(p.RNRRetryCount, 7),
		FlowControl: p.FlowControl, SRQ: p.SRQ, PKey: defaultPKey,
		Primary: Path{
			Ports:     Ports{permissiveLID, permissiveLID, s.Local.As16(), s.Remote.As16()},
			FlowLabel: s.FlowLabel, TrafficClass: s.TrafficClass, HopLimit: HopLimit, ACKTimeout: s.ACKTimeout,
		},
	}
	if s.Transport == XRC { // the active side only sends
		req.ExtendedTransport, req.ResponderResources, req.RetryCount, req.RNRRetryCount, req.SRQ = extendedXRC, 0, 0, 0, false
	}
	return req
}

// request sends a REQ or SIDRREQ under a new communication ID.
func (c *Conn) request(now time.Time, mad MAD) {
	c.m.register(c)
	switch req := mad.Message.(type) {
	case *REQ:
		req.LocalID, req.MTU = c.ids.Local, c.Service.MTU
	case *SIDRREQ:
		req.RequestID = c.ids.Local
	}
	c.transaction = c.m.config.Rand.Uint64()
	mad.TransactionID = c.transaction
	c.m.Stats.RequestsSent++
	c.sendUntilAnswered(now, mad)
}

func (c *Conn) setDepths(responder, initiator uint8) {
	limit := c.m.config.MaxReadDepth
	c.QP.ResponderResources, c.QP.InitiatorDepth = min(responder, limit), min(initiator, limit)
}

// Accept answers a request with a REP or SIDRREP.
func (c *Conn) Accept(now time.Time, p Params) error {
	if c.State != REQReceived {
		return ErrState
	}
	if c.Service.Datagram {
		return c.answerSIDR(now, SIDRSuccess, p)
	}
	if len(p.PrivateData) > REPDataSize {
		return ErrPrivateData
	}
	c.QP.LocalQPN = p.QPN
	c.setDepths(p.ResponderResources, p.InitiatorDepth)
	rep := &REP{
		IDs: c.ids, VendorID: p.ECE.VendorID, GUID: c.m.config.GUID, QPN: p.QPN, StartingPSN: c.QP.ReceivePSN,
		ResponderResources: c.QP.ResponderResources, InitiatorDepth: c.QP.InitiatorDepth,
		TargetACKDelay: targetACKDelay, RNRRetryCount: min(p.RNRRetryCount, 7), FlowControl: p.FlowControl, SRQ: p.SRQ,
	}
	if c.Service.Transport == XRC {
		rep.QPN, rep.EECN, rep.InitiatorDepth, rep.FlowControl, rep.SRQ = 0, p.QPN, 0, false, true
	}
	if c.alternate {
		rep.Failover = failoverUnsupported
	}
	copy(rep.PrivateData[:], p.PrivateData)
	c.enter(REPSent)
	c.sendUntilAnswered(now, MAD{c.transaction, p.ECE.Options, rep})
	return nil
}

func (c *Conn) answerSIDR(now time.Time, status SIDRStatus, p Params) error {
	if len(p.PrivateData) > SIDRREPDataSize {
		return ErrPrivateData
	}
	rep := &SIDRREP{
		RequestID: c.ids.Remote, Status: status, ServiceID: c.Service.ID,
		QPN: p.QPN, QKey: p.QKey, VendorID: p.ECE.VendorID,
	}
	copy(rep.PrivateData[:], p.PrivateData)
	if status != SIDRSuccess {
		c.m.Stats.RejectsSent++
	}
	c.QP.LocalQPN = p.QPN
	c.send(MAD{c.transaction, p.ECE.Options, rep})
	c.enterTimeWait(now)
	return nil
}

// Confirm answers a Reply event with an RTU. The connection is then
// established, and no event says so.
func (c *Conn) Confirm() error {
	if c.State != REPReceived {
		return ErrState
	}
	c.enter(Established)
	c.send(MAD{TransactionID: c.transaction, Message: &RTU{IDs: c.ids}})
	return nil
}

// DataArrived reports a packet on the connection's QP, which stands in for a lost RTU.
func (c *Conn) DataArrived(now time.Time) error {
	if c.State != REPSent {
		return ErrState
	}
	c.confirmed(now)
	return nil
}

// confirmed establishes the passive side.
func (c *Conn) confirmed(now time.Time) {
	c.m.timers.cancel(c)
	c.enter(Established)
	c.report(Event{Kind: Connected})
	if c.closing {
		c.sendDREQ(now)
	}
}

// Reject refuses a request or a reply, or abandons a connection that is not yet established.
func (c *Conn) Reject(now time.Time, reason Reason, privateData []byte) error {
	if c.Service.Datagram {
		if c.State != REQReceived {
			return ErrState
		}
		return c.answerSIDR(now, reason.SIDRStatus(), Params{PrivateData: privateData})
	}
	if c.State < REQSent || c.State > REPReceived {
		return ErrState
	}
	if len(privateData) > REJDataSize {
		return ErrPrivateData
	}
	rej := &REJ{Reason: reason}
	copy(rej.PrivateData[:], privateData)
	c.reject(now, rej)
	return nil
}

// SIDRStatus is how a SIDRREP gives the reason.
func (r Reason) SIDRStatus() SIDRStatus {
	switch r {
	case ReasonInvalidServiceID:
		return SIDRUnsupported
	case ReasonNoResources:
		return SIDRNoQP
	}
	return SIDRRejected
}

// RejectMTU refuses a request whose path MTU is above the largest that this side takes.
func (c *Conn) RejectMTU(now time.Time, largest uint8) {
	rej := &REJ{Reason: ReasonInvalidMTU, InfoLength: 1}
	infoMTU.Set(rej.Info[:], uint64(largest))
	c.reject(now, rej)
}

func (c *Conn) reject(now time.Time, rej *REJ) {
	rej.IDs = c.ids
	switch c.State {
	case REQReceived:
		rej.Subject = SubjectREQ
	case REPReceived:
		rej.Subject = SubjectREP
	default:
		rej.Subject = SubjectOther
	}
	// A peer that we have not heard from finds the connection by our GUID and
	// ID, and does so only for a timeout.
	if c.State == REQSent {
		rej.Reason = ReasonTimeout
	}
	if rej.Reason == ReasonTimeout {
		rej.InfoLength = 8
		infoGUID.Set(rej.Info[:], c.m.config.GUID)
	}
	c.m.Stats.RejectsSent++
	c.send(MAD{TransactionID: c.transaction, Message: rej})
	c.enterTimeWait(now)
}

// Disconnect ends an established connection, or answers the peer's DREQ. The
// caller has stopped its QP. In any other state there is nothing to end.
func (c *Conn) Disconnect(now time.Time) {
	switch c.State {
	case REPSent:
		// A DREQ could overtake the REP, and leave the peer connected to nobody.
		c.closing = true
	case Established:
		c.sendDREQ(now)
	case DREQReceived:
		c.sendDREP()
		c.enterTimeWait(now)
	}
}

func (c *Conn) sendDREQ(now time.Time) {
	c.enter(DREQSent)
	c.sendUntilAnswered(now, MAD{TransactionID: c.m.config.Rand.Uint64(), Message: &DREQ{IDs: c.ids, RemoteQPN: c.QP.RemoteQPN}})
}

func (c *Conn) sendDREP() {
	c.send(MAD{TransactionID: c.transaction, Message: &DREP{IDs: c.ids}})
}

// Release gives up the connection in any state. The Manager tells the peer,
// reports no more events, and frees it in a bounded time.
func (c *Conn) Release(now time.Time) {
	c.released, c.Owner = true, nil
	switch {
	case c.State == REQSent && c.Service.Datagram:
		c.Forget()
	case c.State >= REQSent && c.State <= REPReceived:
		_ = c.Reject(now, ReasonConsumer, nil) // cannot fail in these states
	default:
		c.Disconnect(now)
	}
}

// Forget frees the connection at once and tells the peer nothing, so a
// forgotten request comes again with the peer's next retry.
func (c *Conn) Forget() {
	c.enter(Closed)
	c.m.unregister(c)
}

// enter changes the state and keeps the Manager's indexes in step with it.
func (c *Conn) enter(s State) {
	m := c.m
	c.endProposal()
	if c.halfOpen() {
		m.halfOpen--
	}
	c.State = s
	if c.halfOpen() {
		m.halfOpen++
	}
	if s == REPSent {
		m.replied[c.QP.LocalQPN] = c
	} else if m.replied[c.QP.LocalQPN] == c {
		delete(m.replied, c.QP.LocalQPN)
	}
	if s == Established {
		c.connected = true
		m.Stats.Established++
	}
	if (s == TimeWait || s == Closed) && m.byQP[c.qpKey()] == c {
		delete(m.byQP, c.qpKey())
	}
}

func (c *Conn) halfOpen() bool { return c.State == REQReceived || c.State == REPSent }

func (c *Conn) send(mad MAD) {
	c.last = mad
	c.m.send(c.route(), mad)
}

func (c *Conn) resend() { c.m.send(c.route(), c.last) }

func (c *Conn) report(e Event) {
	if !c.released {
		e.Conn = c
		c.m.events = append(c.m.events, e)
	}
}

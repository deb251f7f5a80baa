package cm

import (
	"errors"
	"time"
)

// Receive handles a MAD that came to e.Local from e.Remote. It fails only for
// one that does not parse; a message that fits no connection is counted.
func (m *Manager) Receive(now time.Time, e Endpoints, data []byte) error {
	mad, err := Parse(unpad(data))
	if err != nil {
		if errors.Is(err, ErrMalformed) {
			m.Stats.Malformed++
		} else {
			m.Stats.Unsupported++
		}
		return err
	}
	if !mad.Message.handle(inbound{m, now, e, mad, len(data)}) {
		m.Stats.Unexpected++
	}
	return nil
}

// inbound is a message being handled.
type inbound struct {
	*Manager
	now  time.Time
	from Endpoints
	mad  MAD
	size int // with any padding
}

// answer replies without keeping any state.
func (in inbound) answer(msg Message) {
	in.send(in.from, MAD{TransactionID: in.mad.TransactionID, Message: msg})
}

func (in inbound) refuse(ids IDs, subject Subject, reason Reason) {
	in.Stats.RejectsSent++
	in.answer(&REJ{IDs: ids.swapped(), Subject: subject, Reason: reason})
}

// find returns the connection that the sender means, if the sender is its peer.
// The peer's ID is not checked until we have learnt it.
func (in inbound) find(ids IDs) *Conn {
	c := in.byID[ids.Remote]
	if c == nil || c.Service.Datagram || !c.reachedBy(in.from) {
		return nil
	}
	if (c.passive || c.ids.Remote != 0) && c.ids.Remote != ids.Local {
		return nil
	}
	return c
}

func (req *REQ) handle(in inbound) bool {
	if c := in.byRequest[peerKey{in.from, false, req.LocalID}]; c != nil {
		in.repeatedREQ(c)
		return true
	}
	in.Stats.RequestsReceived++
	path := &req.Primary
	c := &Conn{
		Service: Service{
			Endpoints: in.from, ID: req.ServiceID, Transport: req.Transport, MTU: req.MTU,
			FlowLabel: path.FlowLabel, TrafficClass: path.TrafficClass, ACKTimeout: path.ACKTimeout,
		},
		QP: QPSettings{
			RemoteQPN: req.QPN, SendPSN: req.StartingPSN, ReceivePSN: in.randomPSN(),
			RetryCount: req.RetryCount, RNRRetryCount: req.RNRRetryCount,
		},
		ids: IDs{Remote: req.LocalID}, remoteGUID: req.GUID, alternate: req.Alternate.Ports != Ports{},
	}
	if reason := in.reasonToRefuse(req, c); reason != 0 {
		in.refuse(IDs{Local: req.LocalID}, SubjectREQ, reason)
		return true
	}
	in.admit(c)
	in.byQP[c.qpKey()] = c
	c.setDepths(req.InitiatorDepth, req.ResponderResources)
	c.report(Event{Kind: Request, Params: c.peerParams(req.FlowControl, req.SRQ, ECE{req.VendorID, in.mad.Modifier}, req.PrivateData[:])})
	return true
}

// reasonToRefuse gives the reason to refuse a REQ before the caller sees it, or 0.
func (in inbound) reasonToRefuse(req *REQ, c *Conn) Reason {
	switch path := &req.Primary; {
	case (req.Transport > UC || req.ExtendedTransport != 0) && (req.Transport != XRC || req.ExtendedTransport != extendedXRC):
		return ReasonInvalidTransport
	case path.RemoteGID != in.from.Local.As16() || path.LocalGID != in.from.Remote.As16() || req.PKey&pkeyBase != pkeyBase:
		return ReasonInvalidGID
	case req.MTU == 0 || req.MTU > maxMTU:
		return ReasonInvalidMTU
	case in.endStale(c):
		return ReasonStale
	case in.full():
		return ReasonNoResources
	}
	return 0
}

func (m *Manager) full() bool {
	if m.halfOpen < m.config.MaxHalfOpen {
		return false
	}
	m.Stats.HalfOpenFull++
	return true
}

// endStale looks for an older connection to the remote QP that c names. The
// peer must have forgotten that one, so it is disconnected.
func (in inbound) endStale(c *Conn) bool {
	old := in.byQP[c.qpKey()]
	if old == nil {
		return false
	}
	in.Stats.Stale++
	if old.State == Established {
		old.sendDREQ(in.now)
	}
	return true
}

// admit takes in a passive Conn. It waits for the caller for as long as any peer would wait for us.
func (in inbound) admit(c *Conn) {
	c.m, c.passive, c.transaction = in.Manager, true, in.mad.TransactionID
	in.register(c)
	in.byRequest[c.peerKey()] = c
	c.enter(REQReceived)
	wait := duration(serviceTimeout)
	if c.Service.Datagram {
		wait = duration(responseTimeout) // SIDR has no MRA
	}
	in.timers.set(c, in.now.Add((maxRetries+1)*wait))
}

func (c *Conn) peerParams(flowControl, srq bool, ece ECE, privateData []byte) Params {
	return Params{
		QPN: c.QP.RemoteQPN, ResponderResources: c.QP.ResponderResources, InitiatorDepth: c.QP.InitiatorDepth,
		RetryCount: c.QP.RetryCount, RNRRetryCount: c.QP.RNRRetryCount,
		FlowControl: flowControl, SRQ: srq, ECE: ece, PrivateData: privateData,
	}
}

func (in inbound) repeatedREQ(c *Conn) {
	in.Stats.Duplicates++
	switch {
	case c.State == REQReceived:
		c.askToWait(SubjectREQ)
	case c.State == REPSent || c.refused():
		c.resend()
	case c.State == TimeWait:
		in.refuse(c.ids.swapped(), SubjectREQ, ReasonStale)
	}
}

func (c *Conn) askToWait(subject Subject) {
	c.delayed = true
	c.send(MAD{TransactionID: c.transaction, Message: &MRA{IDs: c.ids, Subject: subject, ServiceTimeout: serviceTimeout}})
}

// refused reports whether this side ended the connection with a REJ.
func (c *Conn) refused() bool {
	_, ok := c.last.Message.(*REJ)
	return ok
}

func (mra *MRA) handle(in inbound) bool {
	c := in.find(mra.IDs)
	if c == nil {
		return false
	}
	if c.State == REQSent && mra.Subject == SubjectREQ || c.State == REPSent && mra.Subject == SubjectREP {
		// One extension for each retry, or a stream of MRAs would hold the Conn for ever.
		if c.extended != c.retries+1 {
			c.extended = c.retries + 1
			in.timers.set(c, in.now.Add(firstRetry+duration(min(mra.ServiceTimeout, serviceTimeout))))
		}
		return true
	}
	return false
}

func (rej *REJ) handle(in inbound) bool {
	c := in.find(rej.IDs)
	if rej.Remote == 0 { // the peer gave up before it heard from us
		c = in.byRequest[peerKey{in.from, false, rej.Local}]
	}
	if c == nil || c.State == TimeWait {
		return false
	}
	in.Stats.RejectsReceived++
	switch {
	case c.State == REQSent && rej.Reason == ReasonInvalidMTU && c.Service.MTU > 1:
		c.Service.MTU--
		if offer := uint8(infoMTU.Get(rej.Info[:])); rej.InfoLength > 0 && offer > 0 {
			c.Service.MTU = min(c.Service.MTU, offer)
		}
		c.request(in.now, c.last)
		return true
	case c.State == Established && rej.Reason == ReasonStale:
		return false // it answers a late copy of our own REQ
	case c.State == DREQSent:
		c.report(Event{Kind: Disconnected})
	case c.State != DREQReceived:
		c.report(Event{Kind: Rejected, Status: uint16(rej.Reason), Params: Params{PrivateData: rej.PrivateData[:]}})
	}
	c.enterTimeWait(in.now)
	return true
}

func (rep *REP) handle(in inbound) bool {
	c := in.find(rep.IDs)
	if c == nil || c.passive {
		in.refuse(rep.IDs, SubjectREP, ReasonInvalidCommID)
		return false
	}
	if c.State != REQSent {
		in.repeatedREP(c, rep)
		return true
	}
	in.timers.cancel(c)
	c.ids.Remote, c.remoteGUID = rep.Local, rep.GUID
	c.QP.RemoteQPN, c.QP.SendPSN, c.QP.RNRRetryCount = rep.QPN, rep.StartingPSN, rep.RNRRetryCount
	if c.Service.Transport == XRC {
		c.QP.RemoteQPN = rep.EECN
	}
	c.setDepths(rep.InitiatorDepth, rep.ResponderResources)
	c.enter(REPReceived)
	if in.endStale(c) {
		c.report(Event{Kind: Rejected, Status: uint16(ReasonStale)})
		c.reject(in.now, &REJ{Reason: ReasonStale})
		return true
	}
	in.byQP[c.qpKey()] = c
	c.report(Event{Kind: Reply, Params: c.peerParams(rep.FlowControl, rep.SRQ, ECE{rep.VendorID, in.mad.Modifier}, rep.PrivateData[:])})
	return true
}

func (in inbound) repeatedREP(c *Conn, rep *REP) {
	in.Stats.Duplicates++
	switch {
	case c.State == REPReceived:
		c.askToWait(SubjectREP)
	case c.connected:
		in.answer(&RTU{IDs: c.ids})
	case c.refused():
		c.resend()
	default:
		in.refuse(rep.IDs, SubjectREP, ReasonInvalidCommID)
	}
}

func (rtu *RTU) handle(in inbound) bool {
	c := in.find(rtu.IDs)
	switch {
	case c == nil || !c.passive:
		return false
	case c.State == REPSent:
		c.confirmed(in.now)
	case c.refused(): // the peer believes in a connection that we abandoned
		c.resend()
	default:
		in.Stats.Duplicates++
	}
	return true
}

func (dreq *DREQ) handle(in inbound) bool {
	c := in.find(dreq.IDs)
	if c == nil || c.State == TimeWait {
		in.answer(&DREP{IDs: dreq.swapped()})
		return c != nil
	}
	if dreq.RemoteQPN != c.QP.LocalQPN {
		return false
	}
	if in.from != c.route() {
		c.Migrate()
	}
	if c.State == REPSent { // only an established peer sends a DREQ, so its RTU was lost
		c.closing = false
		c.confirmed(in.now)
	}
	switch c.State {
	case Established:
		c.transaction = in.mad.TransactionID
		c.enter(DREQReceived)
		c.report(Event{Kind: Disconnected})
	case DREQSent: // the two DREQs crossed
		in.answer(&DREP{IDs: c.ids})
		c.report(Event{Kind: Disconnected})
		c.enterTimeWait(in.now)
	case DREQReceived: // a program that is slow to disconnect must not hold up its peer
		in.Stats.Duplicates++
		c.sendDREP()
	default:
		return false
	}
	return true
}

func (drep *DREP) handle(in inbound) bool {
	c := in.find(drep.IDs)
	if c == nil {
		return false
	}
	if c.State != DREQSent {
		return c.State == TimeWait
	}
	c.report(Event{Kind: Disconnected})
	c.enterTimeWait(in.now)
	return true
}

func (req *SIDRREQ) handle(in inbound) bool {
	if req.ServiceID == probeService {
		in.answerProbe(req)
		return true
	}
	if c := in.byRequest[peerKey{in.from, true, req.RequestID}]; c != nil {
		in.Stats.Duplicates++
		if c.State == TimeWait {
			c.resend()
		}
		return true
	}
	in.Stats.RequestsReceived++
	if in.full() {
		in.Stats.RejectsSent++
		in.answer(&SIDRREP{RequestID: req.RequestID, Status: SIDRNoQP, ServiceID: req.ServiceID})
		return true
	}
	c := &Conn{Service: Service{Endpoints: in.from, ID: req.ServiceID, Datagram: true}, ids: IDs{Remote: req.RequestID}}
	in.admit(c)
	c.report(Event{Kind: Request, Params: Params{PrivateData: req.PrivateData[:]}})
	return true
}

func (rep *SIDRREP) handle(in inbound) bool {
	c := in.byID[rep.RequestID]
	if c == nil || !c.Service.Datagram || c.State != REQSent || c.Service.Endpoints != in.from {
		return false
	}
	if c.probe {
		c.echoed(rep)
		return true
	}
	e := Event{Kind: Connected, Status: uint16(rep.Status), Params: Params{
		QPN: rep.QPN, QKey: rep.QKey, ECE: ECE{rep.VendorID, in.mad.Modifier}, PrivateData: rep.PrivateData[:],
	}}
	if rep.Status != SIDRSuccess {
		e.Kind = Rejected
		in.Stats.RejectsReceived++
	}
	c.QP.RemoteQPN = rep.QPN
	c.report(e)
	c.Forget()
	return true
}

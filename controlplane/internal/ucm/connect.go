package ucm

import (
	"errors"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/cm"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/fault"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

func params(cmd *abi.UCMConnectCmd) cm.Params {
	p := &cmd.Param
	return cm.Params{
		QPN: wire.QPN(p.QPN & wire.Mask24), QKey: abi.UCMQKey,
		ResponderResources: p.ResponderResources, InitiatorDepth: p.InitiatorDepth,
		RetryCount: p.RetryCount, RNRRetryCount: p.RNRRetryCount, FlowControl: p.FlowControl != 0, SRQ: p.SRQ != 0,
		ECE: cm.ECE(cmd.ECE), PrivateData: p.PrivateData[:p.PrivateDataLen],
	}
}

// explain turns an error of package cm into a client's. room and datagramRoom are the limits on private data.
func (id *id) explain(err error, action string, room, datagramRoom int) error {
	if errors.Is(err, cm.ErrPrivateData) {
		if id.datagram() {
			room = datagramRoom
		}
		return tooMuchData(action, room)
	}
	if err != nil {
		return id.wrongState(action)
	}
	return nil
}

func tooMuchData(action string, room int) error {
	return abi.Errorf(unix.EINVAL, "cannot %s with more than %d bytes of private data", action, room)
}

// findConn is findFor for the commands that need a connection.
func (ch *Channel) findConn(verb fault.Verb, handle uint32) (*id, error) {
	id, err := ch.findFor(verb, handle)
	if err == nil && id.state != connecting {
		return nil, id.wrongState("call " + string(verb))
	}
	return id, err
}

func (ch *Channel) connect(cmd *abi.UCMConnectCmd) (any, error) {
	id, err := ch.findFor("rdma_connect", cmd.ID)
	if err != nil {
		return nil, err
	}
	if id.state != routeResolved || cmd.Param.Valid == 0 {
		return nil, id.wrongState("connect")
	}
	if id.qpType == rdma.QPTypeXRCRecv {
		return nil, abi.Errorf(unix.EINVAL, "only the sending end of XRC can connect")
	}
	if id.service.Remote.IsMulticast() {
		return nil, abi.Errorf(unix.EINVAL, "cannot connect to the multicast group %v; join it", id.service.Remote)
	}
	p := params(cmd)
	p.PrivateData = append(cm.IPHeader{Source: id.local, Destination: id.remote.Addr()}.Bytes(), p.PrivateData...)
	if room := id.service.RequestDataSize(); len(p.PrivateData) > room {
		return nil, tooMuchData("connect", room-cm.IPHeaderSize)
	}
	if !id.datagram() { // a lookup names no QP
		p.QPN, err = id.claimQP(ch.client.owner, p.QPN)
		if err != nil {
			return nil, err
		}
	}
	if !ch.failRequest(id) {
		id.repeat = id.newRepeat(p)
		id.request(p)
	}
	return nil, nil
}

func (id *id) request(p cm.Params) {
	id.since = time.Now()
	conn, _ := id.link.manager.Connect(id.since, id.path(), p) // connect has checked the private data
	id.state, id.conn, conn.Owner = connecting, conn, id
}

// accept answers a request or, without parameters, confirms a reply.
func (ch *Channel) accept(cmd *abi.UCMAcceptCmd) (any, error) {
	if cmd.Param.Valid == 0 {
		return nil, ch.confirm(cmd.ID)
	}
	id, err := ch.findConn("rdma_accept", cmd.ID)
	if err != nil {
		return nil, err
	}
	if id.conn.State != cm.REQReceived {
		return nil, id.wrongState("accept")
	}
	p := params(&cmd.UCMConnectCmd)
	p.QPN, err = id.claimQP(ch.client.owner, p.QPN)
	if err != nil {
		return nil, err
	}
	err = id.conn.Accept(time.Now(), p)
	if err == nil {
		id.uid, id.unnamed, id.since = cmd.UID, false, time.Now()
	} else {
		id.releaseQP()
	}
	return nil, id.explain(err, "accept", cm.REPDataSize, cm.SIDRREPDataSize)
}

func (ch *Channel) confirm(handle uint32) error {
	id, err := ch.findLive(handle)
	if err != nil {
		return err
	}
	if id.state != connecting || id.conn.Confirm() != nil {
		return id.wrongState("establish a connection")
	}
	id.client.latest, id.repeat = id.conn, nil
	return nil
}

func (ch *Channel) reject(cmd *abi.UCMRejectCmd) (any, error) {
	id, err := ch.findConn("rdma_reject", cmd.ID)
	if err != nil {
		return nil, err
	}
	reason := cm.Reason(cmd.Reason)
	if reason == 0 {
		reason = cm.ReasonConsumer
	}
	if reason != cm.ReasonConsumer && reason != cm.ReasonVendorOption {
		return nil, abi.Errorf(unix.EINVAL, "a program cannot reject with reason %d", reason)
	}
	err = id.conn.Reject(time.Now(), reason, cmd.PrivateData[:cmd.PrivateDataLen])
	return nil, id.explain(err, "reject", cm.REJDataSize, cm.SIDRREPDataSize)
}

func (ch *Channel) disconnect(cmd *abi.HandleCmd) (any, error) {
	id, err := ch.findConn("rdma_disconnect", cmd.Handle)
	if err == nil {
		id.conn.Disconnect(time.Now())
	}
	return nil, err
}

func (ch *Channel) notify(cmd *abi.UCMArgCmd) (any, error) {
	id, err := ch.findConn("rdma_notify", cmd.ID)
	switch {
	case err != nil:
		return nil, err
	case rdma.EventType(cmd.Arg) == rdma.EventPathMigrated && id.conn.State == cm.Established:
		id.conn.Migrate()
		return nil, nil
	case rdma.EventType(cmd.Arg) != rdma.EventEstablished:
		return nil, abi.Errorf(unix.EINVAL, "rdma_cm has no use for event %d", cmd.Arg)
	case id.conn.State == cm.Established:
		return nil, unix.EISCONN
	}
	return nil, id.explain(id.conn.DataArrived(time.Now()), "notify", 0, 0)
}

// deliver turns news of the ID's connection into the event that the kernel would give.
func (id *id) deliver(e cm.Event) {
	var typ rdma.CMEventType
	status := int32(e.Status)
	switch e.Kind {
	case cm.RTUOverdue:
		go id.askQP(id.link, id.conn.QP.LocalQPN)
		return
	case cm.Reply:
		typ = rdma.CMConnectResponse
	case cm.Connected:
		typ = rdma.CMEstablished
	case cm.Rejected:
		if id.repeatLater(e) {
			return
		}
		typ = rdma.CMRejected
		if id.datagram() {
			typ = rdma.CMUnreachable
		}
	case cm.TimedOut:
		id.logCause(id.silence(), "link", id.link.config.Name, "peer", id.remote)
		typ, status = rdma.CMUnreachable, -int32(unix.ETIMEDOUT)
	case cm.Disconnected:
		typ = rdma.CMDisconnected
		if e.Unanswered {
			status = -int32(unix.ETIMEDOUT)
		}
	case cm.PathAnswered:
		typ = rdma.CMRouteResolved
		if e.Unanswered {
			typ, status = rdma.CMRouteError, -int32(unix.ETIMEDOUT)
		} else if status != 0 {
			typ, status = rdma.CMRouteError, -int32(unix.ECONNREFUSED)
		}
	case cm.TimeWaitOver:
		typ = rdma.CMTimeWaitExit
	}
	id.post(&event{resp: id.describe(typ, status, e.Params)})
}

// silence names the cause of a time-out.
func (id *id) silence() string {
	if id.unnamed {
		return "rdma_cm gave up on a request that the program neither accepted nor rejected"
	}
	if id.conn.HeardPeer() {
		return "rdma_cm gave up on a connection that the peer did not finish setting up; is the peer's program stuck, or gone?"
	}
	return "rdma_cm peer did not answer; does it run RoCEv2, and does UDP port 4791 reach it? Try rocectl ping"
}

// askQP establishes the connection if its QP has had a packet.
func (id *id) askQP(link *Link, qpn wire.QPN) {
	if link.config.Received(qpn) {
		id.s.mu.Lock()
		defer id.s.unlock()
		_ = id.conn.DataArrived(time.Now()) // fails if the RTU came meanwhile
	}
}

func (id *id) describe(typ rdma.CMEventType, status int32, p cm.Params) abi.UCMEventResp {
	resp := abi.UCMEventResp{Type: typ, Status: status, ECE: abi.UCMECE(p.ECE)}
	if id.datagram() {
		ud := abi.UCMUDParam{QPN: uint32(p.QPN), QKey: p.QKey}
		ud.PrivateDataLen = uint8(copy(ud.PrivateData[:], p.PrivateData))
		if typ == rdma.CMEstablished {
			var err error
			ud.AH, err = id.addressVector(id.service.Remote)
			if err != nil {
				resp.Type, resp.Status = rdma.CMAddrError, -int32(unix.EADDRNOTAVAIL)
			}
		}
		copy(resp.Param[:], abi.Marshal(&ud))
		return resp
	}
	conn := abi.UCMConnParam{
		QPN: uint32(p.QPN), ResponderResources: p.ResponderResources, InitiatorDepth: p.InitiatorDepth,
		RetryCount: p.RetryCount, RNRRetryCount: p.RNRRetryCount, FlowControl: abi.Bit(p.FlowControl), SRQ: abi.Bit(p.SRQ),
	}
	conn.PrivateDataLen = uint8(copy(conn.PrivateData[:], p.PrivateData))
	copy(resp.Param[:], abi.Marshal(&conn))
	return resp
}

// addressVector looks the GID index up afresh, since addresses come and go.
func (id *id) addressVector(dst netip.Addr) (abi.UCMAHAttr, error) {
	path := id.path()
	own, ok := id.link.address(path.Local, id.index)
	if !ok {
		return abi.UCMAHAttr{}, abi.Errorf(unix.EADDRNOTAVAIL, "%s no longer has the address %v", id.link.config.Name, path.Local)
	}
	return abi.UCMAHAttr{
		DGID: dst.As16(), FlowLabel: path.FlowLabel, SGIDIndex: uint8(own.GIDIndex),
		HopLimit: cm.HopLimit, TrafficClass: path.TrafficClass, IsGlobal: 1, Port: 1,
	}, nil
}

// initQPAttr gives the attributes that take the ID's QP to a state.
func (ch *Channel) initQPAttr(cmd *abi.UCMIDCmd) (any, error) {
	id, err := ch.findLive(cmd.ID)
	if err != nil {
		return nil, err
	}
	if id.link == nil || cmd.Arg > uint32(rdma.QPError) {
		return nil, id.wrongState("give QP attributes")
	}
	const initMask = rdma.AttrState | rdma.AttrPKeyIndex | rdma.AttrPort
	attr := &abi.UCMQPAttrResp{State: cmd.Arg, Port: 1}
	switch {
	case id.datagram():
		attr.Mask, attr.QKey = initMask|rdma.AttrQKey, abi.UCMQKey
	case id.conn == nil:
		attr.Mask = initMask | rdma.AttrAccess
	case id.conn.State < cm.REQSent || id.conn.State > cm.Established:
		return nil, id.wrongState("give QP attributes")
	case rdma.QPState(cmd.Arg) == rdma.QPInit:
		attr.Mask, attr.Access = initMask|rdma.AttrAccess, rdma.AccessRemoteWrite
		if id.conn.QP.ResponderResources > 0 {
			attr.Access |= rdma.AccessRemoteRead | rdma.AccessRemoteAtomic | rdma.AccessFlushGlobal
		}
	default:
		return attr, id.connectedAttr(attr)
	}
	return attr, nil
}

func (id *id) connectedAttr(attr *abi.UCMQPAttrResp) (err error) {
	qp, path, state := id.conn.QP, id.path(), rdma.QPState(attr.State)
	var rcMask rdma.AttrMask
	switch {
	case id.conn.State == cm.REQSent || state != rdma.QPRTR && state != rdma.QPRTS:
		return id.wrongState("give QP attributes for " + state.String())
	case state == rdma.QPRTR:
		attr.Mask = rdma.AttrState | rdma.AttrAV | rdma.AttrPathMTU | rdma.AttrDestQP | rdma.AttrRQPSN
		attr.PathMTU, attr.DestQPN, attr.RQPSN = uint32(path.MTU), uint32(qp.RemoteQPN), uint32(qp.ReceivePSN)
		attr.AH, err = id.addressVector(path.Remote)
		// The RNR timer stays 0, the longest, as in Linux: programs with few RNR retries count on it.
		rcMask, attr.MaxDestRdAtomic = rdma.AttrMaxDestRdAtomic|rdma.AttrMinRNRTimer, qp.ResponderResources
	default:
		attr.Mask, attr.SQPSN = rdma.AttrState|rdma.AttrSQPSN, uint32(qp.SendPSN)
		rcMask = rdma.AttrTimeout | rdma.AttrRetryCount | rdma.AttrRNRRetry | rdma.AttrMaxRdAtomic
		attr.Timeout, attr.RetryCount, attr.RNRRetry = path.ACKTimeout, qp.RetryCount, qp.RNRRetryCount
		attr.MaxRdAtomic = qp.InitiatorDepth
	}
	if id.qpType.Reliable() {
		attr.Mask |= rcMask
	}
	return err
}

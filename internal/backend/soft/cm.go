package soft

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/ipc"
	"github.com/roced/roced/internal/rdma"
)

type cmChannel struct {
	conn  *ipc.Conn
	ready backend.EventFile // readable while an event waits

	mu      sync.Mutex
	ids     map[uint64]*cmID // by the name that events carry
	lastUID uint64
}

type cmID struct {
	ch       *cmChannel
	uid      uint64
	handle   uint32
	datagram bool
}

// OpenCM opens an rdma_cm channel on the node.
func (p *Provider) OpenCM() (backend.CMChannel, error) {
	conn, fds, err := p.openFile(ipc.Options{Kind: abi.FileCM})
	if err != nil {
		return nil, err
	}
	ready, err := eventFile(fds)
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return &cmChannel{conn: conn, ready: ready, ids: map[uint64]*cmID{}}, nil
}

// call runs a command. resp may be nil.
func (ch *cmChannel) call(cmd abi.UCMCommand, req, resp any) error {
	data, fds, err := ch.conn.Exchange(abi.MarshalUCM(cmd, req, resp))
	ipc.CloseFDs(fds)
	if errors.Is(err, ipc.ErrDisconnected) {
		return fmt.Errorf("%w: roced has stopped", backend.ErrDeviceLost)
	}
	if err != nil || resp == nil {
		return err
	}
	return abi.Unmarshal(data, resp)
}

func (ch *cmChannel) newID(datagram bool) *cmID {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	ch.lastUID++
	id := &cmID{ch: ch, uid: ch.lastUID, datagram: datagram}
	ch.ids[id.uid] = id
	return id
}

func (ch *cmChannel) forget(id *cmID) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	delete(ch.ids, id.uid)
}

func (ch *cmChannel) CreateID(datagram bool) (backend.CMID, error) {
	id := ch.newID(datagram)
	cmd := abi.UCMCreateIDCmd{UID: id.uid, Space: abi.UCMSpaceTCP}
	if datagram {
		cmd.Space = abi.UCMSpaceUDP
	}
	var resp abi.HandleResp
	if err := ch.call(abi.UCMCreateID, &cmd, &resp); err != nil {
		ch.forget(id)
		return nil, err
	}
	id.handle = resp.Handle
	return id, nil
}

func (ch *cmChannel) Event() (backend.CMEvent, error) {
	for {
		resp, err := ch.next()
		if err != nil {
			return backend.CMEvent{}, err
		}
		ch.mu.Lock()
		id := ch.ids[resp.UID]
		ch.mu.Unlock()
		switch {
		case id != nil:
			return id.event(&resp)
		case resp.Type == rdma.CMConnectRequest: // its listener has just been destroyed
			_ = (&cmID{ch: ch, handle: resp.ID}).Destroy()
		}
	}
}

// next waits for an event.
func (ch *cmChannel) next() (resp abi.UCMEventResp, err error) {
	err = ch.ready.Next(func() error { return ch.call(abi.UCMGetEvent, abi.ResponseCmd{}, &resp) })
	return resp, err
}

func (id *cmID) event(resp *abi.UCMEventResp) (backend.CMEvent, error) {
	e := backend.CMEvent{Type: resp.Type, Status: int(resp.Status), ID: id}
	if resp.Type == rdma.CMConnectRequest {
		child := id.ch.newID(id.datagram)
		child.handle = resp.ID
		e.ID, e.Listener = child, id
	}
	if id.datagram {
		var p abi.UCMUDParam
		err := abi.Unmarshal(resp.Param[:], &p)
		e.Params = backend.CMParams{QPN: p.QPN, PrivateData: p.PrivateData[:p.PrivateDataLen]}
		e.Address, e.QKey = p.AH.Address(), p.QKey
		return e, err
	}
	var p abi.UCMConnParam
	err := abi.Unmarshal(resp.Param[:], &p)
	e.Params = backend.CMParams{
		PrivateData: p.PrivateData[:p.PrivateDataLen], QPN: p.QPN, SRQ: p.SRQ != 0,
		ResponderResources: p.ResponderResources, InitiatorDepth: p.InitiatorDepth,
		RetryCount: p.RetryCount, RNRRetryCount: p.RNRRetryCount,
	}
	return e, err
}

func (ch *cmChannel) Close() error { return errors.Join(ch.conn.Close(), ch.ready.Close()) }

func (id *cmID) Bind(local netip.AddrPort) error {
	return id.ch.call(abi.UCMBindIP, &abi.UCMBindCmd{ID: id.handle, Addr: abi.NewUCMSockaddr(local)}, nil)
}

func (id *cmID) Listen(backlog int) error {
	return id.ch.call(abi.UCMListen, &abi.UCMArgCmd{ID: id.handle, Arg: uint32(backlog)}, nil)
}

func (id *cmID) ResolveAddr(src, dst netip.AddrPort, timeout time.Duration) error {
	return id.ch.call(abi.UCMResolveIP, &abi.UCMResolveCmd{
		ID: id.handle, Src: abi.NewUCMSockaddr(src), Dst: abi.NewUCMSockaddr(dst), TimeoutMS: uint32(timeout.Milliseconds()),
	}, nil)
}

func (id *cmID) ResolveRoute(timeout time.Duration) error {
	return id.ch.call(abi.UCMResolveRoute, &abi.UCMArgCmd{ID: id.handle, Arg: uint32(timeout.Milliseconds())}, nil)
}

func (id *cmID) Route() (backend.CMRoute, error) {
	var r abi.UCMRouteResp
	err := id.ch.call(abi.UCMQueryRoute, &abi.UCMIDCmd{ID: id.handle}, &r)
	device := backend.DeviceKey{GUID: binary.BigEndian.Uint64(r.NodeGUID[:])}
	return backend.CMRoute{Local: r.Src.AddrPort(), Remote: r.Dst.AddrPort(), Device: device}, err
}

func (id *cmID) QPAttr(state rdma.QPState) (backend.CMQPAttr, error) {
	var r abi.UCMQPAttrResp
	err := id.ch.call(abi.UCMInitQPAttr, &abi.UCMIDCmd{ID: id.handle, Arg: uint32(state)}, &r)
	return backend.CMQPAttr{QPAttr: r.Attr(), Mask: r.Mask}, err
}

// privateData copies data to a command. Too much of it stays too much for the daemon, which names the limit.
func privateData(room *[256]byte, data []byte) uint8 { return uint8(copy(room[:255], data)) }

func (id *cmID) connectCmd(p backend.CMParams) abi.UCMConnectCmd {
	cmd := abi.UCMConnectCmd{ID: id.handle, Param: abi.UCMConnParam{
		QPN: p.QPN, ResponderResources: p.ResponderResources, InitiatorDepth: p.InitiatorDepth,
		RetryCount: p.RetryCount, RNRRetryCount: p.RNRRetryCount, SRQ: abi.Bit(p.SRQ), Valid: 1,
	}}
	cmd.Param.PrivateDataLen = privateData(&cmd.Param.PrivateData, p.PrivateData)
	return cmd
}

func (id *cmID) Connect(p backend.CMParams) error {
	return id.ch.call(abi.UCMConnect, id.connectCmd(p), nil)
}

func (id *cmID) Accept(p backend.CMParams) error {
	return id.ch.call(abi.UCMAccept, &abi.UCMAcceptCmd{UID: id.uid, UCMConnectCmd: id.connectCmd(p)}, nil)
}

func (id *cmID) Establish() error {
	return id.ch.call(abi.UCMAccept, &abi.UCMAcceptCmd{UCMConnectCmd: abi.UCMConnectCmd{ID: id.handle}}, nil)
}

func (id *cmID) Reject(data []byte) error {
	cmd := abi.UCMRejectCmd{ID: id.handle}
	cmd.PrivateDataLen = privateData(&cmd.PrivateData, data)
	return id.ch.call(abi.UCMReject, &cmd, nil)
}

func (id *cmID) Disconnect() error {
	return id.ch.call(abi.UCMDisconnect, &abi.HandleCmd{Handle: id.handle}, nil)
}

func (id *cmID) Destroy() error {
	id.ch.forget(id)
	return id.ch.call(abi.UCMDestroyID, &abi.UCMIDCmd{ID: id.handle}, new(abi.DestroyResp))
}

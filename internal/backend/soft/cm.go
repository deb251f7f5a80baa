package soft

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/ipc"
	"github.com/roced/roced/internal/rdma"
)

type cmChannel struct {
	conn  *ipc.Conn
	ready *os.File // readable while an event waits

	// Only the one caller of Event uses these.
	fetched   [][]byte
	lastFetch int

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
	if len(fds) != 1 {
		err = abi.Errorf(unix.EPROTO, "roced sent %d descriptors for an rdma_cm channel", len(fds))
	} else {
		err = unix.SetNonblock(fds[0], true)
	}
	if err != nil {
		ipc.CloseFDs(fds)
		return nil, errors.Join(err, conn.Close())
	}
	return &cmChannel{conn: conn, ready: os.NewFile(uintptr(fds[0]), "roced rdma_cm"), ids: map[uint64]*cmID{}}, nil
}

// call runs a command. resp may be nil.
func (ch *cmChannel) call(cmd abi.UCMCommand, req, resp any) error {
	data, err := ch.conn.Do(abi.MarshalUCM(cmd, req, resp))
	if err != nil || resp == nil {
		return explainLoss(err)
	}
	return abi.Unmarshal(data, resp)
}

func explainLoss(err error) error {
	if errors.Is(err, ipc.ErrDisconnected) {
		return fmt.Errorf("%w: roced has stopped", backend.ErrDeviceLost)
	}
	return err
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
		var resp abi.UCMEventResp
		data, err := ch.next()
		if err == nil {
			err = abi.Unmarshal(data, &resp)
		}
		if err != nil {
			return backend.CMEvent{}, err
		}
		ch.mu.Lock()
		id := ch.ids[resp.UID]
		ch.mu.Unlock()
		switch {
		case id != nil:
			e, err := id.event(&resp)
			readAhead(&e, data[binary.Size(&resp):])
			return e, err
		case resp.Type == rdma.CMConnectRequest: // its listener has just been destroyed
			_ = (&cmID{ch: ch, handle: resp.ID}).Destroy()
		}
	}
}

// readAhead takes what there is of an abi.UCMEventAheadResp after its event.
func readAhead(e *backend.CMEvent, data []byte) {
	var route abi.UCMRouteResp
	var rtr, rts abi.UCMQPAttrResp
	if len(data) == 0 || abi.Unmarshal(data, &route) != nil {
		return
	}
	e.Route = new(cmRoute(&route))
	data = data[binary.Size(&route):]
	if len(data) > 0 && abi.Unmarshal(data, &rtr, &rts) == nil {
		e.QPAttrs = []backend.CMQPAttr{cmQPAttr(&rtr), cmQPAttr(&rts)}
	}
}

var getEvents = slices.Repeat([][]byte{abi.MarshalUCM(abi.UCMGetEventAhead, abi.ResponseCmd{}, abi.UCMEventAheadResp{})}, ipc.MaxBatch/2)

func (ch *cmChannel) next() ([]byte, error) {
	if len(ch.fetched) == 0 {
		if err := ch.await(); err != nil {
			return nil, err
		}
	}
	data := ch.fetched[0]
	ch.fetched = ch.fetched[1:]
	return data, nil
}

// await fetches at least one event.
func (ch *cmChannel) await() error {
	raw, err := ch.ready.SyscallConn()
	if err != nil {
		return err
	}
	waitErr := raw.Read(func(fd uintptr) bool {
		// Looking first saves a round trip. A descriptor that has hung up counts as ready.
		if n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0); n == 0 {
			return false
		}
		err = ch.fetch()
		return err != nil || len(ch.fetched) > 0
	})
	return cmp.Or(waitErr, err)
}

// fetch asks for twice as many events as came the last time.
func (ch *cmChannel) fetch() error {
	replies, err := ch.conn.DoAll(getEvents[:min(max(2*ch.lastFetch, 1), len(getEvents))]...)
	for _, reply := range replies {
		if reply.Err == nil {
			ch.fetched = append(ch.fetched, reply.Data)
		} else if !errors.Is(reply.Err, unix.EAGAIN) {
			return explainLoss(reply.Err)
		}
	}
	ch.lastFetch = len(ch.fetched)
	return explainLoss(err)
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
	return cmRoute(&r), err
}

func cmRoute(r *abi.UCMRouteResp) backend.CMRoute {
	return backend.CMRoute{Local: r.Src.AddrPort(), Remote: r.Dst.AddrPort(), Device: backend.DeviceKey{GUID: binary.BigEndian.Uint64(r.NodeGUID[:])}, Port: r.Port}
}

func (id *cmID) QPAttr(state rdma.QPState) (backend.CMQPAttr, error) {
	var r abi.UCMQPAttrResp
	err := id.ch.call(abi.UCMInitQPAttr, &abi.UCMIDCmd{ID: id.handle, Arg: uint32(state)}, &r)
	return cmQPAttr(&r), err
}

func cmQPAttr(r *abi.UCMQPAttrResp) backend.CMQPAttr {
	return backend.CMQPAttr{QPAttr: r.Attr(), Mask: r.Mask}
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

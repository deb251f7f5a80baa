package hardware

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"runtime"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/rdma"
)

var rdmacm struct {
	createChannel, destroyChannel, getEvent, ackEvent, createID, destroyID function
	bind, listen, resolveAddr, resolveRoute, initQPAttr                    function
	connect, accept, establish, reject, disconnect                         function
}

var loadCM = sync.OnceValue(func() error {
	return load("librdmacm.so.1", map[string]*function{
		"rdma_create_event_channel": &rdmacm.createChannel, "rdma_destroy_event_channel": &rdmacm.destroyChannel,
		"rdma_get_cm_event": &rdmacm.getEvent, "rdma_ack_cm_event": &rdmacm.ackEvent,
		"rdma_create_id": &rdmacm.createID, "rdma_destroy_id": &rdmacm.destroyID,
		"rdma_bind_addr": &rdmacm.bind, "rdma_listen": &rdmacm.listen,
		"rdma_resolve_addr": &rdmacm.resolveAddr, "rdma_resolve_route": &rdmacm.resolveRoute,
		"rdma_init_qp_attr": &rdmacm.initQPAttr, "rdma_connect": &rdmacm.connect, "rdma_accept": &rdmacm.accept,
		"rdma_establish": &rdmacm.establish, "rdma_reject": &rdmacm.reject, "rdma_disconnect": &rdmacm.disconnect,
	})
})

// A cmChannel is an rdma_event_channel. No call on it blocks, so one lock covers
// them all, and an event is acknowledged before anything else can happen to its ID.
type cmChannel struct {
	file backend.EventFile

	mu  sync.Mutex
	ptr uintptr // 0 once closed
	ids map[uintptr]*cmID
}

type cmID struct {
	channel  *cmChannel
	ptr      uintptr // 0 once destroyed
	datagram bool
}

// OpenCM opens a channel to the kernel's connection manager.
func (p Provider) OpenCM() (backend.CMChannel, error) {
	if _, err := p.Devices(); err != nil {
		return nil, err
	}
	if err := loadCM(); err != nil {
		return nil, err
	}
	ptr, err := rdmacm.createChannel.create()
	if err != nil {
		return nil, fmt.Errorf("open the kernel's connection manager (is rdma_ucm loaded?): %w", err)
	}
	file, err := watch(*at[int32](ptr)) // the struct holds only the descriptor
	if err != nil {
		rdmacm.destroyChannel.value(ptr)
		return nil, err
	}
	return &cmChannel{file: file, ptr: ptr, ids: map[uintptr]*cmID{}}, nil
}

func (c *cmChannel) CreateID(datagram bool) (backend.CMID, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ptr == 0 {
		return nil, net.ErrClosed
	}
	var ptr, space uintptr = 0, abi.UCMSpaceTCP
	if datagram {
		space = abi.UCMSpaceUDP
	}
	if err := rdmacm.createID.do(c.ptr, uintptr(unsafe.Pointer(&ptr)), 0, space); err != nil {
		return nil, err
	}
	c.ids[ptr] = &cmID{c, ptr, datagram}
	return c.ids[ptr], nil
}

func (c *cmChannel) Event() (event backend.CMEvent, err error) {
	err = c.file.Next(func() error {
		c.mu.Lock()
		defer c.mu.Unlock()
		var ptr uintptr
		if err := rdmacm.getEvent.do(c.ptr, uintptr(unsafe.Pointer(&ptr))); err != nil {
			return err
		}
		event = c.translate(at[cCMEvent](ptr))
		return rdmacm.ackEvent.do(ptr)
	})
	return event, err
}

func (c *cmChannel) translate(e *cCMEvent) backend.CMEvent {
	event := backend.CMEvent{Type: rdma.CMEventType(e.typ), Status: int(e.status)}
	if event.Type == rdma.CMConnectRequest {
		listener := c.ids[e.listener]
		event.Listener, c.ids[e.id] = listener, &cmID{c, e.id, listener.datagram}
	}
	id, p := c.ids[e.id], &e.param
	event.ID = id
	if id.datagram {
		ud := (*cUDParam)(unsafe.Pointer(p))
		event.Params.QPN, event.QKey, event.Address = ud.qp, ud.qkey, ud.address.address()
	} else {
		event.Params = backend.CMParams{
			QPN: p.qp, ResponderResources: p.responderResources, InitiatorDepth: p.initiatorDepth,
			RetryCount: p.retryCount, RNRRetryCount: p.rnrRetryCount, SRQ: p.srq,
		}
	}
	if p.data != 0 {
		event.Params.PrivateData = bytes.Clone(unsafe.Slice(at[byte](p.data), p.dataLen))
	}
	return event
}

func (c *cmChannel) Close() error {
	if err := c.file.Close(); err != nil { // after this, no Event is in the library
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	var errs []error
	for _, id := range c.ids {
		errs = append(errs, id.destroy())
	}
	rdmacm.destroyChannel.value(c.ptr)
	c.ptr = 0
	return errors.Join(errs...)
}

// with runs a call on the ID, unless it is destroyed.
func (id *cmID) with(call func() error) error {
	id.channel.mu.Lock()
	defer id.channel.mu.Unlock()
	if id.ptr == 0 {
		return syscall.EBADF
	}
	return call()
}

// sockaddr returns nil for the zero address.
func sockaddr(a netip.AddrPort) *abi.UCMSockaddr {
	if !a.IsValid() {
		return nil
	}
	return new(abi.NewUCMSockaddr(a))
}

func (id *cmID) Bind(local netip.AddrPort) error {
	sa := sockaddr(local)
	return id.with(func() error { return rdmacm.bind.do(id.ptr, uintptr(unsafe.Pointer(sa))) })
}

func (id *cmID) Listen(backlog int) error {
	return id.with(func() error { return rdmacm.listen.do(id.ptr, uintptr(backlog)) })
}

func (id *cmID) ResolveAddr(src, dst netip.AddrPort, timeout time.Duration) error {
	from, to := sockaddr(src), sockaddr(dst)
	return id.with(func() error {
		return rdmacm.resolveAddr.do(id.ptr, uintptr(unsafe.Pointer(from)), uintptr(unsafe.Pointer(to)), uintptr(timeout.Milliseconds()))
	})
}

func (id *cmID) ResolveRoute(timeout time.Duration) error {
	return id.with(func() error { return rdmacm.resolveRoute.do(id.ptr, uintptr(timeout.Milliseconds())) })
}

func (id *cmID) Route() (route backend.CMRoute, err error) {
	err = id.with(func() error {
		c := at[cCMID](id.ptr)
		route = backend.CMRoute{Local: c.local.AddrPort(), Remote: c.remote.AddrPort()}
		if c.context != 0 {
			device := *at[uintptr](c.context) // a context starts with its device
			route.Device.Name = nameOf(device)
		}
		return nil
	})
	return route, err
}

func (id *cmID) QPAttr(state rdma.QPState) (backend.CMQPAttr, error) {
	a, mask := cQPAttr{state: uint32(state)}, rdma.AttrMask(0)
	err := id.with(func() error {
		return rdmacm.initQPAttr.do(id.ptr, uintptr(unsafe.Pointer(&a)), uintptr(unsafe.Pointer(&mask)))
	})
	return backend.CMQPAttr{QPAttr: a.attr(), Mask: mask}, err
}

// send runs a call that sends private data, which it is given in memory that stays put.
func (id *cmID) send(data []byte, call func(data uintptr) error) error {
	if len(data) > math.MaxUint8 {
		return fmt.Errorf("%d bytes of private data are too many: %w", len(data), syscall.EINVAL)
	}
	var pin runtime.Pinner
	defer pin.Unpin()
	buf := new([math.MaxUint8]byte)
	pin.Pin(buf)
	copy(buf[:], data)
	return id.with(func() error { return call(addressOf(buf)) })
}

func (id *cmID) offer(call function, p backend.CMParams) error {
	return id.send(p.PrivateData, func(data uintptr) error {
		return call.do(id.ptr, uintptr(unsafe.Pointer(&cConnParam{
			data: data, dataLen: uint8(len(p.PrivateData)), qp: p.QPN, srq: p.SRQ, flowControl: 1,
			responderResources: p.ResponderResources, initiatorDepth: p.InitiatorDepth,
			retryCount: p.RetryCount, rnrRetryCount: p.RNRRetryCount,
		})))
	})
}

func (id *cmID) Connect(p backend.CMParams) error { return id.offer(rdmacm.connect, p) }

func (id *cmID) Accept(p backend.CMParams) error { return id.offer(rdmacm.accept, p) }

func (id *cmID) Reject(privateData []byte) error {
	return id.send(privateData, func(data uintptr) error { return rdmacm.reject.do(id.ptr, data, uintptr(len(privateData))) })
}

func (id *cmID) Establish() error {
	return id.with(func() error { return rdmacm.establish.do(id.ptr) })
}

func (id *cmID) Disconnect() error {
	return id.with(func() error { return rdmacm.disconnect.do(id.ptr) })
}

func (id *cmID) Destroy() error { return id.with(id.destroy) }

func (id *cmID) destroy() error {
	ptr := id.ptr
	id.ptr = 0
	delete(id.channel.ids, ptr)
	return rdmacm.destroyID.do(ptr)
}

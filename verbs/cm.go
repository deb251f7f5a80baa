package verbs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"sync"
	"syscall"

	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/rdma"
)

// A node has one rdma_cm channel for each back end, however many connections it
// makes. A goroutine reads the channel and hands each event to its ID.

// cmHubs holds a node's channels, which are opened when first needed.
type cmHubs struct {
	mu     sync.Mutex
	closed bool
	hubs   map[backend.Provider]*cmHub
}

// A cmHub is one channel with its IDs.
type cmHub struct {
	node     *Node
	provider backend.Provider
	channel  backend.CMChannel

	mu      sync.Mutex
	err     error // why the channel has ended
	ids     map[backend.CMID]*cmID
	devices map[uint64]*Device // by GUID
}

// A cmID is an ID with its share of the events.
type cmID struct {
	hub      *cmHub
	impl     backend.CMID
	listener *Listener            // set before the ID listens
	progress chan backend.CMEvent // the steps of setting up
	life     context.Context      // ends with the connection; its cause says why
	end      context.CancelCauseFunc
	destroy  func()
}

// hub returns a back end's channel, opening a new one if its node has restarted.
func (n *Node) hub(p backend.Provider) (*cmHub, error) {
	cm, ok := p.(backend.CMProvider)
	if !ok {
		return nil, fmt.Errorf("a back end has no connection manager: %w", errors.ErrUnsupported)
	}
	n.cm.mu.Lock()
	defer n.cm.mu.Unlock()
	if n.cm.closed {
		return nil, ErrClosed
	}
	if h := n.cm.hubs[p]; h != nil && h.failure() == nil {
		return h, nil
	}
	channel, err := cm.OpenCM()
	if err != nil {
		return nil, err
	}
	h := &cmHub{node: n, provider: p, channel: channel, ids: map[backend.CMID]*cmID{}, devices: map[uint64]*Device{}}
	if n.cm.hubs == nil {
		n.cm.hubs = map[backend.Provider]*cmHub{}
	}
	n.cm.hubs[p] = h
	go h.dispatch()
	return h, nil
}

func (c *cmHubs) close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed = true
	for _, h := range c.hubs {
		h.fail(ErrClosed)
	}
}

func (h *cmHub) failure() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.err
}

// fail ends every ID and the channel.
func (h *cmHub) fail(err error) {
	h.mu.Lock()
	first := h.err == nil
	h.err = cmp.Or(h.err, err)
	for _, id := range h.ids {
		id.end(h.err)
	}
	h.mu.Unlock()
	if first {
		_ = h.channel.Close() // nothing is left that could be lost
	}
}

func (h *cmHub) dispatch() {
	for {
		e, err := h.channel.Event()
		if err != nil {
			h.fail(err)
			return
		}
		h.mu.Lock()
		id := h.ids[cmp.Or(e.Listener, e.ID)]
		h.mu.Unlock()
		switch {
		case e.Type == rdma.CMConnectRequest:
			if child := h.adopt(e.ID, nil); id == nil || !id.listener.offer(child, e) {
				child.destroy()
			}
		case id != nil:
			id.deliver(e)
		}
	}
}

func (id *cmID) deliver(e backend.CMEvent) {
	switch e.Type {
	case rdma.CMAddrResolved, rdma.CMRouteResolved, rdma.CMConnectResponse, rdma.CMEstablished:
		select {
		case id.progress <- e:
		default: // each step waits for its event before it starts the next
		}
	case rdma.CMAddrError, rdma.CMRouteError:
		id.end(unresolved(syscall.Errno(-e.Status)))
	case rdma.CMRejected:
		id.end(&RejectError{Reason: e.Status, PrivateData: e.Params.PrivateData})
	case rdma.CMUnreachable, rdma.CMConnectError:
		id.end(unanswered(e))
	case rdma.CMDisconnected:
		id.end(ErrDisconnected)
	case rdma.CMDeviceRemoval:
		id.end(fmt.Errorf("%w: it has been removed", ErrDeviceLost))
	}
}

// newID makes an ID on one of the node's back ends. An error that matches
// ErrNoDevice means that the back end is absent.
func (n *Node) newID(p backend.Provider, datagram bool, listener *Listener) (*cmID, error) {
	h, err := n.hub(p)
	if errors.Is(err, ErrClosed) {
		return nil, err
	} else if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNoDevice, err)
	}
	impl, err := h.channel.CreateID(datagram)
	if err != nil {
		return nil, err
	}
	return h.adopt(impl, listener), nil
}

func (h *cmHub) adopt(impl backend.CMID, listener *Listener) *cmID {
	id := &cmID{hub: h, impl: impl, listener: listener, progress: make(chan backend.CMEvent, 1)}
	id.life, id.end = context.WithCancelCause(context.Background())
	id.destroy = sync.OnceFunc(func() {
		id.end(ErrClosed)
		h.mu.Lock()
		delete(h.ids, impl)
		h.mu.Unlock()
		_ = impl.Destroy() // fails only if the channel has gone, and the ID with it
	})
	h.mu.Lock()
	defer h.mu.Unlock()
	h.ids[impl] = id
	if h.err != nil {
		id.end(h.err)
	}
	return id
}

// await waits for the step that a call has started, unless that call failed.
func (id *cmID) await(ctx context.Context, started error) (backend.CMEvent, error) {
	if started != nil {
		return backend.CMEvent{}, cmp.Or(context.Cause(id.life), started)
	}
	select {
	case e := <-id.progress:
		return e, nil
	case <-ctx.Done():
		return backend.CMEvent{}, ctx.Err()
	case <-id.life.Done():
	}
	select {
	case e := <-id.progress: // the step succeeded before the end came
		return e, nil
	default:
		return backend.CMEvent{}, context.Cause(id.life)
	}
}

// A cmPlace is where an ID is bound.
type cmPlace struct {
	dev           *Device
	local, remote netip.AddrPort
}

// place takes the event that bound the ID.
func (id *cmID) place(e backend.CMEvent) (cmPlace, error) {
	route := e.Route
	if route == nil {
		queried, err := id.impl.Route()
		if err != nil {
			return cmPlace{}, err
		}
		route = &queried
	}
	dev, err := id.hub.device(route.GUID)
	return cmPlace{dev, route.Local, route.Remote}, err
}

func (h *cmHub) device(guid uint64) (*Device, error) {
	h.mu.Lock()
	dev := h.devices[guid]
	h.mu.Unlock()
	if dev != nil && dev.usable() == nil {
		return dev, nil
	}
	all, absent := h.node.offers()
	for _, o := range all {
		if o.provider != h.provider || o.GUID != guid {
			continue
		}
		dev, err := h.node.sharedDevice(o)
		h.mu.Lock()
		defer h.mu.Unlock()
		h.devices[guid] = dev
		return dev, err
	}
	return nil, noDevice(fmt.Sprintf(" has the GUID %016x", guid), absent)
}

// lookup turns "host:port" into addresses whose zones are interface indexes.
// An empty host gives ifEmpty.
func lookup(ctx context.Context, address string, ifEmpty netip.Addr) ([]netip.AddrPort, error) {
	host, service, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	port, err := net.DefaultResolver.LookupPort(ctx, "tcp", service)
	if err != nil {
		return nil, err
	}
	if host == "" {
		return []netip.AddrPort{netip.AddrPortFrom(ifEmpty, uint16(port))}, nil
	}
	found, err := net.DefaultResolver.LookupIPAddr(ctx, host)
	if err != nil {
		return nil, err
	}
	addrs := make([]netip.AddrPort, len(found))
	for i, a := range found {
		ip, _ := netip.AddrFromSlice(a.IP)
		ip, err = numberZone(ip.Unmap().WithZone(a.Zone))
		if err != nil {
			return nil, err
		}
		addrs[i] = netip.AddrPortFrom(ip, uint16(port))
	}
	return addrs, nil
}

func numberZone(ip netip.Addr) (netip.Addr, error) {
	if _, err := strconv.Atoi(ip.Zone()); ip.Zone() == "" || err == nil {
		return ip, nil
	}
	netdev, err := net.InterfaceByName(ip.Zone())
	if err != nil {
		return ip, fmt.Errorf("the zone of %v: %w", ip, err)
	}
	return ip.WithZone(strconv.Itoa(netdev.Index)), nil
}

package verbs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/rdma"
)

// A node has one rdma_cm channel for each back end, however many connections it
// makes. A goroutine reads the channel and hands each event to its ID.

// cmChannels holds a node's channels, which are opened when first needed.
type cmChannels struct {
	mu       sync.Mutex
	closed   bool
	channels map[backend.Provider]*cmChannel
}

// A cmChannel is one channel with its IDs.
type cmChannel struct {
	node     *Node
	provider backend.Provider
	impl     backend.CMChannel

	mu      sync.Mutex
	err     error // why the channel has ended
	ids     map[backend.CMID]*cmID
	devices map[backend.DeviceKey]*Device
}

// A cmID is an ID with its share of the events.
type cmID struct {
	channel  *cmChannel
	impl     backend.CMID
	listener *Listener            // set before the ID listens
	progress chan backend.CMEvent // the steps of setting up
	life     context.Context      // ends with the connection; its cause says why
	end      context.CancelCauseFunc
	destroy  func()
	stream   atomic.Pointer[stream] // that the connection carries, if any
}

// cmChannelOf returns a back end's channel, opening a new one if its node has restarted.
func (n *Node) cmChannelOf(p backend.Provider) (*cmChannel, error) {
	n.cm.mu.Lock()
	defer n.cm.mu.Unlock()
	if n.cm.closed {
		return nil, ErrClosed
	}
	if ch := n.cm.channels[p]; ch != nil && ch.failure() == nil {
		return ch, nil
	}
	channel, err := p.OpenCM()
	if err != nil {
		return nil, err
	}
	ch := &cmChannel{node: n, provider: p, impl: channel, ids: map[backend.CMID]*cmID{}, devices: map[backend.DeviceKey]*Device{}}
	if n.cm.channels == nil {
		n.cm.channels = map[backend.Provider]*cmChannel{}
	}
	n.cm.channels[p] = ch
	go ch.dispatch()
	return ch, nil
}

func (c *cmChannels) close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed = true
	until := time.Now().Add(streamLinger)
	for _, ch := range c.channels {
		ch.mu.Lock()
		ids := slices.Collect(maps.Values(ch.ids))
		ch.mu.Unlock()
		for _, id := range ids {
			if s := id.stream.Load(); s != nil {
				s.linger(until)
			}
		}
		ch.fail(ErrClosed)
	}
}

func (ch *cmChannel) failure() error {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	return ch.err
}

// fail ends every ID and the channel.
func (ch *cmChannel) fail(err error) {
	ch.mu.Lock()
	first := ch.err == nil
	ch.err = cmp.Or(ch.err, err)
	for _, id := range ch.ids {
		id.end(ch.err)
	}
	ch.mu.Unlock()
	if first {
		_ = ch.impl.Close() // nothing is left that could be lost
	}
}

func (ch *cmChannel) dispatch() {
	for {
		e, err := ch.impl.Event()
		if err != nil {
			ch.fail(err)
			return
		}
		ch.mu.Lock()
		id := ch.ids[cmp.Or(e.Listener, e.ID)]
		ch.mu.Unlock()
		switch {
		case e.Type == rdma.CMConnectRequest:
			if child := ch.adopt(e.ID, nil); id == nil || !id.listener.offer(child, e) {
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
	ch, err := n.cmChannelOf(p)
	if errors.Is(err, ErrClosed) {
		return nil, err
	} else if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNoDevice, err)
	}
	impl, err := ch.impl.CreateID(datagram)
	if err != nil {
		return nil, err
	}
	return ch.adopt(impl, listener), nil
}

func (ch *cmChannel) adopt(impl backend.CMID, listener *Listener) *cmID {
	id := &cmID{channel: ch, impl: impl, listener: listener, progress: make(chan backend.CMEvent, 1)}
	id.life, id.end = context.WithCancelCause(context.Background())
	id.destroy = sync.OnceFunc(func() {
		id.end(ErrClosed)
		ch.mu.Lock()
		delete(ch.ids, impl)
		ch.mu.Unlock()
		_ = impl.Destroy() // fails only if the channel has gone, and the ID with it
	})
	ch.mu.Lock()
	defer ch.mu.Unlock()
	ch.ids[impl] = id
	if ch.err != nil {
		id.end(ch.err)
	}
	return id
}

// explain gives the end of the connection, if that has come, as the reason why a call has failed.
func (id *cmID) explain(err error) error { return cmp.Or(context.Cause(id.life), err) }

// await waits for the step that a call has started, unless that call failed.
func (id *cmID) await(ctx context.Context, started error) (backend.CMEvent, error) {
	if started != nil {
		return backend.CMEvent{}, id.explain(started)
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

// A cmBinding is where an ID is bound.
type cmBinding struct {
	dev           *Device
	local, remote netip.AddrPort
}

// binding returns where the ID is bound.
func (id *cmID) binding() (cmBinding, error) {
	route, err := id.impl.Route()
	if err != nil {
		return cmBinding{}, err
	}
	dev, err := id.channel.device(route.Device)
	return cmBinding{dev, route.Local, route.Remote}, err
}

func (ch *cmChannel) device(key backend.DeviceKey) (*Device, error) {
	ch.mu.Lock()
	dev := ch.devices[key]
	ch.mu.Unlock()
	if dev != nil && dev.usable() == nil {
		return dev, nil
	}
	all, absent := ch.node.offers()
	for _, o := range all {
		if o.provider != ch.provider || o.Key != key {
			continue
		}
		dev, err := ch.node.sharedDevice(o)
		ch.mu.Lock()
		defer ch.mu.Unlock()
		ch.devices[key] = dev
		return dev, err
	}
	return nil, noDevice(" is the connection manager's "+cmp.Or(key.Name, fmt.Sprintf("%016x", key.GUID)), absent)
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

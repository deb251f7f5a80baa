package verbs

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/roced/roced/internal/backend"
)

// resolveTimeout outlasts the three seconds for which Linux asks for a neighbour.
const resolveTimeout = 5 * time.Second

var localhost = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// Dial is [Node.Dial] on the node that OpenNode("") opens.
func Dial(ctx context.Context, address string, config ConnConfig) (*Conn, error) {
	return defaultNode().Dial(ctx, address, config)
}

// Dial connects to the listener at "host:port", through the device that the
// routing table chooses. If the host has several addresses, it tries each in
// turn. ctx bounds only the setting up.
func (n *Node) Dial(ctx context.Context, address string, config ConnConfig) (*Conn, error) {
	return eachRoute(ctx, n, netip.Addr{}, address, false, func(r *Route) (*Conn, error) {
		qp, err := config.newQP(r.dev)
		if err != nil {
			return nil, err
		}
		return handshake(r.connect).own(ctx, qp, config.PrivateData)
	})
}

// A Route is the way to a listener, for a program that makes its own QP. It serves one connection.
type Route struct {
	id *cmID
	cmBinding
	used atomic.Bool
}

// Resolve finds the device and the next hop for "host:port". It does not contact the listener.
func (n *Node) Resolve(ctx context.Context, address string) (*Route, error) {
	return n.ResolveFrom(ctx, netip.Addr{}, address)
}

// ResolveFrom is Resolve from one of this host's addresses.
func (n *Node) ResolveFrom(ctx context.Context, source netip.Addr, address string) (*Route, error) {
	return eachRoute(ctx, n, source, address, false, func(r *Route) (*Route, error) { return r, nil })
}

// eachRoute calls use with a route to each address of a host, until it succeeds.
func eachRoute[T any](ctx context.Context, n *Node, source netip.Addr, address string, datagram bool, use func(*Route) (*T, error)) (*T, error) {
	addrs, first := lookup(ctx, address, localhost)
	for _, dst := range addrs {
		r, err := n.route(ctx, source, dst, datagram)
		if err == nil {
			var result *T
			result, err = use(r)
			if err == nil {
				return result, nil
			}
			r.id.destroy()
		}
		if first == nil || errors.Is(first, ErrNoDevice) {
			first = err
		}
	}
	return nil, failed("dial "+address, first)
}

// route asks each back end in turn, until one has the device that the route leaves from.
func (n *Node) route(ctx context.Context, source netip.Addr, dst netip.AddrPort, datagram bool) (*Route, error) {
	source, err := numberZone(source.Unmap())
	err = cmp.Or(ctx.Err(), err)
	if err != nil {
		return nil, err
	}
	var absent error
	for _, p := range backend.Providers(n) {
		id, err := n.newID(p, datagram, nil)
		if err == nil {
			r := &Route{id: id}
			err = r.resolve(ctx, netip.AddrPortFrom(source, 0), dst)
			if err == nil {
				return r, nil
			}
			id.destroy()
		}
		err = notOurs(source, err)
		if !errors.Is(err, ErrNoDevice) {
			return nil, err
		}
		absent = alongside(absent, err)
	}
	return nil, absent
}

func (r *Route) resolve(ctx context.Context, src, dst netip.AddrPort) error {
	_, err := r.id.await(ctx, r.id.impl.ResolveAddr(src, dst, resolveTimeout))
	if err == nil {
		_, err = r.id.await(ctx, r.id.impl.ResolveRoute(resolveTimeout))
	}
	if err == nil {
		r.cmBinding, err = r.id.binding()
	}
	return err
}

// Device returns the device on which to make the QP. It belongs to the node,
// which gives the same one for every route and request, so do not close it.
func (r *Route) Device() *Device { return r.dev }

// Connect connects a new RC QP to the listener, and sends it up to 56 bytes of
// private data. Whether or not it succeeds, the route is used up. The QP stays
// the caller's to close.
func (r *Route) Connect(ctx context.Context, qp *QP, privateData []byte) (*Conn, error) {
	c, err := r.connect(ctx, qp, privateData)
	return c, failed("connect to "+r.remote.String(), err)
}

func (r *Route) connect(ctx context.Context, qp *QP, privateData []byte) (*Conn, error) {
	if r.used.Swap(true) {
		return nil, ErrClosed
	}
	var reply backend.CMEvent
	err := cmp.Or(ctx.Err(), r.checkQP(qp, RC), checkPrivateData(privateData, maxConnectData))
	if err == nil {
		reply, err = r.id.await(ctx, r.id.impl.Connect(qp.cmParams(privateData)))
	}
	if err == nil {
		err = r.id.ready(qp)
	}
	if err == nil {
		err = r.id.impl.Establish()
	}
	if err != nil {
		r.id.destroy()
		return nil, err
	}
	return newConn(r.id, r.cmBinding, qp, reply.Params.PrivateData), nil
}

// Close frees a route that was not used. After Connect it does nothing.
func (r *Route) Close() error {
	if !r.used.Swap(true) {
		r.id.destroy()
	}
	return nil
}

// DatagramQKey is the Q_Key that a UD QP needs to be found through [Node.LookupDatagram].
const DatagramQKey = 0x01234567

// A DatagramService is a UD QP that serves a port. To send to it, make an
// address handle for Address on Device, and fill in a [Destination].
type DatagramService struct {
	Device      *Device // the node's own, as for [Route.Device]
	Address     Address
	QP, QKey    uint32
	PrivateData []byte // what the peer gave to [Request.Answer], padded with zeros
}

// LookupDatagram asks the datagram listener at "host:port" for its QP, and
// sends it up to 180 bytes of private data.
func (n *Node) LookupDatagram(ctx context.Context, address string, privateData []byte) (*DatagramService, error) {
	return eachRoute(ctx, n, netip.Addr{}, address, true, func(r *Route) (*DatagramService, error) {
		defer r.id.destroy()
		if err := checkPrivateData(privateData, maxLookupData); err != nil {
			return nil, err
		}
		e, err := r.id.await(ctx, r.id.impl.Connect(backend.CMParams{PrivateData: privateData}))
		if err != nil {
			return nil, err
		}
		a := Address{Dest: e.Address.Dst, Source: plain(r.local.Addr()), TrafficClass: e.Address.TrafficClass, ServiceLevel: e.Address.ServiceLevel}
		if a.Source.IsLoopback() {
			a.Source = a.Dest
		}
		return &DatagramService{Device: r.dev, Address: a, QP: e.Params.QPN, QKey: e.QKey, PrivateData: e.Params.PrivateData}, nil
	})
}

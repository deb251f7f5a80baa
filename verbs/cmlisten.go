package verbs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/roced/roced/internal/backend"
)

// backlog is how many requests may wait for the program. More are rejected.
const backlog = 4096

// A Listener receives the requests for a port.
type Listener struct {
	addr     netip.AddrPort
	datagram bool
	ids      []*cmID // one for each back end
	life     context.Context
	end      context.CancelCauseFunc

	mu       sync.Mutex // orders offers and Close
	closed   bool
	requests chan *Request
}

// Listen is [Node.Listen] on the node that OpenNode("") opens.
func Listen(ctx context.Context, address string) (*Listener, error) {
	return defaultNode().Listen(ctx, address)
}

// Listen listens for connections at "host:port". With no host it listens on
// every device, for IPv4 and IPv6; with port 0 it picks one. RDMA ports are
// apart from TCP's. ctx bounds only the lookup of the host.
func (n *Node) Listen(ctx context.Context, address string) (*Listener, error) {
	return n.listen(ctx, address, false)
}

// ListenDatagram is Listen for the requests of [Node.LookupDatagram], which
// take [Request.Answer]. Its ports are apart from those of connections.
func (n *Node) ListenDatagram(ctx context.Context, address string) (*Listener, error) {
	return n.listen(ctx, address, true)
}

func (n *Node) listen(ctx context.Context, address string, datagram bool) (*Listener, error) {
	addrs, err := lookup(ctx, address, netip.IPv6Unspecified())
	if err != nil {
		return nil, failed("listen on "+address, err)
	}
	l := &Listener{addr: addrs[0], datagram: datagram, requests: make(chan *Request, backlog)}
	for _, a := range addrs { // as package net does, prefer IPv4
		if a.Addr().Is4() && !l.addr.Addr().Is4() {
			l.addr = a
		}
	}
	l.life, l.end = context.WithCancelCause(context.Background())
	if err := l.bindAll(n); err != nil {
		return nil, failed("listen on "+address, errors.Join(err, l.Close()))
	}
	var alive atomic.Int32
	alive.Store(int32(len(l.ids)))
	for _, id := range l.ids {
		context.AfterFunc(id.life, func() {
			if alive.Add(-1) == 0 {
				l.end(context.Cause(id.life))
			}
		})
	}
	return l, nil
}

// bindAll listens on the back end that has the address, or on all if it names no device.
func (l *Listener) bindAll(n *Node) error {
	var absent error
	for _, p := range backend.Providers(n) {
		err := notOurs(l.addr.Addr(), l.bind(n, p))
		switch ip := l.addr.Addr(); {
		case errors.Is(err, ErrNoDevice):
			absent = alongside(absent, err)
		case err != nil || !ip.IsUnspecified() && !ip.IsLoopback():
			return err
		}
	}
	if len(l.ids) == 0 {
		return absent
	}
	return nil
}

func (l *Listener) bind(n *Node, p backend.Provider) error {
	id, err := n.newID(p, l.datagram, l)
	if err != nil {
		return err
	}
	var route backend.CMRoute
	err = id.impl.Bind(l.addr)
	// rdma_cm has one errno for an address that the host lacks, and for a port that clashes with a wildcard.
	if errors.Is(err, syscall.EADDRNOTAVAIL) && id.impl.Bind(netip.AddrPortFrom(l.addr.Addr(), 0)) == nil {
		err = fmt.Errorf("%w: %w", syscall.EADDRINUSE, err)
	}
	if err == nil {
		route, err = id.impl.Route()
	}
	if err == nil {
		err = id.impl.Listen(backlog)
	}
	if err != nil {
		id.destroy()
		return err
	}
	l.addr, l.ids = route.Local, append(l.ids, id)
	return nil
}

// offer queues a request, if there is room.
func (l *Listener) offer(id *cmID, e backend.CMEvent) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed || len(l.requests) == backlog {
		return false
	}
	l.requests <- &Request{id: id, event: e, datagram: l.datagram}
	return true
}

// Addr returns the address and the port that l listens on.
func (l *Listener) Addr() netip.AddrPort { return l.addr }

// Request waits for the next request. The caller must accept, answer or reject it.
func (l *Listener) Request(ctx context.Context) (*Request, error) {
	for ctx.Err() == nil {
		select {
		case r := <-l.requests:
			var err error
			r.cmBinding, err = r.id.binding()
			if err == nil {
				return r, nil
			}
			r.id.destroy()
			// One device that has gone is no reason to stop serving the others.
			if !errors.Is(notOurs(netip.Addr{}, err), ErrNoDevice) && !errors.Is(err, ErrDeviceLost) {
				return nil, failed("accept", err)
			}
		case <-l.life.Done():
			return nil, failed("accept", context.Cause(l.life))
		case <-ctx.Done():
		}
	}
	return nil, ctx.Err()
}

// Accept waits for the next connection, passing over peers that give up on the
// way. Several goroutines may call it, so that a slow peer delays only one.
func (l *Listener) Accept(ctx context.Context, config ConnConfig) (*Conn, error) {
	if l.datagram {
		return nil, failed("accept", invalid("a datagram listener has no connections; use Request and Answer"))
	}
	if err := checkPrivateData(config.PrivateData, maxAcceptData); err != nil {
		return nil, failed("accept", err)
	}
	for {
		r, err := l.Request(ctx)
		if err != nil {
			return nil, err
		}
		qp, err := config.newQP(r.dev)
		if err != nil {
			r.id.destroy()
			return nil, failed("accept", err)
		}
		stop := context.AfterFunc(l.life, func() { r.id.end(ErrClosed) })
		c, err := handshake(r.accept).own(ctx, qp, config.PrivateData)
		stop()
		if err == nil {
			return c, nil
		}
	}
}

// Close stops listening and rejects the requests that wait. Connections go on.
func (l *Listener) Close() error {
	l.mu.Lock()
	closed := l.closed
	l.closed = true
	l.mu.Unlock()
	if closed {
		return failed("close listener", ErrClosed)
	}
	l.end(ErrClosed)
	for _, id := range l.ids {
		id.destroy()
	}
	for {
		select {
		case r := <-l.requests:
			r.id.destroy()
		default:
			return nil
		}
	}
}

// A Request is a peer's wish to connect, or to learn a datagram service's QP.
// The first call of Accept, Answer or Reject uses it up, even if that call fails.
type Request struct {
	id *cmID
	cmBinding
	event    backend.CMEvent
	datagram bool
	used     atomic.Bool
}

// Device returns the device on which to make the QP. It is the node's own, as for [Route.Device].
func (r *Request) Device() *Device { return r.dev }

// PrivateData returns what the peer sent, padded with zeros.
func (r *Request) PrivateData() []byte { return r.event.Params.PrivateData }

// LocalAddr returns the address and the port that the peer asked for.
func (r *Request) LocalAddr() netip.AddrPort { return r.local }

// RemoteAddr returns the peer's address and port.
func (r *Request) RemoteAddr() netip.AddrPort { return r.remote }

// Accept connects a new RC QP to the peer, sends up to 196 bytes of private
// data, and waits until the peer is ready too. The QP stays the caller's to close.
func (r *Request) Accept(ctx context.Context, qp *QP, privateData []byte) (*Conn, error) {
	c, err := r.accept(ctx, qp, privateData)
	return c, failed("accept "+r.remote.String(), err)
}

func (r *Request) accept(ctx context.Context, qp *QP, privateData []byte) (*Conn, error) {
	if r.used.Swap(true) {
		return nil, ErrClosed
	}
	err := cmp.Or(ctx.Err(), r.checkKind(false), r.checkQP(qp, RC), checkPrivateData(privateData, maxAcceptData))
	if err == nil {
		err = r.id.ready(qp)
	}
	if err == nil {
		params := qp.cmParams(privateData)
		params.ResponderResources = min(params.ResponderResources, r.event.Params.ResponderResources)
		params.InitiatorDepth = min(params.InitiatorDepth, r.event.Params.InitiatorDepth)
		_, err = r.id.await(ctx, r.id.impl.Accept(params))
	}
	if err != nil {
		r.id.destroy()
		return nil, err
	}
	return newConn(r.id, r.cmBinding, qp, r.event.Params.PrivateData), nil
}

func (r *Request) checkKind(datagram bool) error {
	if r.datagram != datagram {
		return invalid("a request from ListenDatagram takes Answer, and one from Listen takes Accept")
	}
	return nil
}

// Answer tells the peer of a datagram request which UD QP to send to, with up
// to 136 bytes of private data. The QP's Q_Key must be [DatagramQKey].
func (r *Request) Answer(qp *QP, privateData []byte) error {
	return r.finish("answer ", func() error {
		if err := cmp.Or(r.checkKind(true), r.checkQP(qp, UD), checkPrivateData(privateData, maxAnswerData)); err != nil {
			return err
		}
		if attr, err := qp.Query(); err != nil || attr.QKey != DatagramQKey {
			return cmp.Or(err, invalid("the QP's Q_Key is %#x, and peers will use DatagramQKey", attr.QKey))
		}
		return r.id.impl.Accept(backend.CMParams{QPN: qp.Number(), PrivateData: privateData})
	})
}

// Reject refuses the request. The peer gets a [RejectError] with the private
// data: up to 148 bytes, or 136 for a datagram request.
func (r *Request) Reject(privateData []byte) error {
	return r.finish("reject ", func() error {
		limit := maxRejectData
		if r.datagram {
			limit = maxAnswerData
		}
		if err := checkPrivateData(privateData, limit); err != nil {
			return err
		}
		return r.id.impl.Reject(privateData)
	})
}

func (r *Request) finish(op string, reply func() error) error {
	err := ErrClosed
	if !r.used.Swap(true) {
		err = reply()
		r.id.destroy()
	}
	return failed(op+r.remote.String(), err)
}

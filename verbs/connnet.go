package verbs

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
)

// streamBacklog is how many streams may be set up ahead of Accept.
const streamBacklog = 128

// DialStream is [Node.DialStream] on the node that OpenNode("") opens.
func DialStream(ctx context.Context, address string) (net.Conn, error) {
	return defaultNode().DialStream(ctx, address)
}

// DialStream connects to a listener made by [Node.ListenStream], and returns a
// byte stream that behaves like a TCP connection. Its addresses are of type
// [*net.TCPAddr], and it has a CloseWrite method. Close waits, for up to ten
// seconds, until the peer's host has all that was written. What Write has
// accepted also reaches the peer if the program exits or is killed.
func (n *Node) DialStream(ctx context.Context, address string) (net.Conn, error) {
	s, err := eachRoute(ctx, n, netip.Addr{}, address, false, func(r *Route) (*stream, error) {
		return newStream(ctx, r.dev, r.connect)
	})
	if err != nil {
		return nil, err
	}
	return s, nil
}

// ListenStream is [Node.ListenStream] on the node that OpenNode("") opens.
func ListenStream(ctx context.Context, address string) (net.Listener, error) {
	return defaultNode().ListenStream(ctx, address)
}

// ListenStream is [Node.Listen] for the byte streams of [Node.DialStream].
// It rejects peers that speak anything else.
func (n *Node) ListenStream(ctx context.Context, address string) (net.Listener, error) {
	listener, err := n.Listen(ctx, address)
	if err != nil {
		return nil, err
	}
	l := &streamListener{listener: listener, ready: make(chan *stream), slots: make(chan struct{}, streamBacklog)}
	l.workers.Go(l.serve)
	return l, nil
}

// streamListener sets streams up side by side, so that a slow peer delays no other.
type streamListener struct {
	listener *Listener
	ready    chan *stream
	slots    chan struct{}
	workers  sync.WaitGroup
}

func (l *streamListener) serve() {
	life := l.listener.life
	for life.Err() == nil {
		l.slots <- struct{}{}
		r, err := l.listener.Request(life)
		if err != nil { // that peer has been rejected, or the listener has ended
			<-l.slots
			continue
		}
		l.workers.Go(func() {
			l.setUp(life, r)
			<-l.slots
		})
	}
}

func (l *streamListener) setUp(life context.Context, r *Request) {
	var s *stream
	_, err := parseHello(r.PrivateData())
	if err == nil {
		s, err = newStream(life, r.dev, r.accept)
	}
	if err != nil {
		r.id.destroy()
		return
	}
	select {
	case l.ready <- s:
	case <-life.Done():
		s.conn.id.end(ErrClosed) // a reset: nobody has read what the peer sent
		_ = s.Close()
	}
}

func (l *streamListener) Accept() (net.Conn, error) {
	select {
	case s := <-l.ready:
		return s, nil
	case <-l.listener.life.Done():
		err := context.Cause(l.listener.life)
		if errors.Is(err, ErrClosed) {
			err = net.ErrClosed
		}
		return nil, &net.OpError{Op: "accept", Net: "rdma", Addr: l.Addr(), Err: err}
	}
}

func (l *streamListener) Close() error {
	err := l.listener.Close()
	l.workers.Wait()
	return err
}

func (l *streamListener) Addr() net.Addr { return net.TCPAddrFromAddrPort(l.listener.addr) }

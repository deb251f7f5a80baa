// Package uverbs serves the client protocol: it plays the kernel's part for
// verbs programs. It owns each client's objects, holds them to the node's
// limits, and frees them when the client's connection ends.
//
// Each connection has one goroutine, which alone touches that connection's
// objects, so a command that blocks delays only its own client. What others
// may look at (links, usage, the QP index) is under Server.mu, which is never
// held across a call into the dataplane. Workers reach this package only
// through eventQueue.post.
package uverbs

import (
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/ipc"
)

const (
	helloTimeout = time.Minute
	// A connection over the limit is told why, but only so many at once and not for long.
	refusalTimeout = time.Second
	maxRefusals    = 64
	acceptPause    = 50 * time.Millisecond
	warningsPerSec = 10
)

// Config is what a Server needs from its node.
type Config struct {
	Limits Limits
	// RunDir receives the tree that stands in for sysfs, replacing any that is
	// there: the caller must own the directory. If empty, no tree is kept.
	RunDir string
	Log    *slog.Logger
	// OpenChannel starts an rdma_cm channel. The channel calls ready when its
	// event queue fills or empties; ready never blocks.
	OpenChannel func(peer Peer, token uint32, ready func(bool)) (Channel, error)
}

// Server serves the clients of one node. Its methods are safe from any goroutine.
type Server struct {
	config   Config
	sysfs    *sysfs
	refusals chan struct{}
	attended atomic.Int32 // sessions that hold a thread
	running  sync.WaitGroup

	mu       sync.Mutex
	closed   bool
	limits   Limits
	room     footprint
	links    map[string]*Link
	sessions map[uint32]*session // by token
	accounts map[accountKey]*account
	used     usage
	warnings struct {
		since time.Time
		count int
	}
}

// file is what a connection stands for, once it has been greeted.
type file interface {
	// command takes over the descriptors that it removes from call.received.
	command(call *call) ([]byte, error)
	close()
}

// call is one message and the descriptors that travel with it and its reply.
type call struct {
	msg      []byte
	received []int
	sending  []int // stay their owner's
}

// session is one connection.
type session struct {
	server *Server
	sock   *ipc.Socket
	pace
	token    uint32
	peer     Peer
	local    bool
	features abi.Features // those that were accepted
	account  *account
	used     usage // under Server.mu
}

// New returns a Server with no links.
func New(config Config) (*Server, error) {
	if config.Log == nil {
		config.Log = slog.New(slog.DiscardHandler)
	}
	tree, err := newSysfs(config.RunDir)
	if err != nil {
		return nil, err
	}
	return &Server{
		config:   config,
		sysfs:    tree,
		refusals: make(chan struct{}, maxRefusals),
		limits:   config.Limits.withDefaults(),
		room:     systemRoom(),
		links:    map[string]*Link{},
		sessions: map[uint32]*session{},
		accounts: map[accountKey]*account{},
	}, nil
}

// Serve accepts clients on a "unixpacket" listener, and returns nil once the
// caller has closed it.
func (s *Server) Serve(l *net.UnixListener) error {
	if network := l.Addr().Network(); network != "unixpacket" {
		return fmt.Errorf("clients need a unixpacket listener, not %s", network)
	}
	for {
		sock, err := l.AcceptUnix()
		switch {
		case errors.Is(err, net.ErrClosed):
			return nil
		case err != nil:
			s.warn("cannot accept a client", "error", err)
			time.Sleep(acceptPause) // out of descriptors or memory, until a client leaves
		default:
			s.admit(sock, false)
		}
	}
}

// ConnectLocal returns the client's end of a connection from this process,
// whose memory the engine uses directly.
func (s *Server) ConnectLocal() (*net.UnixConn, error) {
	pair, err := socketPair()
	if err != nil {
		return nil, err
	}
	ours, err1 := unixConn(pair[0])
	theirs, err2 := unixConn(pair[1])
	if err := errors.Join(err1, err2); err != nil {
		for _, sock := range []*net.UnixConn{ours, theirs} {
			if sock != nil {
				_ = sock.Close()
			}
		}
		return nil, err
	}
	s.admit(ours, true)
	return theirs, nil
}

// Close removes every link, ends every connection and removes the sysfs tree.
func (s *Server) Close() {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	for _, link := range s.sortedLinks() {
		link.Remove("roced is stopping")
	}
	s.mu.Lock()
	for _, session := range s.sessions {
		session.interrupt()
	}
	s.mu.Unlock()
	s.running.Wait()
	if err := s.sysfs.remove(); err != nil {
		s.config.Log.Warn("cannot remove the device tree", "error", err)
	}
}

func (s *Server) admit(sock *net.UnixConn, local bool) {
	session := &session{server: s, sock: ipc.NewSocket(sock), local: local}
	var err error
	if session.peer, err = identify(sock); err != nil {
		s.warn("cannot identify a client", "error", err)
		_ = sock.Close()
		return
	}
	if err := s.add(session); err != nil {
		s.refuse(session, err)
		return
	}
	go func() {
		defer s.running.Done()
		session.run()
		session.leave()
		s.drop(session)
		_ = session.sock.Close()
	}()
}

func (s *Server) add(session *session) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return abi.Errorf(unix.ENODEV, "roced is stopping")
	}
	key := accountKey{session.peer.PID, session.peer.UID}
	if session.account = s.accounts[key]; session.account == nil {
		session.account = &account{key: key}
	}
	if err := session.chargeLocked(connections, 1); err != nil {
		return err
	}
	if err := session.occupyLocked(connectionFootprint); err != nil {
		session.adjustLocked(connections, -1)
		return err
	}
	s.accounts[key] = session.account
	for session.token == 0 || s.sessions[session.token] != nil {
		session.token = rand.Uint32()
	}
	s.sessions[session.token] = session
	s.running.Add(1)
	return nil
}

func (s *Server) drop(session *session) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for kind, n := range session.used {
		session.adjustLocked(resource(kind), -n)
	}
	if session.account.used[connections] == 0 {
		delete(s.accounts, session.account.key)
	}
	delete(s.sessions, session.token)
}

// refuse answers the Hello with cause. It reads the Hello first, because
// closing a socket with a message unread destroys the reply as well.
func (s *Server) refuse(session *session, cause error) {
	session.warn("refused a connection", cause)
	select {
	case s.refusals <- struct{}{}:
	default:
		_ = session.sock.Close()
		return
	}
	go func() {
		defer time.AfterFunc(refusalTimeout, session.interrupt).Stop()
		session.exchange(make([]byte, abi.MaxCommandBytes), func(*call) ([]byte, error) { return nil, cause })
		_ = session.sock.Close()
		<-s.refusals
	}()
}

// warn logs what a client caused, at a rate that clients cannot raise.
func (s *Server) warn(msg string, args ...any) {
	s.mu.Lock()
	if now := time.Now(); now.Sub(s.warnings.since) > time.Second {
		s.warnings.since, s.warnings.count = now, 0
	}
	s.warnings.count++
	quiet := s.warnings.count > warningsPerSec
	s.mu.Unlock()
	if !quiet {
		s.config.Log.Warn(msg, args...)
	}
}

func (s *session) warn(msg string, err error) {
	s.server.warn(msg, "pid", s.peer.PID, "comm", s.peer.Comm, "error", err)
}

// interrupt makes run return, whether it waits for a command or for room for a reply.
func (s *session) interrupt() { s.sock.Interrupt() }

func (s *session) run() {
	buf := make([]byte, abi.MaxCommandBytes)
	var f file
	timer := time.AfterFunc(helloTimeout, s.interrupt)
	alive := s.exchange(buf, func(call *call) (data []byte, err error) {
		timer.Stop()
		if f, err = s.greet(call); err != nil {
			s.warn("refused a connection", err)
			return nil, err
		}
		return abi.Marshal(abi.Welcome{Token: s.token, Features: s.features}), nil
	})
	timer.Stop()
	if f == nil {
		return
	}
	defer f.close()
	for alive {
		s.attend()
		alive = s.exchange(buf, f.command)
	}
}

// exchange answers one message, and reports whether the connection lives on.
func (s *session) exchange(buf []byte, handle func(*call) ([]byte, error)) bool {
	var (
		c    call
		data []byte
		err  error
	)
	err = s.patiently(func() (err error) {
		c.msg, c.received, err = ipc.ReadMessage(s.sock, buf)
		return err
	})
	if err == nil {
		data, err = handle(&c)
		ipc.CloseFDs(c.received)
	} else if !errors.As(err, new(*abi.Error)) {
		return false
	}
	if err != nil {
		c.sending = nil
	}
	reply := ipc.AppendReply(buf[len(c.msg):len(c.msg)], data, err) // behind the message, which data may point into
	return s.patiently(func() error { return ipc.WriteMessage(s.sock, reply, c.sending...) }) == nil
}

func (s *session) greet(call *call) (file, error) {
	// The start of a Hello is the same in every version.
	var start struct{ Magic, Version uint32 }
	if abi.Unmarshal(call.msg, &start) != nil || start.Magic != abi.ProtocolMagic {
		return nil, abi.Errorf(unix.EPROTO, "the first message is not a roced greeting")
	}
	if start.Version != abi.ProtocolVersion {
		return nil, abi.Errorf(unix.EPROTONOSUPPORT,
			"the client speaks protocol %d and roced speaks %d; update the one with the lower number",
			start.Version, abi.ProtocolVersion)
	}
	var hello abi.Hello
	if err := abi.Unmarshal(call.msg, &hello); err != nil {
		return nil, err
	}
	switch hello.Kind {
	case abi.FileVerbs:
		var witness abi.HelloWitness
		if hello.Features&abi.FeatureWitness != 0 {
			if err := abi.Unmarshal(call.msg, &hello, &witness); err != nil {
				return nil, err
			}
		}
		return s.openContext(hello, witness.Addr, call)
	case abi.FileCM:
		return s.openCM(call)
	case abi.FileList:
		return listing{s.server}, nil
	}
	return nil, abi.Errorf(unix.EINVAL, "the greeting asks for a file of unknown kind %d", hello.Kind)
}

func socketPair() ([2]int, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return pair, fmt.Errorf("roced cannot make a socket pair: %w", err)
	}
	return pair, nil
}

// unixConn takes over fd.
func unixConn(fd int) (*net.UnixConn, error) {
	f := os.NewFile(uintptr(fd), "socket pair")
	defer f.Close()
	conn, err := net.FileConn(f)
	sock, _ := conn.(*net.UnixConn)
	return sock, err
}

// Package session accepts the connections of clients, finds out who they are, and
// passes each one's messages to the file that its Hello asked for.
//
// Each connection has its own goroutine, so a command that blocks delays no other
// client. A file's commands run one at a time, except for what they give to Call.Meanwhile.
package session

import (
	"errors"
	"log/slog"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/quota"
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

// An Opener makes the file that a session's Hello asks for.
type Opener func(s *Session, hello *Call) (File, error)

// Config is what a Server needs from its node.
type Config struct {
	Ledger  *quota.Ledger
	Openers map[abi.FileKind]Opener
	Log     *slog.Logger
}

// Server serves the clients of one node. Its methods are safe from any goroutine.
type Server struct {
	// Counters show how often the mechanisms that speed commands up are used.
	Counters struct{ BlockingCommands, Moves atomic.Uint64 }

	config   Config
	refusals chan struct{}
	blocking atomic.Int32 // sessions that hold a thread
	running  sync.WaitGroup

	mu       sync.Mutex
	closed   bool
	sessions map[uint32]*Session // by token
	warnings struct {
		since time.Time
		count int
	}
}

// New returns a Server with no connections.
func New(config Config) *Server {
	return &Server{config: config, refusals: make(chan struct{}, maxRefusals), sessions: map[uint32]*Session{}}
}

// Connections counts the open connections, of every kind.
func (s *Server) Connections() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.sessions)
}

// Serve accepts clients on a "unixpacket" listener, until the caller closes it.
func (s *Server) Serve(l *net.UnixListener) {
	for {
		sock, err := l.AcceptUnix()
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil:
			s.warn("cannot accept a client", "err", err)
			time.Sleep(acceptPause) // out of descriptors or memory, until a client leaves
		default:
			s.Admit(sock)
		}
	}
}

// Admit serves a connection that the caller has accepted.
func (s *Server) Admit(sock *net.UnixConn) { s.admit(new(Session), sock) }

// ConnectLocal returns the client's end of a connection from this process,
// whose memory the engine uses directly.
func (s *Server) ConnectLocal() (*net.UnixConn, error) {
	pair, err := socketPair()
	if err != nil {
		return nil, err
	}
	ours, err := ipc.UnixConn(pair[0])
	if err != nil {
		unix.Close(pair[1])
		return nil, err
	}
	s.admit(&Session{Local: true}, ours)
	return ipc.UnixConn(pair[1]) // if this fails, the session sees its client go
}

// Close ends every connection, and waits until their files are closed.
func (s *Server) Close() {
	s.mu.Lock()
	s.closed = true
	for _, session := range s.sessions {
		session.Interrupt()
	}
	s.mu.Unlock()
	s.running.Wait()
}

func (s *Server) admit(session *Session, sock *net.UnixConn) {
	session.server, session.sock = s, ipc.NewSocket(sock)
	var err error
	session.Peer, err = identify(sock)
	if err != nil {
		s.warn("cannot identify a client", "err", err)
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
		session.releaseThread()
		s.drop(session)
		_ = session.sock.Close()
	}()
}

func (s *Server) add(session *Session) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return abi.Errorf(unix.ENODEV, "roced is stopping")
	}
	account, err := s.config.Ledger.Open(session.Peer.PID, session.Peer.UID)
	if err != nil {
		return err
	}
	session.Account = account
	for session.Token == 0 || s.sessions[session.Token] != nil {
		session.Token = rand.Uint32()
	}
	s.sessions[session.Token] = session
	s.running.Add(1)
	return nil
}

func (s *Server) drop(session *Session) {
	s.mu.Lock()
	defer s.mu.Unlock()
	session.Account.Close()
	delete(s.sessions, session.Token)
}

// refuse answers the Hello with cause. It reads the Hello first, because
// closing a socket with a message unread destroys the reply as well.
func (s *Server) refuse(session *Session, cause error) {
	session.Warn("refused a connection", cause)
	select {
	case s.refusals <- struct{}{}:
	default:
		_ = session.sock.Close()
		return
	}
	go func() {
		defer time.AfterFunc(refusalTimeout, session.Interrupt).Stop()
		session.exchange(new(Call), make([]byte, abi.MaxCommandBytes), func(*Call) ([]byte, error) { return nil, cause })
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

package session

import (
	"errors"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/quota"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/ipc"
)

// File is what a connection stands for, once it has been greeted.
type File interface {
	// Command returns the data of the reply. It takes over the descriptors that it removes from call.Received.
	Command(call *Call) ([]byte, error)
	Close()
}

// Call is one message and the descriptors that travel with it and its reply.
type Call struct {
	Msg      []byte
	Received []int
	Sending  []int // stay their owner's

	session *Session
	parked  bool // another goroutine has taken over the connection
}

// Session is one connection.
type Session struct {
	Peer     Peer
	Local    bool   // the client is this process
	Token    uint32 // random; names the connection
	Account  *quota.Account
	Hello    abi.Hello
	Canary   uint64       // follows a Hello that asks for abi.FeatureCanary
	Accepted abi.Features // an Opener adds those that it serves

	server *Server
	sock   *ipc.Socket
	file   *openFile // a forked child has it from the start
	view   File      // the file as this connection sees it
	over   chan struct{}
	activity
	parking     parking
	page        commandPage
	interrupted atomic.Bool
}

// Warn logs a failure that the client caused, at a rate that clients cannot raise.
func (s *Session) Warn(msg string, err error) {
	s.server.warn(msg, "pid", s.Peer.PID, "comm", s.Peer.Comm, "err", err)
}

// Interrupt ends the connection, whether it waits for a command or for room for a reply.
func (s *Session) Interrupt() {
	s.interrupted.Store(true)
	s.sock.Interrupt()
}

func (s *Session) run() {
	timer := time.AfterFunc(helloTimeout, s.Interrupt)
	alive := s.exchange(new(Call), make([]byte, abi.MaxCommandBytes), new(seat), func(call *Call) (data []byte, err error) {
		timer.Stop()
		s.view, err = s.greet(call)
		if err != nil {
			s.view = nil
			s.Warn("refused a connection", err)
			return nil, err
		}
		s.Accepted |= s.Hello.Features & abi.FeatureRepeats
		return abi.Marshal(&abi.Welcome{Token: s.Token, Features: s.Accepted}), nil
	})
	timer.Stop()
	if s.view == nil {
		return
	}
	if s.file == nil {
		s.file = newOpenFile(s, s.view)
	}
	defer s.file.leave(s)
	if alive {
		s.over = make(chan struct{})
		s.serve(nil)
		<-s.over
		s.page.close()
	}
}

// serve answers commands until the connection ends or one of them is parked. It first gives the refusal that is owed, if any.
func (s *Session) serve(owed error) {
	buf := make([]byte, abi.MaxCommandBytes)
	var call Call
	var seat seat
	defer seat.leave()
	for alive := owed == nil || s.reply(buf[:0], nil, owed, nil); alive; {
		s.noteCommand(&seat)
		alive = s.exchange(&call, buf, &seat, s.command)
	}
	if !call.parked {
		close(s.over)
	}
}

// exchange answers one message, and reports whether this goroutine goes on with the connection.
func (s *Session) exchange(c *Call, buf []byte, seat *seat, handle func(*Call) ([]byte, error)) bool {
	var data []byte
	var err error
	*c = Call{session: s, Msg: s.page.take(buf, seat)}
	if c.Msg == nil {
		err = s.retry(func() (err error) {
			c.Msg, c.Received, err = ipc.ReadMessage(s.sock, buf)
			return err
		})
	}
	if err != nil && !errors.As(err, new(*abi.Error)) {
		return false
	}
	// A reply to this one would reach another process.
	if s.view != nil && isJoin(c.Msg) {
		s.file.join(c)
		ipc.CloseFDs(c.Received)
		return true
	}
	if err == nil {
		data, err = handle(c)
		ipc.CloseFDs(c.Received)
	}
	if err != nil {
		c.Sending = nil
	}
	return !c.parked && s.reply(buf[len(c.Msg):len(c.Msg)], data, err, c.Sending) // behind the message, which data may point into
}

func (s *Session) reply(buf, data []byte, refusal error, fds []int) bool {
	reply := ipc.AppendReply(buf, data, refusal)
	return s.page.give(reply, fds, s.mayWaitOnPage()) || s.retry(func() error { return ipc.WriteMessage(s.sock, reply, fds...) }) == nil
}

func (s *Session) greet(call *Call) (File, error) {
	// The start of a Hello is the same in every version.
	var start struct{ Magic, Version uint32 }
	if abi.Unmarshal(call.Msg, &start) != nil || start.Magic != abi.ProtocolMagic {
		return nil, abi.Errorf(unix.EPROTO, "the first message is not a roced greeting")
	}
	if start.Version != abi.ProtocolVersion {
		return nil, abi.Errorf(unix.EPROTONOSUPPORT,
			"the client speaks protocol %d and roced speaks %d; update the one with the lower number",
			start.Version, abi.ProtocolVersion)
	}
	parts := []any{&s.Hello}
	var canary abi.HelloCanary
	if abi.Unmarshal(call.Msg, &s.Hello) == nil && s.Hello.Features&abi.FeatureCanary != 0 {
		parts = append(parts, &canary)
	}
	if err := abi.Unmarshal(call.Msg, parts...); err != nil {
		return nil, err
	}
	s.Canary = canary.Addr
	if s.file != nil {
		return s.file.inherit(s, call)
	}
	open := s.server.config.Openers[s.Hello.Kind]
	if open == nil {
		return nil, abi.Errorf(unix.EINVAL, "the greeting asks for a file of unknown kind %d", s.Hello.Kind)
	}
	return open(s, call)
}

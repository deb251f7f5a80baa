package session

import (
	"errors"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/quota"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/ipc"
	"github.com/roced/roced/internal/version"
)

// File is what a connection stands for, once its Hello has been accepted.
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

	session    *Session
	background bool // another goroutine has taken over the connection
}

// Session is one connection.
type Session struct {
	Peer    Peer
	Local   bool   // the client is this process
	Token   uint32 // random; names the connection
	Account *quota.Account
	Hello   abi.Hello

	server *Server
	sock   *ipc.Socket
	file   *openFile // a forked child has it from the start
	view   File      // the file as this connection sees it
	over   chan struct{}
	activity
	slow slowCommands
}

// Warn logs a failure that the client caused, at a rate that clients cannot raise.
func (s *Session) Warn(msg string, err error) {
	s.server.warn(msg, "pid", s.Peer.PID, "comm", s.Peer.Comm, "err", err)
}

// Conn is for asking the kernel about the client, during one of its commands.
func (s *Session) Conn() syscall.Conn { return s.sock }

// Interrupt ends the connection, whether it waits for a command or for room for a reply.
func (s *Session) Interrupt() { s.sock.Interrupt() }

func (s *Session) run() {
	timer := time.AfterFunc(helloTimeout, s.Interrupt)
	alive := s.exchange(new(Call), make([]byte, abi.MaxCommandBytes), func(call *Call) (data []byte, err error) {
		timer.Stop()
		s.view, err = s.open(call)
		if err != nil {
			s.view = nil
			s.Warn("refused a connection", err)
			return nil, err
		}
		return abi.Marshal(&abi.Welcome{Token: s.Token}), nil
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
	}
}

// serve answers commands until the connection ends or one of them goes to the background. It first gives the refusal that is owed, if any.
func (s *Session) serve(owed error) {
	buf := make([]byte, abi.MaxCommandBytes)
	var call Call
	s.thread = new(affinity)
	defer s.thread.release()
	for alive := owed == nil || s.reply(buf[:0], nil, owed, nil); alive; {
		s.noteCommand()
		alive = s.exchange(&call, buf, s.command)
	}
	if !call.background {
		close(s.over)
	}
}

// exchange answers one message, and reports whether this goroutine goes on with the connection.
func (s *Session) exchange(c *Call, buf []byte, handle func(*Call) ([]byte, error)) bool {
	var data []byte
	*c = Call{session: s}
	err := s.retry(func() (err error) {
		c.Msg, c.Received, err = ipc.ReadMessage(s.sock, buf)
		return err
	})
	if err != nil && !errors.As(err, new(*abi.Error)) {
		return false
	}
	if s.view != nil && s.noteCore(c.Msg) {
		ipc.CloseFDs(c.Received)
		return true
	}
	// A reply to this one would reach another process.
	if s.view != nil && ipc.Leads(c.Msg, abi.CmdJoin) {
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
	return !c.background && s.reply(buf[len(c.Msg):len(c.Msg)], data, err, c.Sending) // behind the message, which data may point into
}

func (s *Session) reply(buf, data []byte, refusal error, fds []int) bool {
	reply := ipc.AppendReply(buf, data, refusal)
	return s.retry(func() error { return ipc.WriteMessage(s.sock, reply, fds...) }) == nil
}

// open answers a Hello.
func (s *Session) open(call *Call) (File, error) {
	var client abi.Identity
	if abi.Unmarshal(call.Msg, &client) != nil || client.Magic != abi.ProtocolMagic {
		return nil, abi.Errorf(unix.EPROTO, "the first message is not the hello of a roced client")
	}
	if client.Version != abi.ProtocolVersion {
		return nil, ipc.VersionError(client.Version, unix.ByteSliceToString(client.Release[:]), abi.ProtocolVersion, version.String())
	}
	if err := abi.Unmarshal(call.Msg, &s.Hello); err != nil {
		return nil, err
	}
	if s.file != nil {
		return s.file.inherit(s, call)
	}
	open := s.server.config.Openers[s.Hello.Kind]
	if open == nil {
		return nil, abi.Errorf(unix.EINVAL, "the hello asks for a file of unknown kind %d", s.Hello.Kind)
	}
	return open(s, call)
}

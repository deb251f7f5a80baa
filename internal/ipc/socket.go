package ipc

import (
	"cmp"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
)

// Socket is a connection that can leave the Go runtime's poller. Waiting for a
// command in the kernel, on the caller's own thread, costs half as
// much as waiting through the poller; but it holds that thread.
//
// One goroutine at a time uses a Socket. Any may call Close.
type Socket struct {
	mu       sync.Mutex
	conn     socketConn
	raw      syscall.RawConn // of conn, once asked for
	blocking bool
	closed   bool
}

type socketConn interface {
	syscall.Conn
	io.Closer
}

// NewSocket takes over a connection that is in the poller.
func NewSocket(conn socketConn) *Socket { return &Socket{conn: conn} }

// SyscallConn is for ReadMessage and WriteMessage.
func (s *Socket) SyscallConn() (raw syscall.RawConn, err error) {
	if s.raw == nil {
		s.raw, err = s.conn.SyscallConn()
	}
	return s.raw, err
}

// Blocking reports whether the socket is out of the poller.
func (s *Socket) Blocking() bool { return s.blocking }

// SetBlocking moves the socket out of the poller, or back in. Outside, a wait that
// lasts longer than timeout, if that is not 0, ends with EAGAIN.
func (s *Socket) SetBlocking(blocking bool, timeout unix.Timeval) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return os.ErrClosed
	}
	// The runtime decides once for each descriptor, by whether it blocks.
	old := s.conn
	if err := Control(old, func(fd int) error {
		twin, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		if err != nil {
			return err
		}
		if err := cmp.Or(
			unix.SetsockoptTimeval(twin, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &timeout),
			unix.SetsockoptTimeval(twin, unix.SOL_SOCKET, unix.SO_SNDTIMEO, &timeout),
			unix.SetNonblock(twin, !blocking),
		); err != nil {
			return errors.Join(err, unix.Close(twin))
		}
		s.conn, s.raw, s.blocking = os.NewFile(uintptr(twin), "roced socket"), nil, blocking
		return nil
	}); err != nil {
		return err
	}
	return old.Close()
}

// UnixConn takes over fd. It fails with EAFNOSUPPORT if that is another kind of socket.
func UnixConn(fd int) (*net.UnixConn, error) {
	f := os.NewFile(uintptr(fd), "socket")
	defer f.Close()
	conn, err := net.FileConn(f)
	if err != nil {
		return nil, err
	}
	sock, ok := conn.(*net.UnixConn)
	if !ok {
		return nil, errors.Join(unix.EAFNOSUPPORT, conn.Close())
	}
	return sock, nil
}

// Control calls f with the descriptor of a socket or a file.
func Control(c syscall.Conn, f func(fd int) error) error {
	raw, err := c.SyscallConn()
	if err != nil {
		return err
	}
	controlErr := raw.Control(func(fd uintptr) { err = f(int(fd)) })
	return cmp.Or(controlErr, err)
}

// Interrupt ends the connection, and so any wait on it.
func (s *Socket) Interrupt() {
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = Control(s.conn, func(fd int) error { return unix.Shutdown(fd, unix.SHUT_RDWR) }) // fails only once closed
}

// HungUp reports whether the connection has ended, at either end. Any goroutine may call it.
func (s *Socket) HungUp() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	fds := []unix.PollFd{{Events: unix.POLLRDHUP}}
	err := Control(s.conn, func(fd int) error {
		fds[0].Fd = int32(fd)
		_, _ = unix.Poll(fds, 0) // a signal interrupts it only if there is nothing to report
		return nil
	})
	return err != nil || fds[0].Revents != 0
}

// Close is Interrupt, and frees the descriptor.
func (s *Socket) Close() error {
	s.Interrupt()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	return s.conn.Close()
}

// transfer repeats a system call until it has an outcome, waiting in the poller if the socket is there.
func transfer(c syscall.Conn, wait func(syscall.RawConn, func(uintptr) bool) error, call func(fd int) error) error {
	raw, err := c.SyscallConn()
	if err != nil {
		return err
	}
	s, _ := c.(*Socket)
	waitErr := wait(raw, func(fd uintptr) bool {
		for err = unix.EINTR; errors.Is(err, unix.EINTR); {
			err = call(int(fd))
		}
		return !errors.Is(err, unix.EAGAIN) || s != nil && s.blocking
	})
	return cmp.Or(waitErr, err)
}

// WriteMessage sends one message with descriptors, which stay the caller's.
func WriteMessage(c syscall.Conn, b []byte, fds ...int) error {
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	return transfer(c, syscall.RawConn.Write, func(fd int) error { return unix.Sendmsg(fd, b, rights, nil, unix.MSG_NOSIGNAL) })
}

// ReadMessage receives one message into buf. The caller owns the descriptors. A message that does
// not fit, or whose descriptors do not, is consumed and gives its start with an *Error.
func ReadMessage(c syscall.Conn, buf []byte) (msg []byte, fds []int, err error) {
	oob := make([]byte, unix.CmsgSpace(4*abi.MaxFiles))
	var n, oobn, flags int
	if err := transfer(c, syscall.RawConn.Read, func(fd int) (err error) {
		n, oobn, flags, _, err = syscall.Recvmsg(fd, buf, oob, unix.MSG_CMSG_CLOEXEC)
		return err
	}); err != nil {
		return nil, nil, err
	}
	controls, err := unix.ParseSocketControlMessage(oob[:oobn])
	for i := range controls {
		if rights, err := unix.ParseUnixRights(&controls[i]); err == nil {
			fds = append(fds, rights...)
		}
	}
	switch {
	case flags&unix.MSG_TRUNC != 0:
		err = abi.Errorf(unix.EMSGSIZE, "message longer than %d bytes", len(buf))
	case flags&unix.MSG_CTRUNC != 0:
		err = abi.Errorf(unix.EMFILE, "no room for a message's descriptors; raise the limit on open files")
	case n == 0:
		err = io.EOF
	}
	if err != nil {
		CloseFDs(fds)
		return buf[:n], nil, err
	}
	return buf[:n], fds, nil
}

// Leads reports whether a message begins with a command's number.
func Leads(msg []byte, command abi.Command) bool {
	return len(msg) >= 4 && abi.Command(binary.NativeEndian.Uint32(msg)) == command
}

// CloseFDs closes descriptors that came with a message.
func CloseFDs(fds []int) {
	for _, fd := range fds {
		_ = unix.Close(fd)
	}
}

package session

import (
	"sync"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/ipc"
)

// A forked child inherits the socket of the connection that opened a file, which therefore lasts
// until the last of those processes lets go. The child never reads that socket. It sends a new
// one through it with abi.CmdJoin, and sends a Hello there. That connection is a forked child of the first.

// Inheritable is a File that a forked child can use too.
type Inheritable interface {
	// Inherit returns the file as the forked child sees it. That one's Close runs beside other commands, and before this one's.
	Inherit(child *Session, hello *Call) (File, error)
}

// openFile is a File and the connections that lead to it.
type openFile struct {
	opener *Session
	file   File
	ended  chan struct{}
	using  sync.WaitGroup // those who came before the end, and have let go of mu

	mu       sync.Mutex // one command at a time
	children map[*Session]File
	ending   bool
}

var errEnded = abi.Errorf(unix.EIO, "the file is closed")

func newOpenFile(opener *Session, file File) *openFile {
	return &openFile{opener: opener, file: file, ended: make(chan struct{}), children: map[*Session]File{}}
}

func (o *openFile) run(view File, call *Call) ([]byte, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.ending {
		return nil, errEnded
	}
	return view.Command(call)
}

// join admits the socket that came with a CmdJoin. Whoever sent any other descriptor sees it close.
func (o *openFile) join(call *Call) {
	if len(call.Received) != 1 {
		return
	}
	fd := call.Received[0]
	if kind, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TYPE); err != nil || kind != unix.SOCK_SEQPACKET {
		return
	}
	call.Received = nil
	if sock, err := ipc.UnixConn(fd); err == nil {
		o.opener.server.admit(&Session{file: o}, sock)
	}
}

func (o *openFile) inherit(child *Session, hello *Call) (File, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	file, ok := o.file.(Inheritable)
	if o.ending {
		return nil, errEnded
	}
	if !ok || child.Hello.Kind != o.opener.Hello.Kind {
		return nil, abi.Errorf(unix.EINVAL, "a file of kind %d cannot be joined as one of kind %d", o.opener.Hello.Kind, child.Hello.Kind)
	}
	view, err := file.Inherit(child, hello)
	if err == nil {
		o.children[child] = view
	}
	return view, err
}

// leave follows the end of a connection. If no process has the file any more, it returns once that is closed.
func (o *openFile) leave(s *Session) {
	if s == o.opener {
		o.end()
		return
	}
	o.mu.Lock()
	view, ending := o.children[s], o.ending
	if !ending {
		delete(o.children, s)
		o.using.Add(1)
	}
	o.mu.Unlock()
	if !ending {
		view.Close()
		o.using.Done()
	}
	if ending || o.opener.sock.HungUp() {
		<-o.ended
	}
}

func (o *openFile) end() {
	o.mu.Lock()
	o.ending = true // so children changes no more
	o.mu.Unlock()
	o.using.Wait()
	o.mu.Lock() // a command that has waited ends under the lock
	defer o.mu.Unlock()
	for _, view := range o.children {
		view.Close()
	}
	o.file.Close()
	close(o.ended)
	for child := range o.children {
		child.Interrupt()
	}
}

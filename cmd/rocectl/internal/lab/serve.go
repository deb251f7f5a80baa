package lab

import (
	"cmp"
	"encoding/gob"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/fault"
	"github.com/roced/roced/internal/ipc"
)

// On the keeper's socket, each side begins with one byte that carries descriptors, and goes on in gob.
// The client sends a request and then signals. The keeper sends a reply and, for a command, then its status.

// maxDescriptors is how many one message can carry (SCM_MAX_FD).
const maxDescriptors = 253

type request struct {
	Host string

	Path, Dir   string
	Args, Env   []string
	Umask       int
	Descriptors []int // the number that each is to have
	Probe       int   // if not 0, the command stops when the client does

	Socket *[3]int // in place of a command: the arguments of socket(2)
	Hits   bool    // in place of a command and a host: the faults that all hosts have had
}

type reply struct {
	Err    string
	Errno  syscall.Errno
	Faults []fault.Report
}

func sendDescriptors(conn *net.UnixConn, fds ...int) error {
	return ipc.WriteMessage(conn, []byte{0}, fds...)
}

func receiveDescriptors(conn *net.UnixConn) ([]int, error) {
	oob := make([]byte, unix.CmsgSpace(4*maxDescriptors))
	_, n, _, _, err := conn.ReadMsgUnix(make([]byte, 1), oob)
	if err != nil || n == 0 {
		return nil, err
	}
	_, data, _, err := unix.ParseOneSocketControlMessage(oob[:n])
	if err != nil {
		return nil, err
	}
	return unix.ParseUnixRights(&unix.SocketControlMessage{Header: unix.Cmsghdr{Level: unix.SOL_SOCKET, Type: unix.SCM_RIGHTS}, Data: data})
}

// serve carries out one client's request. Errors in writing to it show as the end of its input.
func (k *keeper) serve(conn *net.UnixConn) {
	defer conn.Close()
	in, out := gob.NewDecoder(conn), gob.NewEncoder(conn)
	var r request
	fds, err := receiveDescriptors(conn)
	err = cmp.Or(err, in.Decode(&r))
	var (
		s      *site
		pid    int
		ended  <-chan syscall.WaitStatus
		made   []int
		result reply
	)
	client, group := identify(conn)
	if i := slices.IndexFunc(k.hosts, func(s *site) bool { return s.Name == r.Host }); i >= 0 {
		s = k.hosts[i]
	}
	switch {
	case err != nil:
	case r.Hits:
		for _, s := range k.hosts {
			result.Faults = append(result.Faults, s.faults.ListAll()...)
		}
	case s == nil || len(fds) != len(r.Descriptors):
		err = errors.New("the request names no host, or the keeper has too many open files")
	case r.Socket != nil:
		err = s.do(func() error {
			fd, err := unix.Socket(r.Socket[0], r.Socket[1]|unix.SOCK_CLOEXEC, r.Socket[2])
			if err == nil {
				made = []int{fd}
			}
			return err
		})
	default:
		pid, ended, err = k.startOn(s, r, fds, group)
	}
	if ended != nil {
		defer s.faults.StandIn(client, pid)()
	}
	_ = sendDescriptors(conn, made...)
	ipc.CloseFDs(append(fds, made...))
	if err != nil {
		result.Err = err.Error()
		result.Errno, _ = errors.AsType[syscall.Errno](err)
	}
	_ = out.Encode(result)
	if ended == nil {
		return
	}
	go k.relay(in, pid, group)
	if r.Probe != 0 {
		go k.relayStops(client, r.Probe, pid, group)
	}
	_ = out.Encode(<-ended)
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.commands, pid)
}

// identify returns the client's PID, and its process group if a child of the keeper can join that. Each is 0 otherwise.
func identify(conn *net.UnixConn) (pid, group int) {
	pid = int(credentials(conn).Pid)
	// Each is -1 for a client that has gone.
	ours, _ := unix.Getsid(0)
	theirs, _ := unix.Getsid(pid)
	group, _ = unix.Getpgid(pid)
	if pid == 0 || ours != theirs {
		return pid, 0
	}
	return pid, max(group, 0)
}

// credentials are those of the other end. If the kernel does not tell, they are nobody's.
func credentials(conn *net.UnixConn) unix.Ucred {
	var peer *unix.Ucred
	if err := ipc.Control(conn, func(fd int) (err error) {
		peer, err = unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		return err
	}); err != nil {
		return unix.Ucred{Uid: ^uint32(0)}
	}
	return *peer
}

func (k *keeper) startOn(s *site, r request, fds []int, group int) (pid int, ended <-chan syscall.WaitStatus, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.awaitRunning(); err != nil {
		return 0, nil, err
	}
	err = s.do(func() (err error) {
		pid, ended, err = k.startCommand(r, fds, group)
		return err
	})
	if err == nil {
		s.commands[pid] = true
	}
	return pid, ended, err
}

// startCommand puts the command in its client's process group, as if it were the client's child.
// So the terminal and the shell's job control treat it as they would without a lab.
func (k *keeper) startCommand(r request, fds []int, group int) (int, <-chan syscall.WaitStatus, error) {
	attr := &syscall.ProcAttr{Env: r.Env, Dir: r.Dir, Sys: &syscall.SysProcAttr{Setpgid: group != 0, Pgid: group, Setsid: group == 0}}
	const closed = ^uintptr(0)
	for i, number := range r.Descriptors {
		for len(attr.Files) <= number {
			attr.Files = append(attr.Files, closed)
		}
		attr.Files[number] = uintptr(fds[i])
	}
	// The keeper is in the caller's directory already, which the user may be unable to reach by its path.
	if here, _ := unix.Getwd(); here == r.Dir {
		attr.Dir = ""
	} else if _, err := os.Stat(r.Dir); err != nil {
		return 0, nil, fmt.Errorf("%s lacks the working directory %s", r.Host, r.Dir)
	}
	pid, ended, err := k.family.start(r.Path, r.Args, r.Umask, attr)
	if errors.Is(err, unix.ENOEXEC) { // a script with no #! line, which shells run too
		return k.family.start("/bin/sh", append([]string{"sh", r.Path}, r.Args[1:]...), r.Umask, attr)
	}
	return pid, ended, err
}

// relay gives a command the signals that its client gets, and kills it if the client dies.
func (k *keeper) relay(in *gob.Decoder, pid, clientGroup int) {
	for alive := true; alive; {
		var s signalled
		if in.Decode(&s) != nil {
			s, alive = signalled{Signal: unix.SIGKILL}, false
		}
		k.family.ifRunning(pid, func() { s.passTo(pid, clientGroup) })
	}
}

// relayStops stops a command while its client is stopped. The client cannot catch SIGSTOP, and the kernel tells only its parent, so the keeper looks.
func (k *keeper) relayStops(client, probe, pid, clientGroup int) {
	k.watching.Add(1)
	defer k.watching.Add(-1)
	last := signalled{Signal: unix.SIGCONT}
	for running := true; running; {
		time.Sleep(time.Duration(max(10, k.watching.Load())) * time.Millisecond)
		next := last
		if state, _ := stateOf(client); state != stopped {
			next.Signal = unix.SIGCONT
		} else if state, _ := stateOf(probe); last.Signal == unix.SIGCONT && (state == stopped || state == sleeping) { // or it may be about to stop
			next = signalled{Signal: unix.SIGSTOP, ToGroup: state == stopped}
		}
		running = k.family.ifRunning(pid, func() {
			if next != last {
				next.passTo(pid, clientGroup)
			}
		})
		last = next
	}
}

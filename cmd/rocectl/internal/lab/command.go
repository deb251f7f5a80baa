package lab

import (
	"cmp"
	"encoding/gob"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/cmd/rocectl/internal/run"
	"github.com/roced/roced/internal/fault"
)

// Status is how a command ended.
type Status syscall.WaitStatus

// Exited returns the status of a command that exited with a code.
func Exited(code int) Status { return Status(code << 8) }

// Exit ends this process as the command ended. A script stops at Ctrl-C only if the signal killed what it waited for.
func (s Status) Exit() {
	w := syscall.WaitStatus(s)
	if !w.Signaled() {
		os.Exit(w.ExitStatus())
	}
	// Go answers the other signals with a stack dump, and none can kill the first process of a container.
	quiet := []syscall.Signal{unix.SIGHUP, unix.SIGINT, unix.SIGTERM, unix.SIGKILL}
	if sig := w.Signal(); slices.Contains(quiet, sig) && !signal.Ignored(sig) && os.Getpid() != 1 {
		signal.Reset(sig)
		_ = unix.Kill(os.Getpid(), sig)
		time.Sleep(time.Second) // it may arrive on another thread
	}
	os.Exit(128 + int(w.Signal())) // as a shell gives it
}

// Run runs a command on a host as if it were a child of this process: with its descriptors, directory, umask
// and process group, and with the signals that it gets. A command that cannot start has the status that a shell gives it.
func (l *Lab) Run(h Host, args, env []string) (Status, error) { return l.run(h, args, env, false) }

// Exec is Run for a process that does nothing else. The command also stops when that does.
func (l *Lab) Exec(h Host, args, env []string) (Status, error) { return l.run(h, args, env, true) }

func (l *Lab) run(h Host, args []string, env run.Env, stopsToo bool) (Status, error) {
	path, err := l.lookPath(args[0], env)
	if err != nil {
		return cannotRun(args[0], err)
	}
	r := request{Host: h.Name, Path: path, Args: args, Env: env, Umask: unix.Umask(umask), Descriptors: inheritable()}
	unix.Umask(r.Umask)
	r.Dir, _ = unix.Getwd() // it is empty for a directory that has been removed
	if len(r.Descriptors) > maxDescriptors {
		return Exited(1), fmt.Errorf("%d open files are more than the %d that can be passed on", len(r.Descriptors), maxDescriptors)
	}
	// Containers export the name, and shells believe it.
	if filepath.Base(l.Dir) == isolatedName && env.Get("HOSTNAME") != "" {
		r.Env = env.With("HOSTNAME", h.Name)
	}

	signals, err := catchSignals()
	if err != nil {
		return Exited(1), err
	}
	defer signals.stop()
	if stopsToo {
		r.Probe = signals.probe.Process.Pid
	}
	c, err := l.call(r)
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return cannotRun(args[0], errno)
	} else if err != nil {
		return Exited(1), err
	}
	defer c.conn.Close()
	go signals.forward(func(s signalled) { _ = c.out.Encode(s) }) // the next read reports a failure
	var status Status
	if c.in.Decode(&status) != nil {
		return Exited(1), fmt.Errorf("the lab ended while %s ran on %s", args[0], h.Name)
	}
	return status, nil
}

// RunChild runs a program as a child of this process, with no lab, and passes signals on to it as Run does.
func RunChild(path string, args, env []string) (Status, error) {
	signals, err := catchSignals()
	if err != nil {
		return Exited(1), err
	}
	defer signals.stop()
	runtime.LockOSThread() // the child dies with the thread that started it
	defer runtime.UnlockOSThread()
	child, err := os.StartProcess(path, args, &os.ProcAttr{
		Env: env, Files: []*os.File{os.Stdin, os.Stdout, os.Stderr}, Sys: &syscall.SysProcAttr{Pdeathsig: unix.SIGKILL},
	})
	if err != nil {
		return cannotRun(args[0], errors.Unwrap(err))
	}
	go signals.forward(func(s signalled) { s.passTo(child.Pid, unix.Getpgrp()) })
	state, err := child.Wait()
	if err != nil {
		return Exited(1), err
	}
	return Status(state.Sys().(syscall.WaitStatus)), nil
}

func cannotRun(name string, err error) (Status, error) {
	status := Exited(126)
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		status = Exited(127)
	}
	return status, fmt.Errorf("cannot run %s: %w", name, err)
}

// lookPath searches the command's PATH, which may not be this process's.
func (l *Lab) lookPath(name string, env run.Env) (string, error) {
	if strings.Contains(name, "/") {
		return name, nil
	}
	for _, dir := range filepath.SplitList(cmp.Or(env.Get("PATH"), defaultPath)) {
		path, root := cmp.Or(dir, ".")+"/"+name, ""
		if strings.HasPrefix(dir, l.Dir) {
			root = l.Root
		}
		if _, err := exec.LookPath(root + path); err == nil {
			return path, nil
		}
	}
	return "", exec.ErrNotFound
}

// inheritable lists the descriptors that a child of this process would get.
func inheritable() []int {
	return slices.DeleteFunc(numbersIn("/proc/self/fd"), func(fd int) bool {
		flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0)
		return err != nil || flags&unix.FD_CLOEXEC != 0
	})
}

// Socket opens a socket on a host, with the arguments of socket(2).
func (l *Lab) Socket(h Host, domain, kind, protocol int) (*os.File, error) {
	c, err := l.call(request{Host: h.Name, Socket: &[3]int{domain, kind, protocol}})
	if err != nil {
		return nil, fmt.Errorf("open a socket on %s: %w", h.Name, err)
	}
	return os.NewFile(uintptr(c.fds[0]), h.Name), c.conn.Close()
}

// Hits returns the faults that each host has or has had.
func (l *Lab) Hits() ([]fault.Report, error) {
	c, err := l.call(request{Hits: true})
	if err != nil {
		return nil, err
	}
	return c.Faults, c.conn.Close()
}

// call is a request that the keeper has granted.
type call struct {
	conn *net.UnixConn
	in   *gob.Decoder
	out  *gob.Encoder
	fds  []int
	reply
}

// call returns an Errno only if the keeper met it in carrying out the request.
func (l *Lab) call(r request) (*call, error) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: filepath.Join(l.Root+l.Dir, socketName)})
	if errors.Is(err, fs.ErrPermission) {
		return nil, errors.New("only the user who started the lab can run commands on its hosts")
	} else if err != nil {
		return nil, errors.New("the lab has ended: " + err.Error())
	}
	c := &call{conn: conn, in: gob.NewDecoder(conn), out: gob.NewEncoder(conn)}
	err = cmp.Or(sendDescriptors(conn, r.Descriptors...), c.out.Encode(r))
	if err == nil {
		c.fds, err = receiveDescriptors(conn)
	}
	err = cmp.Or(err, c.in.Decode(&c.reply))
	switch {
	case err != nil:
		err = errors.New("the lab has ended: " + err.Error())
	case c.Errno != 0:
		err = c.Errno
	case c.Err != "":
		err = errors.New(c.Err)
	default:
		return c, nil
	}
	_ = conn.Close()
	return nil, err
}

// remoteShell is what MPI's launchers take for ssh: "lab-rsh [OPTION...] HOST WORD...".
func remoteShell() error {
	args := os.Args[1:]
	for len(args) > 0 && strings.HasPrefix(args[0], "-") {
		args = args[1:]
	}
	l, err := Current()
	if l == nil || len(args) < 2 {
		return cmp.Or(err, errors.New("usage, in a lab: "+agentName+" HOST COMMAND"))
	}
	h, err := l.Find(args[0])
	if err != nil {
		return err
	}
	status, err := l.Run(h, []string{"/bin/sh", "-c", strings.Join(args[1:], " ")}, os.Environ())
	if err == nil {
		status.Exit()
	}
	return err
}

package lab

import (
	"cmp"
	"encoding/gob"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// nodeGrace is how long the nodes have to tell their peers that connections are closed.
	nodeGrace = 3 * time.Second
	// umask lets a command that changes its user, as a container's entry point may, still reach the device.
	umask = 0o022
)

// keeper is the process that holds a lab together.
type keeper struct {
	plan
	dir     string
	hosts   []*site
	family  *family
	nodes   []int
	leashes []*os.File // of the nodes, which stop when these close
	serving sync.WaitGroup
}

// site is a host as the keeper has it: a thread in the host's namespaces, which its children inherit.
type site struct {
	Host
	calls chan func()
}

func newSite(h Host) *site {
	s := &site{h, make(chan func())}
	go func() {
		runtime.LockOSThread() // for good: the thread must serve nobody else
		for call := range s.calls {
			call()
		}
	}()
	return s
}

// do calls f on the host's thread.
func (s *site) do(f func() error) error {
	result := make(chan error)
	s.calls <- func() { result <- f() }
	return <-result
}

// The main thread must never be a host's, because the caller reaches the lab's files through its root.
func init() {
	if filepath.Base(os.Args[0]) == keeperName {
		runtime.LockOSThread()
	}
}

func keep() error {
	k := &keeper{family: newFamily()}
	if err := cmp.Or(adoptOrphans(), gob.NewDecoder(os.Stdin).Decode(&k.plan)); err != nil {
		return err
	}
	// Each command brings its own descriptors.
	for _, fd := range inheritable() {
		if fd > unix.Stderr {
			_ = unix.Close(fd)
		}
	}
	unix.Umask(umask)
	stop := stopRequest()
	err := k.build()
	answer(k.dir, err)
	if err == nil {
		<-stop
	}
	return k.demolish()
}

// stopRequest delivers a value on SIGTERM, or when standard input closes.
func stopRequest() <-chan os.Signal {
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin) // an error means the same
		stop <- syscall.SIGHUP
	}()
	return stop
}

func (k *keeper) build() (err error) {
	if k.Isolated {
		k.dir, err = isolatedDir()
	} else {
		k.dir, err = temporaryDir()
	}
	if err != nil {
		return err
	}
	hosts := k.Config.hosts(k.dir)
	for _, h := range hosts {
		k.hosts = append(k.hosts, newSite(h))
	}
	if err := k.writeFiles(hosts); err != nil {
		return err
	}
	if k.Isolated {
		if err := k.furnish(); err != nil {
			return NamespaceError{err}
		}
		if err := k.wire(); err != nil {
			return NamespaceError{err}
		}
	}

	errs := make([]error, len(hosts))
	var starting sync.WaitGroup
	for i, s := range k.hosts {
		leash, err := k.startNode(s)
		if err != nil {
			return fmt.Errorf("start the node of %s: %w", s.Name, err)
		}
		starting.Go(func() { _, errs[i] = order(leash, nodePlan{k.plan, s.Host}) })
	}
	starting.Wait()
	return cmp.Or(cmp.Or(errs...), k.listen())
}

// temporaryDir prefers /dev/shm, which is in memory, has a short path, and can be written under a read-only root.
func temporaryDir() (dir string, err error) {
	var errs []error
	for _, parent := range slices.Compact([]string{sharedMemory, os.TempDir(), "/tmp"}) {
		dir, err := os.MkdirTemp(parent, "roced-lab-")
		if err == nil {
			return dir, os.Chmod(dir, 0o777&^umask)
		}
		errs = append(errs, err)
	}
	return "", fmt.Errorf("no directory for the node's sockets; mount a tmpfs on /dev/shm, or set TMPDIR to a writable one:\n%w", errors.Join(errs...))
}

func (k *keeper) writeFiles(hosts []Host) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	list, err := json.Marshal(hosts)
	if err != nil {
		return err
	}
	var names []byte
	for _, h := range hosts {
		names = fmt.Appendln(names, h.Name)
	}
	return errors.Join(
		os.WriteFile(k.path(hostsFile), list, 0o644),
		os.WriteFile(k.path(namesFile), names, 0o644),
		os.Mkdir(k.path(binDir), 0o755),
		os.Symlink(self, k.path(binDir, "rocectl")),
		os.Symlink(self, k.path(binDir, agentName)),
	)
}

func (k *keeper) path(names ...string) string { return filepath.Join(k.dir, filepath.Join(names...)) }

// startNode returns the socket on which the node waits for its plan.
func (k *keeper) startNode(s *site) (*os.File, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, os.NewSyscallError("socketpair", err)
	}
	defer unix.Close(pair[1])
	leash, node := os.NewFile(uintptr(pair[0]), "node "+s.Name), part(nodeName)
	k.leashes = append(k.leashes, leash)
	attr := &syscall.ProcAttr{Env: node.Env, Files: []uintptr{uintptr(pair[1]), os.Stderr.Fd(), os.Stderr.Fd()}, Sys: new(syscall.SysProcAttr)}
	return leash, s.do(func() error {
		pid, ended, err := k.family.start(node.Path, append(node.Args, s.Name), umask, attr)
		if err != nil {
			return err
		}
		k.nodes = append(k.nodes, pid)
		k.serving.Go(func() {
			if status := <-ended; status != 0 {
				complain("the node of %s ended with status %d", s.Name, Status(status).Code())
			}
		})
		return nil
	})
}

// listen lets the lab's user, and nobody else, start commands.
func (k *keeper) listen() error {
	defer unix.Umask(unix.Umask(0o077))
	l, err := net.ListenUnix("unix", &net.UnixAddr{Name: k.path(socketName)})
	if err != nil {
		return err
	}
	go func() {
		for {
			conn, err := l.AcceptUnix()
			if err != nil {
				time.Sleep(50 * time.Millisecond) // out of descriptors, until a command ends
				continue
			}
			go k.serve(conn)
		}
	}()
	return nil
}

// demolish ends the programs before the nodes, so that none of them reports the loss of its device.
func (k *keeper) demolish() error {
	k.family.end(k.nodes)
	for _, leash := range k.leashes {
		_ = leash.Close()
	}
	stopped := make(chan struct{})
	go func() {
		k.serving.Wait()
		close(stopped)
	}()
	select {
	case <-stopped:
	case <-time.After(nodeGrace):
	}
	k.family.end(nil)
	if k.Isolated {
		return nil
	}
	return os.RemoveAll(k.dir)
}

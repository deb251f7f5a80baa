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
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane"
	"github.com/roced/roced/internal/fault"
	"github.com/roced/roced/internal/priority"
)

// umask lets a command that changes its user, as a container's entry point may, still reach the device.
const umask = 0o022

// keeper is the process that holds a lab together, and runs its nodes. As the ancestor of
// every command, it may copy their memory by PID even where Yama restricts that.
type keeper struct {
	plan
	dir      string
	hosts    []*site
	family   *family
	watching atomic.Int32 // how many clients relayStops looks at
	cut      cutWays
	fabric   *controlplane.Switch
	// lowerPriority gives the calling thread the priority that the keeper was started with.
	lowerPriority func()
}

// site is a host as the keeper has it: its node, and a thread in its namespaces, which the thread's children inherit.
type site struct {
	Host
	node   *controlplane.Node
	faults *fault.Set
	calls  chan func()
	thread int

	mu       sync.Mutex // held to start a command, and to change the condition
	changed  sync.Cond
	commands map[int]bool // their PIDs
	condition
}

func (k *keeper) newSite(h Host, faults fault.Config) *site {
	s := &site{Host: h, calls: make(chan func()), commands: map[int]bool{}}
	s.changed.L, s.down = &s.mu, map[port]bool{}
	faults.Host, faults.Remedy = h.Name, "\n"+namespaceRemedy
	if k.Isolated {
		faults.Settle = func() { k.followFaults(s) }
	}
	s.faults = fault.NewSet(faults)
	go func() {
		runtime.LockOSThread() // for good: the thread must serve nobody else
		k.lowerPriority()
		s.thread = unix.Gettid()
		for call := range s.calls {
			call()
		}
	}()
	return s
}

// onEachHost calls f on the threads of all hosts, a few at a time, and returns the first error.
func (k *keeper) onEachHost(f func(*site) error) error {
	var calls errgroup.Group
	calls.SetLimit(runtime.NumCPU())
	for _, s := range k.hosts {
		calls.Go(func() error { return s.do(func() error { return f(s) }) })
	}
	return calls.Wait()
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
	k := &keeper{family: newFamily(), cut: cutWays{count: map[way]int{}}, fabric: controlplane.NewSwitch()}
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
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) // the reader of the log must not stop the lab
	k.lowerPriority = priority.Raise()
	priority.CollectRarely()
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin) // it closes, or fails, when the caller has done
		stop <- syscall.SIGHUP
	}()
	err := k.build()
	answer(k.dir, err)
	if err == nil {
		<-stop
	}
	return k.demolish()
}

func (k *keeper) build() (err error) {
	if k.Isolated {
		k.dir, err = isolatedDir()
	} else {
		k.dir, err = temporaryDir(k.Name != "")
	}
	if err != nil {
		return err
	}
	hosts := k.Config.hosts(k.dir)
	faults := k.faultConfig()
	for _, h := range hosts {
		k.hosts = append(k.hosts, k.newSite(h, faults))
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
	if err := k.onEachHost(func(s *site) (err error) {
		s.node, err = k.startNode(s)
		if err == nil && k.Isolated {
			err = ifPresent(k.showDevices(s.Host))
		}
		return err
	}); err != nil {
		return err
	}
	return k.listen()
}

// temporaryDir prefers /dev/shm, which is in memory, has a short path, and can be written under a read-only root.
// One that is not private serves a command that changes its user.
func temporaryDir(private bool) (dir string, err error) {
	var errs []error
	for _, parent := range slices.Compact([]string{sharedMemory, os.TempDir(), "/tmp"}) {
		dir, err := os.MkdirTemp(parent, "roced-lab-")
		if err == nil && private {
			return dir, nil
		} else if err == nil {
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
	list, err := json.Marshal(Lab{Name: k.Name, Hosts: hosts, Dir: k.dir})
	if err != nil {
		return err
	}
	var names []byte
	for _, h := range hosts {
		names = fmt.Appendln(names, h.Name)
	}
	return errors.Join(
		os.WriteFile(k.path(labFile), list, 0o644),
		os.WriteFile(k.path(namesFile), names, 0o644),
		os.Mkdir(k.path(binDir), 0o755),
		os.Symlink(self, k.path(binDir, "rocectl")),
		os.Symlink(self, k.path(binDir, agentName)),
		k.wrap("modprobe", `*" rdma_rxe "*|*" rdma_ucm "*|*" ib_uverbs "*) exit 0`),
		k.wrap("sudo", `" rdma "*|" modprobe "*) exec "$@"`),
	)
}

// wrap puts a script before a program of the machine, for the calls by which scripts set up rxe. It passes on all that the case does not match.
func (k *keeper) wrap(program, shellCase string) error {
	for _, dir := range append(filepath.SplitList(os.Getenv("PATH")), "/sbin") {
		if path := filepath.Join(dir, program); filepath.IsAbs(path) && !strings.HasPrefix(path, k.dir) && unix.Access(path, unix.X_OK) == nil {
			script := fmt.Sprintf("#!/bin/sh\ncase \" $* \" in %s;; esac\nexec '%s' \"$@\"\n", shellCase, strings.ReplaceAll(path, "'", `'\''`))
			return os.WriteFile(k.path(binDir, program), []byte(script), 0o755)
		}
	}
	return nil
}

func (k *keeper) path(names ...string) string { return filepath.Join(k.dir, filepath.Join(names...)) }

// listen lets the lab's user, and nobody else, start commands.
func (k *keeper) listen() error {
	defer unix.Umask(unix.Umask(0o077))
	l, err := net.ListenUnix("unix", &net.UnixAddr{Name: k.path(socketName)})
	if err == nil {
		go acceptAll(l, k.serve)
	}
	return err
}

// acceptAll serves each client on a goroutine of its own, until the listener is closed.
func acceptAll(l *net.UnixListener, serve func(*net.UnixConn)) {
	for {
		switch conn, err := l.AcceptUnix(); {
		case err == nil:
			go serve(conn)
		case errors.Is(err, net.ErrClosed):
			return
		default:
			time.Sleep(50 * time.Millisecond) // out of descriptors, until a client leaves
		}
	}
}

// demolish ends the programs before the nodes, so that none of them reports the loss of its device.
func (k *keeper) demolish() error {
	k.family.end()
	if k.Isolated {
		return nil // the nodes have no peers, interfaces or files that outlast this process
	}
	if len(k.hosts) > 0 {
		k.hosts[0].stopNode() // without namespaces there is only one
	}
	return os.RemoveAll(k.dir)
}

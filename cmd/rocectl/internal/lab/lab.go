// Package lab runs nodes for as long as a command: a cluster in namespaces of its own, one host
// where there can be no namespaces, or a node on an interface of the machine.
//
// The running program plays every part, so its main function must begin with [Main].
//
//	caller          starts the keeper, and holds a socket to it
//	└─ keeper       makes the hosts and the switch, runs every host's node, starts every command, and adopts orphans
//	   └─ command   one for each call of Run or Exec, from the caller, from inside, or from a process that has found the lab by its name
//
// When that socket closes, as it does however the caller ends, the keeper kills all that descends from it.
// If the keeper dies first, the caller does so. Nothing but those processes holds the namespaces, and the
// lab's files are in a file system that only the namespaces hold.
package lab

import (
	"cmp"
	"encoding/gob"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/settings"
)

// The lab's directory, and what it holds beside a run directory for each host.
const (
	dirVariable = "ROCED_LAB"
	labFile     = "lab.json"
	socketName  = "keeper.sock"
	// ownRunDir is the host's own run directory. It has one path on all, since MPI copies the environment between hosts.
	ownRunDir = "here"
)

// Config describes a lab.
type Config struct {
	Name       string // if others of the user's processes are to find it
	Hosts      int
	Devices    int    // of each host; 0 is 1
	DeviceName string // which a number follows; "" is the default
	NIC        string // that the devices stand in for, if any
	MTU        int    // of the hosts' interfaces
	XDPMode    string // if set, RoCE packets take those interfaces, and otherwise stay in memory
	LogLevel   string // of what the nodes write to standard error
	Seed       uint64 // of the faults
	// A limit of 0 has its default.
	Limits     settings.Limits
	MaxMessage uint32
	CMRate     int
	// Interface, if set, makes one node on that interface of the machine, in place of a network.
	// It takes its other settings from roced's variables, and keeps its sockets in RunDir if that is set.
	Interface, RunDir string
}

// Lab is a running lab.
type Lab struct {
	Name    string
	Hosts   []Host
	Devices int
	// PID is that of the holder, in a lab that this process has found by its name and is outside of.
	PID int
	// Variables and Preloads are what Preserve has found.
	Variables, Preloads []string
	// Dir is the lab's directory as its commands see it, and Root+Dir as this process does.
	Root, Dir string
	// NotIsolated, if not nil, says why the one host has no namespaces, and so no network.
	NotIsolated error `json:"-"`

	keeper *exec.Cmd
	leash  *os.File
	elders []int // children of this process that are not the lab's
}

// plan is what the keeper is told.
type plan struct {
	Config
	Isolated bool // the keeper has namespaces of its own
	Confined bool // one of them is a user namespace
}

// outcome is the answer to a plan.
type outcome struct {
	Dir          string
	Err          string
	NoNamespaces bool // is the cause of Err
}

// NamespaceError is a failure to make or to furnish namespaces.
type NamespaceError struct{ error }

const namespaceRemedy = `That needs the kernel's veth and bridge modules. It also needs user namespaces, or root with CAP_SYS_ADMIN and CAP_NET_ADMIN.
  Docker:       docker run --security-opt seccomp=unconfined --security-opt apparmor=unconfined
  Kubernetes:   seccompProfile and appArmorProfile of type Unconfined, in the securityContext
  Ubuntu:       sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
  Elsewhere:    sudo sysctl user.max_user_namespaces=10000, and kernel.unprivileged_userns_clone=1 if there is one`

// Start returns a lab whose nodes all serve. The caller closes it.
func Start(config Config) (*Lab, error) {
	if err := adoptOrphans(); err != nil {
		return nil, err
	}
	config.DeviceName = cmp.Or(config.DeviceName, settings.DevicePrefix)
	l := &Lab{Name: config.Name, Devices: config.Devices, elders: children()}
	err := l.start(plan{Config: config, Isolated: config.Interface == "", Confined: !privileged()})
	if errors.As(err, new(NamespaceError)) {
		if config.Hosts > 1 {
			return nil, fmt.Errorf("cannot make %d hosts: %w\n%s", config.Hosts, err, namespaceRemedy)
		}
		if config.Devices > 1 {
			return nil, fmt.Errorf("cannot make %d devices: %w\n%s", config.Devices, err, namespaceRemedy)
		}
		l.NotIsolated, err = err, l.start(plan{Config: config})
	}
	if err != nil {
		return nil, err
	}
	l.Hosts = config.hosts(l.Root + l.Dir)
	return l, nil
}

func (l *Lab) start(p plan) error {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socketpair", err)
	}
	theirs := os.NewFile(uintptr(pair[1]), "caller")
	l.leash, l.keeper = os.NewFile(uintptr(pair[0]), "keeper"), part(keeperName)
	l.keeper.Stdin, l.keeper.Stderr = theirs, os.Stderr
	// In a process group of its own, the keeper outlives a signal to the caller's whole job.
	l.keeper.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if p.Isolated {
		isolate(l.keeper.SysProcAttr, p.Confined)
	}
	err = l.keeper.Start()
	_ = theirs.Close()
	if err != nil {
		_ = l.leash.Close()
		if pathErr, ok := errors.AsType[*os.PathError](err); ok && p.Isolated {
			return NamespaceError{refusal(pathErr.Err)}
		}
		return fmt.Errorf("start the lab's keeper: %w", err)
	}

	result, err := order(l.leash, p)
	l.Root, l.Dir = "", result.Dir
	if p.Isolated {
		l.Root = fmt.Sprintf("/proc/%d/root", l.keeper.Process.Pid)
	}
	if err != nil {
		l.Close()
	}
	return err
}

// order gives a plan to the keeper, and waits until it has been carried out.
func order(conn *os.File, p plan) (result outcome, err error) {
	err = gob.NewEncoder(conn).Encode(p)
	if err == nil {
		err = gob.NewDecoder(conn).Decode(&result)
	}
	switch {
	case err != nil:
		return result, fmt.Errorf("the lab's keeper ended as it started: %w", err)
	case result.NoNamespaces:
		return result, NamespaceError{errors.New(result.Err)}
	case result.Err != "":
		return result, errors.New(result.Err)
	}
	return result, nil
}

// answer tells whoever gave the order how it went.
func answer(dir string, err error) {
	result := outcome{Dir: dir, NoNamespaces: errors.As(err, new(NamespaceError))}
	if err != nil {
		result.Err = err.Error()
	}
	_ = gob.NewEncoder(os.Stdin).Encode(result) // if they have gone, the next read tells
}

// Close returns when nothing of a lab that Start gave is left.
func (l *Lab) Close() {
	_ = l.leash.Close()
	if l.keeper.Wait() == nil {
		return
	}
	killChildren(l.elders)
	if l.Root == "" && l.Dir != "" {
		_ = os.RemoveAll(l.Dir) // it is ours, so only a failing file system can refuse
	}
}

// Current returns the lab in which this process runs, or nil.
func Current() (*Lab, error) {
	l := &Lab{Dir: abi.Setting(dirVariable)}
	if l.Dir == "" {
		return nil, nil
	}
	list, err := os.ReadFile(filepath.Join(l.Dir, labFile))
	if err == nil {
		err = json.Unmarshal(list, l)
	}
	if err != nil {
		return nil, fmt.Errorf("%s names no running lab: %w", dirVariable, err)
	}
	return l, nil
}

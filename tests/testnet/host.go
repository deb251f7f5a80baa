package testnet

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/vishvananda/netns"

	"github.com/roced/roced/tests/testnet/guestproto"
)

// A Host is a network namespace or a guest. On a network that the lab made, its interface is eth0.
// Commands run there as root, with ROCED_RUN_DIR set and all that the lab built on the PATH.
type Host struct {
	Name         string // of the namespace, for ip netns; a guest's is "guest"
	Addr4, Addr6 netip.Addr
	MAC          net.HardwareAddr
	RunDir       string // where its roced keeps the sockets
	Port         string // the interface of its switch that leads to it
	Share        string // guests only: the folder that the guest can write, as /share

	t      T
	guest  *guest
	nested bool     // a namespace inside the guest
	first  []string // folders that lead the PATH
}

var hostCount atomic.Int32

// NewHost makes a namespace that has only a loopback interface.
func NewHost(t T) *Host {
	t.Helper()
	name := fmt.Sprintf("%s-%d", filepath.Base(scratchDir(t)), hostCount.Add(1))
	h := &Host{Name: name, RunDir: Dir(t), t: t}
	if out, err := exec.Command("ip", "netns", "add", name).CombinedOutput(); err != nil {
		t.Fatalf("ip netns add: %v: %s", err, out)
	}
	t.Cleanup(h.remove)
	h.Run(prepareNamespace)
	return h
}

// Without duplicate address detection, IPv6 addresses work at once.
const prepareNamespace = "cd /proc/sys/net/ipv6/conf; echo 0 >all/accept_dad; echo 0 >default/accept_dad; ip link set lo up"

func (h *Host) remove() {
	pids, err := exec.Command("ip", "netns", "pids", h.Name).Output()
	Check(h.t, err)
	for field := range strings.FieldsSeq(string(pids)) {
		if pid, err := strconv.Atoi(field); err == nil && pid != os.Getpid() {
			_ = syscall.Kill(pid, syscall.SIGKILL) // it may just have ended
		}
	}
	Check(h.t, netns.DeleteNamed(h.Name))
}

// In returns the same host for use in a subtest: failures go to t, and processes end with it.
func (h *Host) In(t T) *Host {
	sub := *h
	sub.t = t
	return &sub
}

// Using returns the same host with a folder first on its PATH. With a folder from [Commit],
// its daemon, rocectl and preload library are that commit's.
func (h *Host) Using(folder string) *Host {
	sub := *h
	sub.first = append([]string{folder}, h.first...)
	return &sub
}

func (h *Host) isArm64() bool { return h.guest != nil && h.guest.arm64 }

func (h *Host) env() []string {
	folder := "bin"
	if h.isArm64() {
		folder = arm64Folder
	}
	path := slices.Concat(h.first, []string{filepath.Join(scratchDir(h.t), folder), os.Getenv("PATH"), "/usr/sbin", "/sbin"})
	return []string{"ROCED_RUN_DIR=" + h.RunDir, "PATH=" + strings.Join(path, ":")}
}

// Command prepares a program to run in a namespace, for a test that needs its pipes or credentials.
func (h *Host) Command(name string, args ...string) *exec.Cmd {
	cmd := exec.Command("ip", append([]string{"netns", "exec", h.Name, name}, args...)...)
	cmd.Env = append(os.Environ(), h.env()...)
	return cmd
}

// Quote makes s one word of a script.
func Quote(s string) string { return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'" }

// Start joins its arguments with spaces, as ssh does, and starts the result as a bash script
// that stops at its first failing command.
func (h *Host) Start(words ...any) *Proc {
	h.t.Helper()
	return h.start(&syscall.SysProcAttr{Setpgid: true}, words...)
}

// start takes attributes that make the script lead a process group.
func (h *Host) start(attr *syscall.SysProcAttr, words ...any) *Proc {
	h.t.Helper()
	script := strings.TrimSpace(fmt.Sprintln(words...))
	p := &Proc{t: h.t, name: h.Name + "$ " + script, outcome: &outcome{done: make(chan struct{})}}
	script = "set -e; " + script
	if h.nested {
		script = "exec ip netns exec " + h.Name + " bash -c " + Quote(script)
	}
	if h.guest != nil {
		h.guest.start(p, script, h.env())
		h.t.Cleanup(p.cleanUp)
		return p
	}
	cmd := h.Command("bash", "-c", script)
	cmd.Stdout, cmd.Stderr = &p.output, &p.output
	cmd.SysProcAttr = attr
	cmd.WaitDelay = time.Second // a child left in the background keeps the pipe open
	Check(h.t, cmd.Start())
	p.PID = cmd.Process.Pid
	p.signal = func(sig syscall.Signal) { _ = syscall.Kill(-p.PID, sig) }
	go func() {
		_ = cmd.Wait() // the status says it all
		p.exit(guestproto.Status(cmd.ProcessState))
	}()
	h.t.Cleanup(p.cleanUp)
	return p
}

// Run runs a script as [Host.Start] does, fails the test if it fails, and returns its output.
func (h *Host) Run(words ...any) string {
	h.t.Helper()
	p := h.Start(words...)
	out := p.Wait()
	p.shown = true
	return out
}

// Try is [Host.Run] for a script that may fail.
func (h *Host) Try(words ...any) (output string, status int) {
	h.t.Helper()
	p := h.Start(words...)
	output, status = p.Result()
	p.shown = true
	return output, status
}

// Do calls f on this goroutine, inside the namespace. Sockets that f opens stay in the namespace.
// Goroutines that it starts do not, and /sys remains the machine's.
func (h *Host) Do(f func()) {
	h.t.Helper()
	runtime.LockOSThread()
	home, err := netns.Get()
	Check(h.t, err)
	defer home.Close()
	there, err := netns.GetFromName(h.Name)
	Check(h.t, err)
	defer there.Close()
	Check(h.t, netns.Set(there))
	defer func() {
		Check(h.t, netns.Set(home))
		runtime.UnlockOSThread() // only a thread that is home again may serve others
	}()
	f()
}

// AwaitTCP waits until something in the host listens on a TCP port.
func (h *Host) AwaitTCP(port int) {
	h.t.Helper()
	h.Run(fmt.Sprintf("until grep -qE ':%04X 0+:0000 0A' /proc/net/tcp /proc/net/tcp6; do sleep .02; done", port))
}

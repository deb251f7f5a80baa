package lab

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"

	"github.com/roced/roced/internal/lab/guestproto"
)

// VM describes a guest. Its zero value has one CPU and 1 GiB.
//
// A guest runs Debian's 6.12 kernel under software emulation, with rxe0 on eth0. It sees this
// machine's files and caches them: its own writes stay in its memory, except under /share, and it
// misses later changes to a file that it has looked at. Build what it needs before it looks.
type VM struct {
	CPUs      int
	MemoryMiB int
	// NIC names a NIC to emulate on a switch, such as igb. Such a guest runs Debian's newest
	// kernel, and has no rxe0.
	NIC string
}

// NewGuest boots a guest with no network outside. Its eth0 is 192.0.2.1 and 2001:db8::1, and one
// end of a veth pair; the other end, eth1, has no address.
func NewGuest(t T, vm VM, l Link) *Host {
	t.Helper()
	g := &Host{t: t}
	g.number(0, 1)
	g.boot(NewHost(t), vm, l, "")
	return g
}

// AddGuest boots a guest, and plugs it in like [Switch.AddHost].
func (s *Switch) AddGuest(vm VM) *Host {
	s.t.Helper()
	g := &Host{t: s.t}
	s.nextPort(g)
	s.Run("ip tuntap add", g.Port, "mode tap; ip link set", g.Port, "mtu", s.link.mtu(), "master br0 up")
	g.boot(s.Host, vm, s.link, "-t "+g.Port)
	s.Run("until [[ $(bridge link show dev", g.Port, ") == *forwarding* ]]; do sleep .02; done")
	return g
}

// PairIn is [Pair] inside a guest. The namespaces last as long as the guest.
func PairIn(g *Host, l Link) (a, b *Host) {
	g.t.Helper()
	nest := func() *Host {
		name := fmt.Sprint("nested", hostCount.Add(1))
		h := &Host{Name: name, RunDir: "/run/" + name, t: g.t, guest: g.guest, nested: true}
		g.Run("ip netns add", name)
		h.Run(prepareNamespace)
		return h
	}
	return pair(nest(), nest(), l)
}

// boot starts QEMU in the namespace outside, and returns when h takes commands.
func (h *Host) boot(outside *Host, vm VM, l Link, tap string) {
	t := h.t
	t.Helper()
	agent := goBuild(t, "tests/lab/guest-agent", false)
	h.Name, h.RunDir, h.Share = "guest", "/run/roced", Dir(t)

	launcher := Path(t, "tests/lab/rxe-vm")
	if vm.NIC != "" {
		launcher, tap = Path(t, "tests/lab/nic-vm"), tap+" -n "+vm.NIC
		// The first call downloads packages, which it could not do in the namespace.
		if out, err := exec.Command(launcher, "-p").CombinedOutput(); err != nil {
			t.Fatalf("nic-vm -p: %v\n%s", err, out)
		}
	}

	socket := filepath.Join(Dir(t), "control")
	listener, err := net.Listen("unix", socket)
	Check(t, err)
	defer listener.Close()
	// The time limit is only a backstop: the guest ends with the test, or with the janitor.
	qemu := outside.Start("cd /; exec", Quote(launcher), tap, "-k", socket, "-s", h.Share,
		fmt.Sprintf("-a %v/24 -a %v/64 -e %v -m %d", h.Addr4, h.Addr6, h.MAC, l.mtu()),
		"-c", max(vm.CPUs, 1), "-M", cmp.Or(vm.MemoryMiB, 1024), "-T 3600",
		Quote("echo ready; "+agent+" /dev/vport*p2"))
	t.Cleanup(func() {
		qemu.Signal(syscall.SIGTERM) // lets rxe-vm remove its files
		qemu.Result()
	})
	qemu.Expect("ready")
	conn, err := listener.Accept()
	Check(t, err)
	h.guest = &guest{out: json.NewEncoder(conn), procs: map[int]*Proc{}}
	go h.guest.listen(conn)
	h.Run("hostname guest")
}

// guest is the host's end of the line to tests/lab/guest-agent.
type guest struct {
	sending sync.Mutex
	out     *json.Encoder

	mu     sync.Mutex
	procs  map[int]*Proc // nil once the guest is gone
	lastID int
}

// guestGone is the status of a script whose guest ended under it, as in rxe-vm.
const guestGone = 125

func (g *guest) send(r guestproto.Request) {
	g.sending.Lock()
	defer g.sending.Unlock()
	_ = g.out.Encode(r) // listen reports a guest that is gone
}

func (g *guest) start(p *Proc, script string, env []string) {
	g.mu.Lock()
	if g.procs == nil {
		g.mu.Unlock()
		p.exit(guestGone)
		return
	}
	g.lastID++
	id := g.lastID
	g.procs[id] = p
	g.mu.Unlock()
	p.signal = func(sig syscall.Signal) { g.send(guestproto.Request{ID: id, Signal: sig}) }
	g.send(guestproto.Request{ID: id, Script: script, Env: env})
}

func (g *guest) listen(conn net.Conn) {
	defer conn.Close()
	for in := json.NewDecoder(conn); ; {
		var e guestproto.Event
		if in.Decode(&e) != nil {
			break
		}
		g.mu.Lock()
		if p := g.procs[e.ID]; p != nil {
			_, _ = p.output.Write(e.Output)
			if e.Exited {
				delete(g.procs, e.ID)
				p.exit(e.Status)
			}
		}
		g.mu.Unlock()
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, p := range g.procs {
		p.exit(guestGone)
	}
	g.procs = nil
}

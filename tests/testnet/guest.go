package testnet

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"

	"github.com/roced/roced/tests/testnet/guestproto"
)

// VM describes a guest. Its zero value has one CPU and 1 GiB.
//
// A guest runs Debian's 6.12 kernel under software emulation, with rxe0 on eth0. It sees this
// machine's files and caches them: its own writes stay in its memory, except under /share, and it
// misses later changes to a file that it has looked at. Build what it needs before it looks.
type VM struct {
	CPUs      int
	MemoryMiB int
	Newest    bool // it runs the newest kernel of Debian's backports instead
	// Arm64 makes it an arm64 machine that has a small Debian of its own, with roced's package
	// installed. Of this machine's files it sees only /tmp.
	Arm64 bool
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
	s.addTap(g)
	g.boot(s.Host, vm, s.link, "-t "+g.Port)
	s.awaitForwarding(g)
	return g
}

func (s *Switch) addTap(h *Host) {
	s.t.Helper()
	s.nextPort(h)
	s.Run("ip tuntap add", h.Port, "mode tap; ip link set", h.Port, "mtu", s.link.mtu(), "master br0 up")
}

func (s *Switch) awaitForwarding(h *Host) {
	s.t.Helper()
	s.Run("until [[ $(bridge link show dev", h.Port, ") == *forwarding* ]]; do sleep .02; done")
}

// AddNICs boots one guest with no rxe and, on amd64, the newest kernel. It plugs in an emulated NIC for each
// of QEMU's devices, such as "igb" or "virtio-net-pci,mrg_rxbuf=off". Each is the eth0 of a host inside
// the guest. It is up with MTU 1500, but may not have its carrier yet.
func (s *Switch) AddNICs(vm VM, devices ...string) (hosts []*Host) {
	s.t.Helper()
	options := ""
	for _, device := range devices {
		h := new(Host)
		s.addTap(h)
		hosts, options = append(hosts, h), fmt.Sprintf("%s -n %s:%s,mac=%v", options, h.Port, device, h.MAC)
	}
	g := &Host{t: s.t}
	vm.Newest = true
	g.boot(s.Host, vm, s.link, options)
	for _, h := range hosts {
		g.nest(h)
		g.Run(fmt.Sprintf(`path=$(grep -l %v /sys/class/net/*/address); path=${path%%/*}; ip link set "${path##*/}" netns %s name eth0`, h.MAC, h.Name))
		h.Run("ip link set eth0 up")
		h.addAddresses("eth0")
		s.awaitForwarding(h)
	}
	return hosts
}

// nest makes inner a new namespace inside the guest.
func (h *Host) nest(inner *Host) *Host {
	h.t.Helper()
	inner.Name = fmt.Sprint("nested", hostCount.Add(1))
	inner.RunDir, inner.t, inner.guest, inner.nested = "/run/"+inner.Name, h.t, h.guest, true
	// A mount that is made inside "ip netns exec" would end with it.
	(&Host{Name: "guest", t: h.t, guest: h.guest}).Run("ip netns add", inner.Name)
	inner.Run(prepareNamespace)
	return inner
}

// PairIn is [Pair] inside a guest. The namespaces last as long as the guest.
func PairIn(g *Host, l Link) (a, b *Host) {
	g.t.Helper()
	return pair(g.nest(new(Host)), g.nest(new(Host)), l)
}

// boot starts QEMU in the namespace outside, and returns when h takes commands.
func (h *Host) boot(outside *Host, vm VM, l Link, network string) {
	t := h.t
	t.Helper()
	h.Name, h.RunDir, h.Share = "guest", "/run/roced", Dir(t)

	launcher := vm.launcher(t)
	if vm.Arm64 || vm.Newest {
		fillCache(t, launcher+" -p")
	}
	var agent, deb string
	if vm.Arm64 {
		agent, deb = buildForArm64Guest(t)
	} else {
		agent = goBuild(t, "tests/tools/guest-agent", false)
	}

	if h.MAC != nil {
		network += fmt.Sprintf(" -a %v/24 -a %v/64 -e %v -m %d", h.Addr4, h.Addr6, h.MAC, l.mtu())
	}
	socket := filepath.Join(Dir(t), "control")
	listener, err := net.Listen("unix", socket)
	Check(t, err)
	defer listener.Close()
	// The time limit is only a backstop: the guest ends with the test, or with the janitor.
	qemu := outside.Start("cd /; exec", launcher, network, "-k", socket, "-s", h.Share,
		"-c", max(vm.CPUs, 1), "-M", cmp.Or(vm.MemoryMiB, 1024), "-T 3600",
		Quote("echo ready; "+agent+" /dev/vport*p2"))
	t.Cleanup(func() {
		qemu.Signal(syscall.SIGTERM) // lets rxe-vm remove its files
		qemu.Result()
	})
	qemu.Expect("ready")
	conn, err := listener.Accept()
	Check(t, err)
	h.guest = &guest{arm64: vm.Arm64, out: json.NewEncoder(conn), procs: map[int]*Proc{}}
	go h.guest.listen(conn)
	h.Run("hostname guest")
	if vm.Arm64 {
		h.Run("dpkg --install", deb)
	}
}

// launcher returns the start of the command line that boots the guest.
func (vm VM) launcher(t T) string {
	tools := Quote(Path(t, "tests/tools"))
	switch {
	case vm.Arm64:
		return tools + "/arm64-vm"
	case vm.Newest:
		return tools + "/nic-vm"
	}
	return tools + "/rxe-vm"
}

// fillCache runs a script that may download packages, which it could not do in a namespace. It returns the folder that the script prints.
func fillCache(t T, script string) string {
	t.Helper()
	var complaints strings.Builder
	cmd := exec.Command("bash", "-c", script)
	cmd.Stderr = &complaints
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s", script, err, &complaints)
	}
	return strings.TrimSpace(string(out))
}

// guest is the host's end of the line to tests/tools/guest-agent.
type guest struct {
	arm64 bool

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

package testnet

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/roced/roced/internal/admin"
)

// A Node is a running roced. When the test ends it gets SIGTERM, and must exit with status 0:
// a daemon that crashed, hung or raced fails the test.
type Node struct {
	*Proc
	Admin *admin.Client // nil in a guest

	host  *Host
	ended bool // by the test
}

// Roced starts roced, and waits until it serves. It serves eth0 unless an argument names an
// interface or a configuration file. The arguments are words of a script, as for [Host.Start].
func (h *Host) Roced(args ...string) *Node {
	h.t.Helper()
	return h.RocedUnder("", args...)
}

// RocedUnder is [Host.Roced] behind a command that execs it, such as "taskset -c 1".
func (h *Host) RocedUnder(wrapper string, args ...string) *Node {
	h.t.Helper()
	return h.roced(&syscall.SysProcAttr{Setpgid: true}, wrapper, args)
}

// AsNobody starts a command as an ordinary user, who may use a daemon from [Host.RocedAsService].
const AsNobody = "setpriv --reuid nobody --regid nogroup --clear-groups"

// RocedAsService is [Host.RocedUnder] as systemd would do it: in a session of its own, as a user
// of its own, and with only the capabilities of deploy/roced.service. It does not work in a guest.
func (h *Host) RocedAsService(wrapper string, args ...string) *Node {
	h.t.Helper()
	unit, err := os.ReadFile(Path(h.t, "deploy/roced.service"))
	Check(h.t, err)
	_, rest, found := strings.Cut(string(unit), "\nAmbientCapabilities=")
	if !found {
		h.t.Fatalf("deploy/roced.service has no AmbientCapabilities")
	}
	names, _, _ := strings.Cut(rest, "\n")
	caps := "-all," + strings.NewReplacer("cap_", "+", " ", ",").Replace(strings.ToLower(names))
	h.Run("chown daemon:nogroup", h.RunDir)
	wrapper += fmt.Sprintf(" setpriv --reuid daemon --regid nogroup --clear-groups --no-new-privs"+
		" --bounding-set=%s --inh-caps=%[1]s --ambient-caps=%[1]s", caps)
	return h.roced(&syscall.SysProcAttr{Setsid: true}, wrapper, args)
}

func (h *Host) roced(attr *syscall.SysProcAttr, wrapper string, args []string) *Node {
	h.t.Helper()
	if !h.isArm64() {
		Product(h.t)
	}
	line := strings.Join(args, " ")
	if !strings.Contains(line, "--interface") && !strings.Contains(line, "--config") {
		// An empty file keeps the machine's own configuration out.
		line = "--config " + filepath.Join(scratchDir(h.t), emptyConfig) + " --interface eth0 " + line
	}
	n := &Node{Proc: h.start(attr, "exec", wrapper, "roced", line), host: h}
	if h.guest == nil {
		n.Admin = admin.NewClient(h.RunDir)
	}
	n.Until("roced to serve", n.serves)
	h.t.Cleanup(n.Stop)
	return n
}

func (n *Node) serves() bool {
	if n.Admin == nil {
		_, status := n.host.Try("test -S", n.host.RunDir+"/"+admin.SocketName, "&& rocectl link")
		return status == 0
	}
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	_, err := n.Admin.Links(ctx)
	return err == nil
}

// Stop ends the daemon with SIGTERM, and fails the test unless it exits with status 0.
func (n *Node) Stop() {
	n.t.Helper()
	if n.ended {
		return
	}
	n.ended = true
	n.Signal(syscall.SIGTERM)
	n.Signal(syscall.SIGCONT)
	if _, status := n.Result(); status != 0 {
		n.t.Errorf("%s: exit status %d", n.name, status)
	}
}

// Kill ends the daemon with SIGKILL.
func (n *Node) Kill() {
	n.t.Helper()
	if !n.Running() && !n.ended || strings.Contains(n.Output(), "DATA RACE") {
		n.t.Errorf("%s: crashed or raced before it was killed", n.name)
	}
	n.ended = true
	n.Proc.Kill()
}

// AwaitListener waits until a program listens through the node's connection manager.
func (n *Node) AwaitListener(program *Proc) {
	n.t.Helper()
	program.Until("an rdma_cm listener", func() bool { return strings.Contains(n.host.Run("rocectl cm"), "LISTEN") })
}

// Counters returns the counters of rocectl stat, summed over the links.
func (n *Node) Counters() map[string]uint64 {
	n.t.Helper()
	var stats []admin.Stats
	var err error
	if n.Admin == nil {
		err = json.Unmarshal([]byte(n.host.Run("rocectl stat --json")), &stats)
	} else {
		ctx, cancel := context.WithTimeout(context.Background(), Patience)
		defer cancel()
		stats, err = n.Admin.Stats(ctx, admin.Filter{})
	}
	Check(n.t, err)
	sums := map[string]uint64{}
	for _, link := range stats {
		for name, value := range link.Counters {
			sums[name] += value
		}
	}
	return sums
}

// Counter returns one counter, and fails the test if there is none of that name.
func (n *Node) Counter(name string) uint64 {
	n.t.Helper()
	value, ok := n.Counters()[name]
	if !ok {
		n.t.Fatalf("roced has no counter %q", name)
	}
	return value
}

// In returns the same node for reading in a subtest.
func (n *Node) In(t T) *Node {
	proc := *n.Proc
	proc.t = t
	return &Node{Proc: &proc, Admin: n.Admin, host: n.host.In(t)}
}

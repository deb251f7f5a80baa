package network_test

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

// configFile returns a file's path, and a function that rewrites the file.
func configFile(t *testing.T, content string) (path string, write func(string)) {
	path = filepath.Join(testnet.Dir(t), "roced.yaml")
	write = func(content string) { testnet.Check(t, os.WriteFile(path, []byte(content), 0o644)) }
	write(content)
	return path, write
}

func TestBadUsage(t *testing.T) {
	t.Parallel()
	testnet.Product(t)
	h := testnet.NewHost(t)
	file, write := configFile(t, "interface: eth0\ndscp: 99\n")
	for args, says := range map[string]string{
		"--config /dev/null":               "no interface to serve",
		"eth0":                             `unexpected argument "eth0"`,
		"--interface eth0 --xdp":           "unknown flag: --xdp",
		"--interface eth0 --xdp-mode fast": "--xdp-mode: .*auto, native, generic, off",
		"--config /none.yaml":              "/none.yaml: no such file",
		"--check --config " + file:         file + ": dscp: .*0 to 63",
	} {
		expectFailure(t, h, 2, says, "roced", args)
	}
	write("interface: eth0\ndscp: 26\n")
	expectMatch(t, h.Run("roced --check --config", file), `(?s)interface: "eth0".*dscp: 26`)
	expectFailure(t, h, 1, "lo: xdp-mode native needs an Ethernet", "roced --interface lo --xdp-mode native")
}

func TestSecondDaemonIsRefused(t *testing.T) {
	eachMode(t, func(t *testing.T, mode string) {
		p := newPair(t, mode)
		s := p.connect4()
		holder := fmt.Sprintf(`another roced \(pid %d\) `, p.nodeA.PID)
		expectFailure(t, p.a, 1, holder+"uses the run directory", "roced --interface lo")
		for _, second := range []string{"auto", "off"} {
			expectFailure(t, p.a, 1, "eth0: "+holder+"serves", "roced --interface eth0 --xdp-mode", second, "--run-dir", testnet.Dir(t))
		}
		s.transfer()
		open(t, p.a, "eth0")

		p.nodeA.Stop()
		p.onA.awaitEvent(verbs.EventDeviceFatal)
		if left := p.a.Run("ls -A", p.a.RunDir, "; ip link show eth0 | grep xdp || true"); left != "" {
			t.Errorf("a clean stop left %s", left)
		}
	})
}

func TestReload(t *testing.T) {
	t.Parallel()
	a, b := testnet.Pair(t, testnet.Link{})
	_, second := plug(a, b, "eth1")
	file, write := configFile(t, "interface: [eth0]")
	n := a.Roced("--config", file)
	b.Roced("--interface eth0,eth1")
	onA, onB := open(t, a, "eth0"), open(t, b, "eth0")
	steady := dial(onA, onB, b.Addr4)
	reload := func(content string) (string, error) {
		t.Helper()
		write(content)
		_, err := n.Admin.Reload(t.Context())
		steady.transfer()
		links, listErr := n.Admin.Links(t.Context())
		testnet.Check(t, listErr)
		var served []string
		for _, l := range links {
			served = append(served, fmt.Sprint(l.Name, " ", l.Netdev, " ", l.Backend))
		}
		return strings.Join(served, ", "), err
	}

	write("interface: [eth1, eth0]")
	n.Signal(syscall.SIGHUP)
	awaitState(t, n, "eth1", admin.StateActive)
	added := dial(onA, onB, second)

	const both = "rxe_roced1 eth1 xdp, rxe_roced0 eth0 xdp"
	for content, says := range map[string]string{
		"interface: [eth0":                      "roced.yaml: .*line 1",
		"interface: eth0\nxdp: off":             `unknown key "xdp"`,
		"":                                      "no interface",
		"interface: eth0\nmetrics-listen: ':9'": "metrics-listen cannot change",
		"interface: eth0\nlinks: [{interface: lo, xdp-mode: native}]": "lo: .*Ethernet",
	} {
		links, err := reload(content)
		expectMatch(t, fmt.Sprint(err), says)
		if links != both {
			t.Errorf("after the bad file %q the links are %s", content, links)
		}
		added.transfer()
	}

	watcher := open(t, a, "eth1")
	if links, err := reload("interface: eth0\nlinks: [{interface: eth1, xdp-mode: off}]"); err != nil || links != "rxe_roced0 eth0 xdp, rxe_roced1 eth1 socket" {
		t.Errorf("changing one link: %s, %v", links, err)
	}
	watcher.awaitEvent(verbs.EventDeviceFatal)
	dial(open(t, a, "eth1"), onB, second).transfer()
	if links, err := reload("interface: eth0\nmax-qps: 1"); err != nil || links != "rxe_roced0 eth0 xdp" {
		t.Errorf("removing one link: %s, %v", links, err)
	}
	_, err := onA.pd.CreateQP(verbs.QPConfig{})
	expectMatch(t, fmt.Sprint(err), "max-qps")
}

func TestWhoMayDoWhat(t *testing.T) {
	t.Parallel()
	h, _ := testnet.Pair(t, testnet.Link{})
	file, write := configFile(t, "interface: eth0")
	h.Roced("--config", file)
	as := func(groups string) string { return "setpriv --reuid 64020 --regid 64020 --groups " + groups }
	const use = "rocectl run -- ibv_devinfo"

	expectMatch(t, h.Run(as("64020"), use), "rxe_roced0")
	write("interface: eth0\ngroup: 64021\nadmin-group: 64022")
	expectFailure(t, h, 1, "needs root", as("64020"), "rocectl reload")
	h.Run("rocectl reload")

	expectFailure(t, h, 1, "permission denied", as("64020"), "rocectl link")
	if out, status := h.Try(as("64020"), use); status == 0 {
		t.Errorf("an outsider used the device: %s", out)
	}
	h.Run(as("64021"), "rocectl qp;", as("64021"), use)
	for _, command := range []string{"reload", "qp kill 17", "capture -w /dev/null"} {
		expectFailure(t, h, 1, "admin-group", as("64021"), "rocectl", command)
	}
	h.Run(as("64021,64022"), "rocectl reload")
}

func TestNotifiesSystemd(t *testing.T) {
	t.Parallel()
	h, _ := testnet.Pair(t, testnet.Link{})
	path := filepath.Join(testnet.Dir(t), "notify")
	socket, err := net.ListenPacket("unixgram", path)
	testnet.Check(t, err)
	defer socket.Close()
	testnet.Check(t, socket.SetDeadline(time.Now().Add(testnet.Patience)))
	expect := func(prefix string) string {
		for buf := make([]byte, 512); ; {
			n, _, err := socket.ReadFrom(buf)
			if err != nil {
				t.Fatalf("waiting for %s: %v", prefix, err)
			}
			if strings.HasPrefix(string(buf[:n]), prefix) {
				return string(buf[:n])
			}
		}
	}
	n := h.RocedUnder("env WATCHDOG_USEC=300000 NOTIFY_SOCKET=" + path)
	expectMatch(t, expect("READY=1"), `STATUS=eth0 ACTIVE \(xdp\)`)
	expect("WATCHDOG=1")
	n.Signal(syscall.SIGHUP)
	expectMatch(t, expect("RELOADING=1"), `MONOTONIC_USEC=\d+`)
	expect("READY=1")
	n.Signal(syscall.SIGTERM)
	expect("STOPPING=1")
	n.Wait()
}

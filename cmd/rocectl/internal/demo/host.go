package demo

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// A host is a network namespace without a name. Only its thread and the
// processes that the thread starts hold it, and they end with the thread. So
// nothing stays behind, even after kill -9.
type host struct {
	name   string
	addr   netip.Addr
	runDir string
	thread int
	calls  chan func()
}

func newHost(name, addr, dir string) (*host, error) {
	h := &host{name: name, addr: netip.MustParseAddr(addr), runDir: filepath.Join(dir, name), calls: make(chan func())}
	go func() {
		runtime.LockOSThread() // for good: the thread must not serve anyone else
		for call := range h.calls {
			call()
		}
	}()
	err := h.do(func() error {
		h.thread = unix.Gettid()
		return unix.Unshare(unix.CLONE_NEWNET)
	})
	if err != nil {
		h.close()
		return nil, fmt.Errorf("make a network namespace: %w; run the demo as root (sudo rocectl demo), and in a container, with --privileged", err)
	}
	return h, nil
}

func (h *host) close() { close(h.calls) }

// do calls f inside the namespace.
func (h *host) do(f func() error) error {
	result := make(chan error)
	h.calls <- func() { result <- f() }
	return <-result
}

func (h *host) netdev() string { return "veth-" + h.name }

// connect joins two hosts with a veth pair.
func connect(a, b *host) error {
	err := a.do(func() error {
		pair := netlink.NewVeth(netlink.NewLinkAttrs())
		pair.Name, pair.PeerName, pair.PeerNamespace = a.netdev(), b.netdev(), netlink.NsPid(b.thread)
		return netlink.LinkAdd(pair)
	})
	if err != nil {
		return fmt.Errorf("make a veth pair: %w; the kernel needs CONFIG_VETH", err)
	}
	for _, h := range []*host{a, b} {
		if err := h.do(h.configure); err != nil {
			return fmt.Errorf("set up %s: %w", h.netdev(), err)
		}
	}
	return nil
}

func (h *host) configure() error {
	link, err := netlink.LinkByName(h.netdev())
	if err != nil {
		return err
	}
	if err := netlink.AddrAdd(link, &netlink.Addr{IPNet: &net.IPNet{IP: h.addr.AsSlice(), Mask: net.CIDRMask(24, 32)}}); err != nil {
		return err
	}
	return netlink.LinkSetUp(link)
}

// command prepares a program that belongs to the host's node. It is asked to
// end when ctx does, and takes no setting from the user's environment.
func (h *host) command(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "ROCED_") })
	cmd.Env = append(cmd.Env, "ROCED_RUN_DIR="+h.runDir)
	// Its own process group keeps Ctrl-C from reaching it ahead of the demo.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.WaitDelay = 5 * time.Second
	return cmd
}

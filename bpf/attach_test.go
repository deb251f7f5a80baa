package bpf

import (
	"errors"
	"fmt"
	"runtime"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// privateVeth moves the test to a thread in a new network namespace, and returns a veth there.
// The thread stays locked, so that it and the namespace end with the test.
func privateVeth(t *testing.T) int {
	t.Helper()
	runtime.LockOSThread()
	check(t, unix.Unshare(unix.CLONE_NEWNET))
	veth := netlink.NewVeth(netlink.LinkAttrs{Name: "a", TxQLen: -1})
	veth.PeerName = "b"
	check(t, netlink.LinkAdd(veth))
	return veth.Index
}

// keepOnly takes every other capability from the test's thread.
func keepOnly(t *testing.T, capabilities ...int) {
	t.Helper()
	var sets [2]unix.CapUserData
	for _, c := range capabilities {
		sets[c/32].Effective |= 1 << (c % 32)
		sets[c/32].Permitted |= 1 << (c % 32)
	}
	check(t, unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]))
}

func TestAttachWithTwoCapabilities(t *testing.T) {
	veth := privateVeth(t)
	keepOnly(t, unix.CAP_BPF, unix.CAP_NET_ADMIN)
	for _, frags := range []bool{false, true} {
		for mode, want := range map[Mode]uint32{Native: 1, Generic: 2} { // XDP_ATTACHED_DRV, XDP_ATTACHED_SKB
			c, err := Load(frags)
			check(t, err)
			check(t, c.Attach(veth, mode))
			dev, err := netlink.LinkByIndex(veth)
			check(t, err)
			if got := dev.Attrs().Xdp.AttachMode; got != want {
				t.Errorf("mode %d attached as %d, want %d", mode, got, want)
			}
			check(t, c.Close())
			if left := Occupant(veth); left != nil {
				t.Fatalf("after Close: %v", left)
			}
		}
	}
}

func TestLoadNamesTheCapabilities(t *testing.T) {
	privateVeth(t)
	keepOnly(t)
	if _, err := Load(false); !errors.Is(err, unix.EPERM) || !strings.Contains(err.Error(), "CAP_BPF") {
		t.Errorf("got %v, want EPERM and the remedy", err)
	}
}

func TestGenericAfterNoNative(t *testing.T) {
	const loopback = 1
	privateVeth(t)
	c := serving(t)
	if err := c.Attach(loopback, Native); !errors.Is(err, ErrNoNative) {
		t.Fatalf("got %v, want ErrNoNative", err)
	}
	check(t, c.Attach(loopback, Generic))
}

func TestForeignProgramStays(t *testing.T) {
	veth := privateVeth(t)
	foreign, err := ebpf.NewProgram(&ebpf.ProgramSpec{
		Name: "firewall", Type: ebpf.XDP, License: "MIT",
		Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, pass), asm.Return()},
	})
	check(t, err)
	defer foreign.Close()
	info, err := foreign.Info()
	check(t, err)
	id, _ := info.ID()
	attached, err := link.AttachXDP(link.XDPOptions{Program: foreign, Interface: veth})
	check(t, err)
	defer attached.Close()

	c := serving(t)
	want := fmt.Sprintf("another XDP program (firewall, id %d) is attached; remove it", id)
	for _, mode := range []Mode{Native, Generic} {
		if busy, ok := errors.AsType[*BusyError](c.Attach(veth, mode)); !ok || busy.Error() != want {
			t.Errorf("mode %d: got %v, want %s", mode, busy, want)
		}
	}
	if now := Occupant(veth); now == nil || now.ID != uint32(id) {
		t.Errorf("the interface now has %v", now)
	}
}

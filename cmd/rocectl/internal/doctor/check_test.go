package doctor

import (
	"context"
	"errors"
	"io/fs"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/linkmode"
	"github.com/roced/roced/internal/settings"
	"github.com/roced/roced/internal/version"
)

// ready is a host that lacks only a daemon.
func ready() *host {
	return &host{
		daemonErr: admin.ErrNotRunning,
		release:   "6.12.1-amd64",
		interfaces: []netdev{{
			Link: settings.Link{Interface: "eth0", XDPMode: "auto"}, up: true, queues: 4, addresses: []string{"192.0.2.1"},
			Facts: linkmode.Facts{Driver: "ice", Ethernet: true, MTU: 1500, XDPKnown: true, XDP: linkmode.XDPBasic | linkmode.XDPRedirect},
		}},
	}
}

func serving(h *host, d *netdev) {
	h.daemonErr, h.daemon.Version = nil, version.String()
	d.served = &admin.Link{State: admin.StateActive, Backend: admin.BackendXDP}
}

func TestFindings(t *testing.T) {
	for _, c := range []struct {
		want   string // the one finding that is not OK, as "status check: part of its text"; or none
		change func(*host, *netdev)
	}{
		{"", func(*host, *netdev) {}},
		{"", func(h *host, d *netdev) { // what is attached and bound is the daemon's own
			serving(h, d)
			d.xdpProgram, h.portUsers, h.missingCaps = "id 7", []string{"::"}, []string{"CAP_BPF", capIPCLock}
		}},
		{"", func(_ *host, d *netdev) { d.XDPMode, d.xdpProgram, d.XDP = "off", "id 7", 0 }},
		{"", func(h *host, _ *netdev) { h.release = "10.0" }},
		{"failure config: unknown key", func(h *host, _ *netdev) { h.configErr = errors.New("unknown key") }},
		{"failure daemon: usermod -aG roced", func(h *host, _ *netdev) { h.daemonErr = fs.ErrPermission }},
		{"failure daemon: does not answer", func(h *host, _ *netdev) { h.daemonErr = context.DeadlineExceeded }},
		{"warning daemon: roced is 0.1", func(h *host, d *netdev) { serving(h, d); h.daemon.Version = "0.1" }},
		{"failure kernel: needs 5.18", func(h *host, d *netdev) { h.release, d.XDPMode = "5.4.0-150-generic", "native" }},
		{"warning kernel: needs 5.18", func(h *host, _ *netdev) { h.release = "5.4.0-150-generic" }},
		{"warning kernel: multi-buffer", func(h *host, _ *netdev) { h.release = "6.1.0" }},
		{"warning kernel: on-demand", func(h *host, _ *netdev) { h.release = "6.10.3" }},
		{"failure af_xdp: CONFIG_XDP_SOCKETS", func(h *host, d *netdev) { h.xdpSocketErr, d.XDPMode = unix.EAFNOSUPPORT, "native" }},
		{"warning af_xdp: CONFIG_XDP_SOCKETS", func(h *host, d *netdev) { h.xdpSocketErr, d.XDPMode = unix.EAFNOSUPPORT, "off" }},
		{"failure af_xdp: bpf()", func(h *host, d *netdev) { h.classifierErr, d.XDPMode = unix.ENOSYS, "native" }},
		{"warning af_xdp: bpf()", func(h *host, _ *netdev) { h.classifierErr = unix.EPERM }},
		{"warning privileges: lack CAP_BPF", func(h *host, _ *netdev) { h.missingCaps, h.xdpSocketErr = []string{"CAP_BPF"}, unix.EPERM }},
		{"warning privileges: spin", func(h *host, _ *netdev) { h.missingCaps = []string{capSysNice} }},
		{"warning memlock: may lock 8.0MiB", func(h *host, _ *netdev) { h.missingCaps, h.lockedMemoryLimit = []string{capIPCLock}, 8<<20 }},
		{"warning port: 0.0.0.0", func(h *host, _ *netdev) { h.portUsers = []string{"0.0.0.0"} }},
		{"failure port: rdma_rxe", func(h *host, d *netdev) { h.portUsers, d.XDPMode = []string{"::"}, "off" }},
		{"warning providers: needs; install it", func(h *host, _ *netdev) { h.providerErr = errors.New("none; install it") }},
		{"warning providers: the roced package", func(h *host, _ *netdev) { h.preloadErr = fs.ErrNotExist }},
		{"failure interface: no Ethernet", func(h *host, _ *netdev) { h.interfaces = nil }},
		{"failure interface: ip link lists", func(_ *host, d *netdev) { d.err = unix.ENODEV }},
		{"", func(_ *host, d *netdev) { d.Ethernet = false }},
		{"failure xdp-mode: needs an Ethernet interface", func(_ *host, d *netdev) { d.Ethernet, d.XDPMode = false, "generic" }},
		{`failure interface: ip link set 'a;b'\''' up`, func(_ *host, d *netdev) { d.Interface, d.up = "a;b'", false }},
		{"warning interface: ip address add", func(_ *host, d *netdev) { d.addresses = nil }},
		{"failure mtu: too small", func(_ *host, d *netdev) { d.MTU = 300 }},
		{"warning mtu: RoCE MTU 512", func(_ *host, d *netdev) { d.MTU = 1024 }},
		{"warning rdma-device: rxe0", func(_ *host, d *netdev) { d.rdmaDevices = []string{"rxe0"} }},
		{"failure xdp-program: (cil_xdp_entry, id 41)", func(_ *host, d *netdev) { d.xdpProgram, d.XDPMode = "cil_xdp_entry, id 41", "native" }},
		{"warning xdp-program: will use sockets", func(_ *host, d *netdev) { d.xdpProgram = "cil_xdp_entry, id 41" }},
		{"warning trains: tx-udp-segmentation off", func(_ *host, d *netdev) { d.Kind, d.Trains = "device", "on" }},
		{"warning subnet: arp_ignore=1", func(_ *host, d *netdev) { d.arpRival = "eth1" }},
		{"", func(_ *host, d *netdev) { d.IPsec, d.arpRival = true, "eth1" }}, // sockets mind neither
		{"warning ipsec: in the clear", func(_ *host, d *netdev) { d.IPsec, d.XDPMode = true, "native" }},
		{"failure xdp-mode: no AF_XDP zero-copy", func(_ *host, d *netdev) { d.ZeroCopy = "on" }},
		{"warning link: fallen back: the cause", func(h *host, d *netdev) { serving(h, d); d.served.Fallback = "the cause" }},
		{"failure link: traffic: the cause", func(h *host, d *netdev) { serving(h, d); d.served.Problem = "the cause" }},
		{"warning xdp-mode: GRO", func(_ *host, d *netdev) { d.XDPMode = "generic" }},
		{"", func(_ *host, d *netdev) { d.XDP = linkmode.XDPBasic }},
		{"failure xdp-mode: driver ice lacks", func(_ *host, d *netdev) { d.XDP, d.XDPMode = 0, "native" }},
		{"warning queues: ethtool -L eth0", func(_ *host, d *netdev) { d.queues = 64 }},
		{"warning faults: loss=1% port-down; rocectl fault clear", func(h *host, d *netdev) {
			serving(h, d)
			d.served.Faults = []string{"loss=1%", "port-down"}
		}},
		{"failure link: the cause", func(h *host, d *netdev) {
			serving(h, d)
			d.served = &admin.Link{State: admin.StateFailed, Backend: admin.BackendNone, Reason: "the cause"}
		}},
	} {
		h := ready()
		c.change(h, &h.interfaces[0])
		var got []string
		for _, f := range judge(h) {
			if (f.Status == OK) != (f.Remedy == "") {
				t.Errorf("%+v: a remedy belongs to every finding that is not OK", f)
			}
			if f.Status != OK && f.Detail != "roced is not running" {
				got = append(got, string(f.Status)+" "+f.Check+": "+f.Detail+"; "+f.Remedy)
			}
		}
		kind, part, _ := strings.Cut(c.want, ": ")
		if all := strings.Join(got, "\n"); len(got) != min(len(c.want), 1) || !strings.HasPrefix(all, kind) || !strings.Contains(all, part) {
			t.Errorf("want %q, got:\n%s", c.want, all)
		}
	}
}

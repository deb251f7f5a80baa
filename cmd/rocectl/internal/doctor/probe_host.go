package doctor

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/roced/roced/bpf"
	"github.com/roced/roced/cmd/rocectl/internal/run"
	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/settings"
	"github.com/roced/roced/internal/wire"
)

func probe(ctx context.Context, o Options) *host {
	h := &host{configErr: o.ConfigErr}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	client := admin.NewClient(o.RunDir)
	h.daemon, h.daemonErr = client.Status(ctx)
	if h.daemonErr == nil {
		h.links, h.daemonErr = client.Links(ctx)
	}
	h.probeKernel()
	h.portUsers = portUsers()
	h.providerErr = run.CheckProvider("")
	h.preload, h.preloadErr = run.FindLibrary()
	for _, target := range h.targets(o) {
		dev := probeNetdev(target)
		if i := slices.IndexFunc(h.links, func(l admin.Link) bool { return l.Netdev == target.Interface }); i >= 0 {
			dev.served = &h.links[i]
		}
		h.interfaces = append(h.interfaces, dev)
	}
	return h
}

func (h *host) targets(o Options) (targets []settings.Link) {
	names := o.Interfaces
	if len(names) == 0 {
		for _, l := range h.links {
			names = append(names, l.Netdev)
		}
	}
	if len(names) == 0 && len(o.Configured) > 0 {
		return o.Configured
	}
	if len(names) == 0 {
		names, h.guessed = ethernetInterfaces(), true
	}
	for _, name := range names {
		target := settings.Link{Interface: name, XDPMode: o.XDPMode}
		if i := slices.IndexFunc(o.Configured, func(t settings.Link) bool { return t.Interface == name }); i >= 0 {
			target = o.Configured[i]
		}
		targets = append(targets, target)
	}
	return targets
}

const (
	capIPCLock = "CAP_IPC_LOCK"
	capSysNice = "CAP_SYS_NICE"
)

var capabilities = []struct {
	bit  int
	name string
}{
	{unix.CAP_NET_ADMIN, "CAP_NET_ADMIN"},
	{unix.CAP_NET_RAW, "CAP_NET_RAW"},
	{unix.CAP_BPF, "CAP_BPF"},
	{unix.CAP_IPC_LOCK, capIPCLock},
	{unix.CAP_SYS_NICE, capSysNice},
}

func (h *host) probeKernel() {
	var (
		name  unix.Utsname
		limit unix.Rlimit
		caps  [2]unix.CapUserData
	)
	// These three fail only on a bad pointer.
	_ = unix.Uname(&name)
	_ = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit)
	_ = unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0])
	h.release, h.lockedMemoryLimit = unix.ByteSliceToString(name.Release[:]), limit.Cur
	for _, c := range capabilities {
		if caps[c.bit/32].Effective&(1<<(c.bit%32)) == 0 {
			h.missingCaps = append(h.missingCaps, c.name)
		}
	}

	fd, err := unix.Socket(unix.AF_XDP, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
	h.xdpSocketErr = err
	if err == nil {
		unix.Close(fd)
	}
	if len(h.missingXDPCaps()) == 0 {
		classifier, err := bpf.Load(false)
		h.classifierErr = err
		if err == nil {
			classifier.Close()
		}
	}
}

// portUsers lists the local addresses of the UDP sockets on RoCE's port.
func portUsers() (users []string) {
	for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
		sockets, _ := netlink.SocketDiagUDP(family) // a host without IPv6 has none
		for _, s := range sockets {
			if addr, _ := netip.AddrFromSlice(s.ID.Source); s.ID.SourcePort == wire.Port {
				users = append(users, addr.Unmap().String())
			}
		}
	}
	slices.Sort(users)
	return slices.Compact(users)
}

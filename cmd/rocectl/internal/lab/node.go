package lab

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane"
	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/config"
	"github.com/roced/roced/internal/priority"
	"github.com/roced/roced/internal/settings"
)

// nodeGrace is how long a node has to tell its peers that connections are closed.
const nodeGrace = 3 * time.Second

// startNode runs on the host's thread, from which the node learns its network namespace.
func (k *keeper) startNode(s *site) (*controlplane.Node, error) {
	wanted, err := k.settings(s)
	if err != nil {
		return nil, err
	}
	var node *controlplane.Node
	switch {
	case k.Interface != "" || k.Isolated && k.XDPMode != "":
		node, err = controlplane.Start(wanted)
	case k.Isolated:
		node, err = controlplane.StartOnSwitch(wanted, k.fabric)
	default:
		node, err = controlplane.StartVirtual(wanted, k.loneLink(s.Host))
	}
	if err != nil {
		return nil, err
	}
	// A daemon would wait for an interface to appear, but the command needs its device now.
	for _, link := range node.Links() {
		if link.Backend == admin.BackendNone {
			return nil, errors.Join(fmt.Errorf("%s: %s", link.Netdev, link.Reason), node.Close())
		}
	}
	return node, nil
}

// stopNode returns when the node, if it has started, has stopped, or after nodeGrace.
func (s *site) stopNode() {
	if s.node == nil {
		return
	}
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		if err := s.node.Close(); err != nil {
			complain("stop the node of %s: %v", s.Name, err)
		}
	}()
	select {
	case <-stopped:
	case <-time.After(nodeGrace):
	}
}

func (k *keeper) settings(s *site) (settings.Node, error) {
	wanted, level := settings.DefaultNode(), k.LogLevel
	if k.Interface == "" {
		wanted.Limits, wanted.NewLink, wanted.Faults = k.Limits.WithDefaults(), k.link(""), s.faults
		for _, p := range k.ports(s.Host) {
			link := k.link(p.netdev())
			link.Name = k.deviceName(p)
			wanted.Links = append(wanted.Links, link)
		}
	} else {
		if err := os.Setenv("ROCED_INTERFACE", k.Interface); err != nil {
			return wanted, err
		}
		loaded, err := config.Load(nil)
		if err != nil {
			return wanted, err
		}
		wanted = loaded.Node
		if os.Getenv("ROCED_LOG_LEVEL") != "" {
			level = loaded.LogLevel
		}
	}
	var least slog.Level
	err := least.UnmarshalText([]byte(cmp.Or(level, "error")))
	wanted.RunDir, wanted.OnThreads, wanted.OnShrink = s.RunDir, k.makeRoomFor, priority.ReturnMemory
	wanted.TreeMounted = k.Isolated
	wanted.Log = slog.New(slog.NewTextHandler(backgroundStderr{}, &slog.HandlerOptions{Level: least}))
	if k.Interface == "" {
		wanted.Log = wanted.Log.With("host", s.Name)
	}
	return wanted, err
}

func (k *keeper) link(netdev string) settings.Link {
	link := settings.DefaultLink(netdev)
	link.NIC, link.MaxMessage, link.CMRate = k.NIC, cmp.Or(k.MaxMessage, link.MaxMessage), cmp.Or(k.CMRate, link.CMRate)
	switch {
	case !k.Isolated:
		link.Interface = loneNetdev
	case k.XDPMode == "auto" && k.Confined:
		link.XDPMode, link.Workers = "off", 1 // the kernel allows no XDP in a user namespace
	case k.XDPMode != "":
		link.XDPMode, link.Workers = k.XDPMode, 1 // the hosts share the cores
	}
	return link
}

// makeRoomFor is told the threads of one node. On real interfaces, each of the others has a worker of its own too.
func (k *keeper) makeRoomFor(threads int) {
	if k.XDPMode != "" {
		threads += (k.Hosts - 1) * max(k.Devices, 1)
	}
	priority.MakeRoomFor(threads)
}

// backgroundStderr writes to standard error even if that is a terminal which stops background jobs that do so.
// The keeper cannot ignore SIGTTOU instead, because the commands would inherit that.
type backgroundStderr struct{}

func (backgroundStderr) Write(b []byte) (int, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var blocked, old unix.Sigset_t
	blocked.Val[0] = 1 << (unix.SIGTTOU - 1)
	if unix.PthreadSigmask(unix.SIG_BLOCK, &blocked, &old) == nil {
		defer unix.PthreadSigmask(unix.SIG_SETMASK, &old, nil) //nolint:errcheck // it has just worked
	}
	return os.Stderr.Write(b)
}

// loneNetdev is the interface that a host with no namespaces claims to be on, for programs that look it up.
const loneNetdev = "lo"

// loneLink is the link of a host that has no namespaces. It leads nowhere, so that labs do not meet. Besides the
// host's address it has the machine's, since those are what programs learn from their sockets and from names.
func (k *keeper) loneLink(h Host) controlplane.Virtual {
	link := controlplane.Virtual{Switch: k.fabric, Index: 1, MTU: k.MTU, MAC: [6]byte(k.ports(h)[0].mac()), Addrs: []netip.Addr{h.Addr}}
	own, _ := net.InterfaceAddrs() // a sandbox may hide them
	for _, a := range own {
		if prefix, err := netip.ParsePrefix(a.String()); err == nil && !prefix.Addr().IsLinkLocalUnicast() {
			link.Addrs = append(link.Addrs, prefix.Addr())
		}
	}
	return link
}

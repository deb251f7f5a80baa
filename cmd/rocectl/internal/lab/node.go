package lab

import (
	"cmp"
	"encoding/gob"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"os/signal"
	"syscall"

	"github.com/roced/roced/controlplane"
	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/config"
	"github.com/roced/roced/internal/priority"
	"github.com/roced/roced/internal/settings"
)

// nodePlan is what a node is told.
type nodePlan struct {
	Lab  plan
	Host Host
}

// serveNode runs a host's node until the keeper lets go.
func serveNode() error {
	signal.Ignore(syscall.SIGPIPE, syscall.SIGTTOU) // the log's reader must not stop the node
	var p nodePlan
	if err := gob.NewDecoder(os.Stdin).Decode(&p); err != nil {
		return err
	}
	stop := stopRequest()
	priority.Raise()
	priority.CollectRarely()
	node, err := p.start()
	answer("", err)
	if err != nil {
		return nil //nolint:nilerr // the caller reports it
	}
	<-stop
	return node.Close()
}

func (p nodePlan) start() (*controlplane.Node, error) {
	wanted, err := p.settings()
	if err != nil {
		return nil, err
	}
	if !p.Lab.Isolated && p.Lab.Interface == "" {
		return controlplane.StartVirtual(wanted, loneLink(p.Host))
	}
	node, err := controlplane.Start(wanted)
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

func (p nodePlan) settings() (settings.Node, error) {
	wanted, level := settings.DefaultNode(), p.Lab.LogLevel
	if p.Lab.Interface == "" {
		link := settings.DefaultLink(netdev)
		link.XDPMode, link.Workers = p.Lab.XDPMode, 1 // the hosts share the cores
		if p.Lab.Confined && link.XDPMode == "auto" {
			link.XDPMode = "off" // the kernel allows no XDP in a user namespace
		}
		if !p.Lab.Isolated {
			link.Interface = loneNetdev
		}
		wanted.Links, wanted.Faults = []settings.Link{link}, p.Lab.Faults(p.Host.Name)
	} else {
		if err := os.Setenv("ROCED_INTERFACE", p.Lab.Interface); err != nil {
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
	wanted.RunDir, wanted.OnThreads = p.Host.RunDir, priority.MakeRoomFor
	wanted.Log = slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: least}))
	if p.Lab.Interface == "" {
		wanted.Log = wanted.Log.With("host", p.Host.Name)
	}
	return wanted, err
}

// loneNetdev is the interface that a host with no namespaces claims to be on, for programs that look it up.
const loneNetdev = "lo"

// loneLink is the link of a host that has no namespaces. It leads nowhere, so that labs do not meet. Besides the
// host's address it has the machine's, since those are what programs learn from their sockets and from names.
func loneLink(h Host) controlplane.Virtual {
	link := controlplane.Virtual{Switch: new(controlplane.Switch), Index: 1, MAC: [6]byte(h.mac()), Addrs: []netip.Addr{h.Addr}}
	own, _ := net.InterfaceAddrs() // a sandbox may hide them
	for _, a := range own {
		if prefix, err := netip.ParsePrefix(a.String()); err == nil && !prefix.Addr().IsLinkLocalUnicast() {
			link.Addrs = append(link.Addrs, prefix.Addr())
		}
	}
	return link
}

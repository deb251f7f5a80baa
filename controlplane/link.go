package controlplane

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"reflect"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/adminapi"
	"github.com/roced/roced/controlplane/internal/netwatch"
	"github.com/roced/roced/controlplane/internal/offload"
	"github.com/roced/roced/controlplane/internal/quota"
	"github.com/roced/roced/internal/settings"
)

// retryInterval spaces attempts to open an engine, which load an XDP program.
const retryInterval = 5 * time.Second

var errAbsent = errors.New("no such interface; see 'ip link' for the names")

// link is one configured interface. It has at most one back end.
type link struct {
	defaultName string

	// Under Node.mu.
	name     string // of its software device
	config   settings.Link
	iface    *netwatch.Interface // nil while absent
	software *software
	hardware *hardware
	reason   string

	// Under Node.changing.
	claim   net.Listener
	openErr error
	retryAt time.Time
	logged  string // the last reason
}

// reconcile gives l the back end that the host and the policy call for now, and
// brings it up to date. An error says why it has none.
func (n *Node) reconcile(l *link) error {
	if name := cmp.Or(l.config.Name, l.defaultName); name != l.name {
		n.closeBackend(l, "the device was renamed")
		n.publish(func() { l.name = name })
	}
	state := n.host.State()
	iface := state.ByName(l.config.Interface)
	if l.iface != nil && (iface == nil || iface.Index != l.iface.Index) {
		n.releaseLink(l, "the interface was removed or renamed")
		l.retryAt = time.Time{}
	}
	reason, err := "", errAbsent
	if iface != nil {
		reason, err = n.serve(l, state, iface)
	}
	if err != nil {
		reason = err.Error()
		n.releaseLink(l, reason)
	}
	n.publish(func() { l.iface, l.reason = iface, reason })
	return err
}

func (n *Node) serve(l *link, state *netwatch.State, iface *netwatch.Interface) (reason string, err error) {
	policy := offload.Policy{Mode: l.config.Offload, Drivers: l.config.OffloadDrivers, Synthetic: n.host.Driver(iface).Driver() == "hv_netvsc"}
	decision, err := policy.Decide(n.ports, n.carriers(state, iface))
	if err != nil {
		return "", err
	}
	reason = decision.Reason
	// Any number of embedded nodes may point at the same hardware.
	if l.claim == nil && n.virtual == nil && (decision.Port == nil || !n.embedded) {
		if err := n.host.Do(func() (err error) { l.claim, err = claimInterface(iface.Index); return err }); err != nil {
			return "", err
		}
	}
	if decision.Port != nil {
		n.serveHardware(l, iface, *decision.Port, reason)
	} else if err := n.serveSoftware(l, state, iface, reason); err != nil {
		return "", err
	}

	if l.logged != reason {
		l.logged = reason
		if decision.Contested {
			n.log.Warn("a kernel device may take this link's packets", "netdev", iface.Name, "reason", reason)
		}
	}
	if s := l.software; s != nil {
		reason = joinReasons(joinReasons(reason, s.modeReason()), s.warning)
	}
	return reason, nil
}

// carriers returns the interfaces whose kernel RDMA devices would see a link's traffic. Below anything but
// VLANs and bonds that depends on the device, whose GID table tells whether it has taken the link's addresses.
func (n *Node) carriers(state *netwatch.State, iface *netwatch.Interface) []int {
	carriers := state.Carriers(iface)
	for _, port := range n.ports {
		if !slices.Contains(carriers, port.Netdev) && slices.Contains(state.Below(iface), port.Netdev) &&
			slices.ContainsFunc(n.kernel.GIDs(port), func(gid offload.GID) bool { return gid.Netdev == iface.Name }) {
			carriers = append(carriers, port.Netdev)
		}
	}
	return carriers
}

func (n *Node) serveSoftware(l *link, state *netwatch.State, iface *netwatch.Interface, reason string) error {
	queues, _ := n.host.Driver(iface).Queues()
	switch s := l.software; {
	case s == nil:
		n.closeBackend(l, reason)
	case !sameEngine(s.config, l.config):
		n.closeBackend(l, "the link's settings changed")
	case s.queues > 0 && queues > s.queues:
		// Waiting would not spare the connections: their packets may now go to a queue with no socket.
		n.closeBackend(l, "the interface has more receive queues")
	case s.mtuNeedsReopen(iface) && !n.inUse(s):
		n.closeBackend(l, "the interface's MTU grew")
	}

	// A VLAN that is configured by itself has a device of its own.
	vlans := slices.DeleteFunc(state.VLANs(iface), func(vlan *netwatch.Interface) bool {
		return slices.ContainsFunc(n.links, func(other *link) bool { return state.ByName(other.config.Interface) == vlan })
	})
	if l.software != nil {
		l.software.update(iface, vlans)
		return nil
	}

	if time.Now().Before(l.retryAt) {
		return l.openErr
	}
	s, err := n.openSoftware(l, iface, vlans)
	if err != nil {
		l.openErr, l.retryAt = err, time.Now().Add(retryInterval)
		return err
	}
	n.publish(func() {
		l.software, l.iface = s, iface
		for opened := range n.onOpened {
			(*opened)(l)
		}
	})
	n.reportThreads()
	info := s.device.Info()
	n.log.Info("link served", "netdev", iface.Name, "device", s.name, "backend", info.Backend, "xdp_mode", string(info.Mode),
		"trains", info.Trains, "zero_copy", info.ZeroCopy, "queues", info.Queues, "workers", info.Workers, "reason", joinReasons(reason, s.modeReason()))
	return nil
}

// named makes sure that an error begins with the link's interface.
func (l *link) named(err error) error {
	if strings.HasPrefix(err.Error(), l.config.Interface+": ") {
		return err
	}
	return fmt.Errorf("%s: %w", l.config.Interface, err)
}

// sameEngine reports whether two configurations open the same engine.
func sameEngine(a, b settings.Link) bool {
	a.Offload, a.OffloadDrivers, a.Name, a.Added = b.Offload, b.OffloadDrivers, b.Name, b.Added
	return reflect.DeepEqual(a, b)
}

func (n *Node) inUse(s *software) bool { return n.verbs.Usage(s.name)[quota.Connections] > 0 }

// closeBackend ends the link's connections with an event, and leaves it unserved.
func (n *Node) closeBackend(l *link, cause string) {
	s, h := l.software, l.hardware
	if s == nil && h == nil {
		return
	}
	n.publish(func() { l.software, l.hardware, l.reason = nil, nil, cause })
	if s != nil {
		s.close(cause)
	} else {
		h.close(cause)
	}
	n.log.Info("link closed", "netdev", l.config.Interface, "cause", cause)
}

// releaseLink is closeBackend, and also lets another roced have the interface.
func (n *Node) releaseLink(l *link, cause string) {
	n.closeBackend(l, cause)
	if l.claim != nil {
		_ = l.claim.Close()
		l.claim = nil
	}
}

// claimInterface keeps other nodes off an interface, whatever their run
// directory and mode. An abstract socket's name belongs to the network
// namespace, as the interface does, and is freed even by kill -9.
func claimInterface(index int) (net.Listener, error) {
	name := fmt.Sprintf("@roced/interface/%d", index)
	claim, err := net.Listen("unix", name)
	if !errors.Is(err, unix.EADDRINUSE) {
		return claim, err
	}
	holder := ""
	if conn, err := net.Dial("unix", name); err == nil {
		defer conn.Close()
		if who, err := adminapi.Identify(conn.(*net.UnixConn)); err == nil && who.Pid != 0 {
			holder = fmt.Sprintf(" (pid %d)", who.Pid)
		}
	}
	return nil, fmt.Errorf("another roced%s serves this interface; stop it first", holder)
}

package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/backend/hardware"
	"github.com/roced/roced/internal/backend/soft"
)

// A Node is the RDMA devices of one host: those of a roced, and the kernel's.
type Node struct {
	sources //nolint:unused // package backend reaches it through a promoted method
	cm      cmChannels

	mu      sync.Mutex
	closed  bool
	devices map[*Device]struct{}

	sharing sync.Mutex         // held while sharedDevice opens one
	shared  map[string]*Device // by name
}

// sources is an alias, so that the field which embeds it is not exported.
type sources = backend.Sources //nolint:unused // as for the field

// DeviceInfo names a device.
type DeviceInfo struct {
	Name      string // such as rxe_roced0 or mlx5_0
	Interface string // the network interface under it
	Hardware  bool   // the kernel drives it, not roced
}

// OpenNode opens the node whose roced serves runDir. An empty runDir means
// $ROCED_RUN_DIR, or else /run/roced. A host with RoCE hardware needs no roced.
// In a lab, ROCED_LIBIBVERBS=1 has the node reach roced's devices through libibverbs, as it would a NIC.
func OpenNode(runDir string) (*Node, error) {
	n := nodeAt(runDir)
	if _, err := n.Devices(); err != nil {
		return nil, err
	}
	return n, nil
}

func nodeAt(runDir string) *Node {
	runDir = cmp.Or(runDir, abi.RunDir())
	n := new(Node)
	if os.Getenv("ROCED_LIBIBVERBS") == "1" {
		backend.Attach(n, nil, hardware.Provider{WithRoced: true})
	} else {
		backend.Attach(n, nil, &soft.Provider{RunDir: runDir}, hardware.Provider{})
	}
	return n
}

// defaultNode serves the package's functions. It is never closed.
var defaultNode = sync.OnceValue(func() *Node { return nodeAt("") })

// Devices is [Node.Devices] on the node that OpenNode("") opens.
func Devices() ([]DeviceInfo, error) { return defaultNode().Devices() }

// Open is [Node.Open] on the node that OpenNode("") opens.
func Open(name string) (*Device, error) { return defaultNode().Open(name) }

// An offer is a device and the provider that has it.
type offer struct {
	backend.DeviceInfo
	provider backend.Provider
}

func (o offer) info() DeviceInfo { return DeviceInfo{o.Name, o.Interface, o.Hardware} }

// offers lists the devices, and why any provider had none to give.
func (n *Node) offers() (all []offer, absent []error) {
	for _, p := range backend.Providers(n) {
		infos, err := p.Devices()
		if err != nil {
			absent = append(absent, err)
		}
		for _, info := range infos {
			all = append(all, offer{info, p})
		}
	}
	return all, absent
}

// Devices lists the node's devices, roced's first.
func (n *Node) Devices() ([]DeviceInfo, error) {
	if n.isClosed() {
		return nil, failed("list devices", ErrClosed)
	}
	all, absent := n.offers()
	if len(absent) == len(backend.Providers(n)) {
		return nil, noDevice("", absent)
	}
	infos := make([]DeviceInfo, len(all))
	for i, o := range all {
		infos[i] = o.info()
	}
	return infos, nil
}

// Open opens the device that has this name, or is on the network interface of
// this name. An empty name means the first device.
func (n *Node) Open(name string) (*Device, error) {
	all, absent := n.offers()
	var names []string
	for _, o := range all {
		if name == "" || name == o.Name || name == o.Interface {
			return n.open(o)
		}
		names = append(names, o.Name)
	}
	if name == "" {
		return nil, noDevice("", absent)
	}
	return nil, noDevice(fmt.Sprintf(" named %q, among %q", name, names), absent)
}

// OpenRoute opens the device that reaches peer: the one with the address that
// this host's routing table would send from.
func (n *Node) OpenRoute(peer netip.Addr) (*Device, error) {
	source, err := n.sourceFor(peer)
	if err != nil {
		return nil, failed("open device", err)
	}
	all, absent := n.offers()
	for _, o := range all {
		dev, err := n.sharedDevice(o)
		if err != nil {
			absent = append(absent, err)
			continue
		}
		if port, err := dev.Port(); err == nil && slices.Contains(port.Addrs, source) {
			return n.open(o)
		}
	}
	return nil, noDevice(" has the address "+source.String(), absent)
}

// sharedDevice returns the node's own context on a device, which stays open until
// the node closes or the device is lost.
func (n *Node) sharedDevice(o offer) (*Device, error) {
	n.sharing.Lock()
	defer n.sharing.Unlock()
	old := n.shared[o.Name]
	if old != nil && old.usable() == nil {
		return old, nil
	}
	dev, err := n.open(o)
	if err != nil {
		return nil, err
	}
	if old != nil {
		_ = old.Close() // it is lost, or closed already
	}
	if n.shared == nil {
		n.shared = map[string]*Device{}
	}
	n.shared[o.Name] = dev
	return dev, nil
}

func (n *Node) open(o offer) (*Device, error) {
	dev, err := openDevice(n, o)
	if err != nil {
		return nil, failed("open "+o.Name, err)
	}
	n.mu.Lock()
	closed := n.closed
	if n.devices == nil {
		n.devices = map[*Device]struct{}{}
	}
	n.devices[dev] = struct{}{}
	n.mu.Unlock()
	if closed {
		return nil, failed("open "+o.Name, errors.Join(ErrClosed, dev.Close()))
	}
	return dev, nil
}

func (n *Node) isClosed() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.closed
}

func (n *Node) forget(dev *Device) {
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.devices, dev)
}

// Close closes every device that was opened through n. It first waits, for up to ten seconds,
// until the peers' hosts have what was written to streams that are still open.
func (n *Node) Close() error {
	n.mu.Lock()
	closed, devices := n.closed, n.devices
	n.closed, n.devices = true, nil
	n.mu.Unlock()
	if closed {
		return failed("close node", ErrClosed)
	}
	n.cm.close()
	return errors.Join(closeAll(slices.Collect(maps.Keys(devices))...), backend.Stop(n))
}

func noDevice(which string, causes []error) error {
	err := fmt.Errorf("verbs: %w%s", ErrNoDevice, which)
	for _, cause := range causes {
		err = fmt.Errorf("%w; %w", err, cause)
	}
	return err
}

// sourceFor asks the routing table which address reaches peer. It sends nothing.
func (n *Node) sourceFor(peer netip.Addr) (netip.Addr, error) {
	if !peer.IsValid() {
		return netip.Addr{}, errors.New("the peer has no address")
	}
	// A node on a network in memory knows its own routes.
	for _, p := range backend.Providers(n) {
		if router, ok := p.(interface {
			Source(peer netip.Addr) (netip.Addr, error)
		}); ok {
			return router.Source(peer)
		}
	}
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(peer.Unmap(), 4791)))
	if err != nil {
		return netip.Addr{}, fmt.Errorf("find the route to %v: %w", peer, err)
	}
	source := conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr()
	return plain(source), conn.Close()
}

// plain is the form in which addresses are compared.
func plain(a netip.Addr) netip.Addr { return a.Unmap().WithZone("") }

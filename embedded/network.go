package embedded

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"

	"github.com/roced/roced/controlplane"
	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/backend/soft"
	"github.com/roced/roced/internal/fault"
	"github.com/roced/roced/internal/settings"
	"github.com/roced/roced/verbs"
)

// NetworkConfig describes a network.
type NetworkConfig struct {
	Hosts int    // at least one
	Seed  uint64 // of the faults' decisions; 0 chooses one, which [Network.Seed] tells
}

// A Network is nodes on one switch, all in the memory of this process. It uses no interface, no port and no
// privilege, and shares nothing with other networks, so each of many parallel tests can have its own.
// Its methods are safe for concurrent use.
type Network struct {
	// Hosts are h1 at 192.0.2.1, h2 at 192.0.2.2, and so on. Each has one device, on the interface eth0.
	Hosts []Host

	seed  uint64
	nodes []*controlplane.Node
}

// A Host is a node of a [Network]. Closing it takes it off the network.
type Host struct {
	*verbs.Node
	Name string // by which faults know it; to dial it, use Addr
	Addr netip.Addr
}

// StartNetwork starts a network's nodes.
func StartNetwork(config NetworkConfig) (*Network, error) {
	if config.Hosts < 1 {
		return nil, fmt.Errorf("embedded: NetworkConfig.Hosts is %d, and must be at least 1", config.Hosts)
	}
	n := &Network{seed: config.Seed}
	if n.seed == 0 {
		n.seed = 1 + rand.Uint64N(1e9)
	}
	hosts, table := make([]Host, config.Hosts), map[string][]netip.Addr{}
	addr := netip.AddrFrom4([4]byte{192, 0, 2, 0})
	for i := range hosts {
		addr = addr.Next()
		hosts[i] = Host{Node: new(verbs.Node), Name: fmt.Sprint("h", i+1), Addr: addr}
		table[hosts[i].Name] = []netip.Addr{addr}
	}
	sw := controlplane.NewSwitch()
	for _, h := range hosts {
		faults := fault.NewSet(fault.Config{Host: h.Name, Hosts: table, Seed: n.seed})
		node, err := h.start(sw, faults)
		if err != nil {
			return nil, errors.Join(fmt.Errorf("embedded: %s: %w", h.Name, err), n.Close())
		}
		n.Hosts, n.nodes = append(n.Hosts, h), append(n.nodes, node)
	}
	return n, nil
}

func (h Host) start(sw *controlplane.Switch, faults *fault.Set) (*controlplane.Node, error) {
	link := settings.DefaultLink("eth0")
	link.Workers = 1 // the caller is the worker
	wanted := settings.DefaultNode()
	wanted.Embedded, wanted.Links, wanted.Faults = true, []settings.Link{link}, faults
	ip := h.Addr.As4()
	node, err := controlplane.StartVirtual(wanted, controlplane.Virtual{
		Switch: sw, Index: 1, MTU: 1500, MAC: [6]byte{2, 0, ip[0], ip[1], ip[2], ip[3]}, Addrs: []netip.Addr{h.Addr},
	})
	if err == nil {
		backend.Attach(h.Node, node.Close, router{&soft.Provider{Embedded: node, Virtual: true}, h.Addr})
	}
	return node, err
}

// router is a provider that answers [verbs.Node.OpenRoute] in place of the kernel.
type router struct {
	*soft.Provider
	addr netip.Addr
}

func (r router) Source(peer netip.Addr) (netip.Addr, error) {
	if !peer.Unmap().Is4() {
		return netip.Addr{}, fmt.Errorf("no route to %v: the network has IPv4 only", peer)
	}
	return r.addr, nil
}

// Close stops the nodes that are still running.
func (n *Network) Close() error {
	errs := []error{n.ClearFaults()}
	for _, h := range n.Hosts {
		if err := h.Close(); !errors.Is(err, verbs.ErrClosed) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

// Seed returns the seed of the faults' decisions. Log it, so that a failure can be repeated.
func (n *Network) Seed() uint64 { return n.seed }

// AddFaults adds faults that are written as for "rocectl lab --fault", such as "loss=1%" or
// "errno=ENOMEM,verb=ibv_reg_mr,nth=3,host=h2". If one is wrongly written, it adds none.
func (n *Network) AddFaults(faults ...string) error {
	for _, node := range n.nodes {
		if err := node.AddFaults(faults...); err != nil {
			return fmt.Errorf("embedded: %w", err)
		}
	}
	return nil
}

// ClearFaults removes the faults that are named, in full or by their kind alone, and all if none is.
func (n *Network) ClearFaults(faults ...string) error {
	if len(faults) == 0 {
		faults = []string{""}
	}
	for _, text := range faults {
		var last error
		found := len(n.nodes) == 0
		for _, node := range n.nodes {
			last = node.ClearFaults(text)
			found = found || last == nil
		}
		if !found {
			return fmt.Errorf("embedded: %w", last)
		}
	}
	return nil
}

// A Fault is a fault of a [Network].
type Fault struct {
	Text string // as AddFaults takes it
	Hits uint64 // how often it has struck, on all hosts
}

// Faults lists the faults that have been added and not cleared.
func (n *Network) Faults() []Fault {
	var list []Fault
	for _, node := range n.nodes {
		for _, r := range node.Faults() {
			i := slices.IndexFunc(list, func(f Fault) bool { return f.Text == r.Fault })
			if i < 0 {
				i, list = len(list), append(list, Fault{Text: r.Fault})
			}
			list[i].Hits += r.Hits
		}
	}
	return list
}

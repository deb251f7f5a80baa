package controlplane

import (
	"net/netip"

	"github.com/roced/roced/controlplane/internal/netwatch"
	"github.com/roced/roced/dataplane"
	"github.com/roced/roced/internal/settings"
)

// Switch joins the links of nodes in one process.
type Switch = dataplane.Switch

// NewSwitch returns a switch with no links.
func NewSwitch() *Switch { return dataplane.NewSwitch() }

// Virtual is a link that is in memory, and has no interface in the kernel.
type Virtual struct {
	Switch *Switch
	Index  int // the interface index that programs are told
	MTU    int
	MAC    [6]byte
	Addrs  []netip.Addr // the first of each IP version is the source of connections
}

// StartVirtual is Start for a configuration with one link, which is v. It needs no privilege and no network.
func StartVirtual(config settings.Node, v Virtual) (*Node, error) { return start(config, v.Switch, &v) }

// StartOnSwitch is Start for links whose RoCE packets take a Switch. Their addresses, routes, MTU and state
// are still those of the kernel's interfaces, which carry all other traffic.
func StartOnSwitch(config settings.Node, s *Switch) (*Node, error) { return start(config, s, nil) }

// openHost gives the node its view of the network.
func (n *Node) openHost() (*netwatch.Host, error) {
	v := n.virtual
	if v == nil {
		return netwatch.Open(n.log)
	}
	return netwatch.Fixed(netwatch.Interface{Index: v.Index, Name: n.config.Links[0].Interface, MTU: v.MTU, MAC: v.MAC, Addrs: v.Addrs}), nil
}

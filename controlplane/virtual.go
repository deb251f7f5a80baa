package controlplane

import (
	"net/netip"

	"github.com/roced/roced/controlplane/internal/netwatch"
	"github.com/roced/roced/dataplane"
	"github.com/roced/roced/internal/settings"
)

const virtualMTU = 1500

// Switch joins the virtual links of nodes in one process. Its zero value is ready for use.
type Switch = dataplane.Switch

// Virtual is a link that is in memory, and has no interface in the kernel.
type Virtual struct {
	Switch *Switch
	Index  int // the interface index that programs are told
	MAC    [6]byte
	Addrs  []netip.Addr // the first of each IP version is the source of connections
}

// StartVirtual is Start for a configuration with one link, which is v. It needs no privilege and no network.
func StartVirtual(config settings.Node, v Virtual) (*Node, error) { return start(config, &v) }

// openHost gives the node its view of the network.
func (n *Node) openHost() (*netwatch.Host, error) {
	v := n.virtual
	if v == nil {
		return netwatch.Open(n.log)
	}
	return netwatch.Fixed(netwatch.Interface{Index: v.Index, Name: n.config.Links[0].Interface, MTU: virtualMTU, MAC: v.MAC, Addrs: v.Addrs}), nil
}

// inMemory returns the switch of a virtual link, and nil for none.
func (v *Virtual) inMemory() *Switch {
	if v == nil {
		return nil
	}
	return v.Switch
}

package controlplane

import (
	"cmp"
	"net"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/settings"
)

// "rdma link add" and "rdma link delete", which change the links while the node runs.

// linkEdit is given the settings of the links, and returns those that are wanted.
type linkEdit func([]settings.Link) ([]settings.Link, error)

// editLinks has follow make the change, since a session that waited for Node.changing would keep the node from stopping.
func (n *Node) editLinks(by syscall.Conn, edit linkEdit) error {
	if n.embedded || !n.listeners.api.IsAdmin(by) {
		return abi.Errorf(unix.EPERM, "changing a link needs root, or membership of the group that roced's \"admin-group\" setting names")
	}
	result := make(chan error, 1)
	apply := func() {
		var configs []settings.Link
		for _, l := range n.links {
			configs = append(configs, l.config)
		}
		n.scan(true)
		configs, err := edit(configs)
		if err == nil {
			err = n.setLinks(configs)
		}
		result <- err
	}
	select {
	case n.edits <- apply:
		return <-result
	case <-n.closed:
		return abi.Errorf(unix.ENODEV, "roced is stopping")
	}
}

// addLink serves an interface under a name. A link that the configuration has put there takes that
// name, so that a script which expects a bare interface, as under rxe, finds what it has asked for.
func (n *Node) addLink(by syscall.Conn, name, netdev string) error {
	return n.editLinks(by, func(configs []settings.Link) ([]settings.Link, error) {
		if err := settings.CheckDeviceName(name); err != nil {
			return nil, abi.Errorf(unix.EINVAL, "%v", err)
		}
		if n.virtual != nil { // its one link has the addresses of all the machine's interfaces
			if _, err := net.InterfaceByName(netdev); err == nil {
				netdev = n.config.Links[0].Interface
			}
		}
		iface := n.host.State().ByName(netdev)
		if iface == nil {
			return nil, abi.Errorf(unix.ENODEV, "%s: %v", netdev, errAbsent)
		}
		there := slices.IndexFunc(n.links, func(l *link) bool { return n.host.State().ByName(l.config.Interface) == iface })
		if namesake := slices.IndexFunc(n.links, func(l *link) bool { return l.name == name }); namesake >= 0 && namesake != there {
			return nil, abi.Errorf(unix.EEXIST, "%s is the device of %s", name, n.links[namesake].config.Interface)
		}
		if there < 0 {
			config := n.config.NewLink
			config.Interface, config.Name, config.Added = netdev, name, true
			return append(configs, config), nil
		}
		if l := n.links[there]; l.config.Added || l.name != name && l.software != nil && n.inUse(l.software) {
			return nil, abi.Errorf(unix.EEXIST, "%s has the device %s already", netdev, l.name)
		}
		configs[there].Name, configs[there].Added = name, true
		return configs, nil
	})
}

func (n *Node) deleteLink(by syscall.Conn, name string) error {
	return n.editLinks(by, func(configs []settings.Link) ([]settings.Link, error) {
		i := slices.IndexFunc(n.links, func(l *link) bool { return l.name == name })
		if i < 0 {
			return nil, unix.EINVAL
		}
		return slices.Delete(configs, i, i+1), nil
	})
}

// withAddedLinks keeps what addLink has made through a reload, unless the configuration names that interface's device otherwise.
func (n *Node) withAddedLinks(configs []settings.Link) []settings.Link {
	configs = slices.Clone(configs)
	for _, l := range n.links {
		switch i := slices.IndexFunc(configs, func(c settings.Link) bool { return c.Interface == l.config.Interface }); {
		case !l.config.Added:
		case i < 0:
			configs = append(configs, l.config)
		case cmp.Or(configs[i].Name, l.name) == l.name:
			configs[i].Name, configs[i].Added = l.name, true
		}
	}
	return configs
}

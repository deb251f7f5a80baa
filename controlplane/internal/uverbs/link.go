package uverbs

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/sysfs"
	"github.com/roced/roced/dataplane"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/nic"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// GIDTableLen is the number of entries in a port's GID table.
const GIDTableLen = 256

const (
	portNumber = 1
	// maxGroups leaves half of the XDP program's table to the link's own addresses.
	maxGroups = 8192
)

// LinkConfig describes one verbs device.
type LinkConfig struct {
	Name       string
	Netdev     string
	GUID       uint64
	Device     *dataplane.Device // nil for a hardware link, which is only listed
	MaxMessage uint32            // 0: 2 GiB
	NIC        nic.Profile       // that the device stands in for, if any
	// Join makes the kernel a member of a multicast group, from the link's first attachment to its last detachment.
	Join func(group netip.Addr) (leave func(), err error)
	// Reserved reports a QP number that a new QP must not get.
	Reserved func(wire.QPN) bool
	Port     Port
}

// Port is the part of a link that changes.
type Port struct {
	Active    bool
	MTU       rdma.MTU
	SpeedMbps int       // 0 if unknown
	GIDs      []abi.GID // the entries in use
}

// Link is a device that clients can open.
type Link struct {
	server *Server
	config LinkConfig
	index  uint32 // see Server.newIndex
	open   sync.WaitGroup

	updating sync.Mutex // orders Update and Remove; taken before Server.mu
	files    sysfs.Device

	// Under Server.mu.
	removed  bool
	port     Port // replaced, never changed in place
	contexts map[*context]bool
	qps      map[wire.QPN]*queuePair
	refresh  *time.Timer // of the counters

	targetsMu sync.Mutex
	targets   map[target]map[*queuePair]bool

	xrc xrcDomains

	groupsMu sync.Mutex
	groups   map[netip.Addr]*membership
}

type membership struct {
	contexts int
	leave    func()
}

// AddLink offers a device to clients.
func (s *Server) AddLink(config LinkConfig) (*Link, error) {
	name := config.Name
	if name == "" || len(name) >= len(abi.Hello{}.Device) || strings.ContainsAny(name, "/\x00\n") {
		return nil, fmt.Errorf("%q cannot be a device's name", name)
	}
	config.MaxMessage = cmp.Or(config.MaxMessage, 1<<31)
	l := &Link{
		server: s, config: config,
		contexts: map[*context]bool{}, qps: map[wire.QPN]*queuePair{}, groups: map[netip.Addr]*membership{},
		targets: map[target]map[*queuePair]bool{}, xrc: xrcDomains{byFile: map[inode]*xrcDomain{}},
	}
	if config.Device != nil {
		l.files = sysfs.Device{Tree: s.config.Tree, Name: name, Netdev: config.Netdev, GUID: config.GUID}
	}
	if err := s.insert(l); err != nil {
		return nil, err
	}
	if err := cmp.Or(l.refreshCounters(), l.Update(config.Port)); err != nil {
		l.Remove(err.Error())
		return nil, err
	}
	return l, nil
}

func (s *Server) insert(l *Link) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.links[l.config.Name] != nil {
		return fmt.Errorf("device %s: the name is taken", l.config.Name)
	}
	taken := map[int]bool{}
	for _, other := range s.links {
		taken[other.files.Number] = true
	}
	for taken[l.files.Number] {
		l.files.Number++
	}
	l.index = s.newIndex()
	s.links[l.config.Name] = l
	return nil
}

// Update sets the port's state, and tells clients what changed. The events
// come last, so that a client that looks after one finds the new state.
func (l *Link) Update(port Port) error {
	port.GIDs = slices.DeleteFunc(slices.Clone(port.GIDs), func(g abi.GID) bool { return g.Index < 0 || g.Index >= GIDTableLen })
	slices.SortFunc(port.GIDs, func(a, b abi.GID) int { return a.Index - b.Index })

	l.updating.Lock()
	defer l.updating.Unlock()
	if l.removed {
		return nil
	}
	err := l.files.Publish(sysfs.Port{
		Active: port.Active, Rate: linkSpeed(port.SpeedMbps).name, Capabilities: portCapCM | portCapIPBasedGID,
		GIDTableLen: GIDTableLen, GIDs: port.GIDs,
	})

	l.server.mu.Lock()
	defer l.server.mu.Unlock()
	old := l.port
	l.port = port
	if !slices.Equal(old.GIDs, port.GIDs) {
		l.broadcast(rdma.EventGIDChange)
	}
	switch {
	case port.Active && !old.Active:
		l.broadcast(rdma.EventPortActive)
	case old.Active && !port.Active:
		l.broadcast(rdma.EventPortError)
	}
	return err
}

// Remove ends the link's contexts with a fatal event. Once it returns, no
// client uses the device.
func (l *Link) Remove(cause string) {
	s := l.server
	l.updating.Lock()
	defer l.updating.Unlock()
	if l.removed {
		return
	}
	if err := l.files.Remove(); err != nil {
		s.config.Log.Warn("cannot remove a device from the tree", "device", l.config.Name, "err", err)
	}

	s.mu.Lock()
	l.removed = true
	delete(s.links, l.config.Name)
	l.broadcast(rdma.EventDeviceFatal)
	ended := len(l.contexts)
	for c := range l.contexts {
		c.Interrupt()
	}
	s.mu.Unlock()

	if ended > 0 {
		s.config.Log.Info("ending a device's clients", "device", l.config.Name, "clients", ended, "cause", cause)
	}
	l.open.Wait()
}

func (l *Link) broadcast(kind rdma.EventType) {
	for c := range l.contexts {
		c.async.post(portEvent(kind), nil)
	}
}

func portEvent(kind rdma.EventType) event {
	if kind == rdma.EventDeviceFatal {
		return event{kind: kind, port: true}
	}
	return event{element: portNumber, kind: kind, port: true}
}

func (l *Link) currentPort() Port {
	l.server.mu.Lock()
	defer l.server.mu.Unlock()
	return l.port
}

func (l *Link) join(group netip.Addr) error {
	l.groupsMu.Lock()
	defer l.groupsMu.Unlock()
	if l.groups[group] == nil {
		if len(l.groups) == maxGroups {
			return abi.Errorf(unix.ENOMEM, "%s is in %d multicast groups, which is its max_mcast_grp", l.config.Name, maxGroups)
		}
		leave, err := l.config.Join(group)
		if err != nil {
			return fmt.Errorf("joining %s on %s: %w", group, l.config.Netdev, err)
		}
		l.groups[group] = &membership{leave: leave}
	}
	l.groups[group].contexts++
	return nil
}

func (l *Link) leave(group netip.Addr) {
	l.groupsMu.Lock()
	defer l.groupsMu.Unlock()
	m := l.groups[group]
	m.contexts--
	if m.contexts == 0 {
		delete(l.groups, group)
		m.leave()
	}
}

func (s *Server) sortedLinks() []*Link {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.SortedFunc(maps.Values(s.links), func(a, b *Link) int { return cmp.Compare(a.config.Name, b.config.Name) })
}

func (s *Server) linkNames() []string {
	names := []string{}
	for _, l := range s.sortedLinks() {
		names = append(names, l.config.Name)
	}
	return names
}

func (s *Server) findLink(name string) (*Link, error) {
	s.mu.Lock()
	l := s.links[name]
	s.mu.Unlock()
	if l == nil {
		return nil, abi.Errorf(unix.ENODEV, "roced has no device %q; it has %q", name, s.linkNames())
	}
	return l, nil
}

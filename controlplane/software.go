package controlplane

import (
	"encoding/binary"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/netwatch"
	"github.com/roced/roced/controlplane/internal/ucm"
	"github.com/roced/roced/controlplane/internal/uverbs"
	"github.com/roced/roced/dataplane"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/fault"
	"github.com/roced/roced/internal/linkmode"
	"github.com/roced/roced/internal/nic"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/settings"
	"github.com/roced/roced/internal/wire"
)

// software is a link that roced's own engine serves.
type software struct {
	name     string
	config   settings.Link
	nic      nic.Profile
	log      *slog.Logger
	host     *netwatch.Host
	faults   *fault.Set
	resolver *netwatch.Resolver
	device   *dataplane.Device
	verbs    *uverbs.Link
	cm       *ucm.Link
	queues   int // receive queues that AF_XDP was bound to; 0 if that does not matter
	gone     chan struct{}
	running  sync.WaitGroup

	// port changes at the start of an update, and shown, for the admin API, when all of it works.
	port, shown atomic.Pointer[portState]
	health      atomic.Pointer[health]

	// Under Node.changing.
	iface      *netwatch.Interface
	addressErr error     // of the last change of addresses
	warning    string    // what an operator should know of the port
	watch      *xdpWatch // nil unless XDP serves the link
	leftXDP    string    // why it no longer does
}

// portState is what the host's network makes of the port. It is never changed.
type portState struct {
	active bool
	mtu    rdma.MTU
	gids   netwatch.GIDTable
}

func (n *Node) openSoftware(l *link, iface *netwatch.Interface, vlans []*netwatch.Interface) (_ *software, err error) {
	c := l.config
	s := &software{
		name: l.name, config: c, log: n.log.With("netdev", iface.Name), host: n.host, faults: n.faults,
		resolver: n.host.NewResolver(), gone: make(chan struct{}),
	}
	s.port.Store(new(portState))
	s.health.Store(new(health))
	defer func() {
		if err != nil {
			s.close(err.Error())
		}
	}()

	s.nic, err = nic.Find(c.NIC)
	if err != nil {
		return nil, err
	}
	// The CM sends nothing before update gives it addresses, and by then there is a device.
	guid := nodeGUID(iface)
	s.cm = n.cm.AddLink(s.cmConfig(guid, n.verbs))
	queues, _ := n.host.Driver(iface).Queues()
	gids, _ := netwatch.GIDTable{}.Update(iface, vlans)
	err = n.host.Do(func() (err error) {
		s.device, err = dataplane.Open(dataplane.Config{
			Interface: iface.Name, Index: iface.Index, MTU: iface.MTU, MAC: iface.MAC,
			Below: n.host.State().Below(iface), Addresses: gids.Addrs(), Switch: n.fabric,
			Mode: linkmode.Mode(c.XDPMode), Trains: c.Trains, ZeroCopy: c.ZeroCopy, Workers: c.Workers, CPUs: c.CPUs, Driven: n.embedded,
			DSCP: c.DSCP, ECN: c.ECN, MaxMessage: c.MaxMessage, MADRate: c.CMRate, Faults: n.faults, Log: n.log,
			Resolve: s.resolve, InNamespace: n.host.Do,
			OnMAD: func(m dataplane.MAD) { s.cm.Receive(m.Src, m.Dst, m.Data) }, OnFirstPacket: s.cm.FirstPacket,
		})
		return err
	})
	if err != nil {
		return nil, err
	}
	if info := s.device.Info(); info.Backend == admin.BackendXDP {
		s.queues, s.watch = max(info.Queues, queues), &xdpWatch{sentry: n.host.NewSentry(n.nudge)}
	}
	s.update(iface, vlans)
	if s.addressErr != nil {
		return nil, s.addressErr
	}
	s.verbs, err = n.verbs.AddLink(uverbs.LinkConfig{
		Name: s.name, Netdev: iface.Name, GUID: guid, Device: s.device, NIC: s.nic, MaxMessage: c.MaxMessage,
		Join: s.join, Reserved: s.cm.Reserved, Port: s.verbsPort(),
	})
	if err != nil {
		return nil, err
	}
	s.running.Go(s.refreshHops)
	return s, nil
}

// nodeGUID is the EUI-64 of the MAC address, as on rxe. librdmacm tells devices
// apart by it, so a VLAN, which has its parent's MAC, and an interface with
// none get their index in place of the filler.
func nodeGUID(iface *netwatch.Interface) uint64 {
	m := iface.MAC
	guid := []byte{m[0] ^ 2, m[1], m[2], 0xff, 0xfe, m[3], m[4], m[5]}
	if !iface.Ethernet || iface.Kind == "vlan" {
		binary.BigEndian.PutUint16(guid[3:], uint16(iface.Index))
	}
	return binary.BigEndian.Uint64(guid)
}

// close also undoes an openSoftware that failed half way.
func (s *software) close(cause string) {
	close(s.gone)
	s.resolver.Close()
	if s.watch != nil {
		s.watch.sentry.Close()
	}
	if s.cm != nil {
		s.cm.Remove()
	}
	if s.verbs != nil {
		s.verbs.Remove(cause)
	}
	s.running.Wait()
	if s.device == nil {
		return
	}
	if err := s.device.Close(); err != nil {
		s.log.Warn("closing the engine", "err", err)
	}
}

// mtuNeedsReopen reports whether the engine would have to be reopened to use iface's MTU.
func (s *software) mtuNeedsReopen(iface *netwatch.Interface) bool {
	return rdma.PathMTU(iface.MTU) > rdma.PathMTU(s.device.Info().MaxMTU)
}

// update follows the interface, and has the link check itself.
func (s *software) update(iface *netwatch.Interface, vlans []*netwatch.Interface) {
	if s.addressErr != nil { // whoever had the port may have let go
		s.setAddresses(s.port.Load().gids)
	}
	s.updatePort(iface, vlans)
	problem := ""
	if s.addressErr != nil {
		problem = s.addressErr.Error()
	} else if iface.Master != 0 && len(s.port.Load().gids) == 1 {
		problem = "the interface is a port of a bridge or a bond, and has no address; serve the one that has"
	}
	s.checkHealth(problem)
}

// updatePort tells the engine first and clients last, so that what an event announces already works.
func (s *software) updatePort(iface *netwatch.Interface, vlans []*netwatch.Interface) {
	old := s.port.Load()
	mtu := min(iface.MTU, s.device.Info().MaxMTU)
	gids, omitted := old.gids.Update(iface, vlans)
	port := &portState{mtu: rdma.PathMTU(mtu), gids: gids}
	port.active = iface.Up && port.mtu != 0 && !s.faults.PortDown(iface.Name)

	s.warning = ""
	switch {
	case port.mtu == 0:
		s.warning = fmt.Sprintf("MTU %d is too small for RoCE; raise it", iface.MTU)
	case s.mtuNeedsReopen(iface):
		s.warning = fmt.Sprintf("MTU %d takes effect once no program has the device open", iface.MTU)
	case omitted > 0:
		s.warning = fmt.Sprintf("the GID table holds %d addresses, and %d are left out", netwatch.MaxGIDs, omitted)
	}
	if s.iface == iface && old.active == port.active && slices.Equal(old.gids, gids) {
		return
	}
	s.iface = iface
	s.device.SetCarrier(iface.Up)

	s.port.Store(port)
	defer s.shown.Store(port)
	if !slices.Equal(old.gids, gids) {
		s.setAddresses(gids)
		s.resolver.MarkStale() // a peer's address may have become ours, or ceased to be
		s.log.Debug("addresses changed", "gids", gids.Addrs())
	}
	if port.mtu != 0 {
		s.device.SetMTU(mtu)
	}
	var addresses []ucm.Address
	for index, gid := range gids {
		if owner := s.host.State().ByIndex(gid.Index); owner != nil && !gid.Derived {
			pathMTU := max(rdma.PathMTU(min(mtu, owner.MTU)), rdma.MTU256)
			addresses = append(addresses, ucm.Address{IP: gid.Addr, Index: gid.Index, GIDIndex: index, PathMTU: pathMTU.Bytes()})
		}
	}
	s.cm.SetAddresses(addresses)

	if s.verbs == nil {
		return
	}
	if old.active && !port.active {
		s.device.LinkDown()
	}
	if old.active != port.active || old.mtu != port.mtu {
		s.log.Info("port changed", "active", port.active, "active_mtu", port.mtu.Bytes())
	}
	if err := s.verbs.Update(s.verbsPort()); err != nil {
		s.log.Warn("publishing the port's state", "err", err)
	}
}

func (s *software) setAddresses(gids netwatch.GIDTable) {
	s.addressErr = s.device.SetAddresses(gids.Addrs())
	if s.watch == nil || s.addressErr != nil {
		return
	}
	if err := s.watch.sentry.Watch(gids); err != nil {
		s.log.Warn("packets that pass XDP by will go unnoticed", "err", err)
	}
}

func (s *software) verbsPort() uverbs.Port {
	state := s.port.Load()
	port := uverbs.Port{Active: state.active, MTU: max(state.mtu, rdma.MTU256), SpeedMbps: s.host.Driver(s.iface).Speed()}
	for index, gid := range state.gids {
		if gid.Addr.IsValid() {
			port.GIDs = append(port.GIDs, abi.GID{Index: index, Addr: gid.Addr, Netdev: gid.Netdev, Ifindex: gid.Index})
		}
	}
	return port
}

// refreshHops has the engine resolve its peers again whenever their next hops
// may have changed. However many peers there are, it takes a tenth of the time.
func (s *software) refreshHops() {
	for pause := time.Duration(0); ; {
		select {
		case <-s.gone:
			return
		case <-s.resolver.Stale():
		}
		select {
		case <-s.gone:
			return
		case <-time.After(settleTime + pause):
		}
		began := time.Now()
		s.resolver.Refresh(s.device.Refresh)
		pause = min(9*time.Since(began), time.Second)
	}
}

func (s *software) resolve(src, dst netip.Addr) (wire.NextHop, error) {
	gids := s.port.Load().gids
	index := gids.Find(src)
	if index < 0 {
		return wire.NextHop{}, fmt.Errorf("%s is not an address of %s: %w", src, s.config.Interface, unix.EADDRNOTAVAIL)
	}
	return s.resolver.Resolve(gids[index], dst)
}

// join enters a group on the link and on each VLAN that has an address, since
// attaching a QP names no interface.
func (s *software) join(group netip.Addr) (func(), error) {
	joined := map[int]func(){}
	leaveAll := func() {
		for _, leave := range joined {
			leave()
		}
	}
	for index, gid := range s.port.Load().gids {
		if joined[gid.Index] != nil || index > 0 && (!gid.Addr.IsValid() || gid.Addr.Is4() != group.Is4()) {
			continue
		}
		leave, err := s.host.Join(gid.Index, group)
		if err != nil {
			leaveAll()
			return nil, err
		}
		joined[gid.Index] = leave
	}
	return leaveAll, nil
}

// counters returns the engine's counters and the CM's.
func (s *software) counters() []rdma.Counter { return append(s.device.Counters(), s.cm.Counters()...) }

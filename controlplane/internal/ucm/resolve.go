package ucm

import (
	"cmp"
	"errors"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/cm"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
)

// minReachTimeout keeps a timeout of a few milliseconds from failing on a busy
// host where the neighbour is known, as it would not in the kernel.
const minReachTimeout = time.Second

func (ch *Channel) resolveIP(cmd *abi.UCMResolveCmd) (any, error) {
	id, err := ch.findLive(cmd.ID)
	if err != nil {
		return nil, err
	}
	remote, index, err := address(cmd.Dst)
	if err != nil {
		return nil, err
	}
	if err := ch.inject("rdma_resolve_addr", id, remote.Addr()); err != nil {
		return nil, err
	}
	if err := ch.s.roomForEvents(ch.client); err != nil {
		return nil, err
	}
	if id.state == idle {
		local, localIndex := wildcard(remote.Addr()), 0
		if cmd.Src.Family != unix.AF_UNSPEC {
			local, localIndex, err = address(cmd.Src)
			if err != nil {
				return nil, err
			}
		}
		if err := id.bind(local, localIndex); err != nil {
			return nil, err
		}
	}
	if id.state != bound {
		return nil, id.wrongState("resolve an address")
	}
	if id.local.Addr().Is4() != remote.Addr().Is4() {
		return nil, abi.Errorf(unix.EINVAL, "%v and %v are of different address families", id.local.Addr(), remote.Addr())
	}
	id.state, id.remote = resolving, remote
	if id.resolveLocally(index) {
		return nil, nil
	}
	// The resolution counts as an ID, or destroying IDs would let a client start any number.
	id.client.objects++
	id.resolution = &resolution{
		id: id, src: id.service.Local, dst: remote.Addr(), index: cmp.Or(id.index, index),
		timeout: max(time.Duration(cmd.TimeoutMS)*time.Millisecond, minReachTimeout),
	}
	ch.rest = id.resolution.run
	return nil, nil
}

// resolveLocally settles the destinations that need no route.
func (id *id) resolveLocally(index int) bool {
	dst := id.remote.Addr()
	link, own := id.link, Address{}
	if link != nil {
		own, _ = link.address(id.service.Local, id.index)
	}
	switch target, there := id.s.findAddress(dst, index); {
	case link != nil && !own.IP.IsValid():
		id.unresolved(abi.Errorf(unix.EADDRNOTAVAIL, "the source address has gone"))
	case dst.IsLoopback() || dst.IsUnspecified():
		if link == nil {
			link, own = id.s.anyAddress()
		}
		if link == nil {
			id.unresolved(abi.Errorf(unix.ENODEV, "no link has an address"))
			break
		}
		if dst.IsUnspecified() {
			id.remote = netip.AddrPortFrom(loopback(dst), id.remote.Port())
		}
		id.local = netip.AddrPortFrom(loopback(dst), id.local.Port())
		id.resolved(link, own, own.IP, 0)
	case target != nil && link == nil:
		id.resolved(target, there, dst, 0)
	case link != nil && (target == link || dst.IsMulticast()):
		id.resolved(link, own, dst, 0)
	default:
		return false
	}
	return true
}

func loopback(family netip.Addr) netip.Addr {
	if family.Is4() {
		return netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	return netip.IPv6Loopback()
}

// anyAddress chooses the GID that stands in for a loopback address.
func (s *Service) anyAddress() (link *Link, own Address) {
	for _, l := range s.links {
		for _, a := range l.addresses {
			if link == nil || needsZone(own.IP) && !needsZone(a.IP) {
				link, own = l, a
			}
		}
	}
	return link, own
}

// resolution is one search for a route and a next hop.
type resolution struct {
	id       *id
	src, dst netip.Addr
	index    int
	timeout  time.Duration
}

func (l *Link) knowsNextHop(src, dst netip.Addr) bool {
	_, err := l.config.NextHop(src, dst, false)
	return err == nil
}

// run is called without the lock. It leaves a wait for the next hop to a goroutine. Failures are
// events; but like the kernel, it refuses the command itself when the host has no route.
func (r *resolution) run() (refusal error) {
	s := r.id.s
	route, err := s.config.Route(r.src, r.dst, r.index)
	if err != nil {
		r.withdraw(err)
		return err
	}
	link, own, err := r.source(route)
	end := func(err error) {
		s.mu.Lock()
		defer s.mu.Unlock()
		r.id.client.objects--
		r.finish(link, own, route, err)
	}
	if err != nil || r.dst.IsMulticast() || link.knowsNextHop(own.IP, r.dst) {
		end(err)
		return nil
	}
	timer := time.AfterFunc(r.timeout, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		r.finish(link, own, route, abi.Errorf(unix.ETIMEDOUT, "the next hop did not answer in %v", r.timeout))
	})
	go func() {
		_, err := link.config.NextHop(own.IP, r.dst, true)
		timer.Stop()
		if errors.Is(err, unix.EHOSTUNREACH) {
			err = abi.Errorf(unix.ETIMEDOUT, "%v", err) // the kernel's word for a silent neighbour
		}
		end(err)
	}()
	return nil
}

func (r *resolution) current() bool { return r.id.state == resolving && r.id.resolution == r }

// withdraw ends the resolution with no event.
func (r *resolution) withdraw(cause error) {
	r.id.s.mu.Lock()
	defer r.id.s.mu.Unlock()
	r.id.client.objects--
	if r.current() {
		r.id.giveUpResolving(cause)
	}
}

func (r *resolution) finish(link *Link, own Address, route Route, err error) {
	switch id := r.id; {
	case !r.current():
	case err != nil:
		if link != nil {
			link.stats.unresolved++
		}
		id.unresolved(err)
	case link.removed:
		id.unresolved(unix.ENODEV)
	default:
		id.resolved(link, own, r.dst, route.PathMTU)
	}
}

// source finds the link and the address that the route leaves from.
func (r *resolution) source(route Route) (link *Link, own Address, err error) {
	if r.src.IsValid() {
		route.Source, route.Index = r.src, r.index
	}
	s := r.id.s
	s.mu.Lock()
	defer s.mu.Unlock()
	link, own = s.findAddress(route.Source, route.Index)
	if link == nil {
		err = abi.Errorf(unix.ENODEV, "the route leaves from %v, which is on no interface of roced", route.Source)
	}
	return link, own, err
}

func (id *id) resolved(link *Link, own Address, peer netip.Addr, routeMTU int) {
	id.state, id.link, id.index = addrResolved, link, own.Index
	if id.local.Addr().IsUnspecified() {
		id.local = netip.AddrPortFrom(own.IP, id.local.Port())
	}
	id.service = cm.Service{
		Endpoints:  cm.Endpoints{Local: own.IP, Remote: peer},
		ID:         cm.ServiceID(id.space, id.remote.Port()),
		Datagram:   id.datagram(),
		ACKTimeout: defaultACKTimeout,
		MTU:        uint8(rdma.MTUOf(min(own.PathMTU, cmp.Or(routeMTU, own.PathMTU)))),
		// The UDP source port comes from the flow label, so this spreads connections over paths and queues.
		FlowLabel: 1 + id.s.rand.Uint32N(1<<20-1),
	}
	id.service.Transport = id.transport()
	id.postStatus(rdma.CMAddrResolved, 0)
}

func (id *id) giveUpResolving(cause error) {
	id.logCause("rdma_cm could not resolve an address", "address", id.remote.Addr(), "err", cause)
	id.state, id.remote = bound, netip.AddrPort{}
}

func (id *id) unresolved(err error) {
	id.giveUpResolving(err)
	errno := unix.EHOSTUNREACH
	errors.As(err, &errno)
	id.postStatus(rdma.CMAddrError, -int32(errno))
}

// resolveRoute has nothing left to find: on IP, the address settles the route.
func (ch *Channel) resolveRoute(cmd *abi.UCMArgCmd) (any, error) {
	id, err := ch.findFor("rdma_resolve_route", cmd.ID)
	if err != nil {
		return nil, err
	}
	if id.state != addrResolved {
		return nil, id.wrongState("resolve a route")
	}
	id.state = routeResolved
	id.postStatus(rdma.CMRouteResolved, 0)
	return nil, nil
}

// path is the ID's service with its options applied.
func (id *id) path() cm.Service {
	service := id.service
	if id.conn != nil {
		service = id.conn.Service
	}
	if id.hasTOS {
		service.TrafficClass = id.tos
	}
	if id.hasACKTimeout {
		service.ACKTimeout = id.ackTimeout
	}
	return service
}

package dataplane

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/dataplane/internal/engine"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

const defaultHopLimit = 64

type routeKey struct{ src, dst netip.Addr }

// route is the way between two addresses, shared by the QPs and address handles that use it.
type route struct {
	key   routeKey
	users int
	hop   atomic.Pointer[engine.Hop]
}

func (r *route) leads(a rdma.Address) bool { return r.key == routeKey{a.Src, a.Dst} }

// SetAddresses replaces the link's addresses, those of its VLANs included.
func (d *Device) SetAddresses(addrs []netip.Addr) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.addrs = slices.Clone(addrs)
	return d.steerAddresses()
}

// steerAddresses is called with mu held.
func (d *Device) steerAddresses() error {
	return d.inNamespace(func() error { return d.port.SetAddresses(d.destinations()) }) // the socket port opens a socket for each
}

// destinations are the link's addresses and groups. It is called with mu held.
func (d *Device) destinations() []netip.Addr {
	return slices.AppendSeq(slices.Clone(d.addrs), maps.Keys(*d.link.Groups.Load()))
}

func (d *Device) inNamespace(f func() error) error {
	if d.cfg.InNamespace == nil {
		return f()
	}
	return d.cfg.InNamespace(f)
}

func (d *Device) isLocal(addr netip.Addr) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Contains(d.addrs, addr)
}

func (d *Device) resolve(key routeKey) (*engine.Hop, error) {
	if d.isLocal(key.dst) {
		return &engine.Hop{NextHop: wire.NextHop{SrcMAC: d.cfg.MAC, DstMAC: d.cfg.MAC}, Local: true}, nil
	}
	next, err := d.cfg.Resolve(key.src, key.dst)
	return &engine.Hop{NextHop: next}, err
}

func checkAddress(a rdma.Address) error {
	if !a.Src.IsValid() || !a.Dst.IsValid() || a.Src.Is4() != a.Dst.Is4() {
		return fmt.Errorf("source GID %v cannot reach %v, which is of another IP version; choose another GID index: %w", a.Src, a.Dst, unix.EINVAL)
	}
	return nil
}

// useRoute resolves a pair of addresses, and keeps it current until dropRoute.
func (d *Device) useRoute(a rdma.Address) (*route, error) {
	key := routeKey{a.Src, a.Dst}
	h, err := d.resolve(key)
	if err == nil {
		err = checkAddress(a)
	}
	if err != nil {
		return nil, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	r := d.routes[key]
	if r == nil {
		r = &route{key: key}
		d.routes[key] = r
	}
	r.users++
	d.setHop(r, *h)
	return r, nil
}

// setHop is called with mu held.
func (d *Device) setHop(r *route, h engine.Hop) {
	h.SourcePort = uint16(d.sourcePort.Load())
	if old := r.hop.Load(); old == nil || *old != h {
		r.hop.Store(&h)
	}
}

func (d *Device) dropRoute(r *route) {
	if r == nil {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	r.users--
	if r.users == 0 {
		delete(d.routes, r.key)
	}
}

// Refresh resolves every pair of addresses in use again. One that fails keeps its next hop.
func (d *Device) Refresh() {
	d.mu.Lock()
	routes := slices.Collect(maps.Values(d.routes))
	d.mu.Unlock()
	for _, r := range routes {
		if h, err := d.resolve(r.key); err == nil {
			d.mu.Lock()
			d.setHop(r, *h)
			d.mu.Unlock()
		}
	}
}

// flowOf applies the link's defaults to an address. Only traffic that answers congestion marks asks for them.
func (d *Device) flowOf(a rdma.Address, sourcePort uint16, reactsToCNP bool) wire.Flow {
	f := wire.Flow{Src: a.Src, Dst: a.Dst, SrcPort: sourcePort, TrafficClass: a.TrafficClass, HopLimit: a.HopLimit, FlowLabel: a.FlowLabel}
	if f.TrafficClass&^wire.ECNMask == 0 {
		f.TrafficClass |= d.cfg.DSCP << 2
	}
	if d.cfg.ECN && reactsToCNP && f.TrafficClass&wire.ECNMask == 0 {
		f.TrafficClass |= wire.ECT0
	}
	if f.HopLimit == 0 {
		f.HopLimit = defaultHopLimit
	}
	f.SrcPort = cmp.Or(uint16(d.sourcePort.Load()), f.SrcPort)
	return f
}

// destination is where a connected QP or an address handle sends.
func (r *route) destination(flow wire.Flow) *engine.Destination {
	return &engine.Destination{Flow: flow, Hop: &r.hop}
}

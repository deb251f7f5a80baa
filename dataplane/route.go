package dataplane

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/dataplane/internal/port"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// NextHop is the link layer of a path.
type NextHop = port.NextHop

const defaultHopLimit = 64

type routeKey struct{ src, dst netip.Addr }

// route is the way between two addresses, shared by the QPs and address handles that use it.
type route struct {
	key   routeKey
	users int
	hop   atomic.Pointer[hop]
}

type hop struct {
	NextHop
	local bool // the destination is this link, and packets never leave the engine
}

// SetAddresses replaces the link's addresses, those of its VLANs included.
func (d *Device) SetAddresses(addrs []netip.Addr) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.addrs = slices.Clone(addrs)
	return d.steerAddresses()
}

// steerAddresses is called with mu held.
func (d *Device) steerAddresses() error {
	steer := func() error {
		return d.port.SetAddresses(slices.AppendSeq(slices.Clone(d.addrs), maps.Keys(*d.groups.Load())))
	}
	if d.cfg.InNamespace == nil {
		return steer()
	}
	return d.cfg.InNamespace(steer) // the socket port opens a socket for each address
}

func (d *Device) isLocal(addr netip.Addr) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Contains(d.addrs, addr)
}

func (d *Device) resolve(key routeKey) (*hop, error) {
	if d.isLocal(key.dst) {
		return &hop{NextHop{SrcMAC: d.cfg.MAC, DstMAC: d.cfg.MAC}, true}, nil
	}
	next, err := d.cfg.Resolve(key.src, key.dst)
	return &hop{NextHop: next}, err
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
	r.update(h)
	return r, nil
}

func (r *route) update(h *hop) {
	if old := r.hop.Load(); old == nil || *old != *h {
		r.hop.Store(h)
	}
}

func (d *Device) dropRoute(r *route) {
	if r == nil {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if r.users--; r.users == 0 {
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
			r.update(h)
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
	if d.info.SourcePort != 0 {
		f.SrcPort = d.info.SourcePort
	}
	return f
}

// destination is where a connected QP or an address handle sends.
type destination struct {
	route    *route
	flow     wire.Flow
	template atomic.Pointer[template]
}

// template is a destination's headers for one next hop.
type template struct {
	hop       *hop
	path      *port.Path
	multicast bool
}

func newTemplate(flow wire.Flow, h *hop) *template {
	return &template{h, port.NewPath(flow, h.NextHop), flow.Dst.IsMulticast()}
}

// current returns the template, made anew if the next hop has changed.
func (to *destination) current() *template {
	t, h := to.template.Load(), to.route.hop.Load()
	if t == nil || t.hop != h {
		t = newTemplate(to.flow, h)
		to.template.Store(t)
	}
	return t
}

// AH is an address handle, the destination of datagrams.
type AH struct {
	client *Client
	pd     uint32
	number uint32
	to     destination
}

// CreateAH resolves an address.
func (c *Client) CreateAH(pd uint32, a rdma.Address) (*AH, error) {
	r, err := c.dev.useRoute(a)
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	number, ok := c.ahs.Add()
	if !ok {
		c.dev.dropRoute(r)
		return nil, fmt.Errorf("the client has too many address handles: %w", unix.ENOMEM)
	}
	ah := &AH{client: c, pd: pd, number: number}
	ah.to.route, ah.to.flow = r, c.dev.flowOf(a, wire.SourcePort(a.FlowLabel, wire.QPN(number), 1), false)
	c.ahs.Set(number, ah)
	return ah, nil
}

// Number is how a work request names the handle.
func (ah *AH) Number() uint32 { return ah.number }

// Destroy frees the handle, after the datagrams that were posted before have left.
func (ah *AH) Destroy() {
	ah.client.drainDatagrams()
	ah.destroy()
}

func (ah *AH) destroy() {
	c := ah.client
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ahs.Get(ah.number) != nil {
		c.ahs.Delete(ah.number)
		c.dev.dropRoute(ah.to.route)
	}
}

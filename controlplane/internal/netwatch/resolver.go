package netwatch

import (
	"fmt"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/wire"
)

const (
	// resolveTimeout covers the kernel's three solicitations, a second apart.
	resolveTimeout = 3 * time.Second
	// sweepAfter is how many new pairs may be cached before unused ones are dropped.
	sweepAfter = 4096
)

// Resolver finds and caches the next hops of one link.
//
// It runs on events alone. When a neighbour in use goes stale, the kernel says
// so, Stale fires, the owner calls Refresh, and resolving the pair again makes
// the kernel confirm the neighbour. A pair that Refresh does not ask for is
// forgotten, and its neighbour left to expire.
type Resolver struct {
	host   *Host
	stale  chan struct{}
	closed chan struct{}

	mu         sync.Mutex
	pairs      map[pair]*path
	added      int           // pairs since the last sweep
	event      chan struct{} // closed and replaced at each change
	refreshing bool
}

type pair struct {
	src GID
	dst netip.Addr
}

type path struct {
	hop     wire.NextHop
	via     neighbour
	current bool // nothing that it depends on has changed
	unused  int  // calls of Refresh since it was last asked for
}

// NewResolver returns an empty resolver. The caller closes it.
func (h *Host) NewResolver() *Resolver {
	r := &Resolver{host: h, stale: make(chan struct{}, 1), closed: make(chan struct{}), pairs: map[pair]*path{}, event: make(chan struct{})}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.resolvers[r] = struct{}{}
	return r
}

// Close stops the resolver from following the host. Resolve still answers, but
// waits no longer.
func (r *Resolver) Close() {
	close(r.closed)
	r.host.mu.Lock()
	defer r.host.mu.Unlock()
	delete(r.host.resolvers, r)
}

// Stale delivers a value when hops that were handed out may be wrong.
func (r *Resolver) Stale() <-chan struct{} { return r.stale }

// MarkStale makes Stale deliver, for a change that the cache knows nothing of.
func (r *Resolver) MarkStale() { signal(r.stale) }

// Refresh calls resolveAll, which must call Resolve for every pair in use.
// Meanwhile a pair that was resolved before never waits: if it cannot be
// resolved at once, it keeps its hop, so one dead peer does not delay the rest.
func (r *Resolver) Refresh(resolveAll func()) {
	r.mu.Lock()
	r.refreshing, r.added = true, 0
	for _, p := range r.pairs {
		p.unused++
	}
	r.mu.Unlock()

	resolveAll()

	r.mu.Lock()
	defer r.mu.Unlock()
	r.refreshing = false
	for key, p := range r.pairs {
		// One more round is given to a pair that its caller had yet to record.
		if p.unused > 1 {
			delete(r.pairs, key)
		}
	}
}

// Known is Resolve if that would need neither the kernel nor a wait.
func (r *Resolver) Known(src GID, dst netip.Addr) (wire.NextHop, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	p := r.pairs[pair{src, dst}]
	if p == nil || !p.current {
		return wire.NextHop{}, false
	}
	p.unused = 0
	return p.hop, true
}

// Resolve returns the next hop from src to dst. It waits up to three seconds
// for a neighbour that the kernel does not know yet. Its errors wrap an Errno.
func (r *Resolver) Resolve(src GID, dst netip.Addr) (wire.NextHop, error) {
	key := pair{src, dst}
	var timeout <-chan time.Time
	for {
		r.mu.Lock()
		event, old := r.event, r.pairs[key]
		keep := old != nil && r.refreshing
		if old != nil {
			old.unused = 0
			if old.current {
				r.mu.Unlock()
				return old.hop, nil
			}
		}
		r.mu.Unlock()

		p, err := r.lookUp(src, dst)
		if !p.current && keep {
			p.hop = old.hop
		}
		if p.current || keep {
			r.store(key, &p, event)
			return p.hop, nil
		}
		if err != nil {
			return wire.NextHop{}, err
		}

		if timeout == nil {
			timeout = time.After(resolveTimeout)
		}
		select {
		case <-event:
		case <-timeout:
			return wire.NextHop{}, fmt.Errorf("%s does not answer ARP or neighbour discovery on %s: %w", p.via.addr, src.Netdev, unix.EHOSTUNREACH)
		case <-r.closed:
			return wire.NextHop{}, unix.ENODEV
		}
	}
}

// store caches p, which was looked up when r.event was event.
func (r *Resolver) store(key pair, p *path, event chan struct{}) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.pairs[key] == nil {
		r.added++
	}
	r.pairs[key] = p
	if event != r.event { // p may have been out of date before it was cached
		p.current = false
		signal(r.stale)
	}
	if r.added > sweepAfter {
		signal(r.stale)
	}
}

// lookUp asks the kernel once. A path that is not current has no link address.
func (r *Resolver) lookUp(src GID, dst netip.Addr) (p path, err error) {
	state := r.host.State()
	dev := state.ByIndex(src.Index)
	switch {
	case src.Addr.Is4() != dst.Is4():
		return p, fmt.Errorf("%s and %s are of different IP versions: %w", src.Addr, dst, unix.EINVAL)
	case dev == nil || !dev.Up:
		return p, fmt.Errorf("%s is down: %w", src.Netdev, unix.ENETDOWN)
	}
	p.hop = wire.NextHop{SrcMAC: dev.MAC, VLAN: src.VLAN, Priorities: dev.Priorities, Index: dev.Index}
	if dst.IsMulticast() {
		p.hop.DstMAC, p.current = multicastMAC(dst), true
		return p, nil
	}
	if src.Derived {
		return p, fmt.Errorf("%s is not an address of %s: %w", src.Addr, src.Netdev, unix.EADDRNOTAVAIL)
	}
	// The kernel does not answer its own ARP requests.
	if peer := state.Owner(dst); peer != nil && peer.Ethernet {
		p.hop.DstMAC, p.current = peer.MAC, true
		return p, nil
	}

	route, err := r.host.Route(src.Addr, dst, dev.Index)
	if err != nil {
		return p, fmt.Errorf("%s: %w", dev.Name, err)
	}
	p.hop.HopLimit = r.host.hopLimit(route, dev, dst)
	if dev.NoARP || !dev.Ethernet {
		p.hop.DstMAC, p.current = dev.MAC, true
		return p, nil
	}
	p.via = neighbour{dev.Index, dst}
	if route.Gateway.IsValid() {
		p.via.addr = route.Gateway
	}
	p.hop.DstMAC, p.current, err = r.host.neighbourMAC(p.via)
	return p, err
}

func (r *Resolver) routesChanged() { r.invalidate(func(*path) bool { return true }) }

func (r *Resolver) neighbourChanged(n neighbour) {
	r.invalidate(func(p *path) bool { return p.via == n })
}

func (r *Resolver) invalidate(affected func(*path) bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	close(r.event)
	r.event = make(chan struct{})
	for _, p := range r.pairs {
		if affected(p) {
			p.current = false
			signal(r.stale)
		}
	}
}

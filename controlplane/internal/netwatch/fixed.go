package netwatch

import (
	"fmt"
	"net/netip"

	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// Fixed returns a host of which the kernel knows nothing. It has one interface that never changes, on which every address is near.
func Fixed(iface Interface) *Host {
	iface.NoARP, iface.Up, iface.Ethernet = true, true, true
	h := &Host{fixed: &iface, ns: netns.None(), resolvers: map[*Resolver]struct{}{}, closed: make(chan struct{})}
	h.state.Store(NewState(&iface))
	return h
}

func (h *Host) fixedRoute(dst netip.Addr) (Route, error) {
	for _, addr := range h.fixed.Addrs {
		if addr.Is4() == dst.Is4() {
			return Route{Index: h.fixed.Index, Src: addr, HopLimit: 64}, nil
		}
	}
	return Route{}, fmt.Errorf("no route to %s: %w", dst, unix.ENETUNREACH)
}

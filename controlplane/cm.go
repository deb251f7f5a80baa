package controlplane

import (
	"net/netip"
	"slices"

	"github.com/roced/roced/controlplane/internal/ucm"
	"github.com/roced/roced/controlplane/internal/uverbs"
	"github.com/roced/roced/dataplane"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

const madHopLimit = 64

// cmConfig gives the connection manager its ways to the link and to the host's network.
func (s *software) cmConfig(guid uint64, verbs *uverbs.Server) ucm.LinkConfig {
	return ucm.LinkConfig{
		Name: s.name, GUID: guid, MaxReadDepth: dataplane.MaxRdAtomic, Send: s.sendMADs, SendNow: s.sendMADsNow,
		Reach: func(src, dst netip.Addr) error {
			_, err := s.resolve(src, dst)
			return err
		},
		Reached: func(src, dst netip.Addr) bool {
			_, known := s.knownHop(src, dst)
			return known
		},
		Received: func(qpn uint32) bool {
			qp, ok := verbs.QP(s.name, wire.QPN(qpn))
			return ok && qp.Status.Stats.RcvdPackets > 0
		},
	}
}

// knownHop never blocks. The link's own addresses need no hop.
func (s *software) knownHop(src, dst netip.Addr) (dataplane.NextHop, bool) {
	gids := s.port.Load().gids
	index := gids.Find(src)
	if own := gids.Find(dst) >= 0; own || index < 0 {
		return dataplane.NextHop{}, own
	}
	hop, known := s.resolver.Known(gids[index], dst)
	return dataplane.NextHop(hop), known
}

func madAddress(src, dst netip.Addr) rdma.Address {
	return rdma.Address{Src: src, Dst: dst, HopLimit: madHopLimit}
}

func (s *software) sendMADs(src, dst netip.Addr, mads [][]byte) (err error) {
	hop, known := s.knownHop(src, dst)
	if !known {
		if hop, err = s.resolve(src, dst); err != nil {
			return err
		}
	}
	return s.device.SendMADs(madAddress(src, dst), hop, mads)
}

func (s *software) sendMADsNow(src, dst netip.Addr, mads [][]byte) bool {
	hop, known := s.knownHop(src, dst)
	return known && s.device.SendMADs(madAddress(src, dst), hop, mads) == nil
}

// route tells the CM by which interface, and from which address, dst is reached.
func (n *Node) route(src, dst netip.Addr, index int) (ucm.Route, error) {
	state := n.host.State()
	owner := state.ByIndex(index)
	if owner == nil || !slices.Contains(owner.Addrs, dst) {
		owner = state.Owner(dst)
	}
	if owner != nil {
		return ucm.Route{Source: dst, Index: owner.Index}, nil
	}
	if bound := state.Owner(src); index == 0 && bound != nil {
		index = bound.Index
	}
	found, err := n.host.RecentRoute(src, dst, index)
	route := ucm.Route{Source: found.Src, Index: found.Index}
	if src.IsValid() {
		route.Source = src
	}
	if found.MTU != 0 {
		route.PathMTU = max(dataplane.PathMTU(found.MTU), rdma.MTU256).Bytes()
	}
	return route, err
}

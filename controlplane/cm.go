package controlplane

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/cm"
	"github.com/roced/roced/controlplane/internal/session"
	"github.com/roced/roced/controlplane/internal/ucm"
	"github.com/roced/roced/controlplane/internal/uverbs"
	"github.com/roced/roced/dataplane"
	"github.com/roced/roced/internal/nic"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

func (n *Node) newCM() *ucm.Service {
	return ucm.New(ucm.Config{
		Route: n.route, HasAddress: func(ip netip.Addr) bool { return n.host.State().Owner(ip) != nil },
		Faults: n.faults, Limits: n.config.Limits, Log: n.log,
	})
}

// cmConfig gives the connection manager its ways to the link and to the host's network.
func (s *software) cmConfig(guid uint64, verbs *uverbs.Server) ucm.LinkConfig {
	return ucm.LinkConfig{
		Name: s.name, Interface: s.config.Interface, GUID: guid, NextHop: s.madSender,
		MaxReadDepth: uint8(s.nic.Clip(nic.ReadsIn, dataplane.MaxRdAtomic)),
		DeviceIndex:  func() uint32 { return verbs.DeviceIndex(s.name) },
		QPOwner:      func(qpn wire.QPN) (ucm.Owner, bool) { return verbs.QPOwner(s.name, qpn) },
		Lingers:      func(qpn wire.QPN) bool { return verbs.Lingers(s.name, qpn) },
		Received: func(qpn wire.QPN) bool {
			qp, ok := verbs.QP(s.name, qpn)
			return ok && qp.Status.Stats.RcvdPackets > 0
		},
	}
}

// knownHop never blocks. The link's own addresses need no hop.
func (s *software) knownHop(src, dst netip.Addr) (wire.NextHop, bool) {
	gids := s.port.Load().gids
	index := gids.Find(src)
	if own := gids.Find(dst) >= 0; own || index < 0 {
		return wire.NextHop{}, own
	}
	return s.resolver.Known(gids[index], dst)
}

// madSender is ucm.LinkConfig.NextHop.
func (s *software) madSender(src, dst netip.Addr, wait bool) (_ ucm.Sender, err error) {
	hop, known := s.knownHop(src, dst)
	if !known && !wait {
		return nil, unix.EAGAIN
	}
	if !known {
		hop, err = s.resolve(src, dst)
		if err != nil {
			return nil, err
		}
	}
	return func(mads [][]byte) error {
		return s.device.SendMADs(rdma.Address{Src: src, Dst: dst, HopLimit: cm.HopLimit}, hop, mads)
	}, nil
}

// openCM is the session.Opener for abi.FileCM.
func (n *Node) openCM(s *session.Session, hello *session.Call) (session.File, error) {
	return session.OpenChannel(hello, func(ready func(bool), flush func()) session.Channel {
		channel := n.cm.Open(s.Peer.Process, s.Peer.Comm, s.Token, ready, flush)
		channel.Trace(n.traces.Join(s.Hello.Trace, s.Peer.PID, s.Peer.Comm))
		return channel
	})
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
	found, err := n.host.Route(src, dst, index)
	route := ucm.Route{Source: found.Src, Index: found.Index}
	if src.IsValid() {
		route.Source = src
	}
	if found.MTU != 0 {
		route.PathMTU = max(rdma.PathMTU(found.MTU), rdma.MTU256).Bytes()
	}
	return route, err
}

func (n *Node) netlinkCMIDs() (ids []uverbs.CMID) {
	for _, e := range n.cm.Entries() {
		ids = append(ids, uverbs.CMID{ID: e.ID, QPN: e.LocalQPN, Link: e.Link, Space: e.Space, State: e.State, Src: e.Local, Dst: e.Remote, PID: e.Owner.PID})
	}
	return ids
}

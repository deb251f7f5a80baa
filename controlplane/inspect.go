package controlplane

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/roced/roced/controlplane/internal/adminapi"
	"github.com/roced/roced/controlplane/internal/offload"
	"github.com/roced/roced/controlplane/internal/quota"
	"github.com/roced/roced/controlplane/internal/session"
	"github.com/roced/roced/controlplane/internal/uverbs"
	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/fault"
	"github.com/roced/roced/internal/linkmode"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// device is the name under which programs find the link.
func (l *link) device() string {
	if l.hardware != nil {
		return l.hardware.port.Device
	}
	return l.name
}

// Links describes every configured link.
func (n *Node) Links() []admin.Link {
	links, _ := n.selectLinks(admin.Filter{})
	return links
}

func (n *Node) selectLinks(f admin.Filter) ([]admin.Link, error) {
	return collect(n, f, func(l *link) ([]admin.Link, error) { return []admin.Link{n.describe(l)}, nil })
}

// collect joins what list says of each link that f selects. The result is never
// nil, so that it is an array in JSON.
func collect[T any](n *Node, f admin.Filter, list func(*link) ([]T, error)) ([]T, error) {
	n.mu.RLock()
	defer n.mu.RUnlock()
	all, found := []T{}, f.Link == ""
	var names []string
	for _, l := range n.links {
		names = append(names, fmt.Sprintf("%s (%s)", l.device(), l.config.Interface))
		if f.Link != "" && f.Link != l.device() && f.Link != l.config.Interface {
			continue
		}
		items, err := list(l)
		if err != nil {
			return nil, err
		}
		all, found = append(all, items...), true
	}
	if !found {
		return nil, adminapi.Refuse(http.StatusNotFound, "no link is named %q; there are %s", f.Link, strings.Join(names, ", "))
	}
	return all, nil
}

func (n *Node) describe(l *link) admin.Link {
	d := admin.Link{
		Name: l.device(), Port: 1, Netdev: l.config.Interface, Offload: l.config.Offload, Reason: l.reason,
		State: admin.StateAbsent, Backend: admin.BackendNone, XDPMode: string(linkmode.Off), GIDs: []admin.GID{},
	}
	if l.iface == nil {
		return d
	}
	d.MAC, d.MTU = l.iface.HardwareAddr(), l.iface.MTU
	states := map[bool]string{true: admin.StateActive, false: admin.StateDown}
	switch s, h := l.software, l.hardware; {
	case s != nil:
		port, info := s.shown.Load(), s.device.Info()
		d.State, d.ActiveMTU = states[port.active], port.mtu.Bytes()
		health := s.health.Load()
		d.Fallback, d.Problem = health.fallback, health.problem
		if port.active && d.Problem != "" {
			d.State = admin.StateImpaired
		}
		d.Backend, d.XDPMode = info.Backend, string(info.Mode)
		d.Trains, d.ZeroCopy, d.Queues, d.Workers = info.Trains, info.ZeroCopy, info.Queues, info.Workers
		for _, f := range n.faults.List() {
			if f.State != fault.Ended {
				d.Faults = append(d.Faults, f.Fault)
			}
		}
		for index, gid := range port.gids {
			if gid.Addr.IsValid() {
				d.GIDs = append(d.GIDs, admin.GID{Index: index, Addr: gid.Addr, Netdev: gid.Netdev, VLAN: gid.VLAN})
			}
		}
	case h != nil:
		d.State, d.ActiveMTU = states[h.port.Active], rdma.PathMTU(d.MTU).Bytes()
		d.Backend, d.Driver, d.Port = admin.BackendHardware, h.port.Driver, int(h.port.Number)
		for _, gid := range h.gids {
			entry := admin.GID{Index: gid.Index, Addr: gid.Addr, Netdev: gid.Netdev}
			if owner := n.host.State().ByIndex(gid.Ifindex); owner != nil {
				entry.VLAN = owner.VLAN
			}
			d.GIDs = append(d.GIDs, entry)
		}
	default:
		d.State = admin.StateFailed
	}
	return d
}

// Stats returns the counters of the links that match f.
func (n *Node) Stats(f admin.Filter) ([]admin.Stats, error) {
	return collect(n, f, func(l *link) (_ []admin.Stats, err error) {
		stats := admin.Stats{Link: l.device(), Netdev: l.config.Interface, Counters: map[string]uint64{}}
		switch {
		case l.software != nil:
			for _, c := range l.software.counters() {
				stats.Counters[c.Name] = c.Value
			}
		case l.hardware != nil:
			stats.Counters, err = ask(n, n.kernel.Counters, l.hardware)
		default:
			return nil, nil
		}
		return []admin.Stats{stats}, err
	})
}

func (n *Node) qps(f admin.Filter) ([]admin.QP, error) {
	var all []uverbs.QPInfo
	if f.QPN == 0 {
		all = n.verbs.QPs()
	}
	return collect(n, f, func(l *link) (list []admin.QP, err error) {
		if l.hardware != nil {
			list, err = n.hardwareQPs(l)
			list = slices.DeleteFunc(list, func(qp admin.QP) bool { return f.QPN != 0 && qp.LQPN != f.QPN })
		} else if qp, ok := n.verbs.QP(l.name, wire.QPN(f.QPN)); ok {
			list = append(list, describeQP(l, qp))
		}
		for _, qp := range all {
			if qp.Link == l.name {
				list = append(list, describeQP(l, qp))
			}
		}
		slices.SortFunc(list, func(a, b admin.QP) int { return cmp.Compare(a.LQPN, b.LQPN) })
		return list, err
	})
}

func describeQP(l *link, qp uverbs.QPInfo) admin.QP {
	status, attr := qp.Status, qp.Status.Attr
	access := []string{}
	for _, right := range []struct {
		bit  rdma.Access
		name string
	}{{rdma.AccessRemoteWrite, "remote_write"}, {rdma.AccessRemoteRead, "remote_read"}, {rdma.AccessRemoteAtomic, "remote_atomic"}} {
		if attr.Access&right.bit != 0 {
			access = append(access, right.name)
		}
	}
	var migState string
	if attr.AltAddress.Dst.IsValid() {
		migState = attr.MigState.String()
	}
	return admin.QP{
		Link: l.name, Netdev: l.config.Interface, LQPN: uint32(qp.Number), RQPN: uint32(attr.DestQP),
		Type: qp.Type.String(), State: attr.State.String(), SQPSN: uint32(attr.SQPSN), RQPSN: uint32(attr.RQPSN),
		PID: qp.Owner.PID, Command: qp.Owner.Comm,
		Detail: &admin.QPDetail{
			Src: attr.Address.Src, Dst: attr.Address.Dst, PathMTU: attr.PathMTU.Bytes(),
			AltSrc: attr.AltAddress.Src, AltDst: attr.AltAddress.Dst, MigState: migState,
			TrafficClass: attr.Address.TrafficClass, HopLimit: attr.Address.HopLimit, QKey: attr.QKey, Access: access,
			Timeout: attr.Timeout, RetryCount: attr.RetryCount, RNRRetry: attr.RNRRetry, MinRNRTimer: attr.MinRNRTimer,
			MaxRdAtomic: attr.MaxRdAtomic, MaxDestRdAtomic: attr.MaxDestRdAtomic,
			SendDepth: qp.Caps.MaxSendWR, RecvDepth: qp.Caps.MaxRecvWR, SendQueued: status.SendQueued, RecvQueued: status.RecvQueued,
			SRQ: qp.SRQ, Oldest: status.Oldest, Worker: status.Worker, Window: status.Window, RTTMicros: float64(status.RTT) / float64(time.Microsecond),
			LastError: status.LastError, LastCause: status.Failure, Counters: admin.QPCounters(status.Stats),
		},
	}
}

func (n *Node) killQP(f admin.Filter, byUID uint32) (admin.QP, error) {
	if f.QPN == 0 {
		return admin.QP{}, adminapi.Refuse(http.StatusBadRequest, "give the number of the QP to kill")
	}
	qps, err := n.qps(f)
	switch {
	case err != nil:
		return admin.QP{}, err
	case len(qps) == 0:
		return admin.QP{}, adminapi.Refuse(http.StatusNotFound, "no QP has the number %d", f.QPN)
	case len(qps) > 1:
		return admin.QP{}, adminapi.Refuse(http.StatusConflict, "%s and %s both have a QP %d; name the link", qps[0].Link, qps[1].Link, f.QPN)
	case qps[0].Detail == nil:
		return admin.QP{}, adminapi.Refuse(http.StatusConflict, "QP %d belongs to the kernel device %s, which lets only its owner change it; end process %d", f.QPN, qps[0].Link, qps[0].PID)
	}
	qp := qps[0]
	why := fmt.Sprintf("killed through the admin API by uid %d", byUID)
	if err := n.verbs.KillQP(qp.Link, wire.QPN(f.QPN), why); err != nil {
		return admin.QP{}, adminapi.Refuse(http.StatusNotFound, "%v", err)
	}
	// Its owner may destroy it at once, so it is not looked up again.
	qp.State, qp.Detail.LastError = rdma.QPError.String(), why
	return qp, nil
}

func (n *Node) cmIDs(f admin.Filter) ([]admin.CMID, error) {
	entries, names, wildcards := n.cm.Entries(), commands{}, true
	for _, h := range n.verbs.Holders() {
		names[h.Owner.PID] = h.Owner.Comm
	}
	return collect(n, f, func(l *link) (list []admin.CMID, _ error) {
		if l.hardware != nil {
			return n.hardwareCM(l)
		}
		for _, e := range entries {
			if e.Link == l.name || e.Link == "" && wildcards {
				list = append(list, admin.CMID{
					Link: e.Link, State: strings.ToUpper(e.State), PortSpace: strings.ToUpper(e.Space), Src: e.Local, Dst: e.Remote,
					LQPN: e.LocalQPN, RQPN: e.RemoteQPN, PID: e.Owner.PID, Command: names.of(offload.Owner{PID: e.Owner.PID}),
				})
			}
		}
		wildcards = false // they are listed once
		return list, nil
	})
}

func (n *Node) resources(f admin.Filter) ([]admin.Resources, error) {
	type process struct {
		pid int
		uid uint32
	}
	type holdings struct {
		command string
		used    quota.Usage
		cmIDs   int
	}
	holders, ids := n.verbs.Holders(), n.cm.Entries()
	return collect(n, f, func(l *link) (list []admin.Resources, err error) {
		sums := map[process]*holdings{}
		sum := func(owner session.Process) *holdings {
			p := process{owner.PID, owner.UID}
			sums[p] = cmp.Or(sums[p], new(holdings))
			return sums[p]
		}
		for _, h := range holders {
			if h.Link == l.name {
				s := sum(h.Owner.Process)
				s.command = h.Owner.Comm
				s.used.Add(h.Used)
			}
		}
		for _, id := range ids {
			if id.Link == l.name || id.Link == "" && l.software != nil {
				sum(id.Owner).cmIDs++
			}
		}
		if l.hardware != nil {
			list, err = n.hardwareResources(l)
		}
		for p, s := range sums {
			u := &s.used
			if u[quota.Connections] == 0 {
				s.command = commands{}.of(offload.Owner{PID: p.pid})
			}
			list = append(list, admin.Resources{
				Link: l.name, PID: p.pid, UID: int(p.uid), Command: s.command, Contexts: int(u[quota.Connections]), CMIDs: s.cmIDs,
				PDs: int(u[quota.Domains]), CQs: int(u[quota.CompletionQueues]), QPs: int(u[quota.QueuePairs]), SRQs: int(u[quota.SharedQueues]),
				MRs: int(u.Regions()), MWs: int(u[quota.Windows]), AHs: int(u[quota.AddressHandles]),
				RegionBytes: uint64(u[quota.RegionBytes]), RingBytes: uint64(u[quota.RingBytes]), DeviceBytes: uint64(u[quota.DeviceBytes]),
			})
		}
		slices.SortFunc(list, func(a, b admin.Resources) int { return cmp.Or(a.PID-b.PID, cmp.Compare(a.Command, b.Command)) })
		return list, err
	})
}

func (n *Node) openTaps(f admin.Filter) ([]adminapi.Source, error) {
	sources, err := collect(n, f, func(l *link) ([]adminapi.Source, error) {
		if l.software == nil {
			return nil, nil
		}
		return []adminapi.Source{l.tap(f)}, nil
	})
	if err == nil && len(sources) == 0 {
		err = adminapi.Refuse(http.StatusConflict, "no packets pass through roced there: the link is hardware or not served; see 'rocectl link'")
	}
	return sources, err
}

func (l *link) tap(f admin.Filter) adminapi.Source {
	return adminapi.Source{Link: l.name, Netdev: l.config.Interface, Tap: l.software.device.Tap(wire.QPN(f.QPN), f.Outbound)}
}

func (n *Node) tapLaterLinks(f admin.Filter, add func(adminapi.Source)) (stop func()) {
	opened := func(l *link) { add(l.tap(f)) }
	n.publish(func() { n.onOpened[&opened] = true })
	return func() { n.publish(func() { delete(n.onOpened, &opened) }) }
}

func (n *Node) newAPI() *adminapi.API {
	return adminapi.New(adminapi.Node{
		Config: n.currentConfig, Links: n.selectLinks, QPs: n.qps, Stats: n.Stats, CMIDs: n.cmIDs, Resources: n.resources,
		KillQP: n.killQP, OpenTaps: n.openTaps, TapLaterLinks: n.tapLaterLinks, Metrics: metricsHandler(n.log, collector{n}), Log: n.log,
		Waits: func() []cause.Wait { return append(n.verbs.Waits(), n.cm.Waits()...) }, FaultHistory: n.faults.History, Traces: &n.traces,
		Faults: n.Faults, AddFaults: n.AddFaults, ClearFaults: n.ClearFaults,
	})
}

package controlplane

import (
	"cmp"
	"fmt"
	"os"
	"strings"

	"github.com/roced/roced/controlplane/internal/netwatch"
	"github.com/roced/roced/controlplane/internal/offload"
	"github.com/roced/roced/controlplane/internal/uverbs"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/rdma"
)

// hardware is a link that a kernel device owns. roced only reports on it. A
// value is never changed.
type hardware struct {
	port    offload.Port
	gids    []abi.GID
	listing *uverbs.Link // nil while another link lists the same device
}

func (n *Node) serveHardware(l *link, iface *netwatch.Interface, port offload.Port, reason string) {
	h := &hardware{port: port}
	if old := l.hardware; old != nil && old.port.Index == port.Index && old.port.Device == port.Device {
		h.listing = old.listing
	} else {
		n.closeBackend(l, reason)
		n.log.Info("link served", "netdev", iface.Name, "device", port.Device, "backend", admin.BackendHardware, "reason", reason)
	}
	for _, gid := range n.kernel.GIDs(port) {
		if owner := n.host.State().ByName(gid.Netdev); owner != nil {
			h.gids = append(h.gids, abi.GID{Index: gid.Index, Addr: gid.Addr, Netdev: gid.Netdev, Ifindex: owner.Index})
		}
	}

	state := uverbs.Port{Active: port.Active, MTU: rdma.PathMTU(iface.MTU), GIDs: h.gids}
	var err error
	if h.listing == nil {
		h.listing, err = n.verbs.AddLink(uverbs.LinkConfig{Name: port.Device, Netdev: iface.Name, GUID: port.GUID, Port: state})
	} else {
		err = h.listing.Update(state)
	}
	if err != nil {
		n.log.Debug("listing a hardware link", "netdev", iface.Name, "err", err)
	}
	n.publish(func() { l.hardware, l.iface = h, iface })
}

func (h *hardware) close(cause string) {
	if h.listing != nil {
		h.listing.Remove(cause)
	}
}

// ask runs a query of the kernel in the node's network namespace.
func ask[T any](n *Node, query func(offload.Port) (T, error), h *hardware) (result T, err error) {
	err = n.host.Do(func() error {
		result, err = query(h.port)
		return err
	})
	return result, err
}

func (n *Node) hardwareQPs(l *link) ([]admin.QP, error) {
	qps, err := ask(n, n.kernel.QPs, l.hardware)
	names := commands{}
	var list []admin.QP
	for _, qp := range qps {
		list = append(list, admin.QP{
			Link: l.device(), Netdev: l.config.Interface, LQPN: qp.LQPN, RQPN: qp.RQPN, Type: qp.Type, State: qp.State,
			SQPSN: qp.SQPSN, RQPSN: qp.RQPSN, PID: qp.PID, Command: names.of(qp.Owner),
		})
	}
	return list, err
}

func (n *Node) hardwareCM(l *link) ([]admin.CMID, error) {
	ids, err := ask(n, n.kernel.CMIDs, l.hardware)
	if err != nil {
		return nil, err
	}
	qps, err := ask(n, n.kernel.QPs, l.hardware)
	peers := map[uint32]uint32{}
	for _, qp := range qps {
		peers[qp.LQPN] = qp.RQPN
	}
	names := commands{}
	var list []admin.CMID
	for _, id := range ids {
		list = append(list, admin.CMID{
			Link: l.device(), State: id.State, PortSpace: id.PortSpace, Src: id.Src, Dst: id.Dst,
			LQPN: id.LQPN, RQPN: peers[id.LQPN], PID: id.PID, Command: names.of(id.Owner),
		})
	}
	return list, err
}

func (n *Node) hardwareResources(l *link) ([]admin.Resources, error) {
	usage, err := ask(n, n.kernel.Usage, l.hardware)
	var list []admin.Resources
	for owner, u := range usage {
		list = append(list, admin.Resources{
			Link: l.device(), PID: owner.PID, UID: -1, Command: commands{}.of(owner),
			Contexts: u.Contexts, PDs: u.PDs, CQs: u.CQs, QPs: u.QPs, SRQs: u.SRQs, MRs: u.MRs, CMIDs: u.CMIDs, RegionBytes: u.RegionBytes,
		})
	}
	return list, err
}

// commands remembers the names of processes for the length of one listing.
type commands map[int]string

// of returns "" for a process that has gone or is hidden from us.
func (c commands) of(owner offload.Owner) string {
	if _, known := c[owner.PID]; !known {
		name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", owner.PID))
		c[owner.PID] = strings.TrimSuffix(string(name), "\n")
	}
	return cmp.Or(owner.Kernel, c[owner.PID])
}

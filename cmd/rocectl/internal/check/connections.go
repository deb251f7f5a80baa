package check

import (
	"cmp"
	"encoding/binary"
	"net/netip"
	"syscall"
	"time"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
)

// cmID is an ID of rdma_cm, and the latest step that its program has taken with it.
type cmID struct {
	user   *process
	remote netip.AddrPort
	site   *site
	what   string
	at     time.Time
}

var cmCalls = map[abi.UCMCommand]string{
	abi.UCMCreateID: "rdma_create_id", abi.UCMDestroyID: "rdma_destroy_id", abi.UCMMigrateID: "rdma_migrate_id",
	abi.UCMBindIP: "rdma_bind_addr", abi.UCMBindAddr: "rdma_bind_addr", abi.UCMSetOption: "rdma_set_option",
	abi.UCMResolveIP: "rdma_resolve_addr", abi.UCMResolveAddr: "rdma_resolve_addr", abi.UCMResolveRoute: "rdma_resolve_route",
	abi.UCMListen: "rdma_listen", abi.UCMConnect: "rdma_connect", abi.UCMAccept: "rdma_accept", abi.UCMReject: "rdma_reject",
	abi.UCMJoinIPMcast: "rdma_join_multicast", abi.UCMJoinMcast: "rdma_join_multicast", abi.UCMLeaveMcast: "rdma_leave_multicast",
	abi.UCMDisconnect: "rdma_disconnect", abi.UCMNotify: "rdma_notify",
}

// followCM is given a command of rdma_cm.
func (c *Checker) followCM(p *process, raw []byte, cmd *command) {
	number := decode[abi.UCMHeader](raw).Command
	body := raw[min(len(raw), binary.Size(abi.UCMHeader{})):]
	if cmd.errno != 0 {
		// Programs disconnect and notify whatever the state, as the manual tells them to.
		if f := cmd.refusal(cmCalls[number]); cmCalls[number] != "" && (f.Kind == cause.Injected || number != abi.UCMDisconnect && number != abi.UCMNotify) {
			c.nameFault(f, p, "", nil)
			c.report.add(p, f)
		}
		return
	}
	ids := p.node.ids
	step := func(handle uint32, what string) *cmID {
		id := cmp.Or(ids[handle], new(cmID))
		ids[handle], id.user, id.site, id.what, id.at = id, p, cmd.site, what, time.Now()
		return id
	}
	switch number {
	case abi.UCMResolveIP:
		req := decode[abi.UCMResolveCmd](body)
		step(req.ID, "resolved").remote = req.Dst.AddrPort()
	case abi.UCMResolveAddr:
		req := decode[abi.UCMResolveAddrCmd](body)
		step(req.ID, "resolved").remote = req.Dst.IP().AddrPort()
	case abi.UCMListen:
		step(decode[abi.UCMArgCmd](body).ID, "the program listens")
	case abi.UCMConnect:
		step(decode[abi.UCMConnectCmd](body).ID, "asked for")
	case abi.UCMAccept:
		step(decode[abi.UCMAcceptCmd](body).ID, "accepted")
	case abi.UCMDestroyID:
		delete(ids, decode[abi.UCMIDCmd](body).ID)
	case abi.UCMGetEvent:
		if e := decode[abi.UCMEventResp](cmd.data); e.Type == rdma.CMConnectRequest {
			step(e.ID, "the request was read")
		} else if id := ids[e.ID]; id != nil {
			c.cmEvent(id, e)
		}
	}
}

// cmEvent only warns, since many programs try until their peer is there.
func (c *Checker) cmEvent(id *cmID, e abi.UCMEventResp) {
	var kind cause.Kind
	text := syscall.Errno(-e.Status).Error()
	switch {
	case e.Type == rdma.CMRejected:
		kind, text = cause.CMRejected, cause.Rejection(int(e.Status))
	case e.Type == rdma.CMUnreachable && e.Status > 0:
		kind, text = cause.CMRejected, "nothing listens for datagram lookups on that port, or its program refused"
	case e.Type == rdma.CMUnreachable || e.Type == rdma.CMConnectError:
		kind = cause.CMNoAnswer
	case e.Type == rdma.CMAddrError || e.Type == rdma.CMRouteError:
		kind = cause.BadAddress
	default:
		return
	}
	with := "a connection"
	if id.remote.IsValid() {
		with = "the connection to " + id.remote.String()
	}
	f := warning(kind, "%s failed with the event %v: %s", with, e.Type, text).at(id.site, id.what).about(text)
	if kind == cause.BadAddress {
		f.fix("give an address that a host has, and that is reached by an interface with an RDMA device")
	}
	var local netip.Addr
	if links := id.user.node.refreshed().links; len(links) == 1 {
		for _, gid := range links[0].GIDs {
			if gid.Addr.Is4() == id.remote.Addr().Is4() && !gid.Addr.IsLinkLocalUnicast() {
				local = gid.Addr
			}
		}
	}
	c.blame(f, c.troubleOf(id.user, kind, local, id.remote.Addr(), id.at.Add(-patience)))
	c.report.add(id.user, f)
}

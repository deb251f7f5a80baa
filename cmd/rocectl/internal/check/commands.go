package check

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/nic"
	"github.com/roced/roced/internal/rdma"
)

// command is a verbs command with its reply.
type command struct {
	abi.Request
	site    *site
	errno   syscall.Errno
	data    []byte
	text    string
	memlock uint64 // RLIMIT_MEMLOCK, in a registration
	mayLock bool   // the process is exempt from it
}

// decode reads as much of a struct as is there, since extended commands grow from release to release.
func decode[T any](b []byte) (v T) {
	const longest = 512
	padded := make([]byte, longest)
	copy(padded, b)
	_ = abi.Unmarshal(padded, &v) // it fits
	return v
}

// verb describes a command: its name in libibverbs, and what it destroys.
type verb struct {
	name, destroys string
	hasResponse    bool // a pointer leads the handle
}

var verbs = map[abi.Command]verb{
	abi.CmdGetContext: {name: "ibv_open_device"}, abi.CmdQueryDevice: {name: "ibv_query_device"}, abi.CmdQueryPort: {name: "ibv_query_port"},
	abi.CmdAllocPD: {name: "ibv_alloc_pd"}, abi.CmdDeallocPD: {"ibv_dealloc_pd", nounPD, false},
	abi.CmdRegMR: {name: "ibv_reg_mr"}, abi.CmdReregMR: {name: "ibv_rereg_mr"}, abi.CmdDeregMR: {"ibv_dereg_mr", nounRegion, false},
	abi.CmdAllocMW: {name: "ibv_alloc_mw"}, abi.CmdDeallocMW: {"ibv_dealloc_mw", nounWindow, false},
	abi.CmdCreateAH: {name: "ibv_create_ah"}, abi.CmdDestroyAH: {"ibv_destroy_ah", nounAH, false},
	abi.CmdCreateCompChannel: {name: "ibv_create_comp_channel"},
	abi.CmdCreateCQ:          {name: "ibv_create_cq"}, abi.CmdResizeCQ: {name: "ibv_resize_cq"}, abi.CmdDestroyCQ: {"ibv_destroy_cq", nounCQ, true},
	abi.CmdCreateSRQ: {name: "ibv_create_srq"}, abi.CmdCreateXSRQ: {name: "ibv_create_srq_ex"}, abi.CmdModifySRQ: {name: "ibv_modify_srq"},
	abi.CmdQuerySRQ: {name: "ibv_query_srq"}, abi.CmdDestroySRQ: {"ibv_destroy_srq", nounSRQ, true},
	abi.CmdCreateQP: {name: "ibv_create_qp"}, abi.CmdModifyQP: {name: "ibv_modify_qp"}, abi.CmdQueryQP: {name: "ibv_query_qp"},
	abi.CmdDestroyQP:   {"ibv_destroy_qp", nounQP, true},
	abi.CmdAttachMcast: {name: "ibv_attach_mcast"}, abi.CmdDetachMcast: {name: "ibv_detach_mcast"},
	abi.CmdAllocTD: {name: "ibv_alloc_td"}, abi.CmdDeallocTD: {"ibv_dealloc_td", nounTD, false}, abi.CmdAllocParentDomain: {name: "ibv_alloc_parent_domain"},
	abi.CmdAllocDM: {name: "ibv_alloc_dm"}, abi.CmdFreeDM: {"ibv_free_dm", nounDM, false}, abi.CmdRegDMMR: {name: "ibv_reg_dm_mr"},
	abi.CmdRegDmabufMR: {name: "ibv_reg_dmabuf_mr"}, abi.CmdModerateCQ: {name: "ibv_modify_cq"}, abi.CmdQueryPortSpeed: {name: "ibv_query_port_speed"},
	abi.CmdOpenXRCD: {name: "ibv_open_xrcd"}, abi.CmdCloseXRCD: {"ibv_close_xrcd", nounXRCD, false}, abi.CmdOpenQP: {name: "ibv_open_qp"},
}

func (cmd *command) verb() verb {
	v := verbs[cmd.Command&^abi.CmdExtended]
	v.name = cmp.Or(v.name, fmt.Sprintf("the verb with command %#x", uint32(cmd.Command)))
	return v
}

// victim returns what the command destroys.
func (cmd *command) victim() objectID {
	v := cmd.verb()
	if v.hasResponse {
		return objectID{v.destroys, decode[abi.ObjectCmd](cmd.Body).Handle}
	}
	return objectID{v.destroys, decode[abi.HandleCmd](cmd.Body).Handle}
}

// destination returns the address in a command that has one.
func (cmd *command) destination() netip.Addr {
	if cmd.Command == abi.CmdCreateAH {
		return netip.AddrFrom16(decode[abi.CreateAHCmd](cmd.Body).DGID).Unmap()
	}
	return decode[abi.ModifyQPCmd](cmd.Body).Dest.Address().Dst
}

// keyTagBits are the low bits of a window's key, which each bind changes.
const keyTagBits = 8

// follow keeps a device's records in step with its commands.
func (c *Checker) follow(d *device, cmd *command) {
	if cmd.Command == abi.CmdRegMR && c.judgeIOVA(d, cmd) && cmd.errno != 0 {
		return
	}
	if cmd.Command == abi.CmdRegDmabufMR && cmd.errno == unix.EBADF && decode[abi.RegMRCmd](cmd.Body).Length == 0 {
		return // libraries ask in this way whether a device has the verb
	}
	if cmd.errno != 0 {
		c.refused(d, cmd)
		return
	}
	handle := decode[abi.HandleResp](cmd.data).Handle
	switch cmd.Command {
	case abi.CmdQueryDevice, abi.CmdExQueryDevice:
		d.noteLimits(decode[abi.QueryDeviceResp](cmd.data))
	case abi.CmdAllocPD:
		d.add(nounPD, handle, cmd.site)
	case abi.CmdAllocParentDomain:
		req := decode[abi.ParentDomainCmd](cmd.Body)
		d.add(nounPD, handle, cmd.site, objectID{nounPD, req.PDHandle}, objectID{nounTD, req.TDHandle})
	case abi.CmdAllocTD:
		d.add(nounTD, handle, cmd.site)
	case abi.CmdOpenXRCD:
		d.add(nounXRCD, handle, cmd.site)
	case abi.CmdOpenQP: // findings name its creator
		d.add(nounQP, handle, cmd.site, objectID{nounXRCD, decode[abi.OpenQPCmd](cmd.Body).PDHandle})
	case abi.CmdAllocDM:
		d.add(nounDM, handle, cmd.site)
	case abi.CmdAllocMW:
		d.windows[decode[abi.AllocMWResp](cmd.data).RKey>>keyTagBits] = d.add(nounWindow, handle, cmd.site, objectID{nounPD, decode[abi.AllocMWCmd](cmd.Body).PDHandle})
	case abi.CmdCreateAH:
		ah := d.add(nounAH, handle, cmd.site, objectID{nounPD, decode[abi.CreateAHCmd](cmd.Body).PDHandle})
		ah.address, ah.number = cmd.destination(), decode[[2]uint32](cmd.data)[1]
		d.ahs[ah.number] = ah
	case abi.CmdCreateCQ, abi.CmdExCreateCQ:
		d.add(nounCQ, handle, cmd.site)
	case abi.CmdCreateSRQ:
		req := decode[abi.CreateSRQCmd](cmd.Body)
		c.addSRQ(d, cmd, req.PDHandle, req.MaxSGE)
	case abi.CmdCreateXSRQ:
		req := decode[abi.CreateXSRQCmd](cmd.Body)
		if srq := c.addSRQ(d, cmd, req.PDHandle, req.MaxSGE); req.SRQType == abi.SRQTypeXRC {
			srq.uses = append(srq.uses, objectID{nounXRCD, req.XRCDHandle}, objectID{nounCQ, req.CQHandle})
		}
	case abi.CmdRegMR, abi.CmdRegDMMR, abi.CmdRegDmabufMR:
		c.addRegion(d, cmd)
	case abi.CmdReregMR:
		c.changeRegion(d, cmd)
	case abi.CmdCreateQP:
		c.addQP(d, cmd, decode[abi.CreateQPCmd](cmd.Body).QPParams)
	case abi.CmdExCreateQP:
		c.addQP(d, cmd, decode[abi.QPParams](cmd.Body))
	case abi.CmdModifyQP, abi.CmdExModifyQP:
		c.modifyQP(d, cmd)
	default:
		c.destroy(d, cmd.victim(), cmd.site)
	}
}

func (c *Checker) addSRQ(d *device, cmd *command, pd, sges uint32) *object {
	resp := decode[abi.CreateSRQResp](cmd.data)
	srq := d.add(nounSRQ, resp.SRQHandle, cmd.site, objectID{nounPD, pd})
	srq.maxSGE, srq.depth = resp.MaxSGE, resp.MaxWR
	c.judgeSize(d, cmd, "max_sge", nic.SGEs, sges)
	return srq
}

func (c *Checker) addRegion(d *device, cmd *command) {
	req, resp := decode[abi.RegMRCmd](cmd.Body), decode[abi.RegMRResp](cmd.data)
	o := d.add(nounRegion, resp.MRHandle, cmd.site, objectID{nounPD, req.PDHandle})
	o.region = &region{object: o, key: resp.LKey, addresses: cause.Range{Start: req.Start, Length: req.Length}, access: rdma.Access(req.AccessFlags)}
	o.region.ofBuffer = cmd.Command != abi.CmdRegMR
	if cmd.Command == abi.CmdRegDMMR {
		o.uses = append(o.uses, objectID{nounDM, decode[abi.RegDMMRCmd](cmd.Body).DMHandle})
	}
	d.regions[resp.LKey] = o.region
	c.pin(d, cmd, o.region)
}

func (c *Checker) changeRegion(d *device, cmd *command) {
	req := decode[abi.ReregMRCmd](cmd.Body)
	o := d.objects[objectID{nounRegion, req.MRHandle}]
	if o == nil {
		return
	}
	c.unpin(d, o.region)
	o.made = cmd.site
	if req.Flags&abi.ReregTranslation != 0 {
		o.region.addresses = cause.Range{Start: req.Start, Length: req.Length}
	}
	if req.Flags&abi.ReregPD != 0 {
		o.uses = []objectID{{nounPD, req.PDHandle}}
	}
	if req.Flags&abi.ReregAccess != 0 {
		o.region.access = rdma.Access(req.AccessFlags)
	}
	c.pin(d, cmd, o.region)
}

func (c *Checker) addQP(d *device, cmd *command, p abi.QPParams) {
	resp := decode[abi.CreateQPResp](cmd.data)
	sendCQ, recvCQ := objectID{nounCQ, p.SendCQHandle}, objectID{nounCQ, p.RecvCQHandle}
	o := d.add(nounQP, resp.QPHandle, cmd.site, objectID{nounPD, p.PDHandle}, sendCQ, recvCQ)
	o.qp = &qp{
		object: o, device: d, number: resp.QPN, kind: rdma.QPType(p.QPType), caps: resp.Caps(),
		sendCQ: d.objects[sendCQ], recvCQ: d.objects[recvCQ],
	}
	c.qps.add(o.qp)
	if o.qp.kind == rdma.QPTypeXRCRecv {
		o.uses, o.qp.sendCQ, o.qp.recvCQ = []objectID{{nounXRCD, p.PDHandle}}, nil, nil
	}
	if p.IsSRQ != 0 {
		o.uses = append(o.uses, objectID{nounSRQ, p.SRQHandle})
		p.MaxRecvSGE, p.MaxRecvWR = 0, 0
	}
	c.judgeSize(d, cmd, "max_send_sge", nic.SGEs, p.MaxSendSGE)
	c.judgeSize(d, cmd, "max_recv_sge", nic.SGEs, p.MaxRecvSGE)
	c.judgeSize(d, cmd, "max_send_wr", nic.Requests, p.MaxSendWR)
	c.judgeSize(d, cmd, "max_recv_wr", nic.Receives, p.MaxRecvWR)
	c.judgeSize(d, cmd, "max_inline_data", nic.Inline, p.MaxInlineData)
}

func (c *Checker) modifyQP(d *device, cmd *command) {
	req := decode[abi.ModifyQPCmd](cmd.Body)
	o := d.objects[objectID{nounQP, req.QPHandle}]
	if o == nil || o.qp == nil {
		return
	}
	q, a, mask := o.qp, req.Attr(), rdma.AttrMask(req.AttrMask)
	if mask&rdma.AttrAV != 0 {
		q.attr.Address, q.attr.DestQP, q.connected = req.Dest.Address(), cmp.Or(q.attr.DestQP, a.DestQP), cmd.site
	}
	if mask&rdma.AttrPathMTU != 0 {
		q.attr.PathMTU = a.PathMTU
		c.judgePathMTU(q, cmd.site)
	}
	if mask&rdma.AttrSQPSN != 0 {
		q.started = cmd.site
	}
	if mask&rdma.AttrMaxRdAtomic != 0 {
		q.attr.MaxRdAtomic = a.MaxRdAtomic
		c.judgeSize(d, cmd, "max_rd_atomic", nic.ReadsOut, uint32(a.MaxRdAtomic))
	}
	if mask&rdma.AttrMaxDestRdAtomic != 0 {
		q.attr.MaxDestRdAtomic = a.MaxDestRdAtomic
		c.judgeSize(d, cmd, "max_dest_rd_atomic", nic.ReadsIn, uint32(a.MaxDestRdAtomic))
	}
	if mask&rdma.AttrState == 0 {
		return
	}
	q.attr.State = a.State
	if a.State == rdma.QPInit {
		q.begunAt = time.Now()
	}
	if a.State == rdma.QPReset {
		q.reset = cmd.site
		q.attr, q.connected, q.started, q.failure, q.wasNotReady, q.usedStale, q.peerDepth = rdma.QPAttr{}, nil, nil, nil, false, false, 0
	}
}

// mistakes are the refusals that no device would spare a program. With the others, correct programs find out what a device can do.
var mistakes = []cause.Kind{
	cause.BadTransition, cause.AttributeMissing, cause.AttributeForbidden, cause.AttributeValue, cause.UnknownHandle,
	cause.NotMapped, cause.BadAccess, cause.BadAddress, cause.BadArgument,
}

// refusal makes the finding of a command that has failed.
func (cmd *command) refusal(verb string) *finding {
	why := cause.Of(cause.Classify(cmd.errno))
	why.Text = ""
	_ = json.Unmarshal(cmd.data, &why) // not every refusal has a cause
	f := warning(kindOf(&why), "%s failed with %s: %s", verb, unix.ErrnoName(cmd.errno), cmp.Or(cmd.text, cmd.errno.Error()))
	f.at(cmd.site, "called").about(cmd.errno.Error() + why.Names).Cause = &why
	return f
}

func (c *Checker) refused(d *device, cmd *command) {
	f := cmd.refusal(cmd.verb().name)
	why := f.Cause
	if slices.Contains(mistakes, why.Kind) {
		f.Severity = severityError
	}
	c.nameFault(f, d.user, d.name, nil)
	if why.Kind == cause.BadAddress && cmd.errno != unix.EINVAL && cmd.errno != unix.ENODATA { // it is well-formed, and nobody answers there
		c.blame(f, c.troubleOf(d.user, why.Kind, netip.Addr{}, cmd.destination(), time.Now().Add(-patience)))
	}
	if why.Kind == cause.InUse {
		const named = 3
		victim := cmd.victim()
		for _, o := range d.living() {
			if slices.Contains(o.uses, victim) && len(f.Places) <= named {
				f.at(o.made, fmt.Sprintf("it is used by %v, made", o))
			}
		}
	}
	c.report.add(d.user, f)
}

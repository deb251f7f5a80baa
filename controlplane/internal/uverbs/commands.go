package uverbs

import (
	"encoding/binary"
	"errors"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/session"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/fault"
)

// handler runs one command, and returns what belongs at its response pointer.
type handler func(*context, abi.Request) ([]byte, error)

// A verb is what a command stands for.
type verb struct {
	name fault.Verb // empty for a command that no function of libibverbs is
	run  handler
	// object finds the QP, CQ or SRQ that the call is about, if any. Before the call, response is nil.
	object finder
}

var verbs = map[abi.Command]verb{
	abi.CmdGetContext:    {"ibv_open_device", plain((*context).getContext), nil},
	abi.CmdQueryDevice:   {"ibv_query_device", plain((*context).queryDevice), nil},
	abi.CmdExQueryDevice: {"ibv_query_device", (*context).queryDeviceEx, nil},
	abi.CmdQueryPort:     {"ibv_query_port", plain((*context).queryPort), nil},

	abi.CmdAllocPD:     {"ibv_alloc_pd", plain((*context).allocPD), nil},
	abi.CmdDeallocPD:   {"ibv_dealloc_pd", silent((*context).deallocPD), nil},
	abi.CmdRegMR:       {"ibv_reg_mr", plain((*context).regMR), nil},
	abi.CmdRegSharedMR: {"ibv_reg_mr", plain((*context).regSharedMR), nil},
	abi.CmdReregMR:     {"ibv_rereg_mr", plain((*context).reregMR), nil},
	abi.CmdDeregMR:     {"ibv_dereg_mr", silent((*context).deregMR), nil},
	abi.CmdLocateRange: {"ibv_advise_mr", plain((*context).locateRange), nil},
	abi.CmdAllocMW:     {"ibv_alloc_mw", plain((*context).allocMW), nil},
	abi.CmdDeallocMW:   {"ibv_dealloc_mw", silent((*context).deallocMW), nil},

	abi.CmdAllocTD:           {"ibv_alloc_td", plain((*context).allocTD), nil},
	abi.CmdDeallocTD:         {"ibv_dealloc_td", silent((*context).deallocTD), nil},
	abi.CmdAllocParentDomain: {"ibv_alloc_parent_domain", plain((*context).allocParentDomain), nil},
	abi.CmdAllocDM:           {"ibv_alloc_dm", plain((*context).allocDM), nil},
	abi.CmdFreeDM:            {"ibv_free_dm", silent((*context).freeDM), nil},
	abi.CmdRegDMMR:           {"ibv_reg_dm_mr", plain((*context).regDMMR), nil},
	abi.CmdRegDmabufMR:       {"ibv_reg_dmabuf_mr", plain((*context).regDmabufMR), nil},
	abi.CmdQueryPortSpeed:    {"ibv_query_port_speed", plain((*context).queryPortSpeed), nil},

	abi.CmdCreateCompChannel:  {"ibv_create_comp_channel", plain((*context).createChannel), nil},
	abi.CmdDestroyCompChannel: {"ibv_destroy_comp_channel", silent((*context).destroyChannel), nil},
	abi.CmdCreateCQ:           {"ibv_create_cq", plain((*context).createCQ), made(aCQ)},
	abi.CmdExCreateCQ:         {"ibv_create_cq", extended((*context).createCQEx), made(aCQ)},
	abi.CmdResizeCQ:           {"ibv_resize_cq", plain((*context).resizeCQ), named(aCQ, objectHandle)},
	abi.CmdModerateCQ:         {"ibv_modify_cq", silent((*context).moderateCQ), named(aCQ, firstHandle)},
	abi.CmdDestroyCQ:          {"ibv_destroy_cq", plain((*context).destroyCQ), named(aCQ, objectHandle)},

	abi.CmdCreateSRQ:  {"ibv_create_srq", plain((*context).createSRQ), made(anSRQ)},
	abi.CmdCreateXSRQ: {"ibv_create_srq", plain((*context).createXSRQ), made(anSRQ)},
	abi.CmdModifySRQ:  {"ibv_modify_srq", (*context).modifySRQ, named(anSRQ, firstHandle)},
	abi.CmdQuerySRQ:   {"ibv_query_srq", plain((*context).querySRQ), named(anSRQ, objectHandle)},
	abi.CmdDestroySRQ: {"ibv_destroy_srq", plain((*context).destroySRQ), named(anSRQ, objectHandle)},

	abi.CmdCreateQP:   {"ibv_create_qp", plain((*context).createQP), made(aQP)},
	abi.CmdExCreateQP: {"ibv_create_qp", extended((*context).createQPEx), made(aQP)},
	abi.CmdModifyQP:   {"ibv_modify_qp", silent((*context).modifyQP), named(aQP, modifiedHandle)},
	abi.CmdExModifyQP: {"ibv_modify_qp", extended((*context).modifyQPEx), named(aQP, modifiedHandle)},
	abi.CmdQueryQP:    {"ibv_query_qp", plain((*context).queryQP), named(aQP, objectHandle)},
	abi.CmdDestroyQP:  {"ibv_destroy_qp", plain((*context).destroyQP), named(aQP, objectHandle)},

	abi.CmdOpenXRCD:  {"ibv_open_xrcd", plain((*context).openXRCD), nil},
	abi.CmdCloseXRCD: {"ibv_close_xrcd", silent((*context).closeXRCD), nil},
	abi.CmdOpenQP:    {"ibv_open_qp", plain((*context).openQP), made(aQP)},

	abi.CmdCreateAH:    {"ibv_create_ah", plain((*context).createAH), nil},
	abi.CmdDestroyAH:   {"ibv_destroy_ah", silent((*context).destroyAH), nil},
	abi.CmdAttachMcast: {"ibv_attach_mcast", silent((*context).attachMulticast), named(aQP, memberHandle)},
	abi.CmdDetachMcast: {"ibv_detach_mcast", silent((*context).detachMulticast), named(aQP, memberHandle)},

	abi.CmdFollowMoves: {"", silent((*context).followMoves), nil},
	abi.CmdWriteRegion: {"", silent((*context).writeRegion), nil},

	abi.CmdWatch:     {"", silent((*context).openWatch), nil},
	abi.CmdAskFault:  {"", plain((*context).askFault), nil},
	abi.CmdQueryGIDs: {"", (*context).queryGIDs, nil},
	abi.CmdLinger:    {"", silent((*context).setLinger), nil},
	abi.CmdQPFailure: {"", silent((*context).qpFailure), nil},
}

// Command runs a verbs command.
func (c *context) Command(received *session.Call) ([]byte, error) {
	return c.commandOf(caller{peer: &c.Peer, moves: &c.moves}, received)
}

func (c *context) commandOf(who caller, received *session.Call) ([]byte, error) {
	c.caller, c.call = who, received
	req, err := abi.ParseCommand(received.Msg)
	if err != nil {
		return nil, err
	}
	v, known := verbs[req.Command]
	if !known {
		return listing{c.server, c.Session}.run(req)
	}
	if !c.started && req.Command != abi.CmdGetContext && req.Command != abi.CmdWatch && req.Command != abi.CmdFollowMoves {
		return nil, abi.Errorf(unix.EINVAL, "the first command must be GET_CONTEXT")
	}
	if c.track != nil && v.name != "" {
		defer c.traceVerb(v, req)()
	}
	data, err := c.runWithFaults(v, req)
	if err != nil && v.name != "" && !errors.Is(err, session.ErrRepeat) && !isProbe(v.name, err) {
		c.Warn("refused "+string(v.name), err)
	}
	return data, cause.Classify(err)
}

// isProbe reports a refusal that libraries draw on purpose, to learn what a device has and how large its QPs can be.
func isProbe(name fault.Verb, err error) bool {
	return errors.Is(err, unix.EOPNOTSUPP) || name == "ibv_create_qp" && errors.Is(err, unix.EINVAL) ||
		name == "ibv_reg_dmabuf_mr" && errors.Is(err, unix.EBADF)
}

// both is a response of the kernel's followed by one of the driver's.
type both[Core, Driver any] struct {
	Core   Core
	Driver Driver
}

// plain adapts a command with a response. The room for the response is checked
// first, so that no object is made of which the client never learns.
func plain[Req, Resp any](run func(*context, Req) (Resp, error)) handler {
	size := binary.Size(new(Resp))
	return func(c *context, r abi.Request) ([]byte, error) {
		var req Req
		if err := abi.Unmarshal(r.Body, &req); err != nil {
			return nil, err
		}
		if r.Out < size {
			return nil, errNoRoom(size, r.Out)
		}
		resp, err := run(c, req)
		if err != nil {
			return nil, err
		}
		return abi.Marshal(resp), nil
	}
}

// silent adapts a command with no response.
func silent[Req any](run func(*context, Req) error) handler {
	return plain(func(c *context, req Req) (struct{}, error) { return struct{}{}, run(c, req) })
}

// extended adapts an extended command. A newer library may leave more room for
// the kernel's response than we fill; the driver's follows that room.
func extended[Req, Core, Driver any](run func(*context, Req) (both[Core, Driver], error)) handler {
	coreSize, driverSize := binary.Size(new(Core)), binary.Size(new(Driver))
	return func(c *context, r abi.Request) ([]byte, error) {
		var req Req
		if err := unmarshalExtended(r.Body, &req); err != nil {
			return nil, err
		}
		if r.Out < coreSize || r.DriverOut < driverSize {
			return nil, errNoRoom(coreSize+driverSize, r.Out+r.DriverOut)
		}
		if r.Out > abi.MaxCommandBytes {
			return nil, abi.Errorf(unix.EINVAL, "no response is %d bytes long", r.Out)
		}
		resp, err := run(c, req)
		if err != nil {
			return nil, err
		}
		return abi.Marshal(resp.Core, make([]byte, r.Out-coreSize), resp.Driver), nil
	}
}

// unmarshalExtended reads a request of any library's version: fields that it
// lacks are zero, and fields that we lack must be.
func unmarshalExtended(body []byte, req any) error {
	padded := make([]byte, binary.Size(req))
	for _, b := range body[copy(padded, body):] {
		if b != 0 {
			return abi.Errorf(unix.EOPNOTSUPP, "the command sets fields that roced does not know")
		}
	}
	return abi.Unmarshal(padded, req)
}

// exResp ends the response to an extended command, which has type T.
func exResp[T any]() abi.ExResp { return abi.ExResp{ResponseLength: uint32(binary.Size(new(T)))} }

func errNoRoom(need, have int) error {
	return abi.Errorf(unix.ENOSPC, "the response needs %d bytes and the command leaves %d", need, have)
}

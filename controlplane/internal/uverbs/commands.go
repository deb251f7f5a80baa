package uverbs

import (
	"encoding/binary"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/session"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/ipc"
)

// handler runs one command, and returns what belongs at its response pointer.
type handler func(*context, abi.Request) ([]byte, error)

var handlers = map[abi.Command]handler{
	abi.CmdGetContext:    plain((*context).getContext),
	abi.CmdQueryDevice:   plain((*context).queryDevice),
	abi.CmdExQueryDevice: (*context).queryDeviceEx,
	abi.CmdQueryPort:     plain((*context).queryPort),

	abi.CmdAllocPD:     plain((*context).allocPD),
	abi.CmdDeallocPD:   silent((*context).deallocPD),
	abi.CmdRegMR:       plain((*context).regMR),
	abi.CmdRegSharedMR: plain((*context).regSharedMR),
	abi.CmdDeregMR:     silent((*context).deregMR),
	abi.CmdLocateRange: plain((*context).locateRange),
	abi.CmdAllocMW:     plain((*context).allocMW),
	abi.CmdDeallocMW:   silent((*context).deallocMW),

	abi.CmdCreateCompChannel:  plain((*context).createChannel),
	abi.CmdDestroyCompChannel: silent((*context).destroyChannel),
	abi.CmdCreateCQ:           plain((*context).createCQ),
	abi.CmdExCreateCQ:         extended((*context).createCQEx),
	abi.CmdResizeCQ:           plain((*context).resizeCQ),
	abi.CmdDestroyCQ:          plain((*context).destroyCQ),

	abi.CmdCreateSRQ:  plain((*context).createSRQ),
	abi.CmdCreateXSRQ: plain((*context).createXSRQ),
	abi.CmdModifySRQ:  (*context).modifySRQ,
	abi.CmdQuerySRQ:   plain((*context).querySRQ),
	abi.CmdDestroySRQ: plain((*context).destroySRQ),

	abi.CmdCreateQP:   plain((*context).createQP),
	abi.CmdExCreateQP: extended((*context).createQPEx),
	abi.CmdModifyQP:   silent((*context).modifyQP),
	abi.CmdExModifyQP: extended((*context).modifyQPEx),
	abi.CmdQueryQP:    plain((*context).queryQP),
	abi.CmdDestroyQP:  plain((*context).destroyQP),

	abi.CmdCreateAH:    plain((*context).createAH),
	abi.CmdDestroyAH:   silent((*context).destroyAH),
	abi.CmdAttachMcast: silent((*context).attachMulticast),
	abi.CmdDetachMcast: silent((*context).detachMulticast),
}

// Command runs a verbs command, or a batch.
func (c *context) Command(received *session.Call) ([]byte, error) {
	c.call = received
	if ipc.IsBatch(received.Msg) {
		c.call = new(session.Call) // with no descriptors: a later command could close one that an earlier one returns
	}
	return ipc.Answer(received.Msg, c.run)
}

func (c *context) run(msg []byte) ([]byte, error) {
	req, err := abi.ParseCommand(msg)
	if err != nil {
		return nil, err
	}
	run := handlers[req.Command]
	if run == nil {
		return listing{c.server}.run(msg)
	}
	if !c.started && req.Command != abi.CmdGetContext {
		return nil, abi.Errorf(unix.EINVAL, "the first command must be GET_CONTEXT")
	}
	return run(c, req)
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

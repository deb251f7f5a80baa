package ucm

import (
	"encoding/binary"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
)

const headerBytes = 8

// A handler gets the bytes after a command's header, and the room for its response.
// It returns a struct of package abi, a slice of them, or nil.
type handler func(ch *Channel, body []byte, room int) (response any, err error)

// command is how one rdma_cm command is served.
type command struct {
	run    handler
	minOut int // older releases of librdmacm leave no room for the last fields of some responses
}

var commands = map[abi.UCMCommand]command{
	abi.UCMCreateID:         {decoded((*Channel).createID), 4},
	abi.UCMDestroyID:        {decoded((*Channel).destroyID), 4},
	abi.UCMMigrateID:        {decoded((*Channel).migrateID), 4},
	abi.UCMGetEvent:         {decoded((*Channel).getEvent), binary.Size(abi.UCMEventResp{}) - 12},
	abi.UCMProbe:            {decoded((*Channel).probe), 0},
	abi.UCMWriteEvent:       {decoded((*Channel).writeEvent), 0},
	abi.UCMSetOption:        {(*Channel).setOption, 0},
	abi.UCMBindIP:           {decoded((*Channel).bindIP), 0},
	abi.UCMBindAddr:         {decoded((*Channel).bindAddr), 0},
	abi.UCMResolveAddr:      {decoded((*Channel).resolveAddr), 0},
	abi.UCMResolveIBService: {decoded((*Channel).resolveIBService), 0},
	abi.UCMResolveIP:        {decoded((*Channel).resolveIP), 0},
	abi.UCMResolveRoute:     {decoded((*Channel).resolveRoute), 0},
	abi.UCMQueryRoute:       {decoded((*Channel).queryRoute), binary.Size(abi.UCMRouteResp{}) - 8},
	abi.UCMQuery:            {(*Channel).query, binary.Size(abi.UCMPathResp{})},
	abi.UCMInitQPAttr:       {decoded((*Channel).initQPAttr), binary.Size(abi.UCMQPAttrResp{})},
	abi.UCMListen:           {decoded((*Channel).listen), 0},
	abi.UCMConnect:          {optionalECE((*Channel).connect), 0},
	abi.UCMAccept:           {optionalECE((*Channel).accept), 0},
	abi.UCMReject:           {decoded((*Channel).reject), 0},
	abi.UCMDisconnect:       {decoded((*Channel).disconnect), 0},
	abi.UCMNotify:           {decoded((*Channel).notify), 0},
	abi.UCMJoinIPMcast:      {decoded((*Channel).join), 4},
	abi.UCMJoinMcast:        {decoded((*Channel).joinAddr), 4},
	abi.UCMLeaveMcast:       {decoded((*Channel).leave), 4},
}

func decode(body []byte, cmd any) error {
	if err := abi.Unmarshal(body, cmd); err != nil {
		return abi.Errorf(unix.EINVAL, "%v", err)
	}
	return nil
}

func decoded[T any](serve func(*Channel, *T) (any, error)) handler {
	return func(ch *Channel, body []byte, _ int) (any, error) {
		var cmd T
		if err := decode(body, &cmd); err != nil {
			return nil, err
		}
		return serve(ch, &cmd)
	}
}

// optionalECE serves a command that ends in ECE fields, which are zero if left out.
func optionalECE[T any](serve func(*Channel, *T) (any, error)) handler {
	run := decoded(serve)
	return func(ch *Channel, body []byte, room int) (any, error) {
		return run(ch, slices.Concat(body, abi.Marshal(abi.UCMECE{})), room)
	}
}

func checkRoom(cmd abi.UCMCommand, room, needed int) error {
	if room < needed {
		return abi.Errorf(unix.ENOSPC, "the response to rdma_cm command %d needs %d bytes and has %d", cmd, needed, room)
	}
	return nil
}

// Command serves what a client wrote to its rdma_cm file, and returns what belongs at the command's response
// pointer. It waits for no peer: GET_EVENT fails with EAGAIN when no event waits. Errors wrap a unix.Errno.
func (ch *Channel) Command(msg []byte) ([]byte, error) {
	ch.s.mu.Lock()
	data, err := ch.run(msg)
	rest := ch.rest
	ch.rest = nil
	ch.s.unlock()
	if rest != nil {
		err = rest()
	}
	return data, err
}

func (ch *Channel) run(msg []byte) ([]byte, error) {
	var h abi.UCMHeader
	if abi.Unmarshal(msg, &h) != nil || int(h.In) > len(msg)-headerBytes {
		return nil, abi.Errorf(unix.EINVAL, "rdma_cm command of %d bytes is shorter than its header says", len(msg))
	}
	cmd, ok := commands[h.Command]
	switch {
	case h.Command == abi.UCMGetOption:
		return nil, abi.Errorf(unix.ENOSYS, "rdma_cm options cannot be read")
	case !ok:
		return nil, abi.Errorf(unix.EINVAL, "rdma_cm has no command %d", h.Command)
	case ch.ids == nil:
		return nil, unix.EBADF
	}
	if err := checkRoom(h.Command, int(h.Out), cmd.minOut); err != nil {
		return nil, err
	}
	response, err := cmd.run(ch, msg[headerBytes:], int(h.Out))
	if err != nil {
		return nil, err
	}
	parts, ok := response.([]any)
	if !ok {
		parts = []any{response}
	}
	b := abi.Marshal(parts...)
	return b[:min(len(b), int(h.Out))], nil
}

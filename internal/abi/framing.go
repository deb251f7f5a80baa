package abi

import (
	"encoding/binary"

	"golang.org/x/sys/unix"
)

// MarshalCommand frames a verbs command as libibverbs does. Only the sizes of resp are used.
func MarshalCommand(cmd Command, req any, resp ...any) []byte {
	body := 0
	if req != nil {
		body = binary.Size(req)
	}
	var out [2]int // the kernel's part, and the driver's
	for i, part := range resp {
		out[min(i, 1)] += binary.Size(part)
	}
	if cmd&CmdExtended == 0 {
		h := CommandHeader{cmd, uint16((commandHeaderBytes + body) / 4), uint16((out[0] + out[1]) / 4)}
		return Marshal(h, req)
	}
	h := CommandHeader{cmd, uint16(body / 8), uint16(out[0] / 8)}
	return Marshal(h, ExCommandHeader{ProviderOutWords: uint16(out[1] / 8)}, req)
}

// Request is a verbs command as the daemon sees it.
type Request struct {
	Command Command
	Body    []byte // the command's struct; for a plain command, the driver's data too
	// The room for the response. A plain command gives one total, in Out.
	Out, DriverOut int
}

// ParseCommand checks a verbs command's framing as the kernel does. Body aliases msg.
func ParseCommand(msg []byte) (Request, error) {
	var h CommandHeader
	if Unmarshal(msg, &h) != nil {
		return Request{}, Errorf(unix.EINVAL, "command of %d bytes has no room for its header", len(msg))
	}
	body := msg[commandHeaderBytes:]
	if h.Command&CmdExtended == 0 {
		if int(h.InWords)*4 != len(msg) {
			return Request{}, Errorf(unix.EINVAL, "command announces %d bytes and has %d", int(h.InWords)*4, len(msg))
		}
		return Request{Command: h.Command, Body: body, Out: int(h.OutWords) * 4}, nil
	}
	var ex ExCommandHeader
	if Unmarshal(body, &ex) != nil {
		return Request{}, Errorf(unix.EINVAL, "extended command of %d bytes has no room for its header", len(msg))
	}
	body = body[binary.Size(ex):]
	if want := (int(h.InWords) + int(ex.ProviderInWords)) * 8; want != len(body) {
		return Request{}, Errorf(unix.EINVAL, "extended command announces %d bytes and has %d", want, len(body))
	}
	return Request{h.Command, body[:int(h.InWords)*8], int(h.OutWords) * 8, int(ex.ProviderOutWords) * 8}, nil
}

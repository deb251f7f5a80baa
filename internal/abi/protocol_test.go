package abi

import (
	"errors"
	"testing"

	"golang.org/x/sys/unix"
)

func TestCommandFraming(t *testing.T) {
	for _, c := range []struct {
		msg  []byte
		want Request
		body int
	}{
		{MarshalCommand(CmdDeallocPD, HandleCmd{7}), Request{Command: CmdDeallocPD}, 4},
		{MarshalCommand(CmdCreateCQ, CreateCQCmd{}, &CreateCQResp{}, &MMInfo{}), Request{Command: CmdCreateCQ, Out: 24}, 32},
		{MarshalCommand(CmdExCreateCQ, ExCreateCQCmd{}, &ExCreateCQResp{}, &MMInfo{}), Request{Command: CmdExCreateCQ, Out: 16, DriverOut: 16}, 32},
	} {
		got, err := ParseCommand(c.msg)
		if err != nil || got.Command != c.want.Command || got.Out != c.want.Out || got.DriverOut != c.want.DriverOut || len(got.Body) != c.body {
			t.Errorf("got %+v, %v; want %+v with %d bytes", got, err, c.want, c.body)
		}
		for n := range len(c.msg) {
			if _, err := ParseCommand(c.msg[:n]); !errors.Is(err, unix.EINVAL) {
				t.Errorf("command %#x cut to %d bytes: %v", c.want.Command, n, err)
			}
		}
	}
}

package abi

import (
	"bytes"
	"errors"
	"fmt"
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

func TestReplyCarriesErrnoAndCause(t *testing.T) {
	_, err := ParseReply(AppendReply(nil, nil, fmt.Errorf("QP 7: %w", Errorf(unix.EBUSY, "in use"))))
	if !errors.Is(err, unix.EBUSY) || err.Error() != "QP 7: in use" {
		t.Errorf("got %v", err)
	}
	if _, err := ParseReply(AppendReply(nil, nil, errors.New("no errno"))); !errors.Is(err, unix.EIO) {
		t.Errorf("got %v, want EIO", err)
	}
}

func FuzzParseReply(f *testing.F) {
	f.Add(AppendReply(nil, []byte("data"), nil))
	f.Add(AppendReply(nil, nil, Errorf(unix.EINVAL, "cause")))
	f.Add(Marshal(ReplyHeader{DataLen: 1 << 31}))
	f.Fuzz(func(t *testing.T, reply []byte) {
		if data, err := ParseReply(reply); err == nil && !bytes.HasPrefix(reply, AppendReply(nil, data, nil)) {
			t.Errorf("%x gave %x", reply, data)
		}
	})
}

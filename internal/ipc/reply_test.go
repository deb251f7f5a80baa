package ipc

import (
	"bytes"
	"errors"
	"fmt"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
)

func TestReplyCarriesErrnoAndCause(t *testing.T) {
	_, err := ParseReply(AppendReply(nil, nil, fmt.Errorf("QP 7: %w", abi.Errorf(unix.EBUSY, "in use"))))
	if !errors.Is(err, unix.EBUSY) || err.Error() != "QP 7: in use" {
		t.Errorf("got %v", err)
	}
	if _, err := ParseReply(AppendReply(nil, nil, errors.New("no errno"))); !errors.Is(err, unix.EIO) {
		t.Errorf("got %v, want EIO", err)
	}
}

func FuzzParseReply(f *testing.F) {
	f.Add(AppendReply(nil, []byte("data"), nil))
	f.Add(AppendReply(nil, nil, abi.Errorf(unix.EINVAL, "cause")))
	f.Add(abi.Marshal(abi.ReplyHeader{DataLen: 1 << 31}))
	f.Fuzz(func(t *testing.T, reply []byte) {
		if data, err := ParseReply(reply); err == nil && !bytes.HasPrefix(reply, AppendReply(nil, data, nil)) {
			t.Errorf("%x gave %x", reply, data)
		}
	})
}

package verbs_test

import (
	"errors"
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/roced/roced/verbs"
)

func (r *rig) because(err error, kind, text string) {
	r.Helper()
	if c, ok := errors.AsType[*verbs.Cause](err); !ok || c.Kind != kind || !strings.Contains(c.Error(), text) {
		r.Errorf("got %v, want the cause %s with %q", err, kind, text)
	}
}

func testCauses(r *rig) {
	r.because(second(r.a.dev.CreateCQ(0)), "bad-size", "depth is 0")
	a, b := r.pair()
	local, remote := r.region(r.a, 64), r.region(r.b, 32)
	r.because(second(a.PostBind(verbs.BindWR{})), "bad-argument", "a bind needs")
	r.ok(b.Failure())
	r.fails("a WRITE past the end", r.try(a, verbs.SendWR{Op: verbs.OpWrite, Local: local.SGE(0, 64), Remote: remote.Remote(0)}), verbs.StatusRemoteAccess)
	if r.a.dev.Info().Hardware {
		r.ok(a.Failure())
		return
	}
	r.because(a.Failure(), "peer-refused", "remote access error")
	r.because(b.Failure(), "key-range", fmt.Sprintf("32 bytes at %#x", remote.Remote(0).Addr))

	err := a.Modify(verbs.QPAttr{State: verbs.StateRTS}, verbs.AttrState)
	r.because(err, "bad-transition", "from ERR to RTS")
	r.fails("a bad transition", err, syscall.EINVAL)
	r.because(r.a.pd.Close(), "in-use", "PD")
}

func TestInjectedFaults(t *testing.T) {
	r, _, daemon := oneDaemon(t)
	a, b := r.pair()
	must(daemon.Admin.AddFaults(t.Context(), "errno=ENOMEM,verb=ibv_post_send,nth=1", "errno=EAGAIN,verb=ibv_post_recv,nth=1",
		"errno=EIO,verb=ibv_poll_cq,nth=1", "errno=EPERM,verb=ibv_alloc_pd,nth=1"))(t)
	for errno, err := range map[syscall.Errno]error{
		syscall.ENOMEM: a.PostSend(verbs.SendWR{Op: verbs.OpWrite}), syscall.EAGAIN: b.PostRecv(verbs.RecvWR{}),
		syscall.EIO: second(a.SendCQ().Poll(make([]verbs.Completion, 1))), syscall.EPERM: second(r.a.dev.AllocPD()),
	} {
		r.fails("the first call", err, errno)
		r.because(err, "injected", errno.Error())
	}
	r.do(a, verbs.SendWR{Op: verbs.OpWrite})
}

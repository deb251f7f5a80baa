package verbs_test

import (
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/verbs"
)

func (r *rig) bind(qp *verbs.QP, wr verbs.BindWR) verbs.Remote {
	r.Helper()
	wr.Access |= verbs.AccessRemoteWrite
	remote := must(qp.PostBind(wr))(r)
	equal(r, "the completion of a bind", r.next(qp.SendCQ()).Op, verbs.OpBind)
	return remote
}

func write(text string, at verbs.Remote) verbs.SendWR {
	return verbs.SendWR{Op: verbs.OpWrite, Inline: []byte(text), Remote: at}
}

func testWindowType1(r *rig) {
	if !r.hasWindows(verbs.WindowType1) {
		return
	}
	there := must(r.b.pd.Alloc(100, verbs.AccessLocalWrite|verbs.AccessBindWindow))(r)
	bind := verbs.BindWR{Window: must(r.b.pd.AllocWindow(verbs.WindowType1))(r), Region: there, Offset: 10, Length: 5}
	_, binder := r.pair()
	writeOnce := func(text string, at verbs.Remote) error {
		a, _ := r.pair() // the window serves any QP of the PD
		return r.try(a, write(text, at))
	}
	first := r.bind(binder, bind)
	r.ok(writeOnce("first", first))
	if !r.rxe() { // which checks only the bounds of the region
		r.fails("past the window", writeOnce("first", first.Add(1)), verbs.StatusRemoteAccess)
	}

	bind.Offset = 15
	moved := r.bind(binder, bind)
	r.ok(writeOnce("moved", moved))
	r.fails("the old key", writeOnce("stale", verbs.Remote{Addr: moved.Addr, Key: first.Key}), verbs.StatusRemoteAccess)

	bind.Length = 0
	r.bind(binder, bind)
	r.fails("after unbinding", writeOnce("stale", moved), verbs.StatusRemoteAccess)
	equal(r, "the region", string(there.Bytes()[9:21]), "\x00firstmoved\x00")
}

func testWindowType2(r *rig) {
	if !r.hasWindows(verbs.WindowType2) {
		return
	}
	there := must(r.b.pd.Alloc(100, verbs.AccessLocalWrite|verbs.AccessBindWindow))(r)
	bind := verbs.BindWR{Window: must(r.b.pd.AllocWindow(verbs.WindowType2))(r), Region: there, Offset: 10, Length: 5}
	a, b := r.pair()
	remote := r.bind(b, bind)
	r.do(a, write("first", remote))
	stranger, _ := r.pair()
	r.fails("through another QP", r.try(stranger, write("other", remote)), verbs.StatusRemoteAccess)

	r.ok(b.PostRecv(verbs.RecvWR{}))
	r.do(a, verbs.SendWR{Op: verbs.OpSendInvalidate, Invalidate: remote.Key})
	if c := r.next(b.RecvCQ()); !r.rxe() { // which reports it under the kernel's own flag, not that of libibverbs
		equal(r, "the flags", c.Flags, verbs.HasInvalidated)
		equal(r, "the key that the peer revoked", c.Invalidated, remote.Key)
	}

	bind.Offset = 15
	remote = r.bind(b, bind) // which only an invalid window allows
	r.do(a, write("again", remote))
	r.do(b, verbs.SendWR{Op: verbs.OpInvalidate, Invalidate: remote.Key})
	r.fails("after invalidation", r.try(a, write("stale", remote)), verbs.StatusRemoteAccess)
	equal(r, "the region", string(there.Bytes()[9:21]), "\x00firstagain\x00")
}

func testRegistrationFaultsPagesIn(r *rig) {
	const size, both = 1 << 16, unix.PROT_READ | unix.PROT_WRITE
	fd := must(unix.MemfdCreate("test", 0))(r)
	defer unix.Close(fd)
	r.ok(unix.Ftruncate(fd, size))
	mapped := must(unix.Mmap(fd, 0, 2*size, both, unix.MAP_SHARED))(r)
	defer unix.Munmap(mapped)
	defer must(r.a.pd.Register(mapped[1:size], anyAccess))(r).Close()
	var file unix.Stat_t
	r.ok(unix.Fstat(fd, &file))
	equal(r, "the file's bytes in memory", min(file.Blocks*512, size), size)
	r.fails("past the end of a file", second(r.a.pd.Register(mapped, 0)), syscall.EFAULT)
}

func testOnDemand(r *rig) {
	const size = 1 << 30
	sparse := must(unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE))(r)
	defer unix.Munmap(sparse)
	if !r.b.dev.Limits().OnDemand {
		r.fails("without on-demand paging", second(r.b.pd.Register(sparse[:4096], anyAccess|verbs.AccessOnDemand)), syscall.EOPNOTSUPP)
		return
	}
	there, everything := must(r.b.pd.Register(sparse, anyAccess|verbs.AccessOnDemand))(r), must(r.a.pd.RegisterImplicit(verbs.AccessLocalWrite))(r)
	defer there.Close()
	a, _ := r.pair()
	sent, fetched := scramble(make([]byte, 5000)), make([]byte, 5000)
	r.do(a, verbs.SendWR{Op: verbs.OpWrite, Local: everything.Locate(sent), Remote: there.Remote(size / 2)})
	r.do(a, verbs.SendWR{Op: verbs.OpRead, Local: everything.Locate(fetched), Remote: there.Remote(size / 2)})
	r.same("written", sparse[size/2:][:5000], sent)
	r.same("read", fetched, sent)

	r.ok(unix.Mprotect(sparse[:1<<16], unix.PROT_READ))
	if err := r.try(a, write("no", there.Remote(0))); err == nil || sparse[0] != 0 {
		r.Errorf("a WRITE to a read-only page gives %v, and leaves %q", err, sparse[:2])
	}
}

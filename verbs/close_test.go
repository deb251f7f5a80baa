package verbs_test

import (
	"errors"
	"net"
	"runtime"
	"sync"
	"syscall"
	"time"

	"github.com/roced/roced/verbs"
)

func testBusy(r *rig) {
	cq, srq := must(r.a.dev.CreateCQ(8))(r), must(r.a.pd.CreateSRQ(verbs.SRQAttr{}))(r)
	a, _ := r.pair(verbs.QPConfig{SendCQ: cq, RecvCQ: cq, SRQ: srq})
	r.fails("a CQ in use", cq.Close(), syscall.EBUSY)
	r.fails("an SRQ in use", srq.Close(), syscall.EBUSY)
	r.fails("a PD in use", r.a.pd.Close(), syscall.EBUSY)
	r.do(a, verbs.SendWR{Op: verbs.OpWrite})
	r.ok(errors.Join(a.Close(), srq.Close(), cq.Close(), r.a.pd.Close()))
}

// everything is one object of each kind that the device has.
type everything struct {
	side
	cq     *verbs.CQ
	srq    *verbs.SRQ
	qp, ud *verbs.QP
	region *verbs.Region
	window *verbs.Window
	ah     *verbs.AH
}

func (r *rig) everything() everything {
	e := everything{
		side: r.a, cq: must(r.a.dev.CreateCQ(4096))(r), srq: must(r.a.pd.CreateSRQ(verbs.SRQAttr{}))(r),
		region: r.region(r.a, 1<<16, verbs.AccessBindWindow),
	}
	if r.hasWindows(verbs.WindowType1) {
		e.window = must(r.a.pd.AllocWindow(verbs.WindowType1))(r)
	}
	if r.has(verbs.UD) {
		e.ah, e.ud = must(r.a.pd.CreateAH(verbs.Address{Dest: r.addr(r.b, false)}))(r), must(r.a.pd.CreateQP(verbs.QPConfig{Type: verbs.UD}))(r)
	}
	e.qp, _ = r.pair(verbs.QPConfig{SendCQ: e.cq, RecvCQ: e.cq})
	return e
}

// use makes every call on the objects that needs them open.
func (e everything) use() map[string]error {
	errs := map[string]error{
		"Alloc":        second(e.pd.Alloc(1, 0)),
		"Register":     second(e.pd.Register(make([]byte, 1), 0)),
		"CreateSRQ":    second(e.pd.CreateSRQ(verbs.SRQAttr{})),
		"CreateQP":     second(e.pd.CreateQP(verbs.QPConfig{})),
		"Poll":         second(e.cq.Poll(make([]verbs.Completion, 4096))),
		"Resize":       e.cq.Resize(8192),
		"SRQ.PostRecv": e.srq.PostRecv(verbs.RecvWR{}),
		"SRQ.Query":    second(e.srq.Query()),
		"PostSend":     e.qp.PostSend(verbs.SendWR{Op: verbs.OpWrite}),
		"PostRecv":     e.qp.PostRecv(verbs.RecvWR{}),
		"Query":        second(e.qp.Query()),
		"Endpoint":     second(e.qp.Endpoint()),
	}
	if e.ud != nil {
		errs["PostSend UD"] = e.ud.PostSend(verbs.SendWR{To: verbs.Destination{AH: e.ah, QP: 2}})
	}
	if e.window != nil {
		errs["PostBind"] = second(e.qp.PostBind(verbs.BindWR{Window: e.window, Region: e.region}))
	}
	return errs
}

func (e everything) close() []error {
	errs := []error{e.qp.Close()}
	if e.ud != nil {
		errs = append(errs, e.ud.Close(), e.ah.Close())
	}
	if e.window != nil {
		errs = append(errs, e.window.Close())
	}
	return append(errs, e.srq.Close(), e.region.Close(), e.cq.Close(), e.pd.Close())
}

func testUseAfterClose(r *rig) {
	for _, closer := range []func(everything) error{
		func(e everything) error { return errors.Join(e.close()...) },
		func(e everything) error { return e.dev.Close() },
	} {
		r.a.pd = must(r.a.dev.AllocPD())(r)
		e := r.everything()
		mem := e.region.Bytes()
		waiter := background(func() error { return second(e.cq.Next(r.ctx)) })
		r.ok(closer(e))
		r.fails("a wait", <-waiter, net.ErrClosed)
		for what, err := range e.use() {
			r.fails(what, err, verbs.ErrClosed)
		}
		for _, err := range e.close() {
			r.fails("a second Close", err, verbs.ErrClosed)
		}
		runtime.GC()
		scramble(mem) // must not fault
	}
	r.fails("NextEvent", second(r.a.dev.NextEvent(r.ctx)), verbs.ErrClosed)
	r.fails("Port", second(r.a.dev.Port()), verbs.ErrClosed)
}

func testCloseDuringUse(r *rig) {
	e := r.everything()
	var users sync.WaitGroup
	for range 3 {
		users.Go(func() {
			for !errors.Is(e.use()["PostSend"], verbs.ErrClosed) && r.ctx.Err() == nil {
				runtime.Gosched()
			}
		})
	}
	time.Sleep(aWhile)
	r.ok(e.dev.Close())
	users.Wait()
	r.ok(r.ctx.Err())
}

func testClosedQPLeavesNoCompletion(r *rig) {
	cq := must(r.b.dev.CreateCQ(15))(r)
	toDoomed, doomed := r.pair(verbs.QPConfig{}, verbs.QPConfig{RecvCQ: cq})
	toKept, kept := r.pair(verbs.QPConfig{}, verbs.QPConfig{RecvCQ: cq})
	sends, receives := numbered(0, 16)
	r.ok(errors.Join(doomed.PostRecv(receives...), kept.PostRecv(receives...)))
	r.ok(toKept.PostSend(sends[:12]...)) // so that what follows wraps
	r.inOrder(toKept.SendCQ(), 0, 12)
	r.inOrder(cq, 0, 12)
	for _, wr := range sends[12:] {
		r.do(toDoomed, wr)
		r.do(toKept, wr)
	}
	r.ok(doomed.Close())
	r.inOrder(cq, 12, 4)
	r.quiet("after the other QP's completions", cq)
}

// QPs that have the same two CQs the other way round are made and closed at once.
func testConcurrentControl(r *rig) {
	cqs := []*verbs.CQ{must(r.a.dev.CreateCQ(8))(r), must(r.a.dev.CreateCQ(8))(r)}
	var users sync.WaitGroup
	for i := range 8 {
		pd := must(r.a.dev.AllocPD())(r)
		users.Go(func() {
			for range 10 {
				qp, err := pd.CreateQP(verbs.QPConfig{SendCQ: cqs[i%2], RecvCQ: cqs[1-i%2]})
				if err == nil {
					err = errors.Join(qp.PostRecv(verbs.RecvWR{}), qp.Modify(verbs.QPAttr{State: verbs.StateReset}, verbs.AttrState), qp.Close())
				}
				if err != nil {
					r.Error(err)
				}
			}
		})
	}
	users.Wait()
	r.ok(errors.Join(cqs[0].Close(), cqs[1].Close()))
}

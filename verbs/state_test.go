package verbs_test

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/roced/roced/verbs"
)

func testQuery(r *rig) {
	a, b := must(r.a.pd.CreateQP(verbs.QPConfig{}))(r), must(r.b.pd.CreateQP(verbs.QPConfig{}))(r)
	equal(r, "a new QP's state", must(a.Query())(r).State, verbs.StateInit)
	r.connect(a, b, func(attr *verbs.QPAttr) {
		attr.PathMTU, attr.Timeout, attr.RetryCount, attr.RNRRetry, attr.MinRNRTimer = 512, 18, 6, 5, 4
		attr.SendPSN, attr.RecvPSN, attr.MaxReads, attr.MaxPeerReads = 1<<24-2, 1<<24-2, 2, 4
		attr.Address.HopLimit, attr.Address.TrafficClass = 9, 0x20
	})
	got := must(a.Query())(r)
	if r.a.dev.Info().Hardware { // the kernel takes it from the route
		got.Address.HopLimit = 9
	}
	equal(r, "the attributes", got, verbs.QPAttr{
		State: verbs.StateRTS, Access: got.Access, QKey: got.QKey, PathMTU: 512, DestQP: b.Number(), SendPSN: 1<<24 - 2, RecvPSN: 1<<24 - 2,
		Timeout: 18, RetryCount: 6, RNRRetry: 5, MinRNRTimer: 4, MaxReads: 2, MaxPeerReads: 4,
		Address: verbs.Address{Dest: r.addr(r.b, false), Source: r.addr(r.a, false), HopLimit: 9, TrafficClass: 0x20},
	})
	r.exercise(a, b, r.region(r.a, 4000), r.region(r.b, 4000), 3000) // across the wrap of the PSN
}

func testDrain(r *rig) {
	a, b := r.pair()
	sends, receives := numbered(0, 2)
	r.ok(b.PostRecv(receives...))
	r.do(a, sends[0])
	if err := a.Modify(verbs.QPAttr{State: verbs.StateSQD, NotifyDrained: true}, verbs.AttrState|verbs.AttrNotifyDrained); err != nil && r.a.dev.Info().Hardware {
		r.Logf("this NIC has no SQD state: %v", err)
		return
	} else if err != nil {
		r.Fatal(err)
	}
	r.ok(a.PostSend(sends[1]))
	equal(r, "the QP that drained", r.event(r.a, verbs.EventSendQueueDrained).QP, a)
	r.quiet("in SQD", a.SendCQ())
	r.ok(a.Modify(verbs.QPAttr{State: verbs.StateRTS}, verbs.AttrState))
	if r.rxe() { // which looks at the queue again only at a doorbell
		r.ok(a.PostSend(verbs.SendWR{Op: verbs.OpWrite, Flags: verbs.Unsignaled}))
	}
	r.inOrder(b.RecvCQ(), 0, 2)
}

func testReset(r *rig) {
	a, b := r.pair()
	here, there := r.region(r.a, 3000), r.region(r.b, 3000)
	r.exercise(a, b, here, there, 2000)
	r.ok(b.PostRecv(verbs.RecvWR{ID: 1}, verbs.RecvWR{ID: 2}))
	r.ok(b.Modify(verbs.QPAttr{State: verbs.StateError}, verbs.AttrState))
	r.fails("a receive in the error state", second(b.RecvCQ().Next(r.ctx)), verbs.StatusFlushed)
	for _, qp := range []*verbs.QP{a, b} {
		r.ok(qp.Modify(verbs.QPAttr{State: verbs.StateReset}, verbs.AttrState))
		r.ok(qp.Modify(verbs.QPAttr{State: verbs.StateInit}, verbs.AttrState|verbs.AttrAccess))
	}
	r.connect(a, b, func(attr *verbs.QPAttr) { attr.SendPSN, attr.RecvPSN = 5, 5 })
	r.exercise(a, b, here, there, 2000)
}

func testRemoteFaults(r *rig) {
	here, there := r.region(r.a, 64), r.region(r.b, 64)
	readOnly := must(r.b.pd.Alloc(64, verbs.AccessRemoteRead))(r)
	foreign := r.region(side{pd: must(r.b.dev.AllocPD())(r)}, 64)
	closed := must(r.b.pd.Register(make([]byte, 64), anyAccess))(r)
	r.ok(closed.Close())
	before := string(there.Bytes())
	for what, remote := range map[string]verbs.Remote{
		"a wrong key":     {Addr: there.Remote(0).Addr, Key: there.Remote(0).Key ^ 0x55},
		"past the end":    there.Remote(1),
		"no right":        readOnly.Remote(0),
		"another PD":      foreign.Remote(0),
		"a closed region": closed.Remote(0),
	} {
		a, _ := r.pair()
		r.ok(a.PostSend(verbs.SendWR{Op: verbs.OpWrite, Flags: verbs.Unsignaled, Local: here.SGE(0, 64), Remote: remote}, verbs.SendWR{}))
		r.fails(what, second(a.SendCQ().Next(r.ctx)), verbs.StatusRemoteAccess)
		r.fails("the request after "+what, second(a.SendCQ().Next(r.ctx)), verbs.StatusFlushed)
		equal(r, "the state after "+what, must(a.Query())(r).State, verbs.StateError)
	}
	equal(r, "the target", string(there.Bytes()), before)

	a, b := r.pair()
	r.ok(b.PostRecv(verbs.RecvWR{Local: there.SGE(0, 63)}))
	if err := r.try(a, verbs.SendWR{Local: here.SGE(0, 64)}); !errors.Is(err, verbs.StatusInvalidRequest) && !errors.Is(err, verbs.StatusRemoteOperation) {
		r.Errorf("a SEND that is too long gives %v", err)
	}
	if _, err := b.RecvCQ().Next(r.ctx); !errors.Is(err, verbs.StatusLocalLength) && !errors.Is(err, verbs.StatusLocalOperation) {
		r.Errorf("a receive that is too short gives %v", err)
	}
}

func testLocalFaults(r *rig) {
	here, there := r.region(r.a, 64), r.region(r.b, 128)
	constant := must(r.a.pd.Alloc(64, 0))(r)
	for what, wr := range map[string]verbs.SendWR{
		"past the end":         {Op: verbs.OpWrite, Local: here.SGE(1, 64)},
		"before the start":     {Op: verbs.OpWrite, Local: here.SGE(-1, 64)},
		"READ to a constant":   {Op: verbs.OpRead, Local: constant.SGE(0, 64)},
		"a key of no standing": {Op: verbs.OpWrite, Local: verbs.SGE{Addr: here.SGE(0, 1).Addr, Length: 1, Key: here.SGE(0, 1).Key ^ 0x55}},
	} {
		a, _ := r.pair()
		wr.Remote = there.Remote(0)
		if err := r.try(a, wr); !r.rxe() || !errors.Is(err, verbs.StatusFlushed) { // rxe may flush the request that failed
			r.fails(what, err, verbs.StatusLocalProtection)
		}
	}
}

func testNoReceive(r *rig) {
	a, b := r.pair()
	r.ok(a.PostSend(verbs.SendWR{}))
	r.quiet("before the receive", a.SendCQ())
	r.ok(b.PostRecv(verbs.RecvWR{}))
	r.next(a.SendCQ())

	a, b = must(r.a.pd.CreateQP(verbs.QPConfig{}))(r), must(r.b.pd.CreateQP(verbs.QPConfig{}))(r)
	r.connect(a, b, func(attr *verbs.QPAttr) { attr.RNRRetry = 2 })
	r.fails("with two retries", r.try(a, verbs.SendWR{}), verbs.StatusRNRRetryExceeded)
}

func testNoPeer(r *rig) {
	a, b := must(r.a.pd.CreateQP(verbs.QPConfig{}))(r), must(r.b.pd.CreateQP(verbs.QPConfig{}))(r)
	r.connect(a, b, func(attr *verbs.QPAttr) { attr.Timeout, attr.RetryCount = 12, 1 })
	r.ok(b.Close())
	r.fails("a SEND to a closed QP", r.try(a, verbs.SendWR{}), verbs.StatusRetryExceeded)
}

func testBadArguments(r *rig) {
	pd, limits := r.a.pd, r.a.dev.Limits()
	a, _ := r.pair()
	fresh := must(pd.CreateQP(verbs.QPConfig{}))(r)
	onSRQ := must(pd.CreateQP(verbs.QPConfig{SRQ: must(pd.CreateSRQ(verbs.SRQAttr{}))(r)}))(r)
	here, foreignCQ := r.region(r.a, 64), must(r.b.dev.CreateCQ(1))(r)
	peer := must(a.Endpoint())(r)
	for what, err := range map[string]error{
		"an empty region":           second(pd.Alloc(0, 0)),
		"a negative size":           second(pd.Alloc(-1, 0)),
		"more than the host has":    second(pd.Alloc(1<<60, 0)),
		"an empty slice":            second(pd.Register(nil, 0)),
		"remote without local":      second(pd.Alloc(1, verbs.AccessRemoteWrite)),
		"an empty CQ":               second(r.a.dev.CreateCQ(0)),
		"a huge CQ":                 second(r.a.dev.CreateCQ(1<<32 + 1)),
		"a huge queue":              second(pd.CreateQP(verbs.QPConfig{Caps: verbs.QPCaps{MaxSendWR: limits.MaxWR + 1}})),
		"a QP type":                 second(pd.CreateQP(verbs.QPConfig{Type: 9})),
		"another device's CQ":       second(pd.CreateQP(verbs.QPConfig{SendCQ: foreignCQ})),
		"a window type":             second(pd.AllocWindow(3)),
		"no destination":            second(pd.CreateAH(verbs.Address{})),
		"a send before Connect":     fresh.PostSend(verbs.SendWR{}),
		"INIT to RTS":               fresh.Modify(verbs.QPAttr{State: verbs.StateRTS}, verbs.AttrState),
		"an MTU of 1500":            fresh.Connect(peer, func(attr *verbs.QPAttr) { attr.PathMTU = 1500 }),
		"a receive beside an SRQ":   onSRQ.PostRecv(verbs.RecvWR{}),
		"a completion's operation":  a.PostSend(verbs.SendWR{Op: verbs.OpRecv}),
		"too much inline":           a.PostSend(verbs.SendWR{Inline: make([]byte, a.Caps().MaxInline+1)}),
		"an inline READ":            a.PostSend(verbs.SendWR{Op: verbs.OpRead, Inline: []byte{1}}),
		"too many spans":            a.PostSend(verbs.SendWR{More: make([]verbs.SGE, a.Caps().MaxSendSGE+1)}),
		"too many spans to receive": a.PostRecv(verbs.RecvWR{More: make([]verbs.SGE, 100)}),
		"a short atomic":            a.PostSend(verbs.SendWR{Op: verbs.OpFetchAdd, Local: here.SGE(0, 4)}),
		"an unaligned atomic":       a.PostSend(verbs.SendWR{Op: verbs.OpFetchAdd, Local: here.SGE(0, 8), Remote: verbs.Remote{Addr: 4}}),
		"a bind of nothing":         second(a.PostBind(verbs.BindWR{})),
	} {
		r.fails(what, err, syscall.EINVAL)
	}
	if r.has(verbs.UC) {
		uc := must(pd.CreateQP(verbs.QPConfig{Type: verbs.UC}))(r)
		r.fails("READ on UC", uc.PostSend(verbs.SendWR{Op: verbs.OpRead}), syscall.EINVAL)
	}
	if r.has(verbs.UD) {
		ud := must(pd.CreateQP(verbs.QPConfig{Type: verbs.UD}))(r)
		foreignAH := must(r.b.pd.CreateAH(verbs.Address{Dest: r.addr(r.a, false)}))(r)
		r.fails("Connect on UD", ud.Connect(peer), syscall.EINVAL)
		r.fails("no address handle", ud.PostSend(verbs.SendWR{}), syscall.EINVAL)
		r.fails("another device's handle", ud.PostSend(verbs.SendWR{To: verbs.Destination{AH: foreignAH}}), syscall.EINVAL)
		r.fails("a unicast group", ud.Attach(peer.Addr), syscall.EINVAL)
		r.fails("a group never joined", ud.Detach(netip.MustParseAddr("239.0.0.1")), syscall.EINVAL)
	}
	r.fails("a source that is not ours", second(pd.CreateAH(verbs.Address{Dest: peer.Addr, Source: netip.MustParseAddr("203.0.113.9")})), syscall.EADDRNOTAVAIL)
	r.fails("an unknown device", second(r.a.node.Open("none")), verbs.ErrNoDevice)

	err := a.PostSend(verbs.SendWR{ID: 1, Op: verbs.OpWrite}, verbs.SendWR{ID: 2, Op: 99}, verbs.SendWR{ID: 3, Op: verbs.OpWrite})
	equal(r, "a bad request in a chain", fmt.Sprint(err),
		"verbs: post request 1 of the chain (ID 2): operation 99 cannot be posted to this RC QP: invalid argument")
	r.inOrder(a.SendCQ(), 1, 1)
	r.quiet("after the bad request", a.SendCQ())
}

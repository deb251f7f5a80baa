package verbs_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/roced/roced/verbs"
)

// exercise moves size bytes by SEND, WRITE and READ, and checks that nothing beside them changes.
func (r *rig) exercise(a, b *verbs.QP, here, there *verbs.Region, size int) {
	r.Helper()
	for _, op := range []verbs.Op{verbs.OpSend, verbs.OpWrite, verbs.OpRead} {
		from, to := here.Bytes()[:size+2], there.Bytes()[:size+2]
		if op == verbs.OpRead {
			from, to = to, from
		}
		scramble(from)
		want := slices.Concat(to[:1], from[1:size+1], to[size+1:])
		if op == verbs.OpSend {
			r.ok(b.PostRecv(verbs.RecvWR{ID: 7, Local: there.SGE(1, size+1)}))
		}
		r.do(a, verbs.SendWR{Op: op, Local: here.SGE(1, size), Remote: there.Remote(1)})
		if op == verbs.OpSend {
			c := r.next(b.RecvCQ())
			c.SourceQP = 0
			equal(r, "the receive", c, verbs.Completion{ID: 7, Op: verbs.OpRecv, Length: size, QP: b.Number()})
		}
		r.same(fmt.Sprintf("%v of %d bytes", op, size), to, want)
	}
}

func testSizes(r *rig) {
	const most = 200_003
	a, b := r.pair()
	mtu := must(a.Query())(r).PathMTU
	registered := func(s side) *verbs.Region { return must(s.pd.Register(make([]byte, most+5)[3:], anyAccess))(r) }
	for _, regions := range [][2]*verbs.Region{{r.region(r.a, most+2), r.region(r.b, most+2)}, {registered(r.a), registered(r.b)}} {
		for _, size := range []int{0, 1, 7, mtu - 1, mtu, mtu + 1, 2 * mtu, 64 << 10, most} {
			r.exercise(a, b, regions[0], regions[1], size)
		}
	}
}

func testIPv6(r *rig) {
	a, b := must(r.a.pd.CreateQP(verbs.QPConfig{}))(r), must(r.b.pd.CreateQP(verbs.QPConfig{}))(r)
	toA, toB := must(a.Endpoint())(r), must(b.Endpoint())(r)
	toA.Addr, toB.Addr = r.addr(r.a, true), r.addr(r.b, true)
	r.ok(errors.Join(a.Connect(toB, func(attr *verbs.QPAttr) { attr.Address.ServiceLevel = 3 }), b.Connect(toA)))
	if !r.rxe() { // which forgets it
		equal(r, "the service level", must(a.Query())(r).Address.ServiceLevel, 3)
	}
	equal(r, "the source", must(a.Query())(r).Address.Source, toA.Addr)
	r.exercise(a, b, r.region(r.a, 10_000), r.region(r.b, 10_000), 9000)
}

func testImmediate(r *rig) {
	a, b := r.pair()
	here, there := r.region(r.a, 3000), r.region(r.b, 3000)
	for op, want := range map[verbs.Op][2]verbs.Op{verbs.OpSendImm: {verbs.OpSend, verbs.OpRecv}, verbs.OpWriteImm: {verbs.OpWrite, verbs.OpRecvWrite}} {
		scramble(here.Bytes())
		r.ok(b.PostRecv(verbs.RecvWR{Local: there.SGE(0, 3000)}))
		r.ok(a.PostSend(verbs.SendWR{Op: op, Local: here.SGE(0, 3000), Remote: there.Remote(0), Imm: 0x11223344}))
		equal(r, "the sender's operation", r.next(a.SendCQ()).Op, want[0])
		c := r.next(b.RecvCQ())
		c.SourceQP = 0
		equal(r, op.String(), c, verbs.Completion{Op: want[1], Flags: verbs.HasImm, Imm: 0x11223344, Length: 3000, QP: b.Number()})
		r.same(op.String(), there.Bytes(), here.Bytes())
	}
}

func testInline(r *rig) {
	a, _ := r.pair()
	if qp, err := r.a.pd.CreateQP(verbs.QPConfig{Caps: verbs.QPCaps{MaxInline: 100}}); err == nil && qp.Caps().MaxInline >= 100 {
		a = qp
		r.connect(a, must(r.b.pd.CreateQP(verbs.QPConfig{}))(r))
	} else if r.a.dev.Info().Hardware && errors.Is(err, syscall.EINVAL) {
		r.Log("this NIC has no room for 100 inline bytes")
	} else {
		r.Fatalf("a QP for 100 inline bytes: %v", err)
	}
	most := a.Caps().MaxInline
	there, payload := r.region(r.b, 20*most), scramble(make([]byte, 20*most))
	want := bytes.Clone(payload)
	var chain []verbs.SendWR
	for at := 0; at < len(payload); at += most {
		chain = append(chain, verbs.SendWR{Op: verbs.OpWrite, Flags: verbs.Unsignaled, Inline: payload[at : at+most], Remote: there.Remote(at)})
	}
	chain[len(chain)-1].Flags, chain[len(chain)-1].ID = 0, 1
	r.ok(a.PostSend(chain...))
	clear(payload)
	equal(r, "the only completion", r.next(a.SendCQ()).ID, 1)
	r.same("inline WRITEs", there.Bytes(), want)
}

func testGatherScatter(r *rig) {
	config := verbs.QPConfig{Caps: verbs.QPCaps{MaxSendSGE: 3, MaxRecvSGE: 3}}
	a, b := r.pair(config, config)
	here, other, there := r.region(r.a, 5000), must(r.a.pd.Register(scramble(make([]byte, 5000)), anyAccess))(r), r.region(r.b, 5000)
	gathered := func() []byte { return slices.Concat(here.Bytes()[4000:4001], other.Bytes()[:2500], here.Bytes()[:499]) }
	wr := verbs.SendWR{Local: here.SGE(4000, 1), More: []verbs.SGE{other.Locate(other.Bytes()[:2500]), here.SGE(0, 499)}}

	r.ok(b.PostRecv(verbs.RecvWR{More: []verbs.SGE{there.SGE(3000, 1500), there.SGE(0, 2000)}}))
	r.do(a, wr)
	equal(r, "the length", r.next(b.RecvCQ()).Length, 3000)
	r.same("SEND", slices.Concat(there.Bytes()[3000:4500], there.Bytes()[:1500]), gathered())

	wr.Op, wr.Remote = verbs.OpRead, there.Remote(2000)
	r.do(a, wr)
	r.same("READ", gathered(), there.Bytes()[2000:])
}

func testFence(r *rig) {
	const size = 100_000
	a, _ := r.pair()
	here, there := r.region(r.a, size), r.region(r.b, 2*size)
	r.ok(a.PostSend(
		verbs.SendWR{Op: verbs.OpRead, Flags: verbs.Unsignaled, Local: here.SGE(0, size), Remote: there.Remote(0)},
		verbs.SendWR{Op: verbs.OpWrite, Flags: verbs.Fence, Local: here.SGE(0, size), Remote: there.Remote(size)}))
	r.next(a.SendCQ())
	r.same("a WRITE of what a READ fetched", there.Bytes()[size:], there.Bytes()[:size])
}

func testAtomics(r *rig) {
	a, _ := r.pair()
	here := r.region(r.a, 8)
	for _, there := range []*verbs.Region{r.region(r.b, 16), must(r.b.pd.Register(make([]byte, 16), anyAccess))(r)} {
		binary.NativeEndian.PutUint64(there.Bytes()[8:], 40)
		for _, step := range []struct {
			op                           verbs.Op
			compare, value, found, after uint64
		}{
			{verbs.OpFetchAdd, 0, 2, 40, 42},
			{verbs.OpCompareSwap, 41, 7, 42, 42},
			{verbs.OpCompareSwap, 42, 1<<64 - 1, 42, 1<<64 - 1},
			{verbs.OpFetchAdd, 0, 3, 1<<64 - 1, 2},
		} {
			r.do(a, verbs.SendWR{Op: step.op, Local: here.SGE(0, 8), Remote: there.Remote(8), Compare: step.compare, Value: step.value})
			equal(r, "found by "+step.op.String(), binary.NativeEndian.Uint64(here.Bytes()), step.found)
			equal(r, "left by "+step.op.String(), binary.NativeEndian.Uint64(there.Bytes()[8:]), step.after)
		}
	}
}

func testAtomicWriteAndFlush(r *rig) {
	a, _ := r.pair()
	if r.a.dev.Info().Hardware {
		r.fails("ATOMIC_WRITE", a.PostSend(verbs.SendWR{Op: verbs.OpAtomicWrite}), errors.ErrUnsupported)
		r.fails("FLUSH", a.PostSend(verbs.SendWR{Op: verbs.OpFlush}), errors.ErrUnsupported)
		return
	}
	there := r.region(r.b, 64, verbs.AccessFlushGlobal)
	r.do(a, verbs.SendWR{Op: verbs.OpAtomicWrite, Remote: there.Remote(8), Value: 0x0102030405060708})
	equal(r, "the word", binary.NativeEndian.Uint64(there.Bytes()[8:]), 0x0102030405060708)
	r.do(a, verbs.SendWR{Op: verbs.OpFlush, Remote: there.Remote(8), Flush: verbs.FlushRange{Length: 56}})
	r.do(a, verbs.SendWR{Op: verbs.OpFlush, Remote: there.Remote(0), Flush: verbs.FlushRange{WholeRegion: true}})
	for what, flush := range map[string]verbs.FlushRange{"past the end": {Length: 57}, "to persistence": {Length: 8, Persistent: true}} {
		a, _ = r.pair()
		r.fails("FLUSH "+what, r.try(a, verbs.SendWR{Op: verbs.OpFlush, Remote: there.Remote(8), Flush: flush}), verbs.StatusRemoteAccess)
	}
}

func testUC(r *rig) {
	if !r.has(verbs.UC) {
		return
	}
	a, b := r.pair(verbs.QPConfig{Type: verbs.UC}, verbs.QPConfig{Type: verbs.UC})
	here, there := r.region(r.a, 9000), r.region(r.b, 9000)
	for _, op := range []verbs.Op{verbs.OpSend, verbs.OpWriteImm} {
		scramble(here.Bytes())
		r.ok(b.PostRecv(verbs.RecvWR{Local: there.SGE(0, 9000)}))
		r.do(a, verbs.SendWR{Op: op, Local: here.SGE(0, 9000), Remote: there.Remote(0)})
		equal(r, "the length", r.next(b.RecvCQ()).Length, 9000)
		r.same(op.String(), there.Bytes(), here.Bytes())
	}
}

const qkey = 0x1234

func (r *rig) datagramQP(s side) (*verbs.QP, *verbs.Region) {
	qp, inbox := must(s.pd.CreateQP(verbs.QPConfig{Type: verbs.UD, QKey: qkey}))(r), r.region(s, 100)
	r.ok(qp.PostRecv(verbs.RecvWR{Local: inbox.SGE(0, 100)}))
	return qp, inbox
}

func (r *rig) datagram(qp *verbs.QP, inbox *verbs.Region, from *verbs.QP, want string) {
	r.Helper()
	c := r.next(qp.RecvCQ())
	equal(r, "the completion", c, verbs.Completion{
		Op: verbs.OpRecv, Length: verbs.GRHSize + len(want), QP: qp.Number(), SourceQP: from.Number(),
	})
	equal(r, "the message", string(inbox.Bytes()[verbs.GRHSize:c.Length]), want)
}

func testUD(r *rig) {
	if !r.has(verbs.UD) {
		return
	}
	for _, v6 := range []bool{false, true} {
		a, inboxA := r.datagramQP(r.a)
		b, inboxB := r.datagramQP(r.b)
		to := verbs.Destination{AH: must(r.a.pd.CreateAH(verbs.Address{Dest: r.addr(r.b, v6)}))(r), QP: b.Number(), QKey: qkey + 1}
		r.do(a, verbs.SendWR{Inline: []byte("wrong Q_Key"), To: to})
		to.QKey = qkey
		r.do(a, verbs.SendWR{Inline: []byte("question"), To: to})
		r.datagram(b, inboxB, a, "question")

		back := must(verbs.ReplyAddress(inboxB.Bytes()))(r)
		equal(r, "the way back", back, verbs.Address{Dest: r.addr(r.a, v6), Source: r.addr(r.b, v6)})
		r.do(b, verbs.SendWR{Inline: []byte("answer"), To: verbs.Destination{AH: must(r.b.pd.CreateAH(back))(r), QP: a.Number(), QKey: qkey}})
		r.datagram(a, inboxA, b, "answer")
	}
}

func testMulticast(r *rig) {
	if !r.has(verbs.UD) {
		return
	}
	for _, group := range []netip.Addr{netip.MustParseAddr("239.1.2.3"), netip.MustParseAddr("ff15::123")} {
		sender, _ := r.datagramQP(r.a)
		stays, inbox := r.datagramQP(r.b)
		leaves, otherInbox := r.datagramQP(r.b)
		if r.lacks("multicast", errors.Join(stays.Attach(group), leaves.Attach(group))) {
			return
		}
		to := verbs.Destination{AH: must(r.a.pd.CreateAH(verbs.Address{Dest: group}))(r), QP: verbs.MulticastQP, QKey: qkey}
		r.do(sender, verbs.SendWR{Inline: []byte("to both"), To: to})
		r.datagram(stays, inbox, sender, "to both")
		r.datagram(leaves, otherInbox, sender, "to both")

		r.ok(leaves.Detach(group))
		r.ok(errors.Join(stays.PostRecv(verbs.RecvWR{Local: inbox.SGE(0, 100)}), leaves.PostRecv(verbs.RecvWR{Local: otherInbox.SGE(0, 100)})))
		r.do(sender, verbs.SendWR{Inline: []byte("to one"), To: to})
		r.datagram(stays, inbox, sender, "to one")
		r.quiet("after Detach", leaves.RecvCQ())
		r.ok(stays.Close()) // while attached
	}
}

func testDial(r *rig) {
	listener := must(r.b.node.Listen(r.ctx, netip.AddrPortFrom(r.addr(r.b, false), 0).String()))(r)
	defer listener.Close()
	var server *verbs.Conn
	accepted := background(func() (err error) {
		server, err = listener.Accept(r.ctx, verbs.ConnConfig{PrivateData: []byte("welcome")})
		return err
	})
	client := must(r.a.node.Dial(r.ctx, listener.Addr().String(), verbs.ConnConfig{PrivateData: []byte("hello")}))(r)
	r.ok(<-accepted)
	equal(r, "the private data", string(server.PrivateData()[:5])+" "+string(client.PrivateData()[:7]), "hello welcome")
	equal(r, "the client's address", server.RemoteAddr(), client.LocalAddr())
	r.exercise(client.QP(), server.QP(), r.region(side{pd: client.QP().PD()}, 5002), r.region(side{pd: server.QP().PD()}, 5002), 5000)

	r.ok(server.QP().PostRecv(verbs.RecvWR{}))
	r.ok(client.Close())
	r.fails("a receive at the end", second(server.QP().RecvCQ().Next(r.ctx)), verbs.StatusFlushed)
	r.fails("the server's end", server.Err(), verbs.ErrDisconnected)
	r.ok(server.Close())

	rejected := background(func() error {
		request, err := listener.Request(r.ctx)
		if err != nil {
			return err
		}
		return request.Reject([]byte("no"))
	})
	_, err := r.a.node.Dial(r.ctx, listener.Addr().String(), verbs.ConnConfig{})
	r.ok(<-rejected)
	if reject, ok := errors.AsType[*verbs.RejectError](err); !ok || !bytes.HasPrefix(reject.PrivateData, []byte("no\x00")) {
		r.Errorf("a rejected Dial gives %v", err)
	}
}

func testStream(r *rig) {
	listener := must(r.b.node.ListenStream(r.ctx, netip.AddrPortFrom(r.addr(r.b, false), 0).String()))(r)
	defer listener.Close()
	client := must(r.a.node.DialStream(r.ctx, listener.Addr().String()))(r)
	server := must(listener.Accept())(r)
	r.ok(server.SetDeadline(time.Now().Add(time.Minute)))
	sent := scramble(make([]byte, 600_000))
	written := background(func() error { return errors.Join(second(client.Write(sent)), client.Close()) })
	r.same("the stream", must(io.ReadAll(server))(r), sent)
	r.ok(errors.Join(<-written, server.Close()))
}

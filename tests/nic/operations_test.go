package nic_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/netip"

	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

// everyOperation runs on two hosts, as "listen|dial OWN-ADDRESS SERVER-ADDRESS". Each end does every
// operation to the other, and checks what it reads and what the other has done to its memory.
var everyOperation = testnet.Program("every-operation", func(args []string) error {
	ctx, cancel := context.WithTimeout(context.Background(), testnet.Patience)
	defer cancel()
	e := &end{ctx: ctx, dials: args[0] == "dial", addr: netip.MustParseAddr(args[1])}
	e.connect(netip.AddrPortFrom(netip.MustParseAddr(args[2]), 7471).String())
	e.greet()
	e.reliable()
	e.unreliable()
	if e.dials {
		e.receive(e.conn.QP(), slotBye) // and its exit ends the connection
	} else {
		check(e.conn.QP().PostSend(verbs.SendWR{}))
		<-e.conn.Done()
	}
	fmt.Println("verified at path MTU", e.pathMTU)
	return ctx.Err()
})

// An end's memory is a row of slots. Those up to slotBye take the RC receives, in that order.
const (
	slotHello = iota
	slotSend
	slotSendImm
	slotSendInvalidate
	slotWriteImm
	slotBarrier
	slotBye
	slotSource
	slotWrite
	slotRead
	slotWords
	slotUCSend
	slotUCWrite
	slotUD
	slots

	slotSize = 1 << 18
	// The long messages have an odd length, and together fill a TX ring many times.
	longSize, longWrites = 200_001, 12
	ucSize, udSize       = 9001, 1000
	immediate, qkey      = 0x01020304, 7
)

type end struct {
	ctx     context.Context
	dials   bool
	addr    netip.Addr
	conn    *verbs.Conn
	memory  *verbs.Region
	uc, ud  *verbs.QP
	pathMTU int

	own, peer hello
}

type hello struct {
	Memory, Window verbs.Remote
	UC             verbs.Endpoint
	UD             uint32
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func expect(what string, holds bool) {
	if !holds {
		panic(what + " is wrong")
	}
}

// pattern is what the end that dials, or the other, has in its source slot.
func pattern(dials bool, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{map[bool]byte{true: 1}[dials]}).Read(data)
	return data
}

func (e *end) slot(n int) []byte             { return e.memory.Bytes()[n*slotSize:][:slotSize] }
func (e *end) local(n, size int) verbs.SGE   { return e.memory.SGE(n*slotSize, size) }
func (e *end) remote(n, at int) verbs.Remote { return e.peer.Memory.Add(n*slotSize + at) }
func (e *end) word(n, at int) uint64         { return binary.NativeEndian.Uint64(e.slot(n)[at:]) }
func (e *end) hasPeers(data []byte) bool     { return bytes.Equal(data, pattern(!e.dials, len(data))) }

func (e *end) post(qp *verbs.QP, n int) {
	check(qp.PostRecv(verbs.RecvWR{ID: uint64(n), Local: e.local(n, slotSize)}))
}

func (e *end) do(qp *verbs.QP, wrs ...verbs.SendWR) {
	check(qp.PostSend(wrs...))
	for range wrs {
		must(qp.SendCQ().Next(e.ctx))
	}
}

func (e *end) receive(qp *verbs.QP, n int) verbs.Completion {
	c := must(qp.RecvCQ().Next(e.ctx))
	expect("the order of receives", c.ID == uint64(n))
	return c
}

func (e *end) connect(server string) {
	config := verbs.ConnConfig{Prepare: func(qp *verbs.QP) error {
		e.memory = must(qp.PD().Alloc(slots*slotSize, verbs.AccessLocalWrite|verbs.AccessRemoteWrite|verbs.AccessRemoteRead|
			verbs.AccessRemoteAtomic|verbs.AccessBindWindow|verbs.AccessFlushGlobal))
		copy(e.slot(slotSource), pattern(e.dials, longSize))
		for n := range slotBye + 1 {
			e.post(qp, n)
		}
		return nil
	}}
	if e.dials {
		e.conn = must(verbs.Dial(e.ctx, server, config))
	} else {
		listener := must(verbs.Listen(e.ctx, server))
		fmt.Println("listening")
		e.conn = must(listener.Accept(e.ctx, config))
	}
	e.pathMTU = must(e.conn.QP().Query()).PathMTU
}

func (e *end) greet() {
	rc := e.conn.QP()
	pd := rc.PD()
	e.uc, e.ud = must(pd.CreateQP(verbs.QPConfig{Type: verbs.UC})), must(pd.CreateQP(verbs.QPConfig{Type: verbs.UD, QKey: qkey}))
	e.own = hello{Memory: e.memory.Remote(0), UC: must(e.uc.Endpoint()), UD: e.ud.Number()}
	e.own.UC.Addr = e.addr
	e.own.Window = must(rc.PostBind(verbs.BindWR{
		Window: must(pd.AllocWindow(verbs.WindowType2)), Region: e.memory, Length: 8, Access: verbs.AccessRemoteRead,
	}))
	must(rc.SendCQ().Next(e.ctx))
	e.do(rc, verbs.SendWR{Local: e.local(slotRead, copy(e.slot(slotRead), must(json.Marshal(e.own))))})
	check(json.Unmarshal(e.slot(slotHello)[:e.receive(rc, slotHello).Length], &e.peer))
	check(e.uc.Connect(e.peer.UC, func(attr *verbs.QPAttr) { attr.Address.Source = e.addr }))
	e.post(e.uc, slotUCSend)
	e.post(e.ud, slotUD)
}

func (e *end) reliable() {
	rc, source := e.conn.QP(), e.local(slotSource, longSize)
	var writes []verbs.SendWR
	for range longWrites {
		writes = append(writes, verbs.SendWR{Op: verbs.OpWrite, Local: source, Remote: e.remote(slotWrite, 0)})
	}
	e.do(rc, writes...)
	e.do(rc,
		verbs.SendWR{Op: verbs.OpSend, Local: source},
		verbs.SendWR{Op: verbs.OpSendImm, Local: source, Imm: immediate},
		verbs.SendWR{Op: verbs.OpSendInvalidate, Local: source, Invalidate: e.peer.Window.Key},
		verbs.SendWR{Op: verbs.OpWriteImm, Local: source, Remote: e.remote(slotWriteImm, 0), Imm: immediate},
		verbs.SendWR{Op: verbs.OpRead, Local: e.local(slotRead, longSize), Remote: e.remote(slotSource, 0)},
		verbs.SendWR{Op: verbs.OpAtomicWrite, Remote: e.remote(slotWords, 0), Value: 40},
		verbs.SendWR{Op: verbs.OpFetchAdd, Local: e.memory.SGE(slotWords*slotSize+8, 8), Remote: e.remote(slotWords, 0), Value: 2},
		verbs.SendWR{Op: verbs.OpCompareSwap, Local: e.memory.SGE(slotWords*slotSize+16, 8), Remote: e.remote(slotWords, 0), Compare: 42, Value: 99},
		verbs.SendWR{Op: verbs.OpFlush, Remote: e.remote(slotWrite, 0), Flush: verbs.FlushRange{Length: longSize}},
	)
	e.do(rc, verbs.SendWR{})
	expect("a SEND's length", e.receive(rc, slotSend).Length == longSize)
	expect("a SEND's immediate", e.receive(rc, slotSendImm).Imm == immediate)
	expect("the invalidated key", e.receive(rc, slotSendInvalidate).Invalidated == e.own.Window.Key)
	expect("a WRITE's immediate", e.receive(rc, slotWriteImm).Imm == immediate)
	e.receive(rc, slotBarrier)
	for _, n := range []int{slotSend, slotSendImm, slotSendInvalidate, slotWriteImm, slotWrite, slotRead} {
		expect(fmt.Sprint("the data in slot ", n), e.hasPeers(e.slot(n)[:longSize]))
	}
	expect("an atomic's result", e.word(slotWords, 0) == 99 && e.word(slotWords, 8) == 40 && e.word(slotWords, 16) == 42)
}

// unreliable runs on a link that has gone quiet, which has no reason to lose a packet.
func (e *end) unreliable() {
	source := e.local(slotSource, ucSize)
	e.do(e.uc, verbs.SendWR{Op: verbs.OpWrite, Local: source, Remote: e.remote(slotUCWrite, 0)}, verbs.SendWR{Local: source})
	ah := must(e.ud.PD().CreateAH(verbs.Address{Dest: e.peer.UC.Addr, Source: e.addr}))
	e.do(e.ud, verbs.SendWR{Local: e.local(slotSource, udSize), To: verbs.Destination{AH: ah, QP: e.peer.UD, QKey: qkey}})
	e.receive(e.uc, slotUCSend)
	e.receive(e.ud, slotUD)
	expect("UC data", e.hasPeers(e.slot(slotUCSend)[:ucSize]) && e.hasPeers(e.slot(slotUCWrite)[:ucSize]))
	expect("UD data", e.hasPeers(e.slot(slotUD)[verbs.GRHSize:][:udSize]))
}

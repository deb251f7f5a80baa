package verbs_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log"

	"github.com/roced/roced/verbs"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// Two QPs of one device are connected by hand, and one writes into the other's
// memory. Between hosts, the programs would swap their Endpoint and their Remote.
func Example() {
	dev, err := verbs.Open("")
	check(err)
	defer dev.Close()
	pd, err := dev.AllocPD()
	check(err)

	client, err := pd.CreateQP(verbs.QPConfig{})
	check(err)
	server, err := pd.CreateQP(verbs.QPConfig{})
	check(err)
	toClient, err := client.Endpoint()
	check(err)
	toServer, err := server.Endpoint()
	check(err)
	check(client.Connect(toServer))
	check(server.Connect(toClient))

	source, err := pd.Register([]byte("hello, RDMA"), 0)
	check(err)
	target, err := pd.Alloc(11, verbs.AccessLocalWrite|verbs.AccessRemoteWrite)
	check(err)

	check(client.PostSend(verbs.SendWR{Op: verbs.OpWrite, Local: source.SGE(0, 11), Remote: target.Remote(0)}))
	_, err = client.SendCQ().Next(context.Background())
	check(err)
	fmt.Printf("%s\n", target.Bytes())
	// Output: hello, RDMA
}

// loopback returns a QP that is connected to itself.
func loopback(config verbs.QPConfig) *verbs.QP {
	dev, err := verbs.Open("")
	check(err)
	pd, err := dev.AllocPD()
	check(err)
	qp, err := pd.CreateQP(config)
	check(err)
	self, err := qp.Endpoint()
	check(err)
	check(qp.Connect(self))
	return qp
}

// A chain goes out with one doorbell. Only its last request needs a completion.
func ExampleQP_PostSend() {
	qp := loopback(verbs.QPConfig{})
	defer qp.PD().Device().Close()
	mem, err := qp.PD().Alloc(16, verbs.AccessLocalWrite|verbs.AccessRemoteAtomic)
	check(err)

	result, counter := mem.SGE(0, 8), mem.Remote(8)
	check(qp.PostSend(
		verbs.SendWR{Op: verbs.OpFetchAdd, Local: result, Remote: counter, Value: 40, Flags: verbs.Unsignaled},
		verbs.SendWR{Op: verbs.OpFetchAdd, Local: result, Remote: counter, Value: 2, ID: 7},
	))
	c, err := qp.SendCQ().Next(context.Background())
	check(err)
	fmt.Println(c.Op, c.ID, "found", binary.NativeEndian.Uint64(mem.Bytes()), "and left", binary.NativeEndian.Uint64(mem.Bytes()[8:]))
	// Output: fetch-add 7 found 40 and left 42
}

func ExampleCQ_Wait() {
	qp := loopback(verbs.QPConfig{})
	defer qp.PD().Device().Close()
	inbox, err := qp.PD().Alloc(2*64, verbs.AccessLocalWrite)
	check(err)
	check(qp.PostRecv(verbs.RecvWR{ID: 0, Local: inbox.SGE(0, 64)}, verbs.RecvWR{ID: 64, Local: inbox.SGE(64, 64)}))
	check(qp.PostSend(verbs.SendWR{Inline: []byte("one")}, verbs.SendWR{Inline: []byte("two")}))

	batch := make([]verbs.Completion, 16)
	for left := 2; left > 0; {
		n, err := qp.RecvCQ().Wait(context.Background(), batch)
		check(err)
		for _, c := range batch[:n] {
			check(c.Err())
			fmt.Printf("%s\n", inbox.Bytes()[c.ID:][:c.Length])
		}
		left -= n
	}
	// Output:
	// one
	// two
}

func ExamplePostError() {
	qp := loopback(verbs.QPConfig{Caps: verbs.QPCaps{MaxRecvWR: 3}})
	defer qp.PD().Device().Close()

	err := qp.PostRecv(make([]verbs.RecvWR, 5)...)
	if post, ok := errors.AsType[*verbs.PostError](err); ok && errors.Is(err, verbs.ErrQueueFull) {
		fmt.Println(post.Index, "were posted")
	}
	// Output: 3 were posted
}

// A window lends a peer part of a region, until the key is revoked.
func ExampleQP_PostBind() {
	ctx, qp := context.Background(), loopback(verbs.QPConfig{})
	defer qp.PD().Device().Close()
	mem, err := qp.PD().Alloc(4096, verbs.AccessLocalWrite|verbs.AccessBindWindow)
	check(err)
	window, err := qp.PD().AllocWindow(verbs.WindowType2)
	check(err)
	lent, err := qp.PostBind(verbs.BindWR{Window: window, Region: mem, Length: 64, Access: verbs.AccessRemoteWrite, Flags: verbs.Unsignaled})
	check(err)

	write := verbs.SendWR{Op: verbs.OpWrite, Inline: []byte("hi"), Remote: lent}
	for _, wr := range []verbs.SendWR{write, {Op: verbs.OpInvalidate, Invalidate: lent.Key}, write} {
		check(qp.PostSend(wr))
		_, err := qp.SendCQ().Next(ctx)
		fmt.Println(wr.Op, "failed:", err != nil)
	}
	// Output:
	// WRITE failed: false
	// invalidate failed: false
	// WRITE failed: true
}

func ExamplePD_CreateAH() {
	dev, err := verbs.Open("")
	check(err)
	defer dev.Close()
	pd, err := dev.AllocPD()
	check(err)
	qp, err := pd.CreateQP(verbs.QPConfig{Type: verbs.UD, QKey: 0x1111})
	check(err)
	inbox, err := pd.Alloc(verbs.GRHSize+64, verbs.AccessLocalWrite)
	check(err)
	check(qp.PostRecv(verbs.RecvWR{Local: inbox.SGE(0, verbs.GRHSize+64)}))

	peer, err := qp.Endpoint() // this QP sends to itself
	check(err)
	ah, err := pd.CreateAH(verbs.Address{Dest: peer.Addr})
	check(err)
	check(qp.PostSend(verbs.SendWR{Inline: []byte("a datagram"), To: verbs.Destination{AH: ah, QP: peer.QP, QKey: 0x1111}}))

	c, err := qp.RecvCQ().Next(context.Background())
	check(err)
	fmt.Printf("%s\n", inbox.Bytes()[verbs.GRHSize:c.Length])
	// Output: a datagram
}

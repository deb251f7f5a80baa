package engine

import (
	"math/rand/v2"
	"testing"

	"github.com/roced/roced/dataplane/internal/port"
	"github.com/roced/roced/internal/wire"
)

func TestAClientThatEndsInTheMiddleOfAParcelIsFreed(t *testing.T) {
	w := newWorld(rand.New(rand.NewPCG(1, 1)), conditions{engines: 1, quantum: 128, window: 1024, txRing: 4096}, plant{})
	defer w.close()
	a, e := connect(w.hosts[0].newProgram(true), w.hosts[1].newProgram(false), bulk, 4096)
	room := e.alloc(64)
	e.register()
	e.postRecv(0, [][]byte{room})
	p := wire.Packet{Opcode: wire.OpSendOnly, PKey: wire.DefaultPKey, DestQP: e.qp.number, AckReq: true, Payload: []byte("parcel")}
	d := port.Datagram{IPUDP: a.destination(e.qp.transport.Status().Attr).Flow.Append(nil), Payload: make([]byte, p.Size())}
	d.IPUDP.Seed(p.Size()).Encode(d.Payload, &p)
	e.program.bellWord(0, turnAt).Store(turnThatUnpacks)
	e.arrive(d)
	if !e.program.bellWord(0, parcelAt).CompareAndSwap(parcelLeft, parcelTaken) || e.cq.Len() != 1 {
		t.Fatal("the message was not left as a parcel, with its completion")
	}
	n, client, freed := e.node(), e.program.clients[0], false
	n.do(Request{After: client, Run: func(Control) { freed = true }})
	n.step()
	if freed || n.leaving > 0 || n.engine.Deadline() == Never {
		t.Fatalf("while the client has it: a request has run: %v, %d packets have left, and the deadline is %v", freed, n.leaving, n.engine.Deadline())
	}
	n.do(Request{Run: func(c Control) { c.RemoveClient(client) }})
	if !freed || n.leaving > 0 {
		t.Errorf("after the client's end: a request has run: %v, and %d packets have left", freed, n.leaving)
	}
}

package engine

import (
	"bytes"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/roced/roced/dataplane/internal/port"
	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// waitingQP returns an end with a receive of 64 KiB, and the headers under which its peer would send.
func waitingQP(t testing.TB) (e *end, room []byte, headers wire.IPUDP) {
	w := newWorld(rand.New(rand.NewPCG(1, 1)), conditions{engines: 1, quantum: 128, window: 1024, txRing: 4096}, plant{})
	t.Cleanup(w.close)
	a, e := connect(w.hosts[0].newProgram(true), w.hosts[1].newProgram(true), bulk, 128<<10)
	room = e.alloc(64 << 10)
	e.register()
	e.postRecv(0, [][]byte{room})
	return e, room, a.destination(rdma.QPAttr{}).Flow.Append(nil)
}

func (e *end) arrive(d port.Datagram) {
	n := e.node()
	n.arrived = append(n.arrived, d)
	n.engine.Step(time.Second, n)
}

// FuzzTrain puts arbitrary bytes inside a SEND, seals the packets as a sender
// would, and cuts the train short anywhere. Whatever the payload imitates, the
// receiver gets the message whole, or nothing.
func FuzzTrain(f *testing.F) {
	forged := wire.Packet{Opcode: wire.OpSendOnly, PKey: wire.DefaultPKey, Payload: []byte("forged")}
	f.Add(bytes.Repeat(append(forged.Append(nil), 1, 2, 3, 4), 200), uint16(0))
	f.Add(make([]byte, 2048), uint16(4))
	f.Add([]byte("short"), uint16(0))
	f.Fuzz(func(t *testing.T, message []byte, cut uint16) {
		e, room, headers := waitingQP(t)
		message = message[:min(len(message), 60<<10)]
		var train []byte
		for i := 0; i == 0 || i*1024 < len(message); i++ {
			p := wire.Packet{Opcode: wire.OpSendMiddle, PKey: wire.DefaultPKey, DestQP: e.qp.number, PSN: wire.PSN(i)}
			p.Payload = message[i*1024 : min((i+1)*1024, len(message))]
			switch last := (i+1)*1024 >= len(message); {
			case i == 0 && last:
				p.Opcode = wire.OpSendOnly
			case i == 0:
				p.Opcode = wire.OpSendFirst
			case last:
				p.Opcode = wire.OpSendLast
			}
			train = append(train, make([]byte, p.Size())...)
			headers.Seed(p.Size()).WithID(0, uint16(i)).Encode(train[len(train)-p.Size():], &p)
		}
		e.arrive(port.Datagram{IPUDP: headers, Payload: train[:max(len(train)-int(cut), 0)]})
		tail, ready := e.cq.Peek()
		if wc := e.cq.Slot(tail).WC(); cut == 0 && (ready != 1 || !bytes.Equal(room[:wc.Length], message)) || cut > 0 && ready != 0 {
			t.Fatalf("a train cut short by %d bytes gave %d completions, the first %+v", cut, ready, *wc)
		}
	})
}

func TestCongestionMarkNeedsAGoodICRC(t *testing.T) {
	for damage, want := range []uint64{1, 0} {
		e, _, headers := waitingQP(t)
		headers[1] |= wire.ECNMask
		p := wire.Packet{Opcode: wire.OpSendOnly, PKey: wire.DefaultPKey, DestQP: e.qp.number}
		packet := make([]byte, p.Size())
		headers.Seed(p.Size()).Encode(packet, &p)
		packet[len(packet)-1] ^= byte(damage)
		e.arrive(port.Datagram{IPUDP: headers, Payload: packet})
		if got := e.node().engine.counters[transport.CNPsSent]; got != want {
			t.Errorf("%d damaged bits: %d CNPs, want %d", damage, got, want)
		}
	}
}

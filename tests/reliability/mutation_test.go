package reliability_test

import (
	"bytes"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	raw "github.com/roced/roced/tests/internal/rawpeer"
	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

// A mutator makes packets that are nearly right for a QP, so that they get past the first checks.
type mutator struct {
	*rand.Rand
	peer    *raw.Peer
	region  verbs.Remote
	opcodes []byte
}

const (
	mutantPSN    = 0xfffffc
	mutantRegion = 8 << 10
)

// sound returns the packets of one well-formed operation, request or response.
func (m *mutator) sound(psn uint32) []raw.Packet {
	data := flowSource[:m.IntN(3000)>>m.IntN(9)]
	at := m.region.Add(m.IntN(mutantRegion-len(data)) &^ 7)
	switch m.IntN(8) {
	case 0:
		return raw.Segment(raw.SendFirst, psn, 1024, nil, nil, data)
	case 1, 2:
		return raw.Segment(raw.WriteFirst, psn, 1024, raw.RETH(at.Addr, at.Key, len(data)), nil, data)
	case 3:
		return []raw.Packet{{Opcode: raw.ReadRequest, PSN: psn, Ext: raw.RETH(at.Addr, at.Key, min(len(data), 1024))}}
	case 4:
		return []raw.Packet{{Opcode: raw.FetchAdd, PSN: psn, Ext: raw.AtomicETH(at.Addr, at.Key, 1, 0)}}
	case 5:
		return raw.Segment(raw.ReadFirst, mutantPSN, 1024, raw.AETH(raw.OK, 1), nil, flowSource[:2500])
	case 6:
		return []raw.Packet{{Opcode: raw.Ack, PSN: (mutantPSN + m.Uint32N(6)) & 0xffffff, Ext: raw.AETH(byte(m.Uint32()), 1)}}
	}
	opcode := m.opcodes[m.IntN(len(m.opcodes))]
	ext := slices.Concat(raw.RETH(at.Addr, at.Key, 8), flowSource[:12])[:raw.ExtensionLen[opcode]]
	return []raw.Packet{{Opcode: opcode, PSN: psn, Ext: ext, Payload: flowSource[:8*m.IntN(2)]}}
}

// mad returns a connection manager's message with a sound header and random contents.
func (m *mutator) mad() raw.Packet {
	mad := slices.Clone(flowSource[m.IntN(1<<16):][:256])
	copy(mad, []byte{1, 7, 2, 3, 0, 0, 0, 0})
	copy(mad[16:], []byte{0, 0x10 + byte(m.IntN(11))})
	return raw.Packet{Opcode: 0x64, DestQP: 1, Ext: []byte{0x80, 1, 0, 0, 0, 0, 0, 1}, Payload: mad}
}

// mutate damages a packet. Most get a good ICRC afterwards, or none would reach the transport.
func (m *mutator) mutate(p raw.Packet) (frame []byte) {
	body := p.Bytes()
	headers := min(len(body), 44)
	switch m.IntN(8) {
	case 0:
		frame = m.peer.Frame(m.peer.Seal(body, 0), 0)
		const ethernet = 14 // left alone, or the switch would learn wrong addresses
		frame[ethernet+m.IntN(min(len(frame)-ethernet, 80))] ^= 1 << m.IntN(8)
		return frame
	case 1:
		body = body[:m.IntN(len(body))]
	case 2:
		body = append(body, flowSource[:1+m.IntN(64)]...)
	case 3:
		copy(body[m.IntN(headers)&^3:], bytes.Repeat([]byte{[]byte{0, 0x7f, 0x80, 0xff}[m.IntN(4)]}, 4))
	case 4:
		body[m.IntN(headers)] ^= 1 << m.IntN(8)
	case 5:
		body[0] = m.opcodes[m.IntN(len(m.opcodes))]
	default:
		body[m.IntN(len(body))] ^= byte(1 + m.IntN(255))
	}
	return m.peer.Frame(m.peer.Seal(body, 0), byte(m.IntN(4)))
}

func testMutations(t *testing.T, mode string, packets int) {
	sw := testnet.NewSwitch(t, testnet.Link{})
	a, b, stranger := sw.AddHost(), sw.AddHost(), sw.AddHost()
	a.Roced("--xdp-mode", mode)
	node := b.Roced("--log-level error --xdp-mode", mode)
	bystander := newFlow(t, a, b)
	transfer := repeat(t, bystander.stroll)

	// The region lies in the middle of memory that no packet may touch.
	pd, memory := open(t, b), make([]byte, 3*mutantRegion)
	region := must(pd.Register(memory[mutantRegion:2*mutantRegion], allAccess))
	m := &mutator{rand.New(rand.NewPCG(3, 4)), raw.Open(t, stranger, b, false), region.Remote(0), slices.Sorted(maps.Keys(raw.ExtensionLen))}

	// A QP lasts only until its first invalid request, so each gets a few packets and is replaced.
	var victims []*verbs.QP
	for sent := 0; sent < packets; {
		qp := must(pd.CreateQP(verbs.QPConfig{Type: []verbs.QPType{verbs.RC, verbs.RC, verbs.RC, verbs.UC}[m.IntN(4)], Caps: verbs.QPCaps{MaxSendWR: 4, MaxRecvWR: 4}}))
		testnet.Check(t, qp.Connect(verbs.Endpoint{Addr: stranger.Addr4, QP: 0x77, PSN: mutantPSN}, func(a *verbs.QPAttr) { a.SendPSN = mutantPSN }))
		testnet.Check(t, qp.PostRecv(verbs.RecvWR{Local: region.SGE(0, 2000)}, verbs.RecvWR{Local: region.SGE(mutantRegion-3000, 3000)}))
		if qp.Type() == verbs.RC {
			testnet.Check(t, qp.PostSend(verbs.SendWR{Op: verbs.OpRead, Local: region.SGE(mutantRegion-2500, 2500)}, verbs.SendWR{Local: region.SGE(0, 1500)}))
		}
		for psn, operations := uint32(mutantPSN), 0; operations < 12; operations++ {
			sound := m.sound(psn)
			if op := sound[0].Opcode; op < raw.ReadFirst || op > raw.AtomicAck {
				psn = (psn + uint32(len(sound))) & 0xffffff
			}
			for _, p := range sound {
				p.DestQP = qp.Number()
				switch dice := m.IntN(16); {
				case qp.Type() == verbs.UC && p.Opcode < raw.ReadRequest:
					p.Opcode += 0x20
				case dice == 0:
					p.DestQP = bystander.to.Number()
				case dice == 1:
					p = m.mad()
				}
				m.peer.SendFrame(m.mutate(p))
				m.peer.Send(p) // so that the next mutant finds the QP further on
				sent++
			}
		}
		victims = append(victims, qp)
		if len(victims) > 64 {
			testnet.Check(t, victims[0].Close())
			victims = victims[1:]
		}
	}
	transfer.advance(2)
	transfer.stop()

	counters := node.Counters()
	lost := int(counters["rx_ring_drops"] + counters["backlog_drops"])
	t.Logf("%d mutated packets beside %d verified messages; %d frames met a full queue", packets, bystander.done.Load(), lost)
	if lost > packets/2 {
		t.Error("too few of the mutants arrived")
	}
	for _, name := range []string{"icrc_errors", "malformed_pkts", "wrong_source_pkts", "qp_errors", "duplicate_request", "out_of_seq_request", "cm_malformed"} {
		t.Log(name, counters[name])
		if counters[name] == 0 {
			t.Errorf("no mutant reached %s", name)
		}
	}
	if !bytes.Equal(slices.Concat(memory[:mutantRegion], memory[2*mutantRegion:]), make([]byte, 2*mutantRegion)) {
		t.Error("memory outside the region was written")
	}
}

func TestMutations(t *testing.T) {
	for _, mode := range []string{"native", "generic", "off"} {
		t.Run(mode, func(t *testing.T) { testMutations(t, mode, 8000) })
	}
}

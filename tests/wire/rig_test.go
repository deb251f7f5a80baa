// Package wire_test holds a live node to the wire protocol, packet by packet.
package wire_test

import (
	"bytes"
	"context"
	"math/rand/v2"
	"slices"
	"testing"

	raw "github.com/roced/roced/tests/internal/rawpeer"
	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

func TestMain(m *testing.M) { testnet.Main(m) }

// A rig is a device under test, with a raw peer at the other end of its link.
type rig struct {
	peer, target *testnet.Host
	node         *testnet.Node // nil for the kernel's rxe
	mode         string
	ipv6         bool
	lastQPN      uint32 // of the peer; each connection has its own, so that stragglers do no harm
}

var modes = []string{"native", "generic", "off"}

func newRig(t *testing.T, mode string) *rig {
	r := &rig{mode: mode}
	r.peer, r.target = testnet.Pair(t, testnet.Link{MTU: 4200})
	r.target.Run("ethtool -K eth0 tx-udp-segmentation off")
	r.node = r.target.Roced("--xdp-mode", mode, "--workers 2")
	r.peer.Run("ping -c1", r.target.Addr4, "; ping -c1", r.target.Addr6)
	return r
}

// A session is one test's use of a rig.
type session struct {
	*testing.T
	*rig
	wire *raw.Peer
	pd   *verbs.PD
}

func (r *rig) open(t *testing.T) *session {
	node, err := verbs.OpenNode(r.target.RunDir)
	testnet.Check(t, err)
	t.Cleanup(func() { testnet.Check(t, node.Close()) })
	device, err := node.Open("")
	testnet.Check(t, err)
	pd, err := device.AllocPD()
	testnet.Check(t, err)
	return &session{T: t, rig: r, wire: raw.Open(t, r.peer, r.target, r.ipv6), pd: pd}
}

func (s *session) check(err error) {
	s.Helper()
	testnet.Check(s, err)
}

func (s *session) context() context.Context {
	ctx, cancel := context.WithTimeout(s.Context(), testnet.Patience)
	s.Cleanup(cancel)
	return ctx
}

func (s *session) counters() map[string]uint64 { return s.node.In(s).Counters() }

const (
	allAccess  = verbs.AccessLocalWrite | verbs.AccessRemoteWrite | verbs.AccessRemoteRead | verbs.AccessRemoteAtomic
	regionSize = 128 << 10
	psnMask    = 0xffffff
)

// A conn is an RC QP of the device, connected to the raw peer.
type conn struct {
	*session
	qp      *verbs.QP
	mr      *verbs.Region
	mem     []byte
	peerQPN uint32
	mtu     int
	psn     uint32 // the next that the peer sends
	rpsn    uint32 // the next that the peer expects
	msn     uint32 // the messages that the peer has taken
}

// connect makes a conn. Every other one has private memory, which roced reaches by another path.
func (s *session) connect(adjust ...func(*verbs.QPAttr)) *conn {
	s.Helper()
	s.lastQPN++
	c := &conn{session: s, peerQPN: 0x1000 + s.lastQPN}
	var err error
	if s.lastQPN%2 == 0 {
		c.mr, err = s.pd.Alloc(regionSize, allAccess)
	} else {
		c.mr, err = s.pd.Register(make([]byte, regionSize), allAccess)
	}
	s.check(err)
	c.mem = c.mr.Bytes()
	c.qp, err = s.pd.CreateQP(verbs.QPConfig{})
	s.check(err)
	s.check(c.qp.Connect(verbs.Endpoint{Addr: s.wire.Src, QP: c.peerQPN, PSN: 0x100, MTU: 1024}, func(a *verbs.QPAttr) {
		a.Address.Source, a.Timeout = s.wire.Dst, 20 // 4 s: a slow peer is not a dead one
		for _, f := range adjust {
			f(a)
		}
		c.mtu, c.psn, c.rpsn = a.PathMTU, a.RecvPSN, a.SendPSN
	}))
	return c
}

func random(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(n), byte(n >> 8)}).Read(b)
	return b
}

func (c *conn) reth(offset, length int) []byte {
	remote := c.mr.Remote(offset)
	return raw.RETH(remote.Addr, remote.Key, length)
}

func (c *conn) addressed(packets ...raw.Packet) []raw.Packet {
	packets = slices.Clone(packets)
	for i := range packets {
		packets[i].DestQP = c.qp.Number()
	}
	return packets
}

func (c *conn) send(packets ...raw.Packet) {
	c.Helper()
	c.wire.Send(c.addressed(packets...)...)
}

// take returns the next n PSNs' first.
func (c *conn) take(n int) uint32 {
	psn := c.psn
	c.psn = (psn + uint32(n)) & psnMask
	return psn
}

// message cuts a SEND or a WRITE into packets with the next PSNs.
func (c *conn) message(kind byte, head, imm, data []byte) []raw.Packet {
	packets := raw.Segment(kind, c.psn, c.mtu, head, imm, data)
	c.take(len(packets))
	return packets
}

// single makes a request of one packet with the next PSN.
func (c *conn) single(opcode byte, ext, payload []byte) raw.Packet {
	return raw.Packet{Opcode: opcode, PSN: c.take(1), AckReq: true, Ext: ext, Payload: payload}
}

// next returns the QP's next packet that skip does not match.
func (c *conn) next(skip func(raw.Packet) bool) raw.Packet {
	c.Helper()
	for {
		if p := c.wire.Receive(); p.DestQP == c.peerQPN && !skip(p) {
			return p
		}
	}
}

func before(a, b uint32) bool { return (a-b)&0x800000 != 0 }

func isRequest(p raw.Packet) bool {
	return p.Opcode < raw.ReadFirst || p.Opcode > raw.AtomicAck && p.Opcode != raw.CNP
}

func isAck(p raw.Packet) bool { return p.Opcode == raw.Ack && p.Ext[0] <= raw.OK }

// response returns the next response, past the ACKs of earlier packets, which a responder is free to send.
func (c *conn) response(psn uint32) raw.Packet {
	c.Helper()
	return c.next(func(p raw.Packet) bool { return isRequest(p) || isAck(p) && before(p.PSN, psn) })
}

// expectAck returns the MSN of the ACK or NAK that must come next.
func (c *conn) expectAck(psn uint32, syndrome byte) uint32 {
	c.Helper()
	p := c.response(psn)
	if p.Opcode != raw.Ack || p.PSN != psn || p.Ext[0] != syndrome || len(p.Payload) != 0 {
		c.Fatalf("got %v, want an ACK of PSN %#x with syndrome %#x", p, psn, syndrome)
	}
	return be.Uint32(p.Ext) & psnMask
}

// deliver sends a message, and returns the MSN of its ACK.
func (c *conn) deliver(packets ...raw.Packet) uint32 {
	c.Helper()
	c.send(packets...)
	return c.expectAck(packets[len(packets)-1].PSN, raw.OK)
}

func (c *conn) same(got, want raw.Packet) {
	c.Helper()
	if got.Opcode != want.Opcode || got.PSN != want.PSN || !bytes.Equal(got.Ext, want.Ext) || !bytes.Equal(got.Payload, want.Payload) {
		c.Fatalf("got %v, want %v, or the payloads differ", got, want)
	}
}

// expectData checks the response to a READ. It leaves the MSN out.
func (c *conn) expectData(psn uint32, data []byte) {
	c.Helper()
	for _, want := range raw.Segment(raw.ReadFirst, psn, c.mtu, raw.AETH(raw.OK, 0), nil, data) {
		got := c.response(want.PSN)
		if len(got.Ext) == 4 {
			clear(got.Ext[1:])
		}
		c.same(got, want)
	}
}

// barrier returns once the QP has dealt with all that was sent, and fails on any NAK in between.
func (c *conn) barrier() {
	c.Helper()
	p := c.single(raw.ReadRequest, c.reth(0, 0), nil)
	c.send(p)
	c.expectData(p.PSN, nil)
}

// expectRequests checks the device's next requests. It passes over repeats, because a requester
// may probe for a lost tail at any time.
func (c *conn) expectRequests(packets ...raw.Packet) (last raw.Packet) {
	c.Helper()
	for _, want := range packets {
		last = c.next(func(p raw.Packet) bool { return !isRequest(p) || before(p.PSN, want.PSN) })
		c.same(last, want)
	}
	c.rpsn = (last.PSN + 1) & psnMask
	return last
}

// expectAgain waits for a request to be repeated.
func (c *conn) expectAgain(want raw.Packet) {
	c.Helper()
	c.same(c.next(func(p raw.Packet) bool { return !isRequest(p) || p.PSN != want.PSN }), want)
}

func (c *conn) acknowledge(psn uint32, syndrome byte) {
	c.Helper()
	if syndrome == raw.OK {
		c.msn++
	}
	c.send(raw.Packet{Opcode: raw.Ack, PSN: psn, Ext: raw.AETH(syndrome, c.msn)})
}

func (c *conn) post(chain ...verbs.SendWR) {
	c.Helper()
	c.check(c.qp.PostSend(chain...))
}

func (c *conn) postRecv(offset, length int) {
	c.Helper()
	c.check(c.qp.PostRecv(verbs.RecvWR{Local: c.mr.SGE(offset, length)}))
}

func (c *conn) complete(cq *verbs.CQ, want verbs.Status) verbs.Completion {
	c.Helper()
	var out [1]verbs.Completion
	_, err := cq.Wait(c.context(), out[:])
	c.check(err)
	if out[0].Status != want {
		c.Fatalf("completed with %q, want %q", out[0].Status, want)
	}
	return out[0]
}

func (c *conn) sent(want verbs.Status) verbs.Completion {
	c.Helper()
	return c.complete(c.qp.SendCQ(), want)
}

func (c *conn) received(want verbs.Status) verbs.Completion {
	c.Helper()
	return c.complete(c.qp.RecvCQ(), want)
}

func (c *conn) expectIdle(cq *verbs.CQ) {
	c.Helper()
	var out [1]verbs.Completion
	if n, err := cq.Poll(out[:]); n != 0 || err != nil {
		c.Fatalf("an extra completion %+v, or an error: %v", out[0], err)
	}
}

// expectMemory checks that the region holds data at its start, and zeros after that.
func (c *conn) expectMemory(data []byte) {
	c.Helper()
	if !bytes.Equal(c.mem, slices.Concat(data, make([]byte, len(c.mem)-len(data)))) {
		c.Fatalf("the region should hold the %d bytes and nothing else; it starts %x", len(data), c.mem[:32])
	}
}

func (c *conn) expectError() {
	c.Helper()
	testnet.Eventually(c, "the QP to fail", func() bool {
		attr, err := c.qp.Query()
		c.check(err)
		return attr.State == verbs.StateError
	})
}

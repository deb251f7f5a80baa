package interop_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"

	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

// The constants of tests/tools/rxe-peer.
const (
	peerPort  = 18600
	peerPSN   = 0xfffffe // so that longer messages wrap it
	peerImm   = 0x11223344
	firstWord = 0x0102030405060708
	swapped   = 0xa1a2a3a4a5a6a7a8
	added     = 0x10
)

// An operation is one run of rxe-peer.
type operation struct {
	name   string
	size   int
	uc, v6 bool
}

var operations = []operation{
	{name: "send-imm", size: 2049}, {name: "send-inv", size: 7},
	{name: "write", size: 20_003}, {name: "write-imm", size: 1024, v6: true}, {name: "read", size: 20_003},
	{name: "fadd", size: 8}, {name: "cswap", size: 8},
	{name: "send", size: 3001, uc: true}, {name: "write-imm", size: 3001, uc: true},
}

var ops = map[string]verbs.Op{
	"send": verbs.OpSend, "send-imm": verbs.OpSendImm, "send-inv": verbs.OpSendInvalidate, "write": verbs.OpWrite,
	"write-imm": verbs.OpWriteImm, "read": verbs.OpRead, "fadd": verbs.OpFetchAdd, "cswap": verbs.OpCompareSwap,
}

func (o operation) String() string {
	if o.uc {
		return "UC " + o.name
	}
	return o.name
}

func (o operation) atomic() bool { return o.name == "fadd" || o.name == "cswap" }

func (o operation) takesReceive() bool {
	return strings.HasPrefix(o.name, "send") || o.name == "write-imm"
}

// finalWord is what an atomic operation leaves.
func (o operation) finalWord() uint64 {
	if o.name == "fadd" {
		return firstWord + added
	}
	return swapped
}

// contents returns what rxe-peer fills its buffer with, as the requester or as the target.
func (o operation) contents(requester bool) []byte {
	b := make([]byte, o.size)
	for i := range b {
		b[i] = byte(i % 251)
		if !requester {
			b[i] = 255 - b[i]
		}
	}
	if o.atomic() && !requester {
		binary.NativeEndian.PutUint64(b, firstWord)
	}
	return b
}

// A session is a QP that is connected to rxe-peer.
type session struct {
	network
	peer *testnet.Proc
	conn net.Conn
	qp   *verbs.QP
	mem  *verbs.Region
}

type peerEndpoint struct {
	GID      [16]byte
	Addr     uint64
	QP, RKey uint32
}

func (o operation) start(n network, weRequest bool) *session {
	command, typ := fmt.Sprintf("rxe-peer -p %d -s %d", peerPSN, o.size), verbs.RC
	if o.uc {
		command, typ = command+" -u", verbs.UC
	}
	if o.v6 {
		command += " -g 2"
	}
	s := &session{network: n}
	s.peer, s.conn = n.meet(command+" "+o.name, peerPort, !weRequest)
	s.qp, s.mem = n.newQP(typ, o.size)
	copy(s.mem.Bytes(), o.contents(weRequest))
	return s
}

// connect returns the peer's memory. offer is called once the QP is ready, and gives ours.
func (s *session) connect(v6 bool, offer func() verbs.Remote) verbs.Remote {
	var theirs peerEndpoint
	s.ok(binary.Read(s.conn, binary.NativeEndian, &theirs))
	s.ok(s.qp.Connect(verbs.Endpoint{Addr: netip.AddrFrom16(theirs.GID), QP: theirs.QP, PSN: peerPSN, MaxReads: 4},
		patient, func(a *verbs.QPAttr) { a.SendPSN = peerPSN }))
	addr, ours := s.host.Addr4, offer()
	if v6 {
		addr = s.host.Addr6
	}
	s.ok(binary.Write(s.conn, binary.NativeEndian, peerEndpoint{addr.As16(), ours.Addr, s.qp.Number(), ours.Key}))
	return verbs.Remote{Addr: theirs.Addr, Key: theirs.RKey}
}

func (s *session) barrier() {
	_, err := s.conn.Write([]byte{0})
	s.ok(err)
	_, err = io.ReadFull(s.conn, []byte{0})
	s.ok(err)
}

func (s *session) holds(want []byte) {
	s.Helper()
	if got := s.mem.Bytes(); !bytes.Equal(got, want) {
		s.Errorf("got % .16x, want % .16x", got, want)
	}
}

func (o operation) toRxe(n network) {
	s := o.start(n, true)
	remote := s.connect(o.v6, func() verbs.Remote { return s.mem.Remote(0) })
	s.barrier()
	wr := verbs.SendWR{Op: ops[o.name], Local: s.mem.SGE(0, o.size), Remote: remote, Imm: peerImm, Invalidate: remote.Key, Compare: firstWord, Value: swapped}
	if o.name == "fadd" {
		wr.Value = added
	}
	s.do(s.qp, wr)
	wants := []string{"state=RTS"}
	switch {
	case o.atomic():
		s.holds(o.contents(false))
		wants = append(wants, fmt.Sprintf("word=%#016x", o.finalWord()))
	case o.name == "read":
		s.holds(o.contents(false))
	case o.name == "send-inv":
		wants = append(wants, "flags=0x5") // the kernel's flags for a GRH and an invalidation
	case !o.uc: // see what arrived
		clear(s.mem.Bytes())
		s.do(s.qp, verbs.SendWR{Op: verbs.OpRead, Local: wr.Local, Remote: remote})
		s.holds(o.contents(true))
	default: // UC has no ACK, but the guest takes its frames in order
		n.host.Run("ping -c1 -W60", n.guest.Addr4)
	}
	if o.takesReceive() {
		wants = append(wants, fmt.Sprintf(" len=%d ", o.size))
	}
	s.barrier()
	n.expect(s.peer.Wait(), wants...)
}

func (o operation) fromRxe(n network) {
	s := o.start(n, false)
	ours := s.mem.Remote(0)
	s.connect(o.v6, func() verbs.Remote {
		if o.name == "send-inv" {
			window, err := s.qp.PD().AllocWindow(verbs.WindowType2)
			n.ok(err)
			ours, err = s.qp.PostBind(verbs.BindWR{Window: window, Region: s.mem, Length: o.size, Access: verbs.AccessRemoteWrite})
			n.ok(err)
			n.next(s.qp.SendCQ())
		}
		return ours
	})
	n.ok(s.qp.PostRecv(verbs.RecvWR{Local: s.mem.SGE(0, o.size)}))
	s.barrier()
	if o.takesReceive() {
		want := verbs.Completion{Op: verbs.OpRecv, Length: o.size, QP: s.qp.Number()}
		switch o.name {
		case "send-inv":
			want.Flags, want.Invalidated = verbs.HasInvalidated, ours.Key
		case "write-imm":
			want.Op = verbs.OpRecvWrite
			fallthrough
		case "send-imm":
			want.Flags, want.Imm = verbs.HasImm, peerImm
		}
		got := n.next(s.qp.RecvCQ())
		got.SourceQP = 0
		if got != want {
			n.Errorf("got %+v, want %+v", got, want)
		}
	}
	s.barrier()
	wants := []string{"wc: success", "state=RTS"}
	if o.atomic() {
		s.holds(binary.NativeEndian.AppendUint64(nil, o.finalWord()))
		wants = append(wants, fmt.Sprintf("word=%#016x", firstWord))
	} else {
		s.holds(o.contents(o.name != "read"))
	}
	n.expect(s.peer.Wait(), wants...)
}

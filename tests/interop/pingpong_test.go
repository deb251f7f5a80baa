package interop_test

import (
	"bytes"
	"fmt"
	"io"
	"net/netip"

	"github.com/roced/roced/verbs"
)

// pingPong plays one end of the stock ibv_rc_pingpong.
func (n network) pingPong(weServe bool) {
	const size, rounds = 4096, 50
	peer, conn := n.meet(fmt.Sprintf("ibv_rc_pingpong -e -g 1 -s %d -n %d", size, rounds), 18515, weServe)
	qp, mem := n.newQP(verbs.RC, 2*size)
	for range rounds {
		n.ok(qp.PostRecv(verbs.RecvWR{Local: mem.SGE(size, size)}))
	}
	self, err := qp.Endpoint()
	n.ok(err)
	ours := fmt.Appendf(nil, "0000:%06x:%06x:%x\x00", self.QP, self.PSN, self.Addr.As16())
	say := func(b []byte) {
		_, err := conn.Write(b)
		n.ok(err)
	}
	if !weServe {
		say(ours)
	}
	theirs := make([]byte, len(ours))
	_, err = io.ReadFull(conn, theirs)
	n.ok(err)
	var (
		other verbs.Endpoint
		gid   []byte
	)
	_, err = fmt.Sscanf(string(theirs), "0000:%x:%x:%x\x00", &other.QP, &other.PSN, &gid)
	n.ok(err)
	other.Addr, _ = netip.AddrFromSlice(gid)
	n.ok(qp.Connect(other, patient))
	if weServe {
		say(ours)
	} else {
		say([]byte("done\x00"))
	}

	// Its buffer starts full of 0x7b, and it sends from where it receives.
	want := bytes.Repeat([]byte{0x7b}, size)
	for round := range rounds {
		if !weServe {
			want = bytes.Repeat([]byte{byte(round), 1, 2, 3}, size/4)
			copy(mem.Bytes(), want)
			n.do(qp, verbs.SendWR{Local: mem.SGE(0, size)})
		}
		if c := n.next(qp.RecvCQ()); c.Length != size || !bytes.Equal(mem.Bytes()[size:], want) {
			n.Fatalf("round %d: got %d bytes % .8x, want % .8x", round, c.Length, mem.Bytes()[size:], want)
		}
		if weServe {
			want = bytes.Repeat([]byte{byte(round), 1, 2, 3}, size/4)
			copy(mem.Bytes(), want)
			n.do(qp, verbs.SendWR{Local: mem.SGE(0, size)})
		}
	}
	n.expect(peer.Wait(), fmt.Sprint(rounds, " iters"))
}

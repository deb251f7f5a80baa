package interop_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"unsafe"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

const (
	toRxeWord   = 0x1112131415161718
	fromRxeWord = 0x2122232425262728
	flushPort   = 7000
)

// testNewOperations runs ATOMIC_WRITE and FLUSH to kernel rxe, and then from it.
func testNewOperations(n network) {
	peer := n.guest.Start("exec", flushPeer)
	peer.Expect("listening")
	ctx := n.context()
	conn, err := n.node().Dial(ctx, netip.AddrPortFrom(n.guest.Addr4, flushPort).String(), verbs.ConnConfig{})
	n.ok(err)
	qp := conn.QP()
	mem, remote, err := swapRegions(ctx, qp)
	n.ok(err)
	n.do(qp, verbs.SendWR{Op: verbs.OpAtomicWrite, Remote: remote.Add(8), Value: toRxeWord})
	n.do(qp, verbs.SendWR{Op: verbs.OpFlush, Remote: remote.Add(8), Flush: verbs.FlushRange{Length: 8}})
	n.do(qp, verbs.SendWR{Op: verbs.OpFlush, Remote: remote, Flush: verbs.FlushRange{WholeRegion: true}})
	n.ok(qp.PostSend(verbs.SendWR{}))
	n.expect(peer.Wait(), fmt.Sprintf("word %#x\n", toRxeWord),
		"ATOMIC_WRITE: success\nFLUSH: success\nFLUSH: success\nto persistence: remote access error")
	if got := binary.NativeEndian.Uint64(mem.Bytes()[8:]); got != fromRxeWord {
		n.Errorf("rxe's ATOMIC_WRITE left %#x", got)
	}
}

// swapRegions tells each end of a region of the other's, and leaves one receive posted.
func swapRegions(ctx context.Context, qp *verbs.QP) (mem *verbs.Region, theirs verbs.Remote, err error) {
	mem, err = qp.PD().Alloc(64, verbs.AccessLocalWrite|verbs.AccessRemoteWrite|verbs.AccessFlushGlobal)
	if err != nil {
		return nil, theirs, err
	}
	ours, err := binary.Append(nil, binary.BigEndian, mem.Remote(0))
	if err := errors.Join(err, qp.PostRecv(verbs.RecvWR{Local: mem.SGE(32, 32)}, verbs.RecvWR{}), qp.PostSend(verbs.SendWR{Inline: ours})); err != nil {
		return nil, theirs, err
	}
	_, sent := qp.SendCQ().Next(ctx)
	_, received := qp.RecvCQ().Next(ctx)
	_, err = binary.Decode(mem.Bytes()[32:], binary.BigEndian, &theirs)
	return mem, theirs, errors.Join(sent, received, err)
}

var flushPeer = testnet.Program("flush-peer", func([]string) error {
	ctx := context.Background()
	listener, err := verbs.Listen(ctx, fmt.Sprint(":", flushPort))
	if err != nil {
		return err
	}
	fmt.Println("listening")
	conn, err := listener.Accept(ctx, verbs.ConnConfig{})
	if err != nil {
		return err
	}
	qp := conn.QP()
	mem, remote, err := swapRegions(ctx, qp)
	if err != nil {
		return err
	}
	if _, err := qp.RecvCQ().Next(ctx); err != nil {
		return err
	}
	fmt.Printf("word %#x\n", binary.NativeEndian.Uint64(mem.Bytes()[8:]))
	flush := func(placement, level uint8) func(*abi.SendWQE) {
		return func(wqe *abi.SendWQE) {
			wqe.Opcode = rdma.WRFlush
			*wqe.Args.Flush() = abi.FlushArgs{Addr: remote.Addr + 8, Length: 8, RKey: remote.Key, Placement: placement, Level: level}
		}
	}
	edits := []func(*abi.SendWQE){
		func(wqe *abi.SendWQE) { wqe.Opcode = rdma.WRAtomicWrite },
		flush(rdma.FlushGlobal, rdma.FlushRange), flush(rdma.FlushGlobal, rdma.FlushRegion), flush(rdma.FlushPersistent, rdma.FlushRange),
	}
	if err := postEdited(qp, remote.Add(8), edits); err != nil {
		return err
	}
	for range edits {
		c, err := qp.SendCQ().Next(ctx)
		if err != nil {
			fmt.Println("to persistence:", err)
			break
		}
		fmt.Printf("%v: %v\n", c.Op, c.Status)
	}
	return nil
})

// postEdited has the kernel carry out requests that Debian's rxe provider cannot
// write. It posts WRITEs while the QP holds them back, and edits them in the ring.
func postEdited(qp *verbs.QP, remote verbs.Remote, edits []func(*abi.SendWQE)) error {
	if err := qp.Modify(verbs.QPAttr{State: verbs.StateSQD}, verbs.AttrState); err != nil {
		return err
	}
	for i, edit := range edits {
		wr := verbs.SendWR{ID: 0xed17ed17ed170000 + uint64(i), Op: verbs.OpWrite, Remote: remote, Inline: binary.NativeEndian.AppendUint64(nil, fromRxeWord)}
		if err := qp.PostSend(wr); err != nil {
			return err
		}
		wqe, err := findRequest(wr.ID)
		if err != nil {
			return err
		}
		wqe.Flags &^= rdma.SendInline
		edit(wqe)
	}
	if err := qp.Modify(verbs.QPAttr{State: verbs.StateRTS}, verbs.AttrState); err != nil {
		return err
	}
	return qp.PostSend(verbs.SendWR{Op: verbs.OpWrite}) // for its doorbell
}

func findRequest(id uint64) (*abi.SendWQE, error) {
	maps, err := os.ReadFile("/proc/self/maps")
	for line := range strings.Lines(string(maps)) {
		var start, end int
		if _, err := fmt.Sscanf(line, "%x-%x", &start, &end); err != nil || !strings.Contains(line, "/uverbs") {
			continue
		}
		ring, err := abi.OpenRing(unsafe.Slice((*byte)(unsafe.Add(nil, start)), end-start))
		if err != nil {
			return nil, err
		}
		if last := ring.Slot(ring.Producer() - 1); binary.NativeEndian.Uint64(last) == id {
			return last.Send(), nil
		}
	}
	return nil, errors.Join(err, errors.New("the request is in none of the kernel's rings"))
}

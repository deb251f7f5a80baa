package hardware

import (
	"errors"
	"fmt"
	"syscall"
	"unsafe"

	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/rdma"
)

// A chain gathers work requests of type W, which starts with a cWR, for one call
// of the provider. Its slices move as they grow, so it links them at the last moment.
type chain[W any] struct {
	dev   *device
	post  function
	queue uintptr
	wrs   []W
	sgl   []rdma.SGE // has the layout of ibv_sge
	bad   uintptr
}

func head[W any](wr *W) *cWR { return (*cWR)(unsafe.Pointer(wr)) }

func (c *chain[W]) add(wr W, sgl []rdma.SGE) {
	c.wrs, c.sgl = append(c.wrs, wr), append(c.sgl, sgl...)
	head(&c.wrs[len(c.wrs)-1]).spans = int32(len(sgl))
}

func (c *chain[W]) commit() (int, error) {
	wrs, sgl := c.wrs, c.sgl
	c.wrs, c.sgl = wrs[:0], sgl[:0]
	if len(wrs) == 0 {
		return 0, nil
	}
	if err := c.dev.Err(); err != nil {
		return 0, err
	}
	for i := range wrs {
		wr := head(&wrs[i])
		if wr.spans > 0 {
			wr.sgl, sgl = addressOf(&sgl[0]), sgl[wr.spans:]
		}
		if i > 0 {
			head(&wrs[i-1]).next = addressOf(wr)
		}
	}
	c.bad = 0
	err := status(c.post.quick(c.queue, addressOf(&wrs[0]), addressOf(&c.bad)))
	if err == nil {
		return len(wrs), nil
	}
	if errors.Is(err, syscall.ENOMEM) {
		err = backend.ErrQueueFull
	}
	for i := range wrs {
		if addressOf(&wrs[i]) == c.bad {
			return i, err
		}
	}
	return 0, err
}

type recvQueue struct{ chain chain[cWR] }

func (q *recvQueue) StageRecv(id uint64, sgl []rdma.SGE) error {
	q.chain.add(cWR{id: id}, sgl)
	return nil
}

func (q *recvQueue) CommitRecv() (int, error) { return q.chain.commit() }

// pair is two 32-bit fields in one word of cSendWR.args.
func pair(first, second uint32) uint64 {
	fields := struct {
		_             [0]uint64
		first, second uint32
	}{first: first, second: second}
	return *(*uint64)(unsafe.Pointer(&fields))
}

func (q *qp) StageSend(wr *backend.SendWR) error {
	c := cSendWR{cWR: cWR{id: wr.ID, opcode: uint32(wr.Opcode)}, flags: uint32(wr.Flags), imm: wr.Imm, args: [4]uint64{wr.RemoteAddr, pair(wr.RKey, 0)}}
	switch wr.Opcode {
	case rdma.WRSendImm, rdma.WRWriteImm:
		c.imm = rdma.NetworkOrder(wr.Imm)
	case rdma.WRCompareSwap, rdma.WRFetchAdd:
		c.args = [4]uint64{wr.RemoteAddr, wr.CompareAdd, wr.Swap, pair(wr.RKey, 0)}
	case rdma.WRAtomicWrite, rdma.WRFlush:
		return fmt.Errorf("the hardware back end has no ATOMIC_WRITE and no FLUSH: %w", errors.ErrUnsupported)
	case rdma.WRBindMW:
		w, b := wr.Bind.Window.(*window), &wr.Bind
		c.mw, c.mwKey, c.bind = w.ptr, wr.RKey, cBindInfo{b.Region.(*region).ptr, b.Addr, b.Length, uint32(b.Access)}
		at[cMW](w.ptr).rkey = b.Key // providers read the present key here
		if w.typ == 1 {
			return q.bindType1(&c)
		}
	}
	if q.datagram {
		c.args = [4]uint64{uint64(wr.AH.(*ah).ptr), pair(wr.DestQP, wr.QKey)}
	}
	if wr.Flags&rdma.SendInline != 0 {
		q.sends.add(c, q.inlined(wr.Inline))
	} else {
		q.sends.add(c, wr.SGL)
	}
	return nil
}

// inlined copies a payload to where it stays until the commit.
func (q *qp) inlined(payload []byte) []rdma.SGE {
	if n := len(q.inline); n+len(payload) > cap(q.inline) {
		// Earlier spans of the chain point into the full buffer.
		q.outgrown = append(q.outgrown, q.inline)
		q.inline = make([]byte, 0, 2*(cap(q.inline)+len(payload)))
	}
	start := len(q.inline)
	q.inline = append(q.inline, payload...)
	q.span[0] = rdma.SGE{Addr: backend.AddressOf(q.inline[start:]), Length: uint32(len(payload))}
	return q.span[:]
}

// bindType1 posts at once, because such a bind has a call of its own. It is always a chain of one.
func (q *qp) bindType1(wr *cSendWR) error {
	if err := q.dev.Err(); err != nil {
		return err
	}
	err := q.dev.ops.bindMW.do(q.ptr, wr.mw, uintptr(unsafe.Pointer(&cMWBind{wr.id, wr.flags, wr.bind})))
	if errors.Is(err, syscall.ENOMEM) {
		return backend.ErrQueueFull
	}
	return err
}

func (q *qp) CommitSend() (int, error) {
	n, err := q.sends.commit()
	q.inline, q.outgrown = q.inline[:0], nil
	return n, err
}

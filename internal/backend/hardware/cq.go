package hardware

import (
	"fmt"
	"slices"
	"syscall"

	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/rdma"
)

type cq struct {
	object
	depth int
	batch [16]cWC
	held  []rdma.WC // taken from the device by Purge, and not yet polled
}

func (d *device) CreateCQ(depth int, onEvent func(rdma.EventType)) (backend.CQ, error) {
	ptr, err := ibv.createCQ.create(d.context, uintptr(depth), 0, d.channel, 0)
	if err != nil {
		return nil, err
	}
	d.listeners.Add(uint64(ptr), onEvent)
	return &cq{object: object{d, ptr, ibv.destroyCQ}, depth: int(at[cCQ](ptr).depth)}, nil
}

func (c *cq) Depth() int { return c.depth }

func (c *cq) Poll(out []rdma.WC) (int, error) {
	held := copy(out, c.held)
	c.held = c.held[held:]
	n, err := c.take(out[held:])
	if held > 0 {
		err = nil // it comes again at the next poll
	}
	return held + n, err
}

func (c *cq) take(out []rdma.WC) (int, error) {
	if err := c.dev.Err(); err != nil {
		return 0, err // the kernel may have replaced the queue's pages
	}
	r, _ := c.dev.ops.pollCQ.quick(c.ptr, uintptr(min(len(out), len(c.batch))), addressOf(&c.batch))
	n := int32(r)
	if n < 0 {
		return 0, fmt.Errorf("the provider gave %d: %w", n, syscall.EIO)
	}
	for i := range c.batch[:n] {
		wc := &c.batch[i]
		out[i] = rdma.WC{
			ID: wc.id, Status: rdma.WCStatus(wc.status), Opcode: rdma.WCOpcode(wc.opcode), Flags: rdma.WCFlags(wc.flags),
			Length: wc.length, Imm: wc.imm, QPN: wc.qp, SrcQP: wc.sourceQP,
		}
	}
	return int(n), nil
}

// Purge does what not every provider does by itself.
func (c *cq) Purge(qpn uint32) {
	var batch [len(c.batch)]rdma.WC
	for left := c.depth; left > 0; left -= len(batch) { // other QPs may be adding more
		n, _ := c.take(batch[:]) // the next Poll reports a failure
		c.held = append(c.held, batch[:n]...)
		if n < len(batch) {
			break
		}
	}
	c.held = slices.DeleteFunc(c.held, func(wc rdma.WC) bool { return wc.QPN == qpn })
}

func (c *cq) Arm(solicitedOnly bool) error {
	if err := c.dev.Err(); err != nil {
		return err
	}
	var only uintptr
	if solicitedOnly {
		only = 1
	}
	return status(c.dev.ops.armCQ.quick(c.ptr, only, 0))
}

func (c *cq) Resize(depth int) error {
	err := ibv.resizeCQ.do(c.ptr, uintptr(depth))
	c.depth = int(at[cCQ](c.ptr).depth)
	return err
}

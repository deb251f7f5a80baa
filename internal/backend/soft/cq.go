package soft

import (
	"errors"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/rdma"
)

type cq struct {
	ring       mappedRing
	dev        *device
	handle     uint32
	userHandle uint64
	depth      int
	released   bool // the next poll is the one before sleeping, and leaves the engine alone
}

func (d *device) CreateCQ(depth int, onCompletion func(), onEvent func(rdma.EventType)) (backend.CQ, error) {
	c := &cq{dev: d, userHandle: d.listen(onEvent, onCompletion)}
	var (
		resp abi.CreateCQResp
		at   abi.MMInfo
	)
	params := abi.CQParams{UserHandle: c.userHandle, CQE: uint32(depth), CompChannel: d.channel}
	if err := d.call(abi.CmdCreateCQ, abi.CreateCQCmd{CQParams: params}, &resp, &at); err != nil {
		d.listeners.Remove(c.userHandle)
		return nil, err
	}
	c.handle, c.depth = resp.CQHandle, int(resp.CQE)
	if err := c.ring.open(d, at); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

func (c *cq) Depth() int { return c.depth }

func (c *cq) Poll(out []rdma.WC) (int, error) {
	if err := c.dev.injected(abi.VerbPollCQ, c.handle); err != nil {
		return 0, err
	}
	lost := c.dev.Err() // read first, so that what completed before the loss is delivered
	tail, ready := c.ring.Peek()
	if ready == 0 && c.dev.engine != nil && !c.released && lost == nil {
		c.dev.engine.Drive()
		tail, ready = c.ring.Peek()
	}
	c.released = false
	if ready == 0 {
		return 0, lost
	}
	out = out[:min(ready, len(out))]
	for i := range out {
		out[i] = *c.ring.Slot(tail + uint32(i)).WC()
	}
	c.ring.SetConsumer(tail + uint32(len(out)))
	return len(out), nil
}

func (c *cq) Arm(solicitedOnly bool) error {
	if err := c.dev.injected(abi.VerbReqNotifyCQ, c.handle); err != nil {
		return err
	}
	c.dev.bells.Arm(c.handle, solicitedOnly)
	if c.dev.engine != nil && c.dev.Err() == nil {
		c.dev.engine.Release()
		c.released = true
	}
	return nil
}

// purge drops the completions of a QP that is gone or reset. The entries between
// the two indexes are the consumer's, so it can close the gaps from the far end.
func (c *cq) purge(qpn uint32) {
	tail, ready := c.ring.Peek()
	kept := tail + uint32(ready)
	for i := kept; i != tail; {
		i--
		if wc := c.ring.Slot(i).WC(); wc.QPN != qpn {
			kept--
			*c.ring.Slot(kept).WC() = *wc
		}
	}
	c.ring.SetConsumer(kept)
}

func (c *cq) Resize(depth int) error {
	var (
		resp abi.ResizeCQResp
		at   abi.MMInfo
	)
	if err := c.dev.call(abi.CmdResizeCQ, abi.ResizeCQCmd{CQHandle: c.handle, CQE: uint32(depth)}, &resp, &at); err != nil {
		return err
	}
	c.depth = int(resp.CQE)
	return c.dev.remap(&c.ring, at)
}

// remap follows a ring that the daemon has moved. If that fails the daemon serves
// a ring that nobody reads, and only ending the context tells the program so.
func (d *device) remap(r *mappedRing, at abi.MMInfo) error {
	err := r.open(d, at)
	if err != nil {
		d.Fail()
	}
	return err
}

func (c *cq) Close() error {
	if err := c.dev.destroy(abi.CmdDestroyCQ, abi.ObjectCmd{Handle: c.handle}, new(abi.DestroyCQResp)); err != nil {
		return err
	}
	c.dev.listeners.Remove(c.userHandle)
	c.ring.unmap()
	return nil
}

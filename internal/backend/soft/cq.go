package soft

import (
	"errors"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/rdma"
)

type cq struct {
	ring       abi.Ring
	dev        *device
	handle     uint32
	userHandle uint64
	depth      int
	released   bool // the next poll is the one before sleeping, and leaves the engine alone
}

func (d *device) CreateCQ(depth int, onEvent func(rdma.EventType)) (backend.CQ, error) {
	c := &cq{dev: d, userHandle: d.listen(onEvent)}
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
	if err := d.openRing(&c.ring, at); err != nil {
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

// Purge can close the gaps from the far end, because the entries between the two indexes are the consumer's.
func (c *cq) Purge(qpn uint32) {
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
	return c.dev.followRing(&c.ring, at)
}

func (c *cq) Close() error {
	return c.dev.destroyQueue(abi.CmdDestroyCQ, c.handle, c.userHandle, new(abi.DestroyCQResp))
}

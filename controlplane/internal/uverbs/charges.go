package uverbs

import (
	"sync/atomic"

	"github.com/roced/roced/controlplane/internal/quota"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
)

// resource is what all of a context's objects have in common.
type resource struct {
	cost    quota.Usage  // what the client is charged for it, but for its rings
	parts   []*resource  // the objects that it names, which cannot be destroyed before it
	users   atomic.Int32 // how often it is among the parts of others
	waiting bool         // a command is waiting with it
}

func (r *resource) base() *resource { return r }

// acquire charges for an object, counts it among the users of its parts, and calls build, which may be nil. A failure undoes it all.
func (c *context) acquire(r *resource, cost quota.Usage, build func() error) (err error) {
	if err := c.Account.Charge(cost); err != nil {
		return err
	}
	r.cost = cost
	for _, part := range r.parts {
		part.users.Add(1)
	}
	if build != nil {
		err = build()
	}
	if err != nil {
		c.release(r)
	}
	return err
}

// release undoes acquire.
func (c *context) release(r *resource) {
	for _, part := range r.parts {
		part.users.Add(-1)
	}
	c.Account.Release(r.cost)
}

// add is acquire for an object whose handle is the table's to choose.
func add[T entry](c *context, t *table[T], object T, cost quota.Usage, build func() error) (resp abi.HandleResp, err error) {
	err = c.acquire(object.base(), cost, build)
	if err == nil {
		resp.Handle = t.add(object)
	}
	return resp, err
}

// destroy ends an object that has no users, unless free, which may be nil, fails.
func destroy[T entry](c *context, t *table[T], handle uint32, free func(T) error) error {
	object, err := t.get(handle)
	if err != nil {
		return err
	}
	if users := object.base().users.Load(); users > 0 {
		return cause.Busy(t.noun, t.users, int(users))
	}
	if free != nil {
		if err := free(object); err != nil {
			return err
		}
	}
	t.remove(handle, object)
	c.release(object.base())
	return nil
}

// chargeRings charges for the rings of a new object, whose size only the dataplane knows. If that is refused, it calls undo.
func (c *context) chargeRings(undo func()) error {
	err := c.Account.Charge(c.unchargedRings())
	if err != nil {
		undo()
	}
	return err
}

// resizeRing runs resize if the limits have room for the ring's growth. A
// resize cannot be undone, so the room is reserved first.
func (c *context) resizeRing(size uint32, from, to int, resize func() error) error {
	if to > from {
		// The number of slots is a power of two above the depth.
		grown := int64(size)
		for depth := from; depth < to; depth = 2*depth + 1 {
			grown *= 2
		}
		if err := c.Account.Charge(quota.Usage{quota.RingBytes: grown - int64(size)}); err != nil {
			return err
		}
	}
	defer c.settleRings()
	return resize()
}

// settleRings makes the charge for rings equal to what the dataplane holds.
func (c *context) settleRings() { c.Account.Replace(quota.Usage{}, c.unchargedRings()) }

func (c *context) unchargedRings() quota.Usage {
	return quota.Usage{quota.RingBytes: c.client.Usage().RingBytes - c.Account.Used()[quota.RingBytes]}
}

package uverbs

import "github.com/roced/roced/controlplane/internal/quota"

// create charges for one object and makes it, or leaves no charge.
func create[T any](c *context, r quota.Resource, build func() (T, error)) (object T, err error) {
	if err := c.Account.Charge(r, 1); err != nil {
		return object, err
	}
	object, err = build()
	if err != nil {
		c.Account.Adjust(r, -1)
	}
	return object, err
}

// createRings is create for an object with rings, whose size only the dataplane knows.
func createRings[T any](c *context, r quota.Resource, build func() (T, error), destroy func(T)) (T, error) {
	return create(c, r, func() (T, error) {
		object, err := build()
		if err != nil {
			return object, err
		}
		err = c.Account.Charge(quota.RingBytes, c.unchargedRings())
		if err != nil {
			destroy(object)
		}
		return object, err
	})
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
		if err := c.Account.Charge(quota.RingBytes, grown-int64(size)); err != nil {
			return err
		}
	}
	defer c.settleRings()
	return resize()
}

// settleRings makes the charge for rings equal to what the dataplane holds.
func (c *context) settleRings() { c.Account.Adjust(quota.RingBytes, c.unchargedRings()) }

func (c *context) unchargedRings() int64 {
	return c.client.Usage().RingBytes - c.Account.Used()[quota.RingBytes]
}

// createWithFootprint is create for an object that has a footprint.
func createWithFootprint[T any](c *context, r quota.Resource, f quota.Footprint, build func() (T, error)) (T, error) {
	return create(c, r, func() (object T, err error) {
		if err := c.Account.ChargeFootprint(f); err != nil {
			return object, err
		}
		object, err = build()
		if err != nil {
			c.Account.ReleaseFootprint(f)
		}
		return object, err
	})
}

// An event queue has two descriptors, and a third while it has a backlog.
var channelFootprint = quota.Footprint{Descriptors: 3}

// A multicast group takes a socket for the kernel's membership, and without XDP one to receive on.
var groupFootprint = quota.Footprint{Descriptors: 2}

package dataplane

import "github.com/roced/roced/dataplane/internal/memory"

// RegionSpec describes memory to register.
type RegionSpec = memory.RegionSpec

// SharedPages is the part of a region that the engine can map.
type SharedPages = memory.SharedPages

// Region is registered memory.
type Region struct {
	client *Client
	region *memory.Region
}

// Moves takes the news that a client has moved registered pages to other addresses.
type Moves interface {
	Hold()
	Move(child *ForkedChild, key uint32, addr, length, to uint64)
	Resume()
}

// Moves may be used beside any other call, also after Close.
func (c *Client) Moves() Moves { return c.space }

// Write stores data under an L_Key, whose region must stay registered meanwhile. It blocks for as long as the client's pages do.
func (c *Client) Write(pd, key uint32, addr uint64, data []byte) error {
	return c.space.Write(pd, key, addr, data)
}

// Register checks the flags. It does not look at the pages, which the client has faulted in.
func (c *Client) Register(spec RegionSpec) (*Region, error) {
	r, err := c.space.Register(spec)
	if err != nil {
		return nil, err
	}
	return &Region{c, r}, nil
}

// Key is the region's L_Key and R_Key.
func (r *Region) Key() uint32 { return r.region.Key() }

// Deregister fails with EBUSY while a window is bound to the region. After it
// has returned nil, the memory is not touched again. After ETIMEDOUT the key
// stays revoked, and the call can be repeated.
func (r *Region) Deregister() error {
	if err := r.region.Revoke(); err != nil {
		return err
	}
	return r.client.afterCopies(r.region.Release)
}

// Reregister gives the region's key another range, domain or access. It fails with EBUSY while a window is bound.
// After it has returned nil, the old memory is not touched again. Only ETIMEDOUT comes with the change made.
func (r *Region) Reregister(spec RegionSpec) error {
	old := r.region
	next, err := old.Replace(spec)
	if err != nil {
		return err
	}
	r.region = next
	return r.client.afterCopies(old.Release)
}

// Window is a memory window.
type Window struct {
	client *Client
	window *memory.Window
}

// AllocWindow returns an unbound window of type 1 or 2.
func (c *Client) AllocWindow(pd uint32, typ int) (*Window, error) {
	w, err := c.space.AllocWindow(pd, typ)
	if err != nil {
		return nil, err
	}
	return &Window{c, w}, nil
}

// Key is the window's first R_Key.
func (w *Window) Key() uint32 { return w.window.Key() }

// Dealloc frees the window, and waits for the accesses through it.
func (w *Window) Dealloc() error {
	w.window.Revoke()
	return w.client.afterCopies(func() {})
}

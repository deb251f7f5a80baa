package dataplane

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/dataplane/internal/ids"
	"github.com/roced/roced/dataplane/internal/memory"
	"github.com/roced/roced/internal/abi"
)

// RegionSpec describes memory to register.
type RegionSpec = memory.RegionSpec

// SharedPages is the part of a region that the engine can map.
type SharedPages = memory.SharedPages

// ClientConfig describes a client.
type ClientConfig struct {
	// Mem and Maps are the client's /proc/self/mem and /proc/self/maps, which
	// NewClient takes over. Without them it can register only shared memory.
	Mem, Maps *os.File
	Local     bool // the client is this process
	// PID and Witness let the engine copy with process_vm_readv and process_vm_writev. Set them only
	// for a client that could itself reach every process that the daemon can.
	PID     int
	Witness uint64
	// CopiedPayloads is abi.FeatureCopiedPayloads.
	CopiedPayloads bool
	RingBytes      int64 // the limit; 0 is 4 GiB
}

// Client is one open context of a device. Protection domains are numbers that
// the caller chooses, and have meaning inside one client.
type Client struct {
	dev       *Device
	rings     *ringFile
	doorbells *abi.Doorbells
	space     *memory.Space
	members   []*member // one for each worker
	ahs       *ids.Table[*AH]

	mu          sync.Mutex // guards the changes to ahs, and the fields below
	qps         map[*QP]struct{}
	datagramQPs map[*QP]struct{}
	cqHandles   numbers
	closed      bool
}

// numbers gives out small numbers, and reuses the one freed longest ago.
type numbers struct {
	next int
	free []int
}

func (n *numbers) take(limit int) (number int, ok bool) {
	if len(n.free) > 0 {
		number, n.free = n.free[0], n.free[1:]
		return number, true
	}
	if n.next == limit {
		return 0, false
	}
	n.next++
	return n.next - 1, true
}

func (n *numbers) put(number int) { n.free = append(n.free, number) }

// NewClient opens a context.
func (d *Device) NewClient(cfg ClientConfig) (*Client, error) {
	space, err := memory.NewSpace(cfg.Mem, cfg.Maps, cfg.Local)
	if err != nil {
		return nil, err
	}
	rings, err := newRingFile(cmp.Or(cfg.RingBytes, 4<<30))
	if err != nil {
		space.Close()
		return nil, err
	}
	c := &Client{
		dev: d, rings: rings, doorbells: abi.OpenDoorbells(rings.mem), space: space, ahs: ids.New[*AH](),
		qps: map[*QP]struct{}{}, datagramQPs: map[*QP]struct{}{},
	}
	for _, w := range d.workers {
		m, err := w.join(c)
		if err != nil {
			c.Close()
			return nil, err
		}
		c.members = append(c.members, m)
	}
	return c, nil
}

// RingFile has the doorbells at offset 0 and each ring at its Mapping. It stays the client's.
func (c *Client) RingFile() *os.File { return c.rings.file }

// WakeFDs returns an eventfd for each worker. They stay the client's.
func (c *Client) WakeFDs() []int {
	fds := make([]int, len(c.members))
	for i, m := range c.members {
		fds[i] = m.wakeFD
	}
	return fds
}

// OnDemand reports whether the client can register on-demand regions.
func (c *Client) OnDemand() bool { return c.space.OnDemand() }

// Usage is what a client takes of the engine.
type Usage struct{ RingBytes int64 }

// Usage returns what the client takes now.
func (c *Client) Usage() Usage { return Usage{c.rings.bytesUsed()} }

// Close frees all that the client still has. It does not wait for pages that block.
func (c *Client) Close() {
	c.mu.Lock()
	qps, again := slices.Collect(maps.Keys(c.qps)), c.closed
	c.closed = true
	c.mu.Unlock()
	if again {
		return
	}
	c.rings.keepContents()
	for _, q := range qps {
		q.destroy()
	}
	for ah := range c.ahs.All() {
		(*ah).destroy()
	}
	_ = c.afterAccesses(0, c.space.Close) // if pages block, it runs when they stop
	for _, m := range c.members {
		m.worker.leave(m)
	}
	c.rings.close()
}

var errBlocked = fmt.Errorf("the key is revoked, but an earlier access is still blocked on the program's pages: %w", unix.ETIMEDOUT)

// blockedWait is how long revoking a key waits for a copy that blocks.
const blockedWait = 5 * time.Second

// afterAccesses runs release once every access to the client's memory that is
// under way has ended, and waits for that for a limited time.
func (c *Client) afterAccesses(patience time.Duration, release func()) error {
	var blocked []chan struct{}
	for _, m := range c.members {
		m.worker.do(func() {
			if m.job != nil {
				blocked = append(blocked, m.job.done)
			}
		})
	}
	if len(blocked) == 0 {
		release()
		return nil
	}
	released := make(chan struct{})
	go func() {
		for _, done := range blocked {
			<-done
		}
		release()
		close(released)
	}()
	select {
	case <-released:
		return nil
	case <-time.After(patience):
		return errBlocked
	}
}

// Region is registered memory.
type Region struct {
	client *Client
	region *memory.Region
}

// Register checks the flags, and that the range is mapped and, if need be, writable.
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
// has returned nil, the memory is not touched again.
func (r *Region) Deregister() error {
	if err := r.region.Revoke(); err != nil {
		return err
	}
	return r.client.afterAccesses(blockedWait, r.region.Release)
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
	return w.client.afterAccesses(blockedWait, func() {})
}

var errDestroyed = fmt.Errorf("the object is destroyed: %w", unix.EINVAL)

// checkRange refuses a size that is outside its limits.
func checkRange(what string, value, low, high int) error {
	if value < low || value > high {
		return fmt.Errorf("%s is %d, outside %d to %d: %w", what, value, low, high, unix.EINVAL)
	}
	return nil
}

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

	"github.com/roced/roced/dataplane/internal/engine"
	"github.com/roced/roced/dataplane/internal/ids"
	"github.com/roced/roced/dataplane/internal/memory"
	"github.com/roced/roced/dataplane/internal/worker"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/trace"
)

// ClientConfig describes a client.
type ClientConfig struct {
	Owner Owner
	// Mem and Maps are the client's /proc/self/mem and /proc/self/maps, which
	// NewClient takes over. Without them it can register only shared memory.
	Mem, Maps *os.File
	Local     bool // the client is this process
	// PID and Canary let the engine copy with process_vm_readv and process_vm_writev. Set them only
	// for a client that could itself reach every process that the daemon can.
	PID       int
	Canary    uint64
	RingBytes int64 // the limit; 0 is 4 GiB
	// OnMapping, if set, may refuse each further part of the ring file that the engine maps.
	OnMapping func(bytes int64) error
}

// Owner is a client's process, as the log and faults name it.
type Owner struct {
	PID     int
	Program string
}

// Client is one open context of a device. Protection domains are numbers that
// the caller chooses, and have meaning inside one client.
type Client struct {
	dev       *Device
	owner     Owner
	rings     *ringFile
	doorbells *abi.Doorbells
	space     *memory.Space
	workers   []worker.Client // its place on each
	ahs       *ids.Table[*engine.AH]
	track     *trace.Track // nil unless it is traced

	mu          sync.Mutex // guards the changes to ahs, and the fields below
	liveAHs     map[*AH]struct{}
	slots       []numbers // of its QPs in each worker's bell
	qps         map[*QP]struct{}
	datagramQPs map[*QP]struct{}
	xrcSRQs     map[*SRQ]membership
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

func (cfg *ClientConfig) openSpace() (*memory.Space, error) {
	if cfg.Mem == nil && cfg.Maps == nil {
		return memory.NewSpace(nil, cfg.Local), nil
	}
	process, err := cfg.openProcess()
	if err != nil {
		return nil, err
	}
	return memory.NewSpace(process, cfg.Local), nil
}

func (cfg *ClientConfig) openProcess() (*memory.Process, error) {
	process, err := memory.OpenProcess(cfg.Mem, cfg.Maps)
	if err == nil && cfg.PID != 0 {
		process.UsePID(cfg.PID, cfg.Canary)
	}
	return process, err
}

// NewClient opens a context.
func (d *Device) NewClient(cfg ClientConfig) (*Client, error) {
	space, err := cfg.openSpace()
	if err != nil {
		return nil, err
	}
	rings, doorbells, err := newRingFile(cmp.Or(cfg.RingBytes, 4<<30), cfg.OnMapping)
	if err != nil {
		space.Close()
		return nil, err
	}
	c := &Client{
		dev: d, owner: cfg.Owner, rings: rings, doorbells: abi.OpenDoorbells(doorbells), space: space, ahs: ids.New[*engine.AH](),
		liveAHs: map[*AH]struct{}{}, slots: make([]numbers, len(d.workers)),
		qps: map[*QP]struct{}{}, datagramQPs: map[*QP]struct{}{}, xrcSRQs: map[*SRQ]membership{},
	}
	for _, w := range d.workers {
		place, err := w.AddClient(c.doorbells.Bell(w.index), c.doorbells.Waiters(), c.ahs)
		if err != nil {
			c.Close()
			return nil, err
		}
		place.Identify(cfg.Owner.PID, cfg.Owner.Program)
		c.workers = append(c.workers, place)
	}
	return c, nil
}

// RingFile has the doorbells at offset 0 and each ring at its Mapping. It stays the client's.
func (c *Client) RingFile() *os.File { return c.rings.file }

// WakeFDs returns an eventfd for each worker. They stay the client's.
func (c *Client) WakeFDs() []int {
	fds := make([]int, len(c.workers))
	for i, place := range c.workers {
		fds[i] = place.WakeFD
	}
	return fds
}

// SetFaulty tells the client which of its own verbs faults name: see abi.Doorbells.SetFaulty.
// Do not call it once Close has begun.
func (c *Client) SetFaulty(verbs uint32) { c.doorbells.SetFaulty(verbs) }

// OnDemand reports whether the client can register on-demand regions.
func (c *Client) OnDemand() bool { return c.space.OnDemand() }

// Usage is what a client takes of the engine.
type Usage struct{ RingBytes int64 }

// Usage returns what the client takes now.
func (c *Client) Usage() Usage { return Usage{c.rings.bytesUsed()} }

// Close frees all that the client still has. It waits for a copy that is under way, but no longer than copyPatience.
func (c *Client) Close() {
	c.mu.Lock()
	qps, ahs, again := slices.Collect(maps.Keys(c.qps)), slices.Collect(maps.Keys(c.liveAHs)), c.closed
	c.closed = true
	c.mu.Unlock()
	if again {
		return
	}
	c.rings.keepContents()
	for _, m := range c.memberships() {
		m.end()
	}
	for _, place := range c.workers {
		place.Remove()
	}
	for _, q := range qps {
		q.forget()
	}
	for _, ah := range ahs {
		ah.destroy()
	}
	_ = c.afterCopies(c.space.Close) // if pages stay blocked, it runs when they stop
	c.rings.close()
}

// copyPatience is how long a call waits for a copy that blocks.
const copyPatience = 5 * time.Second

var errBlocked = fmt.Errorf("a copy has been blocked on the program's pages for %v; try again when they answer: %w", copyPatience, unix.ETIMEDOUT)

// afterCopies runs release once every copy that is under way has ended, and waits for that for a limited time.
func (c *Client) afterCopies(release func()) error {
	places := c.copiers()
	ended := make(chan struct{}, len(places))
	for _, place := range places {
		place.Worker.Submit(engine.Request{After: place.Client, Run: func(engine.Control) { ended <- struct{}{} }})
	}
	if len(ended) == cap(ended) {
		release()
		return nil
	}
	released := make(chan struct{})
	go func() {
		for range cap(ended) {
			<-ended
		}
		release()
		close(released)
	}()
	select {
	case <-released:
		return nil
	case <-time.After(copyPatience):
		return errBlocked
	}
}

var errDestroyed = fmt.Errorf("the object is destroyed: %w", unix.EINVAL)

package dataplane

import (
	"cmp"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
)

// resizable is the ring of a CQ or an SRQ.
type resizable struct {
	rings      *ringFile
	entryBytes int

	mu      sync.Mutex
	mapping Mapping // zero once destroyed
	depth   int
}

func (r *resizable) init(rings *ringFile, depth, entryBytes int) (ring abi.Ring, err error) {
	r.rings, r.entryBytes = rings, entryBytes
	ring, r.mapping, err = rings.alloc(depth, entryBytes)
	r.depth = ring.Cap()
	return ring, err
}

// Mapping is where the ring is now.
func (r *resizable) Mapping() Mapping {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.mapping
}

// Depth is how many entries the ring holds, which may be more than was asked for.
func (r *resizable) Depth() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.depth
}

func (r *resizable) resize(depth int, move func(abi.Ring, int) error) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.mapping.Size == 0 {
		return errDestroyed
	}
	ring, spare, err := r.rings.alloc(depth, r.entryBytes)
	if err != nil {
		return err
	}
	err = move(ring, depth)
	if err == nil {
		r.mapping, spare, r.depth = spare, r.mapping, ring.Cap()
	}
	r.rings.release(spare)
	return err
}

// free reports whether there was a ring to free.
func (r *resizable) free() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	m := r.mapping
	r.mapping = Mapping{}
	r.rings.release(m)
	return m.Size != 0
}

func orIgnore(onEvent func(rdma.EventType)) func(rdma.EventType) {
	if onEvent == nil {
		return func(rdma.EventType) {}
	}
	return onEvent
}

// CQSpec describes a completion queue.
type CQSpec struct {
	Depth          int
	Timestamps     bool
	InlineReceives bool   // the client's poll places an abi.InlineReceive
	IgnoreOverrun  bool   // completions that do not fit are dropped, and nothing fails
	OnCompletion   func() // a completion has fired the armed CQ
	OnEvent        func(rdma.EventType)
}

// CQ is a completion queue.
type CQ struct {
	resizable
	client *Client
	handle int
	queue  *transport.CQ
}

// CreateCQ makes a completion queue.
func (c *Client) CreateCQ(spec CQSpec) (*CQ, error) {
	if err := cause.CheckSize("the CQ's depth", spec.Depth, 1, MaxCQE); err != nil {
		return nil, err
	}
	cq := &CQ{client: c}
	entryBytes := abi.WCBytes
	if spec.InlineReceives {
		entryBytes = abi.CompletionBytes
	}
	ring, err := cq.init(c.rings, spec.Depth, entryBytes)
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	handle, ok := c.cqHandles.take(abi.MaxCQs)
	c.mu.Unlock()
	if !ok {
		cq.free()
		return nil, fmt.Errorf("a client has at most %d CQs: %w", abi.MaxCQs, unix.ENOMEM)
	}
	if spec.OnCompletion == nil {
		spec.OnCompletion = func() {}
	}
	arm := c.doorbells.ArmOf(uint32(handle))
	arm.Reset()
	cq.handle, cq.queue = handle, transport.NewCQ(ring, arm, c.doorbells.Waiters(), spec.OnCompletion, orIgnore(spec.OnEvent))
	if spec.IgnoreOverrun {
		cq.queue.IgnoreOverruns()
	}
	if spec.Timestamps {
		cq.queue.StampCompletions(abi.StampNow)
	}
	return cq, nil
}

// Handle is the CQ's number in the doorbell area.
func (cq *CQ) Handle() uint32 { return uint32(cq.handle) }

// Moderate delays each event until count completions have come, or until the period has passed since the first. With a 0 it does not.
func (cq *CQ) Moderate(count int, period time.Duration) { cq.queue.Moderate(count, period) }

// Resize moves the CQ to a new Mapping. The client must not poll meanwhile.
func (cq *CQ) Resize(depth int) error {
	if err := cause.CheckSize("the CQ's depth", depth, 1, MaxCQE); err != nil {
		return err
	}
	if depth < cq.Depth() {
		cq.client.drainDatagrams() // their completions count against the new depth
	}
	return cq.resize(depth, cq.queue.Resize)
}

// Destroy frees a CQ that no QP uses.
func (cq *CQ) Destroy() {
	cq.queue.Close()
	if cq.free() {
		cq.client.mu.Lock()
		defer cq.client.mu.Unlock()
		cq.client.cqHandles.put(cq.handle)
	}
}

// SRQSpec describes a shared receive queue.
type SRQSpec struct {
	PD            uint32
	MaxWR, MaxSGE int
	OnEvent       func(rdma.EventType)
}

// SRQ is a shared receive queue.
type SRQ struct {
	resizable
	maxSGE int
	queue  *transport.RecvQueue
}

func recvEntryBytes(sges int) int { return abi.RecvWQEBytes + sges*abi.SGEBytes }

// CreateSRQ makes a shared receive queue.
func (c *Client) CreateSRQ(spec SRQSpec) (*SRQ, error) {
	if err := cmp.Or(
		cause.CheckSize("the SRQ's max_wr", spec.MaxWR, 1, MaxWR),
		cause.CheckSize("the SRQ's max_sge", spec.MaxSGE, 0, MaxSRQSGE),
	); err != nil {
		return nil, err
	}
	s := &SRQ{maxSGE: max(spec.MaxSGE, 1)}
	ring, err := s.init(c.rings, spec.MaxWR, recvEntryBytes(s.maxSGE))
	if err != nil {
		return nil, err
	}
	s.queue = transport.NewSRQ(ring, spec.PD, s.maxSGE, orIgnore(spec.OnEvent))
	return s, nil
}

// Attr returns the present attributes.
func (s *SRQ) Attr() rdma.SRQAttr {
	return rdma.SRQAttr{MaxWR: s.Depth(), MaxSGE: s.maxSGE, Limit: s.queue.Limit()}
}

// Resize moves the SRQ to a new Mapping. The client must not post meanwhile.
func (s *SRQ) Resize(maxWR int) error {
	if err := cause.CheckSize("the SRQ's max_wr", maxWR, max(1, s.queue.Limit()), MaxWR); err != nil {
		return err
	}
	return s.resize(maxWR, s.queue.Resize)
}

// SetLimit asks for an event when fewer than limit receives are left.
func (s *SRQ) SetLimit(limit int) error {
	if err := cause.CheckSize("the SRQ's limit", limit, 0, s.Depth()); err != nil {
		return err
	}
	s.queue.SetLimit(limit)
	return nil
}

// Destroy frees an SRQ that no QP uses.
func (s *SRQ) Destroy() { s.free() }

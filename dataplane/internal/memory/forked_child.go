package memory

import "sync/atomic"

// ForkedChild is the AddressSpace of a process that has inherited a client by fork. The client and its
// regions can outlive it, and accesses to those regions then fail.
type ForkedChild struct {
	process *Process
	present atomic.Bool
}

// NewForkedChild takes over a process, which is nil if its memory cannot be reached.
func NewForkedChild(process *Process) *ForkedChild {
	c := &ForkedChild{process: process}
	c.present.Store(process != nil)
	return c
}

// Leave makes all later accesses fail.
func (c *ForkedChild) Leave() { c.present.Store(false) }

// Close follows Leave, once no access is under way.
func (c *ForkedChild) Close() {
	if c.process != nil {
		c.process.Close()
	}
}

// Read is part of AddressSpace.
func (c *ForkedChild) Read(segments []Segment, check bool, counts *Counts) int {
	if !c.present.Load() {
		return 0
	}
	return c.process.Read(segments, check, counts)
}

// Write is part of AddressSpace.
func (c *ForkedChild) Write(segments []Segment, counts *Counts) int {
	if !c.present.Load() {
		return 0
	}
	return c.process.Write(segments, counts)
}

// MappingAt is part of AddressSpace.
func (c *ForkedChild) MappingAt(addr uint64) Mapping {
	if !c.present.Load() {
		return Mapping{}
	}
	return c.process.MappingAt(addr)
}

// OnDemand is part of AddressSpace.
func (c *ForkedChild) OnDemand() bool { return c.process != nil && c.process.OnDemand() }

// Ended is part of AddressSpace. The client outlives a forked child, and must hear of its failures.
func (*ForkedChild) Ended() bool { return false }

// PID is part of AddressSpace.
func (c *ForkedChild) PID() int {
	if c.process == nil {
		return 0
	}
	return c.process.PID()
}

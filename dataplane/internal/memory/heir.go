package memory

import "sync/atomic"

// Heir is the AddressSpace of a process that has inherited a client by fork. The client and its
// regions can outlive it, and accesses to those regions then fail.
type Heir struct {
	process *Process
	present atomic.Bool
}

// NewHeir takes over a process, which is nil if its memory cannot be reached.
func NewHeir(process *Process) *Heir {
	h := &Heir{process: process}
	h.present.Store(process != nil)
	return h
}

// Leave makes all later accesses fail.
func (h *Heir) Leave() { h.present.Store(false) }

// Close follows Leave, once no access is under way.
func (h *Heir) Close() {
	if h.process != nil {
		h.process.Close()
	}
}

// Read is part of AddressSpace.
func (h *Heir) Read(segments []Segment, check bool) int {
	if !h.present.Load() {
		return 0
	}
	return h.process.Read(segments, check)
}

// Write is part of AddressSpace.
func (h *Heir) Write(segments []Segment) int {
	if !h.present.Load() {
		return 0
	}
	return h.process.Write(segments)
}

// Mappings is part of AddressSpace.
func (h *Heir) Mappings(addr, length uint64, write bool) ([]Mapping, bool) {
	if !h.present.Load() {
		return nil, false
	}
	return h.process.Mappings(addr, length, write)
}

// OnDemand is part of AddressSpace.
func (h *Heir) OnDemand() bool { return h.process != nil && h.process.OnDemand() }

// Ended is part of AddressSpace. The client outlives an heir, and must hear of its failures.
func (*Heir) Ended() bool { return false }

// PID is part of AddressSpace.
func (h *Heir) PID() int {
	if h.process == nil {
		return 0
	}
	return h.process.PID()
}

package abi

import (
	"fmt"
	"math/bits"
)

// Ring is a queue in shared memory with one producer and one consumer. One slot
// always stays empty. The geometry is a private copy and every index is masked,
// so nothing that the other side writes leads outside the ring.
type Ring struct {
	header *ringHeader
	slots  []byte
	shift  uint32
	mask   uint32
}

func ringGeometry(depth, entryBytes int) (shift, mask uint32) {
	return uint32(bits.Len(uint(entryBytes - 1))), 1<<bits.Len(uint(depth)) - 1
}

// RingBytes is the memory that a ring of at least depth entries takes.
func RingBytes(depth, entryBytes int) int {
	shift, mask := ringGeometry(depth, entryBytes)
	return RingHeaderBytes + int(mask+1)<<shift
}

// NewRing lays an empty ring out in RingBytes(depth, entryBytes) of memory.
func NewRing(mem []byte, depth, entryBytes int) Ring {
	r := Ring{header: view[ringHeader](mem), slots: mem[RingHeaderBytes:]}
	r.shift, r.mask = ringGeometry(depth, entryBytes)
	r.header.log2SlotBytes, r.header.indexMask = r.shift, r.mask
	r.SetProducer(0)
	r.SetConsumer(0)
	r.header.announced.Store(0)
	return r
}

// OpenRing is the client's view of a ring that the daemon laid out.
func OpenRing(mem []byte) (Ring, error) {
	if len(mem) < RingHeaderBytes {
		return Ring{}, fmt.Errorf("ring of %d bytes has no room for its header", len(mem))
	}
	h := view[ringHeader](mem)
	r := Ring{header: h, slots: mem[RingHeaderBytes:], shift: h.log2SlotBytes, mask: h.indexMask}
	if r.shift > 16 || r.mask&(r.mask+1) != 0 || (int(r.mask)+1)<<r.shift > len(r.slots) {
		return Ring{}, fmt.Errorf("ring with mask %#x and slots of 2^%d bytes does not fit its %d bytes", r.mask, r.shift, len(mem))
	}
	return r, nil
}

// Cap is the most entries that the ring holds, and also its index mask.
func (r *Ring) Cap() int { return int(r.mask) }

// Slot returns the entry at an index, which may run past the end of the ring.
func (r *Ring) Slot(index uint32) Slot {
	at := int(index&r.mask) << (r.shift & 31)
	end := at + 1<<(r.shift&31)
	return r.slots[at:end:end]
}

// Producer returns the index of the next entry to be written.
func (r *Ring) Producer() uint32 { return r.header.producer.Load() & r.mask }

// Consumer returns the index of the oldest entry.
func (r *Ring) Consumer() uint32 { return uint32(r.header.consumer.Load()) & r.mask }

// SetProducer publishes the entries before index.
func (r *Ring) SetProducer(index uint32) { r.header.producer.Store(index & r.mask) }

// SetConsumer gives the entries before index back.
func (r *Ring) SetConsumer(index uint32) { r.Release(index, 0) }

// Announce says that a CQ's entries before index are written, and returns a ticket that is never 0.
// The engine then frees their requests' slots with Release, and only then publishes them.
func (r *Ring) Announce(index uint32) (ticket uint32) {
	ticket = index | 1<<31
	r.header.announced.Store(ticket)
	return ticket
}

// Release is SetConsumer for a work queue, and stores a CQ's ticket with the index. If the daemon is killed before it
// has published the completions, the client finds that ticket in both rings, and publishes them itself.
func (r *Ring) Release(index, ticket uint32) {
	r.header.consumer.Store(uint64(ticket)<<32 | uint64(index&r.mask))
}

// SetHandle tells the client that a send queue's QP has moved to another worker.
func (r *Ring) SetHandle(qpHandle uint32) { r.header.handle.Store(qpHandle + 1) }

// Handle returns the doorbell of a send queue, given its QP's handle. That one works too, at the cost of a detour.
func (r *Ring) Handle(qpHandle uint32) uint32 {
	if moved := r.header.handle.Load(); moved != 0 {
		return moved - 1
	}
	return qpHandle
}

// SetFlushing tells the client whether a receive queue's QP is in the error state. Look at the producer afterwards.
func (r *Ring) SetFlushing(flushing bool) {
	var word uint32
	if flushing {
		word = 1
	}
	r.header.flushing.Store(word)
}

// Flushing reports whether the receives just posted need their QP's doorbell, to be flushed.
func (r *Ring) Flushing() bool { return r.header.flushing.Load() != 0 }

// Distance is the number of entries from one index up to another.
func (r *Ring) Distance(from, to uint32) int { return int((to - from) & r.mask) }

// Len is the number of entries in the ring.
func (r *Ring) Len() int { return r.Distance(r.Consumer(), r.Producer()) }

// Reserve starts a chain. The producer fills Slot(head+n) for each n below
// free, and then publishes them all with one SetProducer.
func (r *Ring) Reserve() (head uint32, free int) {
	head = r.Producer()
	return head, r.Cap() - r.Distance(r.Consumer(), head)
}

// Peek starts a poll. The consumer reads Slot(tail+n) for each n below
// ready, and then gives them all back with one SetConsumer.
func (r *Ring) Peek() (tail uint32, ready int) {
	tail = r.Consumer()
	return tail, r.Distance(tail, r.Producer())
}

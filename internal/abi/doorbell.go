package abi

import (
	"math/bits"
	"sync/atomic"
	"time"
)

// The geometry of the doorbell area, at offset 0 of a client's ring file.
//
//c:export
const (
	DoorbellBytes = 0x80000
	MaxWorkers    = 32
	// QPSlots is the most QPs that one client has on one worker.
	QPSlots = 1 << 15
	// MaxCQs is the most CQs that one client has.
	MaxCQs = 1 << 16

	wordsPerSummaryBit = 8
	slotsPerSummaryBit = 64 * wordsPerSummaryBit
)

// Doorbells is how a client tells the workers of new sends and arms its CQs,
// without a system call. The file is sparse: only the pages in use take memory.
//
// No doorbell is lost, because all accesses are sequentially consistent: the
// client sets its bits and then reads asleep; the worker sets asleep and then
// reads the bits.
//
//c:export
type Doorbells struct {
	workers [MaxWorkers]Bell
	arms    [MaxCQs]Arm
}

// Bell is the part of the doorbell area that one worker reads.
//
//c:export
type Bell struct {
	asleep             atomic.Uint32 // set by the worker; cleared by whoever wakes it
	noYield            atomic.Uint32 // set by the worker while the machine is busy
	core               atomic.Uint32 // the worker's, plus 1; 0 if unknown
	yielded            atomic.Uint32 // set by a thread on that core: threadYields or threadSleeps; cleared by the worker
	lostNS             atomic.Uint32 // how long a thread's long yield took; cleared by the worker
	_                  [0x80 - 20]byte
	summary            atomic.Uint64 // a bit for each cache line of rung; set by the client
	_                  [0x100 - 0x88]byte
	faultyVerbs        atomic.Uint32 // in the first bell only, a bit for each ProgramVerb; set by the daemon
	traced             atomic.Uint32 // in the first bell only; set by the daemon if the client is to stamp its posts and verbs
	_                  [0x180 - 0x108]byte
	callBegin, callEnd atomic.Uint64 // in the first bell only: CLOCK_MONOTONIC around the latest verb of a traced client
	_                  [0x200 - 0x190]byte
	waiters            Waiters // in the first bell only
	_                  [0x1000 - 0x210]byte
	rung               [QPSlots / 64]atomic.Uint64 // a bit for each QP; set by the client
}

// OpenDoorbells views the first DoorbellBytes of a mapped ring file.
func OpenDoorbells(mem []byte) *Doorbells { return view[Doorbells](mem) }

// QPHandle is the handle of the QP in a slot of a worker's bell.
func QPHandle(worker, slot int) uint32 { return uint32(worker*QPSlots + slot) }

// Ring announces new work on a send queue. If wake is true, the caller must
// write to the eventfd of that worker.
func (d *Doorbells) Ring(qpHandle uint32) (worker int, wake bool) {
	worker = int(qpHandle / QPSlots % MaxWorkers)
	b, word := &d.workers[worker], qpHandle%QPSlots/64
	b.rung[word].Or(1 << (qpHandle % 64))
	b.summary.Or(1 << (word / wordsPerSummaryBit))
	return worker, b.asleep.Load() != 0 && b.asleep.Swap(0) != 0
}

// Arm asks for an event at the CQ's next completion, or its next solicited one.
// Poll once more afterwards.
func (d *Doorbells) Arm(cqHandle uint32, solicitedOnly bool) {
	want := uint32(armAny)
	if solicitedOnly {
		want = armSolicited
	}
	d.ArmOf(cqHandle).bits.Or(want)
}

// ArmOf returns a CQ's arm word.
func (d *Doorbells) ArmOf(cqHandle uint32) *Arm { return &d.arms[cqHandle%MaxCQs] }

// Faulty reports whether a fault names a verb. The client then sends CmdAskFault before each call of it.
func (d *Doorbells) Faulty(verb ProgramVerb) bool {
	return d.workers[0].faultyVerbs.Load()&(1<<verb) != 0
}

// SetFaulty takes a bit for each verb that a fault names.
func (d *Doorbells) SetFaulty(verbs uint32) { d.workers[0].faultyVerbs.Store(verbs) }

// SetTraced asks the client to stamp its posts and verbs.
func (d *Doorbells) SetTraced() { d.workers[0].traced.Store(1) }

// LastCall returns the stamps of the latest verb.
func (d *Doorbells) LastCall() (begin, end time.Duration) {
	return time.Duration(d.workers[0].callBegin.Load()), time.Duration(d.workers[0].callEnd.Load())
}

// Bell returns a worker's bell.
func (d *Doorbells) Bell(worker int) *Bell { return &d.workers[worker] }

// Waiters returns the client's.
func (d *Doorbells) Waiters() *Waiters { return &d.workers[0].waiters }

// Pending reports whether a QP has rung since the last Take.
func (b *Bell) Pending() bool { return b.summary.Load() != 0 }

// Take clears the bell and appends the slots that had rung.
func (b *Bell) Take(slots []uint16) []uint16 {
	for lines := b.summary.Swap(0); lines != 0; lines &= lines - 1 {
		first := bits.TrailingZeros64(lines) * wordsPerSummaryBit
		for word := first; word < first+wordsPerSummaryBit; word++ {
			if b.rung[word].Load() == 0 {
				continue
			}
			for set := b.rung[word].Swap(0); set != 0; set &= set - 1 {
				slots = append(slots, uint16(word*64+bits.TrailingZeros64(set)))
			}
		}
	}
	return slots
}

// Sleep asks the client to write the eventfd at its next ring. It reports
// false, and asks for nothing, if a ring is already pending.
func (b *Bell) Sleep() bool {
	b.asleep.Store(1)
	if b.Pending() {
		b.Wake()
		return false
	}
	return true
}

// Wake tells the client that the worker is watching the bell.
func (b *Bell) Wake() { b.asleep.Store(0) }

package abi

import (
	"math/bits"
	"sync/atomic"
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
	asleep      atomic.Uint32 // set by the worker; cleared by whoever wakes it
	yields      atomic.Uint32 // set by the worker while it gives its core to programs, which should then do the same
	core        atomic.Uint32 // the worker's, plus 1; 0 if unknown
	turn        atomic.Uint32 // set by the client; cleared when the worker gives way
	dozing      atomic.Uint32 // like asleep, but only a thread that has nothing more to post wakes it
	burst       atomic.Uint32 // set by a thread that posts again and again without a poll; cleared by the worker
	_           [0x80 - 24]byte
	summary     atomic.Uint64 // a bit for each cache line of rung; set by the client
	_           [0x100 - 0x88]byte
	faultyVerbs atomic.Uint32 // in the first bell only, a bit for each ProgramVerb; set by the daemon
	_           [0x200 - 0x104]byte
	sleepers    Sleepers // likewise
	_           [0x400 - 0x204]byte
	parcel      Parcel
	rung        [QPSlots / 64]atomic.Uint64 // a bit for each QP; set by the client
}

// Arm says which completion of a CQ is to raise an event. The client sets it; the engine clears it.
type Arm struct{ bits atomic.Uint32 }

//c:export
const (
	armSolicited = 1 << iota
	armAny
	armQuiet   // the client will look for armFired
	armFired   // an event waits here. Whoever clears the bit has it: the client to read it, or the engine to write it to the channel
	armOverdue // the client has left one for too long; it clears this

	armListenerShift, maxListeners = 8, 32
)

// Sleepers has a bit for each of a client's epoll loops, which their arm words name. The client sets it to have
// the next quiet event written to its channel; the engine clears it.
type Sleepers struct{ bits atomic.Uint32 }

// Event is what completions raise.
type Event uint8

// The kinds of Event.
const (
	NoEvent    Event = iota
	LoudEvent        // to be written to the channel
	QuietEvent       // marked in the arm word
)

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

// Bell returns a worker's bell.
func (d *Doorbells) Bell(worker int) *Bell { return &d.workers[worker] }

// Sleepers returns the client's.
func (d *Doorbells) Sleepers() *Sleepers { return &d.workers[0].sleepers }

// Reset forgets what an earlier CQ has left.
func (a *Arm) Reset() { a.bits.Store(0) }

// Fire returns the event that newly published completions raise, and disarms the CQ if they raise one.
func (a *Arm) Fire(solicited bool) Event {
	armed := a.bits.Load()
	if armed&armAny == 0 && (armed&armSolicited == 0 || !solicited) {
		return NoEvent
	}
	const arming = armAny | armSolicited | armQuiet
	if armed&(armQuiet|armFired) == armQuiet && a.bits.CompareAndSwap(armed, armed&^arming|armFired) {
		return QuietEvent
	}
	if a.bits.And(^uint32(arming))&arming == 0 {
		return NoEvent
	}
	return LoudEvent
}

// Fired reports whether a quiet event waits.
func (a *Arm) Fired() bool { return a.bits.Load()&armFired != 0 }

// Reclaim takes a quiet event back if it is overdue or its loop sleeps, and reports whether it did.
func (a *Arm) Reclaim(sleepers *Sleepers, overdue bool) bool {
	word := a.bits.Load()
	loop := uint32(1) << (word >> armListenerShift % maxListeners)
	asleep := sleepers.bits.Load()&loop != 0
	if word&armFired == 0 || !asleep && !overdue || a.bits.And(^uint32(armFired))&armFired == 0 {
		return false
	}
	if asleep {
		sleepers.bits.And(^loop)
	} else {
		a.bits.Or(armOverdue)
	}
	return true
}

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

// TakeBurst reports whether the client has announced one since the last call.
func (b *Bell) TakeBurst() bool { return b.burst.Load() != 0 && b.burst.Swap(0) != 0 }

// Doze asks the client to write the eventfd when it has rung and begins to wait. It may not, so look again soon.
func (b *Bell) Doze() { b.dozing.Store(1) }

// Wake tells the client that the worker is watching the bell.
func (b *Bell) Wake() {
	b.asleep.Store(0)
	b.dozing.Store(0)
}

// SetYields tells the client whether the worker takes turns with programs by sched_yield.
func (b *Bell) SetYields(yields bool) {
	var word uint32
	if yields {
		word = 1
	}
	b.yields.Store(word)
}

// The bits of a bell's turn word.
//
//c:export
const (
	turnGiven   = 1 << iota // by a thread on the worker's core
	turnAwaited             // threads wait on the word as a futex
	turnUnpacks             // the thread that has given it takes a Parcel
	turnCrowded             // a thread's yields lose the core to some busy process
)

// HasTurn reports whether a thread expects the worker to give way.
func (b *Bell) HasTurn() bool { return b.turn.Load() != 0 }

// TurnGiven reports whether a thread on the worker's core waits for it.
func (b *Bell) TurnGiven() bool { return b.turn.Load()&turnGiven != 0 }

// Crowded reports whether a thread asks the worker to stop yielding.
func (b *Bell) Crowded() bool { return b.turn.Load()&turnCrowded != 0 }

// WantsParcel reports whether the thread that has given the turn would take one.
func (b *Bell) WantsParcel() bool { return b.turn.Load()&turnUnpacks != 0 }

// Parcel returns the worker's.
func (b *Bell) Parcel() *Parcel { return &b.parcel }

// EndTurn tells the client that the worker, which is on core, gives way. It returns a futex
// that must be woken, or nil, and whether a thread on that core has given the worker the turn.
func (b *Bell) EndTurn(core int) (futex *atomic.Uint32, given bool) {
	if word := uint32(core + 1); b.core.Load() != word {
		b.core.Store(word)
	}
	if !b.HasTurn() {
		return nil, false
	}
	turn := b.turn.Swap(0)
	if turn&turnAwaited != 0 {
		futex = &b.turn
	}
	return futex, turn&turnGiven != 0
}

package abi

import (
	"sync/atomic"
	"time"
)

// The words by which a client's threads and the workers wait for each other. dataplane/internal/idle states the rule.

// LongYieldNS is the time from which a yield counts as having lost the core to a busy process.
//
//c:export
const LongYieldNS = 1_000_000

// What a thread on the worker's core writes into a bell's yielded word.
//
//c:export
const (
	threadYields = 1 + iota // the worker clears this when it has run
	threadSleeps            // the yield did not run the worker, which now has to wake the thread
)

// Waiters is how any worker wakes a client's threads.
//
//c:export
type Waiters struct {
	news     atomic.Uint32 // a futex, which workers move when they have completed a request or placed a WRITE
	sleeping atomic.Uint32 // set by a thread before it sleeps on news; cleared by the worker that wakes it
	loops    atomic.Uint32 // a bit for each epoll loop that sleeps, set by the client; cleared by the worker that wakes it
	// inlineReceives moves after workers have published any. While it stands still, a client that has placed them all has none.
	inlineReceives atomic.Uint32
}

// NoteInlineReceives follows their publication.
func (w *Waiters) NoteInlineReceives() { w.inlineReceives.Add(1) }

// Notify tells the threads of news, and reports whether any had to be woken.
func (w *Waiters) Notify() bool {
	w.news.Add(1)
	woken := w.sleeping.Load() != 0 && w.sleeping.Swap(0) != 0
	if woken {
		wakeFutex(&w.news)
	}
	return woken
}

// Meet says that the worker has run, on which core, and whether yielding works. It takes the
// long yield that a thread has reported, if any. Words that stay the same are not written, so they stay in the threads' caches.
func (b *Bell) Meet(core int, yields bool) (lost time.Duration) {
	var noYield uint32
	if !yields {
		noYield = 1
	}
	update(&b.core, uint32(core+1))
	update(&b.noYield, noYield)
	if b.yielded.Load() == threadYields {
		b.yielded.CompareAndSwap(threadYields, 0)
	}
	if b.lostNS.Load() == 0 {
		return 0
	}
	return time.Duration(b.lostNS.Swap(0))
}

// HasSleeper reports whether a thread sleeps so that the worker has its core.
func (b *Bell) HasSleeper() bool { return b.yielded.Load() == threadSleeps }

// ForgetSleeper comes before the Notify that wakes it.
func (b *Bell) ForgetSleeper() { b.yielded.Store(0) }

// Leave says that the worker has stopped calling Meet.
func (b *Bell) Leave() { b.noYield.Store(0) }

func update(word *atomic.Uint32, value uint32) {
	if word.Load() != value {
		word.Store(value)
	}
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
	armAsked   // the daemon wants to know whether the client still polls; a poll clears this

	armListenerShift, maxListeners = 8, 32
)

// Event is what completions raise.
type Event uint8

// The kinds of Event.
const (
	NoEvent    Event = iota
	LoudEvent        // to be written to the channel
	QuietEvent       // marked in the arm word
)

// Reset forgets what an earlier CQ has left.
func (a *Arm) Reset() { a.bits.Store(0) }

// Fire returns the event that newly published completions raise, and disarms the CQ if they raise one.
func (a *Arm) Fire(solicited bool) Event {
	armed := a.bits.Load()
	if !wants(armed, solicited) {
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

// Armed reports whether some completion would raise an event, and whether any would.
func (a *Arm) Armed() (some, all bool) {
	bits := a.bits.Load()
	return bits&(armAny|armSolicited) != 0, bits&armAny != 0
}

// AskPolled reports whether the client has polled the CQ since the last call.
func (a *Arm) AskPolled() bool { return a.bits.Or(armAsked)&armAsked == 0 }

// Wants reports whether Fire would give an event.
func (a *Arm) Wants(solicited bool) bool { return wants(a.bits.Load(), solicited) }

func wants(armed uint32, solicited bool) bool {
	return armed&armAny != 0 || armed&armSolicited != 0 && solicited
}

// Fired reports whether a quiet event waits.
func (a *Arm) Fired() bool { return a.bits.Load()&armFired != 0 }

// Reclaim takes a quiet event back if it is overdue or its loop sleeps, and reports whether it did.
func (a *Arm) Reclaim(w *Waiters, overdue bool) bool {
	word := a.bits.Load()
	loop := uint32(1) << (word >> armListenerShift % maxListeners)
	asleep := w.loops.Load()&loop != 0
	if word&armFired == 0 || !asleep && !overdue || a.bits.And(^uint32(armFired))&armFired == 0 {
		return false
	}
	if asleep {
		w.loops.And(^loop)
	} else {
		a.bits.Or(armOverdue)
	}
	return true
}

// Package idle decides what a worker's thread does between steps: whether it
// yields or sleeps, at what priority it runs, and on which core.
package idle

import (
	"log/slog"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// Time is a reading of a monotonic clock.
type Time = time.Duration

// Config describes a worker.
type Config struct {
	CPU      int  // the core that the operator has chosen, or -1
	Embedded bool // the thread is some program's, and keeps its priority and cores
	Log      *slog.Logger
}

// Policy belongs to one goroutine, which it locks to a thread.
type Policy struct {
	now      func() Time
	chooser  chooser
	affinity affinity
	thread   int
	urgent   *unix.SchedAttr // the process's own priority; nil if the thread's is not to change
	nice     int32           // the least that the thread may now have
	yielded  Time            // how long the yield before this step took

	next             action
	core             int
	chosenAt, coreAt Time
}

// New starts to manage the calling goroutine.
func New(cfg Config, now func() Time) *Policy {
	runtime.LockOSThread()
	p := &Policy{now: now, thread: unix.Gettid(), nice: urgentNice}
	if !cfg.Embedded {
		p.urgent, _ = unix.SchedGetAttr(0, 0) // a sandbox may refuse
	}
	p.affinity.open(cfg, now())
	return p
}

// Close has no more to undo, because the thread ends with the goroutine.
func (p *Policy) Close() { p.affinity.close() }

// Thread returns the ID of the thread that the goroutine is on.
func (p *Policy) Thread() int { return p.thread }

// Yields reports whether the worker takes turns with programs.
func (p *Policy) Yields() bool { return p.chooser.manner != preempt }

// reviewEvery is below the 10 ms after which the Go runtime preempts a goroutine. It would hand
// a locked thread's processor to another thread and back, which costs two wake-ups.
const reviewEvery = 8 * time.Millisecond

// Choose decides what follows a step, and reports whether the worker's turn ends. Act must follow.
func (p *Policy) Choose(r Report, start Time) (turnEnds bool) {
	p.chosenAt = p.now()
	p.next = p.chooser.afterStep(r, start, p.chosenAt, p.yielded)
	return p.chooser.endsTurn(p.next, p.chosenAt)
}

// Act yields if that is due, and reports whether the worker is to sleep.
func (p *Policy) Act(r Report) (sleeps bool) {
	now := p.chosenAt
	if now-p.chooser.reviewedAt > reviewEvery {
		p.review(now)
	}
	if nice := p.chooser.nice(r); nice != p.nice {
		p.setPriority(nice)
	}
	p.yielded = 0
	if p.next == yield {
		_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) // cannot fail
		p.yielded = p.now() - now
	}
	return p.next == sleep
}

// Core returns the core that the thread was on a moment ago.
func (p *Policy) Core() int {
	const moment = 100 * time.Microsecond
	if p.chosenAt-p.coreAt > moment {
		p.core, p.coreAt = currentCPU(), p.chosenAt
	}
	return p.core
}

// NoteSharedTurn says that a client's thread has handed the worker its core.
func (p *Policy) NoteSharedTurn() { p.affinity.sharedTurns++ }

func (p *Policy) setPriority(nice int32) {
	p.nice = nice
	if p.urgent == nil {
		return
	}
	attr := *p.urgent
	attr.Nice = max(attr.Nice, nice)
	if nice == ordinaryNice {
		attr.Runtime = 0
	}
	_ = unix.SchedSetAttr(p.thread, &attr, 0) // without the privilege, both priorities are ordinary
}

// review lets the runtime schedule, after which the goroutine may be on another thread.
func (p *Policy) review(now Time) {
	p.chooser.review(now)
	cpu, cores := currentCPU(), p.affinity.free()
	runtime.UnlockOSThread()
	runtime.Gosched()
	runtime.LockOSThread()
	if thread := unix.Gettid(); thread != p.thread {
		p.setPriority(urgentNice)
		p.thread = thread
		p.affinity.follow(now)
	}
	p.affinity.review(now, cpu, cores)
}

package idle

import (
	"log/slog"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// Config describes a worker's thread.
type Config struct {
	CPU      int  // the core that the operator has chosen, or -1
	Embedded bool // the thread is some program's, and keeps its priority
	Log      *slog.Logger
}

// Thread is the thread of the goroutine that has called Lock. It ends with that goroutine.
type Thread struct {
	ID int

	cfg      Config
	priority *unix.SchedAttr // the process's; nil if the thread's is not to change
	ordinary bool            // the thread has given that priority up
	allowed  unix.CPUSet     // the cores that it had before it was pinned
	core     int

	lockedAt, coreAt Time
}

const (
	// After 10 ms the Go runtime preempts a goroutine. It would hand a locked thread's processor to another
	// thread and back, which costs two wake-ups. So the worker enters the scheduler by itself before that.
	rescheduleEvery = 8 * time.Millisecond
	// Asking for the core costs a system call, so the answer serves for this long.
	coreLifetime = 100 * time.Microsecond
)

// Lock ties the calling goroutine to its thread.
func Lock(cfg Config, now Time) *Thread {
	t := &Thread{cfg: cfg}
	t.lock(now)
	if !cfg.Embedded {
		t.priority, _ = unix.SchedGetAttr(0, 0) // a sandbox may refuse
	}
	return t
}

func (t *Thread) lock(now Time) {
	runtime.LockOSThread()
	if id := unix.Gettid(); id != t.ID {
		t.setOrdinary(false)
		t.ID = id
	}
	t.lockedAt = now
	if t.cfg.CPU < 0 {
		return
	}
	var only unix.CPUSet
	only.Set(t.cfg.CPU)
	_ = unix.SchedGetaffinity(0, &t.allowed) // if it fails, so does the next call
	if err := unix.SchedSetaffinity(0, &only); err != nil {
		t.cfg.Log.Warn("worker runs unpinned", "cpu", t.cfg.CPU, "err", err)
		t.cfg.CPU = -1
	}
}

func (t *Thread) unlock() {
	if t.cfg.CPU >= 0 {
		t.allowed.Set(t.cfg.CPU)                 // an isolated core is not among them, and the thread must not leave it
		_ = unix.SchedSetaffinity(0, &t.allowed) // cannot fail with that one
	}
	runtime.UnlockOSThread()
}

// KeepTo pins the thread to another core, or frees it if that is -1.
func (t *Thread) KeepTo(cpu int, now Time) {
	t.unlock()
	t.cfg.CPU = cpu
	t.lock(now)
}

// Prepare is called between steps. A worker that yields has ordinary priority, or its yields would pass the core to nobody.
func (t *Thread) Prepare(yields bool, now Time) {
	if now-t.lockedAt > rescheduleEvery {
		t.unlock()
		runtime.Gosched()
		t.lock(now)
	}
	t.setOrdinary(yields)
}

func (t *Thread) setOrdinary(ordinary bool) {
	if t.priority == nil || t.ordinary == ordinary {
		return
	}
	t.ordinary = ordinary
	attr := *t.priority
	if ordinary {
		attr.Nice, attr.Runtime = max(attr.Nice, 0), 0
	}
	_ = unix.SchedSetAttr(t.ID, &attr, 0) // without the privilege, both priorities are ordinary
}

// Core returns the core that the thread was on a moment ago.
func (t *Thread) Core(now Time) int {
	if now-t.coreAt > coreLifetime {
		t.core, t.coreAt = currentCPU(), now
	}
	return t.core
}

// Yield gives up the core.
func (t *Thread) Yield() {
	_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) // cannot fail
}

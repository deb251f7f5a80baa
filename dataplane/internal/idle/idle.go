// Package idle decides what a worker's thread does between steps: whether it
// yields or sleeps, at what priority it runs, and on which core.
package idle

import (
	"log/slog"
	"os"
	"runtime"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

func tune(name string, def int) int {
	if v, err := strconv.Atoi(os.Getenv(name)); err == nil {
		return v
	}
	return def
}

var (
	spinTime    = time.Duration(tune("T_SPIN", 1000)) * time.Microsecond
	busyYield   = time.Duration(tune("T_BUSY", 0)) * time.Microsecond
	longYield   = time.Duration(tune("T_LONG", 1000)) * time.Microsecond
	mode        = tune("T_MODE", 0)
	useSeat     = tune("T_SEAT", 1)
	tendEvery   = time.Duration(tune("T_TEND", 8000)) * time.Microsecond
	preemptSpin = time.Duration(tune("T_PSPIN", 0)) * time.Microsecond
)

// Time is a reading of a monotonic clock.
type Time = time.Duration

// Config describes a worker.
type Config struct {
	CPU      int  // the core that the operator has chosen, or -1
	Embedded bool // the thread is some program's
	Log      *slog.Logger
}

// Action is what a worker is to do next.
type Action uint8

// The actions.
const (
	Step Action = iota
	Sleep
)

// Policy belongs to one goroutine, which it locks to a thread.
type Policy struct {
	cfg      Config
	now      func() Time
	thread   int
	urgent   *unix.SchedAttr // the process's own priority
	affinity affinity
	tendedAt Time

	yields       bool
	since        Time
	preemptFor   Time
	busyAt       Time
	yieldedAt    Time
	lastYield    Time
	lost, lostAt Time
}

// New starts to manage the calling goroutine.
func New(cfg Config, now func() Time) *Policy {
	runtime.LockOSThread()
	p := &Policy{cfg: cfg, now: now, thread: unix.Gettid(), tendedAt: now()}
	p.urgent, _ = unix.SchedGetAttr(0, 0)
	p.affinity.open(cfg, now())
	p.setYields(mode != 1, now())
	return p
}

// Close needs no more undoing: the thread ends with the goroutine.
func (p *Policy) Close() { p.affinity.close() }

// Thread returns the ID of the thread that the goroutine is on.
func (p *Policy) Thread() int { return p.thread }

// Yields reports whether the worker takes turns with programs.
func (p *Policy) Yields() bool { return p.yields }

func (p *Policy) setYields(yields bool, now Time) {
	p.yields, p.since, p.lost = yields, now, 0
	p.setPriority(0, yields)
}

func (p *Policy) setPriority(thread int, ordinary bool) {
	if p.urgent == nil || p.cfg.Embedded {
		return
	}
	attr := *p.urgent
	if ordinary {
		attr.Nice, attr.Runtime = max(attr.Nice, 0), 0
	}
	_ = unix.SchedSetAttr(thread, &attr, 0)
}

// AfterStep yields, if that is due, and says what comes next.
func (p *Policy) AfterStep(busy, linkFull bool) Action {
	now := p.now()
	if now-p.tendedAt > tendEvery {
		p.tend(now)
	}
	if busy {
		p.busyAt = now
		if p.lastYield > longYield {
			p.noteLoss(now)
		}
	}
	p.lastYield = 0
	if !p.yields {
		if now-p.since > p.preemptFor && mode != 1 {
			p.setYields(true, now)
		}
		if busy || now-p.busyAt < preemptSpin {
			return Step
		}
		return Sleep
	}
	if now-p.busyAt > spinTime || linkFull && !busy {
		return Sleep
	}
	if !busy || now-p.yieldedAt >= busyYield {
		_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
		p.yieldedAt = p.now()
		p.lastYield = p.yieldedAt - now
	}
	return Step
}

func (p *Policy) noteLoss(now Time) {
	p.lost = max(p.lost-(now-p.lostAt)/4, 0) + p.lastYield
	p.lostAt = now
	if p.lost < 8*time.Millisecond || mode == 2 {
		return
	}
	p.preemptFor = min(max(4*p.preemptFor, 20*time.Millisecond), 2*time.Second)
	if now-p.since > 100*time.Millisecond {
		p.preemptFor = 20 * time.Millisecond
	}
	p.setYields(false, now)
}

// AfterSleep is called when a sleep has ended.
func (p *Policy) AfterSleep() {}

func (p *Policy) tend(now Time) {
	p.tendedAt = now
	cpu, cores := currentCPU(), p.affinity.free()
	runtime.UnlockOSThread()
	runtime.Gosched()
	runtime.LockOSThread()
	if thread := unix.Gettid(); thread != p.thread {
		p.setPriority(p.thread, false)
		p.thread = thread
		p.setPriority(0, p.yields)
		p.affinity.follow(now)
	}
	p.affinity.review(now, cpu, cores)
}

package dataplane

import (
	"bytes"
	"math/rand/v2"
	"runtime"
	"strconv"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/yield"
)

// The kernel wakes a socket's reader on the core of whoever made it readable,
// unless another is idle. So two workers that talk over a virtual link end up
// taking turns on one core, while a program spins on the next. Therefore a busy
// worker keeps to its core, leaves one on which it has to wait, and is free again once it has little to do.

// seat is the thread that a worker's goroutine holds, and that thread's place among the cores.
type seat struct {
	thread  *atomic.Int32 // its ID, which the guard reads
	allowed unix.CPUSet   // the thread's cores when it is free
	own     unix.CPUSet   // empty while it is free
	settled bool          // own does not change
	tended  transport.Time

	stats       int // the thread's schedstat file, or -1
	reviewed    transport.Time
	ran, waited transport.Time
	text        [64]byte
}

const (
	// A worker is busy if it wants a core for 1/busyShare of the time,
	busyShare = 3
	// and crowded if it waits for one for 1/crowdedShare of the time.
	crowdedShare = 5
)

// takeSeat needs no undoing but close: the thread ends with the goroutine.
func takeSeat(w *worker) *seat {
	cfg := &w.dev.cfg
	s := &seat{thread: &w.guard.thread, stats: -1, settled: cfg.Driven || len(cfg.CPUs) > 0}
	s.hold(w.dev.now())
	if len(cfg.CPUs) > 0 {
		cpu := cfg.CPUs[w.index%len(cfg.CPUs)]
		if err := s.keepTo(only(cpu)); err != nil {
			cfg.Log.Warn("worker runs unpinned", "worker", w.index, "cpu", cpu, "err", err)
		}
	}
	return s
}

func only(cpu int) (set unix.CPUSet) {
	set.Set(cpu)
	return set
}

// hold locks the goroutine to the thread that it is on.
func (s *seat) hold(now transport.Time) {
	runtime.LockOSThread()
	if thread := int32(unix.Gettid()); s.thread.Swap(thread) != thread && !s.settled {
		s.close()
		s.stats, _ = unix.Open("/proc/thread-self/schedstat", unix.O_RDONLY|unix.O_CLOEXEC, 0) // without it, the worker stays free
		s.sample(now)
	}
}

func (s *seat) close() {
	if s.stats >= 0 {
		_ = unix.Close(s.stats)
	}
}

// keepTo confines a free thread.
func (s *seat) keepTo(cores unix.CPUSet) error {
	err := unix.SchedGetaffinity(0, &s.allowed)
	if err == nil {
		err = unix.SchedSetaffinity(0, &cores)
	}
	if err == nil {
		s.own = cores
	}
	return err
}

// free returns the cores that the thread kept to. If the operator has given it others meanwhile, those hold.
func (s *seat) free() (had unix.CPUSet) {
	if s.own.Count() > 0 && unix.SchedGetaffinity(0, &had) == nil && had == s.own {
		s.allowed.Set(currentCPU())              // an isolated core is not among them, and the thread must not leave it
		_ = unix.SchedSetaffinity(0, &s.allowed) // cannot fail with that one
	} else {
		had.Zero()
	}
	s.own.Zero()
	return had
}

// tend is called after each step. The thread is free while other goroutines can
// have it, because the threads that they start would inherit its cores.
func (s *seat) tend(now transport.Time) {
	if now-s.tended < yield.Every {
		return
	}
	s.tended = now
	cpu, cores := currentCPU(), s.free()
	runtime.UnlockOSThread()
	yield.InPlace()
	s.hold(now)
	if s.stats >= 0 && now > s.reviewed && unix.SchedGetaffinity(0, &s.allowed) == nil {
		period, ran, waited := s.sample(now)
		cores = chooseCores(s.allowed, cpu, period, ran, waited)
	}
	if cores.Count() > 0 {
		_ = s.keepTo(cores) // or else it stays free
	}
}

// sample returns how long it is since the last, and for how much of that the thread ran, and waited for a core.
func (s *seat) sample(now transport.Time) (period, ran, waited transport.Time) {
	n, _ := unix.Pread(s.stats, s.text[:], 0)
	rest := s.text[:max(n, 0)]
	since := func(total *transport.Time) transport.Time {
		var field []byte
		field, rest, _ = bytes.Cut(rest, []byte(" "))
		nanoseconds, _ := strconv.ParseInt(string(field), 10, 64) // 0 if unreadable, which counts as idle
		before := *total
		*total = transport.Time(nanoseconds)
		return *total - before
	}
	period, s.reviewed = now-s.reviewed, now
	return period, since(&s.ran), since(&s.waited)
}

// chooseCores returns the cores for a worker that is now on cpu, or none if it is to be free.
func chooseCores(allowed unix.CPUSet, cpu int, period, ran, waited transport.Time) unix.CPUSet {
	switch {
	case ran+waited < period/busyShare || allowed.Count() == 1 || !allowed.IsSet(cpu):
		return unix.CPUSet{}
	case waited > period/crowdedShare && rand.N(2) == 0: // by chance, or both workers would leave
		allowed.Clear(cpu)
		return allowed
	}
	return only(cpu)
}

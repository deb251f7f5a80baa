package idle

import (
	"bytes"
	"math/rand/v2"
	"strconv"

	"golang.org/x/sys/unix"
)

// The kernel wakes a socket's reader on the core of whoever made it readable,
// unless another is idle. So two workers that talk over a virtual link end up
// taking turns on one core, while a program spins on the next. Therefore a busy
// worker keeps to its core, leaves one on which it has to wait, and is free again once it has little to do.
// But it stays with a program that takes turns with it: beside any other, it would get only half of the core.

// affinity is a worker's place among the cores.
type affinity struct {
	allowed unix.CPUSet // the thread's cores when it is free
	own     unix.CPUSet // empty while it is free
	settled bool        // own does not change

	stats       int // the thread's schedstat file, or -1
	reviewed    Time
	ran, waited Time
	sharedTurns int // since then
	text        [64]byte
}

const (
	// A worker is busy if it wants a core for 1/busyShare of the time,
	busyShare = 3
	// and crowded if it waits for one for 1/crowdedShare of the time.
	crowdedShare = 5
	// It is not crowded if a client has handed it the core this often since the last review.
	pairedTurns = 16
)

func (a *affinity) open(cfg Config, now Time) {
	a.stats, a.settled = -1, cfg.Embedded || cfg.CPU >= 0
	a.follow(now)
	if cfg.CPU >= 0 {
		if err := a.keepTo(only(cfg.CPU)); err != nil {
			cfg.Log.Warn("worker runs unpinned", "cpu", cfg.CPU, "err", err)
		}
	}
}

func only(cpu int) (set unix.CPUSet) {
	set.Set(cpu)
	return set
}

// follow is called when the goroutine is on a new thread.
func (a *affinity) follow(now Time) {
	if !a.settled {
		a.close()
		a.stats, _ = unix.Open("/proc/thread-self/schedstat", unix.O_RDONLY|unix.O_CLOEXEC, 0) // without it, the worker stays free
		a.sample(now)
	}
}

func (a *affinity) close() {
	if a.stats >= 0 {
		_ = unix.Close(a.stats)
	}
}

// keepTo confines a free thread.
func (a *affinity) keepTo(cores unix.CPUSet) error {
	err := unix.SchedGetaffinity(0, &a.allowed)
	if err == nil {
		err = unix.SchedSetaffinity(0, &cores)
	}
	if err == nil {
		a.own = cores
	}
	return err
}

// free returns the cores that the thread kept to. If the operator has given it others meanwhile, those hold.
func (a *affinity) free() (had unix.CPUSet) {
	if a.own.Count() > 0 && unix.SchedGetaffinity(0, &had) == nil && had == a.own {
		a.allowed.Set(currentCPU())              // an isolated core is not among them, and the thread must not leave it
		_ = unix.SchedSetaffinity(0, &a.allowed) // cannot fail with that one
	} else {
		had.Zero()
	}
	a.own.Zero()
	return had
}

// review confines the thread again, to the cores that it had or to better ones.
func (a *affinity) review(now Time, cpu int, cores unix.CPUSet) {
	if a.stats >= 0 && now > a.reviewed && unix.SchedGetaffinity(0, &a.allowed) == nil {
		period, ran, waited := a.sample(now)
		cores, a.sharedTurns = chooseCores(a.allowed, cpu, period, ran, waited, a.sharedTurns), 0
	}
	if cores.Count() > 0 {
		_ = a.keepTo(cores) // or else it stays free
	}
}

// sample returns how long it is since the last, and for how much of that the thread ran, and waited for a core.
func (a *affinity) sample(now Time) (period, ran, waited Time) {
	n, _ := unix.Pread(a.stats, a.text[:], 0)
	rest := a.text[:max(n, 0)]
	since := func(total *Time) Time {
		var field []byte
		field, rest, _ = bytes.Cut(rest, []byte(" "))
		nanoseconds, _ := strconv.ParseInt(string(field), 10, 64) // 0 if unreadable, which counts as idle
		before := *total
		*total = Time(nanoseconds)
		return *total - before
	}
	period, a.reviewed = now-a.reviewed, now
	return period, since(&a.ran), since(&a.waited)
}

// chooseCores returns the cores for a worker that is now on cpu, or none if it is to be free.
func chooseCores(allowed unix.CPUSet, cpu int, period, ran, waited Time, sharedTurns int) unix.CPUSet {
	switch {
	case ran+waited < period/busyShare || allowed.Count() == 1 || !allowed.IsSet(cpu):
		return unix.CPUSet{}
	case waited > period/crowdedShare && sharedTurns < pairedTurns && rand.N(2) == 0: // by chance, or both workers would leave
		allowed.Clear(cpu)
		return allowed
	}
	return only(cpu)
}

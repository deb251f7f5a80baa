package dataplane

import (
	"bytes"
	"math/rand/v2"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/dataplane/internal/transport"
)

// The kernel wakes a socket's reader on the core of whoever made it readable,
// unless another is idle. So two workers that talk over a virtual link end up
// taking turns on one core, while a program spins on the next. Therefore a busy
// worker keeps to its core, leaves one on which it has to wait, and is free again once it has little to do.

// seat is the place of a worker's thread among the cores. Only that thread uses it.
type seat struct {
	stats        int // its schedstat file, or -1 if it stays where the kernel or the operator puts it
	at           transport.Time
	ran, waited  transport.Time
	allowed, own unix.CPUSet // own is empty while the thread is free
	text         [64]byte
}

const (
	// A worker is busy if it wants a core for 1/busyShare of the time,
	busyShare = 3
	// and crowded if it waits for one for 1/crowdedShare of the time.
	crowdedShare = 5
)

// takeSeat pins the worker if it is told to. That needs no undoing: the goroutine's thread ends with it.
func takeSeat(w *worker) *seat {
	s, cfg := &seat{stats: -1, at: w.dev.now()}, &w.dev.cfg
	if len(cfg.CPUs) > 0 {
		cpu := cfg.CPUs[w.index%len(cfg.CPUs)]
		s.own.Set(cpu)
		if err := unix.SchedSetaffinity(0, &s.own); err != nil {
			cfg.Log.Warn("worker runs unpinned", "worker", w.index, "cpu", cpu, "err", err)
		}
	} else if !cfg.Driven {
		s.stats, _ = unix.Open("/proc/thread-self/schedstat", unix.O_RDONLY|unix.O_CLOEXEC, 0) // -1 if the kernel has none
	}
	return s
}

func (s *seat) close() {
	if s.stats >= 0 {
		_ = unix.Close(s.stats)
	}
}

// review looks back on the time since it was last called.
func (s *seat) review(now transport.Time) {
	n, _ := unix.Pread(s.stats, s.text[:], 0)
	if n <= 0 {
		return
	}
	ranText, rest, _ := bytes.Cut(s.text[:n], []byte(" "))
	waitedText, _, _ := bytes.Cut(rest, []byte(" "))
	ran, _ := strconv.ParseInt(string(ranText), 10, 64)
	waited, _ := strconv.ParseInt(string(waitedText), 10, 64)
	s.choose(now-s.at, transport.Time(ran)-s.ran, transport.Time(waited)-s.waited)
	s.at, s.ran, s.waited = now, transport.Time(ran), transport.Time(waited)
}

func (s *seat) choose(period, ran, waited transport.Time) {
	busy := ran+waited > period/busyShare
	var present unix.CPUSet
	if !busy && s.own.Count() == 0 || unix.SchedGetaffinity(0, &present) != nil {
		return
	}
	if present != s.own { // free so far, or moved by the operator
		s.allowed = present
	}
	want := s.allowed
	switch cpu := currentCPU(); {
	case !busy:
	case waited > period/crowdedShare && rand.N(2) == 0: // by chance, or both would leave
		want.Clear(cpu)
	default:
		want.Zero()
		want.Set(cpu)
	}
	if want != present && want.Count() > 0 && unix.SchedSetaffinity(0, &want) == nil {
		present = want
	}
	if s.own = present; present == s.allowed {
		s.own.Zero()
	}
}

package dataplane

import (
	"runtime"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/yield"
)

func TestChooseCores(t *testing.T) {
	const ms = time.Millisecond
	allowed := only(2)
	allowed.Set(5)
	for name, c := range map[string]struct {
		allowed     unix.CPUSet
		ran, waited time.Duration
		want        []unix.CPUSet
	}{
		"idle":     {allowed, ms, ms, []unix.CPUSet{{}}},
		"busy":     {allowed, 9 * ms, ms, []unix.CPUSet{only(2)}},
		"crowded":  {allowed, 5 * ms, 5 * ms, []unix.CPUSet{only(2), only(5)}},
		"one core": {only(2), 5 * ms, 5 * ms, []unix.CPUSet{{}}},
	} {
		got := map[unix.CPUSet]bool{}
		for range 100 {
			got[chooseCores(c.allowed, 2, 10*ms, c.ran, c.waited)] = true
		}
		for _, want := range c.want {
			if !got[want] || len(got) != len(c.want) {
				t.Errorf("%s: %d outcomes, of which %x is one: %v", name, len(got), want[0], got[want])
			}
		}
	}
}

func ownCores() (set unix.CPUSet) {
	check(unix.SchedGetaffinity(0, &set))
	return set
}

// tendUntil stands in for a worker's loop.
func tendUntil(t *testing.T, d *Device, s *seat, pause time.Duration, what string, done func(unix.CPUSet) bool) {
	for end := time.Now().Add(20 * time.Second); !done(ownCores()); s.tend(d.now()) {
		if time.Sleep(pause); time.Now().After(end) {
			t.Fatalf("never %s", what)
		}
	}
}

func TestBusyWorkerKeepsToACoreUntilItRests(t *testing.T) {
	runtime.LockOSThread()
	all := ownCores()
	runtime.UnlockOSThread()
	if all.Count() < 2 {
		t.Fatal("this test needs two cores")
	}
	d := &Device{started: time.Now()}
	s := takeSeat(&worker{dev: d})
	defer s.close()
	tendUntil(t, d, s, 0, "kept to a core", func(set unix.CPUSet) bool { return set.Count() == 1 })
	tendUntil(t, d, s, yield.Every, "free again", func(set unix.CPUSet) bool { return set == all })
}

func TestPinnedWorkerStays(t *testing.T) {
	d := &Device{started: time.Now(), cfg: Config{CPUs: []int{currentCPU()}}}
	s := takeSeat(&worker{dev: d})
	for range 5 {
		time.Sleep(yield.Every)
		if s.tend(d.now()); ownCores() != only(d.cfg.CPUs[0]) {
			t.Fatalf("the worker has the cores %x", ownCores()[0])
		}
	}
}

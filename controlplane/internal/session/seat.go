package session

import (
	"runtime"

	"golang.org/x/sys/unix"
)

// A seat keeps a goroutine on the core of its client, which has nothing else to do with it
// while it waits for a reply. On any other, a command would have to wake that core, or to wait for it.
type seat struct {
	allowed unix.CPUSet // the thread's own cores
	core    int
	taken   bool
}

// move stays within the cores that the daemon has been given.
func (s *seat) move(core int) {
	if s.taken && s.core == core {
		return
	}
	s.leave()
	runtime.LockOSThread()
	s.core, s.taken = core, true
	var only unix.CPUSet
	only.Set(core)
	if unix.SchedGetaffinity(0, &s.allowed) != nil || !s.allowed.IsSet(core) || unix.SchedSetaffinity(0, &only) != nil {
		s.allowed.Zero()
	}
}

func (s *seat) leave() {
	if !s.taken {
		return
	}
	if s.allowed.Count() > 0 {
		_ = unix.SchedSetaffinity(0, &s.allowed) // the thread has had them
	}
	s.taken = false
	runtime.UnlockOSThread()
}

package session

import (
	"runtime"

	"golang.org/x/sys/unix"
)

// affinity keeps a goroutine on the core of its client, which has no other use for that core while
// it waits for a reply. On any other core, each command and each reply would have to wake a core.
type affinity struct {
	allowed unix.CPUSet // the thread's own cores
	core    int
	held    bool
}

// set stays within the cores that the daemon has been given, and reports whether the goroutine has moved.
func (a *affinity) set(core int) bool {
	if a.held && a.core == core {
		return false
	}
	a.release()
	runtime.LockOSThread()
	a.core, a.held = core, true
	var only unix.CPUSet
	only.Set(core)
	if unix.SchedGetaffinity(0, &a.allowed) != nil || !a.allowed.IsSet(core) || unix.SchedSetaffinity(0, &only) != nil {
		a.allowed.Zero()
	}
	return a.allowed.Count() > 0
}

func (a *affinity) release() {
	if !a.held {
		return
	}
	if a.allowed.Count() > 0 {
		_ = unix.SchedSetaffinity(0, &a.allowed) // the thread has had them
	}
	a.held = false
	runtime.UnlockOSThread()
}

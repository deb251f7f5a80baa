// Package priority schedules a process that is nothing but a node.
package priority

import (
	"os"
	"runtime"
	"runtime/debug"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// Raise lets a worker that wakes take the core from a program that
// spins on its CQ. It covers every thread, and so all later ones, because the
// Go scheduler needs other threads to run before it lets a worker go on.
// Without CAP_SYS_NICE there is still the short time slice.
// It returns a function that gives the calling thread its former priority, for the programs that it starts.
func Raise() (lower func()) {
	lower = func() {}
	const slice = 100 * time.Microsecond
	threads, _ := os.ReadDir("/proc/self/task") // without /proc, the priority stays
	for _, thread := range threads {
		tid, _ := strconv.Atoi(thread.Name())
		attr, err := unix.SchedGetAttr(tid, 0)
		if err != nil || attr.Policy != unix.SCHED_NORMAL || attr.Nice != 0 {
			continue // the operator has chosen
		}
		lower = func() { _ = unix.SchedSetAttr(0, &unix.SchedAttr{Policy: unix.SCHED_NORMAL}, 0) } // that needs no privilege
		attr.Runtime, attr.Nice = uint64(slice), -20
		if unix.SchedSetAttr(tid, attr, 0) != nil {
			attr.Nice = 0
			_ = unix.SchedSetAttr(tid, attr, 0)
		}
	}
	return lower
}

// CollectRarely lets the heap grow to three times what is live, unless the operator has chosen. A node's heap
// is small, and a burst of connections would otherwise have it collected every few dozen.
func CollectRarely() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(200)
	}
}

// ReturnMemory soon gives the system what the heap no longer needs. An idle process would otherwise keep that for minutes.
// Calls that follow each other closely are served once.
func ReturnMemory() { returning().Reset(returnDelay) }

const returnDelay = 2 * time.Second

var returning = sync.OnceValue(func() *time.Timer { return time.AfterFunc(returnDelay, debug.FreeOSMemory) })

// MakeRoomFor keeps two Ps of the Go scheduler free of the goroutines that hold theirs while they wait.
func MakeRoomFor(threads int) {
	if want := threads + 2; runtime.GOMAXPROCS(0) < want {
		runtime.GOMAXPROCS(want)
	}
}

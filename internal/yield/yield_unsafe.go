// Package yield is for goroutines that keep a thread busy. The Go runtime
// preempts one that it has not rescheduled for 10 ms, also in a system call.
// That takes several other threads to its core, and sets the runtime's monitor
// polling every 20 µs. Yielding sooner, in place, takes none.
package yield

import (
	"time"
	_ "unsafe" // for go:linkname
)

// Every is often enough.
const Every = 8 * time.Millisecond

// InPlace is runtime.Gosched, but it wakes no other thread, unless the goroutine
// is locked to its own. The runtime keeps it for outside use (go.dev/issue/67401).
//
//go:linkname InPlace runtime.goyield
func InPlace()

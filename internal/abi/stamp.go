package abi

import (
	"time"

	"golang.org/x/sys/unix"
)

// Stamp is the time of a completion, in nanoseconds. Only a CQ that was made with CQTimestamps has it.
//
//c:export
type Stamp struct {
	Clock uint64 // the device's clock, which is CLOCK_MONOTONIC
	Wall  uint64 // CLOCK_REALTIME
}

// ClockKHz is the rate of the device's clock.
const ClockKHz = 1_000_000

// StampNow reads both clocks.
func StampNow() Stamp {
	var clock unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &clock) // cannot fail
	return Stamp{Clock: uint64(clock.Nano()), Wall: uint64(time.Now().UnixNano())}
}

// Package idle states how workers and programs wait for each other, and is the worker's part in that.
//
// The rule is the same for both: whoever has nothing to do yields its core, as long as yielding works, and
// otherwise sleeps until the other side wakes it. A yield costs almost nothing on a core of one's own, and on a
// shared core it runs the other side at once. Waking a sleeper costs more than the rest of a round trip.
//
//   - A worker has nothing to do when its step has left no work. It yields, and it sleeps once it has been idle
//     for spinTime. A packet, a doorbell or a timer wakes it.
//   - A program's thread has nothing to do when it finds the same CQ or epoll set empty twice, or is about to sleep
//     in epoll_wait (preload/wait). It yields. If it has to sleep, it does so on its context's futex, which the worker
//     moves when it has news. That sleep is short, since the thread may be looking for other things too.
//
// Yielding fails in two ways:
//
//   - On a busy machine, a yield gives a whole time slice to some process that does not yield back. The worker alone
//     detects that, from its own yields and from those that threads report. It then stops yielding for a while,
//     and tells the threads to stop too. It runs at the daemon's priority meanwhile, to get a core when it wakes.
//   - A yield does not pass the core from one scheduling group to another, as from a program to a systemd service.
//     A thread that has yielded to a worker on its own core, and finds that the worker has not run, sleeps that once.
//     The worker wakes it when it has news, after a short time, or as it falls asleep itself.
package idle

import "time"

// Time is a reading of a monotonic clock.
type Time = time.Duration

const (
	// spinTime is how long a worker that has nothing to do yields before it sleeps.
	spinTime = time.Millisecond
	// A worker that has more to do keeps its core for this long. Threads that wait for the core must not take that for a long yield.
	longestRun = 250 * time.Microsecond
	// The time of long yields is forgiven at 1/forgiveness of the time that passes. At lossLimit the machine counts as busy.
	forgiveness, lossLimit = 4, 8 * time.Millisecond
	// The worker then does not yield for minBackoff, and for twice as long whenever its next attempt fails at once.
	minBackoff, maxBackoff = 10 * time.Millisecond, 320 * time.Millisecond
)

// Step is what a worker's step has come to.
type Step struct {
	Busy     bool // it had work
	More     bool // more work is due already
	LinkFull bool // packets wait for room, which only a timer finds
	Lost     Time // the longest of the long yields since the step before, the worker's or a thread's; else 0
}

// Action is what a worker does before its next step.
type Action uint8

// The actions.
const (
	Continue Action = iota
	Yield
	Sleep
)

// Policy chooses a worker's actions. It reads no clock, and makes no system call.
type Policy struct {
	busyAt, runningSince Time
	lost, lostAt         Time
	backoff, yieldsFrom  Time
}

// Yields reports whether yielding works, as far as the worker knows.
func (p *Policy) Yields(now Time) bool { return now >= p.yieldsFrom }

// Next is called at the end of each step.
func (p *Policy) Next(s Step, now Time) Action {
	if s.Lost > 0 && p.Yields(now) {
		p.noteLoss(s.Lost, now)
	}
	if s.Busy {
		p.busyAt = now
	}
	yields := p.Yields(now)
	if s.More && (!yields || now-p.runningSince < longestRun) {
		return Continue
	}
	p.runningSince = now
	switch {
	case !s.Busy && (!yields || s.LinkFull || now-p.busyAt > spinTime):
		return Sleep
	case yields:
		return Yield
	}
	return Continue
}

// noteLoss is the detector of a busy machine. Threads that have lost the same stretch of time count once.
func (p *Policy) noteLoss(took, now Time) {
	since := now - p.lostAt
	p.lost, p.lostAt = max(p.lost-since/forgiveness, 0)+min(took, since), now
	switch {
	case now-took < p.yieldsFrom+minBackoff && p.backoff > 0:
		p.backoff = min(2*p.backoff, maxBackoff)
	case p.lost >= lossLimit:
		p.backoff = minBackoff
	default:
		return
	}
	p.lost, p.yieldsFrom = 0, now+p.backoff
}

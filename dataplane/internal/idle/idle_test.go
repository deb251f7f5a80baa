package idle

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

const step = 10 * time.Microsecond

var busy, saturated = Report{Busy: true}, Report{Busy: true, Quanta: 1}

// clock drives a chooser as a Policy does.
type clock struct {
	chooser
	now, yielded Time
}

func newClock() *clock { return &clock{now: time.Second} }

// run repeats a step for a while, on a core where a yield takes yieldTime. It returns the last action and the time in yields.
func (c *clock) run(r Report, length, yieldTime Time) (last action, inYields Time) {
	for end := c.now + length; c.now < end; c.now += c.yielded {
		c.now += step
		last, c.yielded = c.afterStep(r, c.now-step, c.now, c.yielded), 0
		if c.now-c.reviewedAt > reviewEvery {
			c.review(c.now)
		}
		if last == yield {
			c.yielded = yieldTime
		}
		inYields += c.yielded
	}
	return last, inYields
}

func TestAWorkerFollowsItsWork(t *testing.T) {
	c := newClock()
	for _, phase := range []struct {
		name   string
		report Report
		length Time
		manner manner
		action action
	}{
		{"small messages", busy, 50 * time.Millisecond, cooperate, yield},
		{"a short pause", Report{}, spinTime / 2, cooperate, yield},
		{"a long pause", Report{}, spinTime, cooperate, sleep},
		{"one large message", saturated, time.Millisecond, cooperate, yield},
		{"small messages again", busy, reviewEvery, cooperate, yield},
		{"a stream", saturated, 3 * reviewEvery, stream, carryOn},
		{"a gap in the stream", Report{}, step, stream, yield},
		{"a full link", Report{LinkFull: true}, step, stream, sleep},
		{"the end of the stream", busy, 3 * reviewEvery, cooperate, yield},
	} {
		if got, _ := c.run(phase.report, phase.length, step); got != phase.action || c.manner != phase.manner {
			t.Errorf("%s: manner %d and action %d, want %d and %d", phase.name, c.manner, got, phase.manner, phase.action)
		}
	}
}

func TestAWorkerStopsYieldingToAProcessThatSpins(t *testing.T) {
	const length, slice = 10 * time.Second, 3 * time.Millisecond
	c := newClock()
	if _, lost := c.run(busy, length, slice); lost > length/50 {
		t.Errorf("it has given away %v of %v", lost, length)
	}
	if got, _ := c.run(Report{}, step, slice); got != sleep {
		t.Errorf("with nothing to do its action is %d, want sleep", got)
	}
	c.run(busy, maxPreempt+trialTime, step)
	if c.manner != cooperate {
		t.Errorf("after that process has gone its manner is %d", c.manner)
	}
}

func TestRareLongYieldsAreForgiven(t *testing.T) {
	c := newClock()
	for range 100 {
		c.run(busy, step, 3*time.Millisecond)
		c.run(busy, 15*time.Millisecond, step)
		if c.manner != cooperate {
			t.Fatalf("at %v the manner is %d", c.now, c.manner)
		}
	}
}

func TestABusyWorkerKeepsToItsCoreUnlessItIsCrowded(t *testing.T) {
	both := only(0)
	both.Set(1)
	for _, c := range []struct {
		name        string
		allowed     unix.CPUSet
		ran, waited Time
		sharedTurns int
		want        []unix.CPUSet
	}{
		{"little to do", both, 10, 10, 0, []unix.CPUSet{{}}},
		{"one core", only(0), 50, 50, 0, []unix.CPUSet{{}}},
		{"busy", both, 90, 5, 0, []unix.CPUSet{only(0)}},
		{"taking turns with its client", both, 50, 50, pairedTurns, []unix.CPUSet{only(0)}},
		{"crowded", both, 50, 50, 0, []unix.CPUSet{only(0), only(1)}},
	} {
		seen := map[unix.CPUSet]bool{}
		for range 64 {
			seen[chooseCores(c.allowed, 0, 100, c.ran, c.waited, c.sharedTurns)] = true
		}
		for _, want := range c.want {
			if !seen[want] || len(seen) != len(c.want) {
				t.Errorf("%s: chose %v, want %v", c.name, seen, c.want)
			}
		}
	}
}

func TestAStreamLeavesOtherClientsPartOfItsCore(t *testing.T) {
	c := newClock()
	c.run(saturated, 3*reviewEvery, 0)
	if alone, shared := c.nice(Report{Clients: 1}), c.nice(Report{Clients: 2}); alone != -20 || shared != -5 {
		t.Errorf("nice %d with one client, and %d with two", alone, shared)
	}
}

func TestAStreamEndsItsTurnsInTime(t *testing.T) {
	var c chooser
	ends := 0
	for now := time.Second; now < time.Second+10*longestTurn; now += step {
		if c.endsTurn(carryOn, now) {
			ends++
		}
	}
	if ends != 10 || !c.endsTurn(yield, c.turnEnded+step) {
		t.Errorf("%d turns have ended, want 10, and another at a yield", ends)
	}
}

func TestAWorkerKeepsTheCoreUntilItHasNewsForAnIdleProgram(t *testing.T) {
	c := newClock()
	for range 100 {
		if _, inYields := c.run(Report{Busy: true, Given: true}, vigilTime, step); inYields > 0 {
			t.Fatal("it has yielded to a program that has nothing to do")
		}
		if got, _ := c.run(Report{Busy: true, Given: true, News: true}, step, step); got != yield {
			t.Fatalf("with news its action is %d, want yield", got)
		}
	}
	if got, _ := c.run(busy, step, step); got != yield {
		t.Errorf("beside a program that may be working its action is %d, want yield", got)
	}
}

func TestAWorkerGivesUpVigilsThatNothingEnds(t *testing.T) {
	const length = time.Second
	c := newClock()
	if _, inYields := c.run(Report{Busy: true, Given: true}, length, step); inYields < length*49/100 {
		t.Errorf("it has yielded for %v of %v, where each step should be followed by a yield as long", inYields, length)
	}
}

func TestAWorkerPreemptsOnlyWhileConnectionsAreSetUp(t *testing.T) {
	c, report := newClock(), busy
	for _, phase := range []struct {
		every  Time
		manner manner
	}{{50 * time.Microsecond, preempt}, {time.Millisecond, cooperate}} {
		for end := c.now + 5*time.Millisecond; c.now < end; report.Requests++ {
			c.run(report, phase.every, step)
		}
		if c.manner != phase.manner {
			t.Errorf("with a request every %v the manner is %d, want %d", phase.every, c.manner, phase.manner)
		}
	}
}

func TestAWorkerPreemptsForAThreadThatIsCrowded(t *testing.T) {
	c := newClock()
	if got, _ := c.run(Report{Crowded: true}, step, step); got != sleep {
		t.Errorf("its action is %d, want sleep", got)
	}
	c.run(busy, minPreempt+step, step)
	if c.manner != cooperate {
		t.Errorf("once the thread has stopped asking the manner is %d", c.manner)
	}
}

func TestAWorkerWaitsForMoreBulkUntilItsProgramHasWork(t *testing.T) {
	for completed, want := range map[bool]action{false: carryOn, true: sleep} {
		c := newClock()
		c.run(Report{Busy: true, Quanta: 1, Crowded: true}, step, step)
		c.run(Report{Busy: true, Completed: completed}, step, step)
		if got, _ := c.run(Report{}, step, step); got != want {
			t.Errorf("after a completion: %v, the action is %d, want %d", completed, got, want)
		}
	}
}

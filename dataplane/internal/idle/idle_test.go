package idle

import (
	"testing"
	"time"
)

const start, ms = time.Second, time.Millisecond

func TestAWorkerYieldsAndThenSleeps(t *testing.T) {
	var p Policy
	for _, c := range []struct {
		when string
		step Step
		at   Time
		want Action
	}{
		{"after work", Step{Busy: true}, 0, Yield},
		{"with more to do", Step{Busy: true, More: true}, longestRun / 2, Continue},
		{"after a long run", Step{Busy: true, More: true}, longestRun, Yield},
		{"idle for a moment", Step{}, spinTime, Yield},
		{"at a full link", Step{LinkFull: true}, spinTime, Sleep},
		{"idle for long", Step{}, 2 * spinTime, Sleep},
	} {
		if got := p.Next(c.step, start+c.at); got != c.want {
			t.Errorf("%s: action %d, want %d", c.when, got, c.want)
		}
	}
}

// lose has each yield lose a time slice until the policy stops yielding, and returns for how long it does.
func lose(t *testing.T, p *Policy, now *Time) Time {
	t.Helper()
	for range 10 {
		*now += 3 * ms
		p.Next(Step{Busy: true, Lost: 3 * ms}, *now)
		if from := *now; !p.Yields(from) {
			if p.Next(Step{Busy: true}, from) != Continue || p.Next(Step{}, from) != Sleep {
				t.Fatal("a worker that does not yield must work until it is idle, and then sleep")
			}
			for !p.Yields(*now) {
				*now += ms
			}
			return *now - from
		}
	}
	t.Fatal("the worker goes on yielding on a busy machine")
	return 0
}

func TestTheBackoffGrowsWhileTheMachineStaysBusy(t *testing.T) {
	var p Policy
	now := start
	for _, want := range []Time{10, 20, 40, 80, 160, 320, 320} {
		if got := lose(t, &p, &now); got != want*ms {
			t.Fatalf("backed off for %v, want %v", got, want*ms)
		}
	}
	now += time.Second
	if got := lose(t, &p, &now); got != minBackoff {
		t.Errorf("after a calm second it backed off for %v, want %v", got, minBackoff)
	}
}

func TestRareLossesAreForgiven(t *testing.T) {
	var p Policy
	for now := start; now < 2*start; now += 20 * ms {
		for thread := range Time(64) { // each reports the same stall
			p.Next(Step{Busy: true, Lost: 3 * ms}, now+thread*time.Microsecond)
		}
		if !p.Yields(now + ms) {
			t.Fatalf("stopped yielding at %v", now-start)
		}
	}
}

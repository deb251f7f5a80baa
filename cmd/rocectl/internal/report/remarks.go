package report

import (
	"fmt"
	"slices"
	"strings"

	"github.com/roced/roced/cmd/rocectl/internal/text"
	"github.com/roced/roced/cmd/rocectl/internal/timeline"
	"github.com/roced/roced/internal/trace"
)

// Remark is something that a program would do better.
type Remark struct {
	Kind    string `json:"kind"`
	Program string `json:"program"`
	Others  int    `json:"others"` // more processes of that name to which it applies
	Figure  string `json:"figure"`
	Advice  string `json:"advice"`
}

// Who names the processes.
func (r Remark) Who() string {
	if r.Others == 0 {
		return r.Program
	}
	return fmt.Sprintf("%s, and %d more of that name", r.Program, r.Others)
}

// conduct is what a remark is judged by.
type conduct struct {
	*timeline.Program
	sent, received *times
}

// rules has a function for each kind of remark, which gives its figure if it applies. docs/trace.md states the thresholds.
var rules = []struct {
	kind   string
	figure func(conduct) string
	advice string
}{
	{"registration", conduct.registration, "Register buffers once and use them again, or keep a cache of registrations. On a NIC each one costs far more."},
	{"rnr", conduct.rnr, "Have the receiver post its receives before the messages come, and more of them. A shorter min_rnr_timer only shortens each wait."},
	{"unpolled", conduct.unpolled, "Poll sooner, or wait for a completion event instead of sleeping or working between polls."},
	{"one-deep", conduct.oneDeep, "Unless each request needs the result of the one before, post several before waiting, so that their round trips overlap."},
	{"all-signalled", conduct.allSignalled, "Signal only every 16th request or so. Its completion stands for all those before it."},
}

// enough is how many of a thing it takes to speak of a habit.
const enough = 32

func remarksOn(s *timeline.Summary, sent, received map[int]*times) []Remark {
	remarks := []Remark{}
	for _, rule := range rules {
		first := map[string]int{} // by the program's name
		for i := range s.Programs {
			p := &s.Programs[i]
			figure := rule.figure(conduct{p, entry(sent, p.Track), entry(received, p.Track)})
			if at, made := first[p.Name]; figure != "" && made {
				remarks[at].Others++
			} else if figure != "" {
				first[p.Name], remarks = len(remarks), append(remarks, Remark{rule.kind, p.String(), 0, figure, rule.advice})
			}
		}
	}
	return remarks
}

func (c conduct) event(name string) timeline.EventTotal {
	if i := slices.IndexFunc(c.Events, func(e timeline.EventTotal) bool { return e.Name == name }); i >= 0 {
		return c.Events[i]
	}
	return timeline.EventTotal{}
}

// requests sums up those that have succeeded, of the operations that have one of the prefixes.
func (c conduct) requests(prefixes ...string) (sum timeline.Total) {
	for _, t := range c.Totals {
		if !t.Arrived && slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(t.Op, prefix) }) {
			sum.Count, sum.Bytes, sum.Signalled = sum.Count+t.Count-t.Failed, sum.Bytes+t.Bytes, sum.Signalled+t.Signalled
		}
	}
	return sum
}

func (c conduct) registration() string {
	made := c.event("ibv_reg_mr")
	spent := made.Time + c.event("ibv_dereg_mr").Time
	if made.Count < enough || spent < c.Active/10 {
		return ""
	}
	return fmt.Sprintf("It spent %s, %.0f%% of its time, on registering and deregistering memory: %d registrations, of %s on average.",
		duration(spent), 100*spent/c.Active, made.Count, text.Bytes(made.Amount/made.Count))
}

func (c conduct) rnr() string {
	waits := c.event(trace.RNRWait)
	if waits.Count == 0 || waits.Time < c.Active/20 {
		return ""
	}
	return fmt.Sprintf("Its QPs waited %s, for %s in all, because the peer had no receive posted. It ran for %s.",
		text.Count(int(waits.Count), "time"), duration(waits.Time), duration(c.Active))
}

// unpolled does not hold a busy machine against the program.
func (c conduct) unpolled() string {
	const long = timeline.Micros(500)
	lay, took := quantile(c.sent.neglected, 0.5), quantile(c.sent.latency, 0.5)
	if len(c.sent.neglected) >= enough && lay >= max(long, 4*took) {
		return fmt.Sprintf("Half of its completions lay unpolled for %s or more, while half of its requests took at most %s to complete.", duration(lay), duration(took))
	}
	if lay := quantile(c.received.neglected, 0.5); len(c.received.neglected) >= enough && lay >= 2*long {
		return fmt.Sprintf("Half of the messages that it received lay unpolled for %s or more.", duration(lay))
	}
	return ""
}

// oneDeep spares a program that keeps several QPs busy at once, or seldom has a request under way.
func (c conduct) oneDeep() string {
	t := c.sent
	if len(t.latency) < enough || 10*t.alone < 9*len(t.latency) {
		return ""
	}
	trip := mean(t.latency) + mean(t.unpolled)
	if underWay := trip * timeline.Micros(c.requests("").Count) / (t.end - t.begin); underWay < 0.25 || underWay > 1.5 {
		return ""
	}
	return fmt.Sprintf("Its send queue was one deep: after %d%% of its requests, it polled the completion before it posted the next. Each took %s on average.",
		100*t.alone/len(t.latency), duration(trip))
}

// allSignalled is for small messages, beside which a completion counts, and for a program that does not wait for each.
func (c conduct) allSignalled() string {
	const many, small = 1000, 4096
	all := c.requests("SEND", "WRITE")
	if all.Count < many || all.Bytes/all.Count > small || 100*all.Signalled < 95*all.Count || 2*c.sent.alone >= len(c.sent.latency) {
		return ""
	}
	return fmt.Sprintf("It signalled %d of its %d SENDs and WRITEs, which had %s on average.", all.Signalled, all.Count, text.Bytes(all.Bytes/all.Count))
}

// Package report sums up a trace, in a terminal or as a page, and says what a better program would do.
package report

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/roced/roced/cmd/rocectl/internal/text"
	"github.com/roced/roced/cmd/rocectl/internal/timeline"
	"github.com/roced/roced/internal/trace"
)

// Report is the summary of a trace. Its JSON is promised to users.
type Report struct {
	Duration   timeline.Micros       `json:"duration_us"`
	Hosts      []string              `json:"hosts"`
	Programs   []string              `json:"programs"`
	Operations []*Operation          `json:"operations"` // the commonest first
	Traffic    []Traffic             `json:"traffic"`    // the heaviest first
	Events     []timeline.EventTotal `json:"events"`     // troubles first, and then the longest
	Faults     []timeline.Fault      `json:"faults"`
	Remarks    []Remark              `json:"remarks"`
	LeftOut    []string              `json:"left_out"`

	trace *timeline.Summary
}

// Operation sums up the requests of one kind. The counts are exact, and the times those of the requests that the trace has kept.
type Operation struct {
	Op     string `json:"op"`
	Count  uint64 `json:"count"`
	Failed uint64 `json:"failed"`
	Bytes  uint64 `json:"bytes"`
	// From the post to the completion.
	Median timeline.Micros `json:"p50_us"`
	P99    timeline.Micros `json:"p99_us"`
	Max    timeline.Micros `json:"max_us"`
	// Means. The last is of those whose poll was seen.
	Queued   timeline.Micros `json:"queued_us"`
	OnWire   timeline.Micros `json:"wire_us"`
	Unpolled timeline.Micros `json:"unpolled_us"`

	sizes map[int]float64 // counts by timeline.Total.SizeBits
	times times
}

// Traffic is the payload that has gone from one host to another.
type Traffic struct {
	From     string `json:"from"`
	To       string `json:"to"`
	Bytes    uint64 `json:"bytes"`
	Messages uint64 `json:"messages"`
}

// times are those of some requests that have succeeded.
type times struct {
	latency, queued, unpolled []timeline.Micros
	neglected                 []timeline.Micros // as unpolled, but 0 where the program lacked a core
	alone                     int
	begin, end                timeline.Micros
}

func (t *times) add(e *timeline.Event) {
	if len(t.latency) == 0 {
		t.begin = e.At
	}
	t.begin, t.end = min(t.begin, e.At), max(t.end, e.At+e.Duration)
	t.latency, t.queued = append(t.latency, e.Args.Queued+e.Args.OnWire), append(t.queued, e.Args.Queued)
	if e.Args.Unpolled > 0 {
		t.unpolled, t.neglected = append(t.unpolled, e.Args.Unpolled), append(t.neglected, e.Args.Unpolled)
		if e.Args.LackedCore {
			t.neglected[len(t.neglected)-1] = 0
		}
	}
	if e.Args.Alone {
		t.alone++
	}
}

// quantile sorts the values.
func quantile(values []timeline.Micros, q float64) timeline.Micros {
	if len(values) == 0 {
		return 0
	}
	slices.Sort(values)
	return values[max(int(math.Ceil(q*float64(len(values))))-1, 0)]
}

func mean(values []timeline.Micros) (sum timeline.Micros) {
	for _, v := range values {
		sum += v / timeline.Micros(len(values))
	}
	return sum
}

// entry returns a map's value, which it makes if need be.
func entry[K comparable, V any](m map[K]*V, key K) *V {
	if m[key] == nil {
		m[key] = new(V)
	}
	return m[key]
}

// Of sums up a trace.
func Of(f *timeline.File) *Report {
	s := &f.Summary
	r := &Report{Duration: s.Duration, Programs: []string{}, LeftOut: append([]string{}, s.LeftOut...), trace: s}
	faults, events := map[string]*timeline.Fault{}, map[string]*timeline.EventTotal{}
	for _, h := range s.Hosts {
		r.Hosts = append(r.Hosts, h.Name)
		for _, fault := range h.Faults {
			sum := entry(faults, fault.Fault)
			sum.Fault, sum.Hits = fault.Fault, sum.Hits+fault.Hits
		}
	}
	operations, traffic := map[string]*Operation{}, map[[2]string]*Traffic{}
	for _, p := range s.Programs {
		r.Programs = append(r.Programs, p.String())
		for _, t := range p.Totals {
			if t.Arrived && slices.Contains(r.Hosts, t.Peer) {
				continue // its sender has counted it
			}
			way := [2]string{p.Host, t.Peer}
			if t.Arrived != (t.Op == "READ") {
				slices.Reverse(way[:])
			}
			sum := entry(traffic, way)
			*sum = Traffic{way[0], way[1], sum.Bytes + t.Bytes, sum.Messages + t.Count - t.Failed}
			entry(operations, operationOf(t)).count(t)
		}
		for _, e := range p.Events {
			sum := entry(events, e.Name)
			*sum = timeline.EventTotal{Name: e.Name, Count: sum.Count + e.Count, Amount: sum.Amount + e.Amount, Time: sum.Time + e.Time}
		}
	}
	sent, received := map[int]*times{}, map[int]*times{}
	for i := range f.Events {
		switch e := &f.Events[i]; {
		case e.Args.Status != "":
		case e.Category == timeline.Arrivals:
			entry(received, e.Track).add(e)
		case e.Category == timeline.Requests && operations[e.Name] != nil:
			entry(sent, e.Track).add(e)
			operations[e.Name].times.add(e)
		}
	}
	for _, op := range operations {
		t := &op.times
		op.Median, op.P99, op.Max = quantile(t.latency, 0.5), quantile(t.latency, 0.99), quantile(t.latency, 1)
		op.Queued, op.OnWire, op.Unpolled = mean(t.queued), max(mean(t.latency)-mean(t.queued), 0), mean(t.unpolled)
	}
	r.Operations = append([]*Operation{}, slices.SortedFunc(maps.Values(operations), func(a, b *Operation) int {
		return cmp.Or(cmp.Compare(b.Count, a.Count), strings.Compare(a.Op, b.Op))
	})...)
	r.Traffic = sorted(traffic, func(a, b Traffic) int {
		return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), text.CompareNames(a.From, b.From), text.CompareNames(a.To, b.To))
	})
	r.Events = sorted(events, func(a, b timeline.EventTotal) int {
		troubles := []string{trace.Retransmission, trace.RNRWait}
		return cmp.Or(slices.Index(troubles, b.Name)-slices.Index(troubles, a.Name), cmp.Compare(b.Time, a.Time), strings.Compare(a.Name, b.Name))
	})
	r.Faults = sorted(faults, func(a, b timeline.Fault) int { return strings.Compare(a.Fault, b.Fault) })
	r.Remarks = remarksOn(s, sent, received)
	return r
}

// operationOf gives the messages from a host that was not traced a row of their own.
func operationOf(t timeline.Total) string {
	if t.Arrived {
		return "incoming " + t.Op
	}
	return t.Op
}

func (op *Operation) count(t timeline.Total) {
	if op.sizes == nil {
		op.Op, op.sizes = operationOf(t), map[int]float64{}
	}
	op.Count, op.Failed, op.Bytes = op.Count+t.Count, op.Failed+t.Failed, op.Bytes+t.Bytes
	op.sizes[int(t.SizeBits)] += float64(t.Count)
}

func sorted[K comparable, V any](m map[K]*V, compare func(a, b V) int) []V {
	values := []V{}
	for _, v := range m {
		values = append(values, *v)
	}
	slices.SortFunc(values, compare)
	return values
}

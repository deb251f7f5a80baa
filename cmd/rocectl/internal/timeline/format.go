// Package timeline writes and reads the file of --trace: Trace Event JSON, which Perfetto opens. docs/trace.md describes it.
package timeline

import (
	"bufio"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	formatName = "roced-trace"
	// Version is raised when a reader of the version before would misread a file. Every earlier one must still be read.
	Version = 1
	// MaxBytes is what no trace exceeds.
	MaxBytes = 64 << 20
)

// Micros is a time as the format has it.
type Micros float64

func micros(d time.Duration) Micros { return Micros(d) / Micros(time.Microsecond) }

// File is a trace.
type File struct {
	Events  []Event `json:"traceEvents"`
	Summary Summary `json:"otherData"`
}

// The categories of the events that a report reads.
const (
	Requests = "request"
	Arrivals = "arrival"
)

// Event is one of the Trace Event Format.
type Event struct {
	Phase    string `json:"ph"`
	Category string `json:"cat,omitzero"`
	Name     string `json:"name"`
	Track    int    `json:"pid"` // a Program's, or a host's
	Lane     int    `json:"tid,omitzero"`
	At       Micros `json:"ts"`
	Duration Micros `json:"dur,omitzero"`
	Flow     int    `json:"id,omitzero"`
	Binding  string `json:"bp,omitzero"`
	Args     Args   `json:"args,omitzero"`
}

// Args are those of all kinds of event.
type Args struct {
	Name   string   `json:"name,omitzero"`
	Detail string   `json:"detail,omitzero"`
	Amount uint64   `json:"amount,omitzero"`
	Gbps   *float64 `json:"Gbit/s,omitzero"`

	QP     uint32 `json:"qp,omitzero"`
	ID     string `json:"wr_id,omitzero"` // a number may be too long for JavaScript
	Bytes  uint32 `json:"bytes,omitzero"`
	Peer   string `json:"peer,omitzero"`
	Status string `json:"status,omitzero"` // unless it has succeeded
	// The three parts of its time. The last is there only if its poll was seen.
	Queued     Micros `json:"queued_us,omitzero"`
	OnWire     Micros `json:"wire_us,omitzero"`
	Unpolled   Micros `json:"unpolled_us,omitzero"`
	LackedCore bool   `json:"lacked_core,omitzero"` // the program had to wait for one before it polled
	Alone      bool   `json:"alone,omitzero"`       // the QP's next request was posted only after this one's poll
}

// Summary counts everything, also what the events leave out.
type Summary struct {
	Format   string    `json:"format"`
	Version  int       `json:"version"`
	Duration Micros    `json:"duration_us"`
	Hosts    []Host    `json:"hosts"`
	Programs []Program `json:"programs"`
	Interval Micros    `json:"interval_us"` // of Host.Payload
	OneIn    uint64    `json:"one_request_in"`
	LeftOut  []string  `json:"left_out"`
}

// Host is a node that was traced.
type Host struct {
	Name    string   `json:"name"`
	Payload []uint64 `json:"payload"` // bytes of its requests that completed in each interval
	Faults  []Fault  `json:"faults,omitzero"`
}

// Fault is one that was in force.
type Fault struct {
	Fault string `json:"fault"`
	Hits  uint64 `json:"hits"`
}

// Program is a process.
type Program struct {
	Track  int          `json:"track"`
	Host   string       `json:"host"`
	PID    int          `json:"pid"`
	Name   string       `json:"name"`
	Active Micros       `json:"active_us"` // from the first thing that it did to the last
	Totals []Total      `json:"totals"`
	Events []EventTotal `json:"events"`
}

func (p *Program) String() string { return fmt.Sprintf("%s (PID %d) on %s", p.Name, p.PID, p.Host) }

// Total counts a program's requests, or the messages that arrived for it, of one operation, peer and size.
type Total struct {
	Op        string `json:"op"`
	Peer      string `json:"peer"` // a host, or else an address
	Arrived   bool   `json:"arrived,omitzero"`
	SizeBits  uint8  `json:"size_bits"` // the size is at most 2 to this power, and more than half of that
	Count     uint64 `json:"count"`
	Failed    uint64 `json:"failed,omitzero"` // or unfinished
	Bytes     uint64 `json:"bytes"`
	Signalled uint64 `json:"signalled,omitzero"`
}

// EventTotal counts a program's events of one name.
type EventTotal struct {
	Name   string `json:"name"`
	Count  uint64 `json:"count"`
	Amount uint64 `json:"amount,omitzero"`
	Time   Micros `json:"time_us"`
}

// Read reads a trace of this or any earlier version.
func Read(in io.Reader) (*File, error) {
	const notOurs = "this is no trace of roced's; make one with rocectl lab --trace FILE"
	const limit = 4 * MaxBytes // a tool may have indented it
	text := transform.NewReader(in, unicode.BOMOverride(transform.Nop))
	data, err := io.ReadAll(io.LimitReader(text, limit+1))
	switch {
	case err != nil:
		return nil, err
	case len(data) == 0:
		return nil, errors.New("the file is empty; a trace is written when its command ends")
	case len(data) > limit:
		return nil, errors.New("the file is too large, so " + notOurs)
	case slices.Equal(data[:min(len(data), 2)], []byte{0x1f, 0x8b}):
		return nil, errors.New("the file is compressed; give it to gunzip first")
	}
	var head struct {
		OtherData struct {
			Format  string
			Version float64
		}
	}
	switch syntax, malformed := errors.AsType[*json.SyntaxError](json.Unmarshal(data, &head)); {
	case malformed && syntax.Offset <= 1 && len(data) > 1:
		return nil, errors.New(notOurs)
	case malformed && syntax.Offset >= int64(len(data)):
		return nil, fmt.Errorf("the file is cut off after %d bytes; was the disk full, or is it still being copied?", len(data))
	case malformed:
		return nil, fmt.Errorf("the file is damaged at byte %d: %w", syntax.Offset, syntax)
	case head.OtherData.Format != formatName:
		return nil, errors.New(notOurs)
	case head.OtherData.Version < 1:
		return nil, errors.New("the trace is damaged: its version is not a number from 1 on")
	case head.OtherData.Version > Version:
		return nil, fmt.Errorf("the trace has version %v, and this rocectl reads up to version %d; use a later release", head.OtherData.Version, Version)
	}
	f := new(File)
	if err := cmp.Or(json.Unmarshal(data, f), f.check()); err != nil {
		return nil, fmt.Errorf("the trace is damaged: %w", err)
	}
	return f, nil
}

func (f *File) check() error {
	const mostIntervals, mostSizeBits = 1 << 12, 32
	s := &f.Summary
	switch {
	case f.Events == nil || len(s.Hosts) == 0 || s.Programs == nil:
		return errors.New("it lacks traceEvents, hosts or programs")
	case s.Interval <= 0 || s.OneIn == 0 || s.Duration < 0:
		return errors.New("interval_us, duration_us and one_request_in must be positive")
	case slices.ContainsFunc(s.Hosts, func(h Host) bool { return len(h.Payload) > mostIntervals }):
		return fmt.Errorf("a host's payload has more than %d intervals", mostIntervals)
	case slices.ContainsFunc(f.Events, func(e Event) bool { return min(e.Duration, e.Args.Queued, e.Args.OnWire, e.Args.Unpolled) < 0 }):
		return errors.New("an event lasts for a negative time")
	}
	for _, p := range s.Programs {
		if slices.ContainsFunc(p.Totals, func(t Total) bool { return t.SizeBits > mostSizeBits || t.Failed > t.Count || t.Count == 0 }) {
			return fmt.Errorf("a total of %v is impossible", &p)
		}
	}
	return nil
}

// write gives each event a line. Should the totals of very many programs leave too little room, the last events are left out.
func (f *File) write(out io.Writer) error {
	const margin = 1 << 10
	summary, err := json.Marshal(&f.Summary)
	room := MaxBytes - margin - len(summary)
	w := bufio.NewWriter(out) // it keeps the first error for Flush
	_, _ = w.WriteString(`{"traceEvents":[`)
	for i, separator := 0, "\n"; i < len(f.Events) && err == nil; i, separator = i+1, ",\n" {
		var line []byte
		line, err = json.Marshal(&f.Events[i])
		room -= len(separator) + len(line)
		if room < 0 {
			f.Summary.LeftOut = append(f.Summary.LeftOut, fmt.Sprintf("its last %d events, to stay within %d MiB", len(f.Events)-i, MaxBytes>>20))
			summary, err = json.Marshal(&f.Summary)
			break
		}
		_, _ = fmt.Fprintf(w, "%s%s", separator, line)
	}
	_, _ = fmt.Fprintf(w, "\n"+`],"displayTimeUnit":"ns","otherData":%s}`+"\n", summary)
	return cmp.Or(err, w.Flush())
}

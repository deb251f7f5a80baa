package check

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/roced/roced/cmd/rocectl/internal/text"
	"github.com/roced/roced/internal/cause"
)

const (
	severityError   = "error"
	severityWarning = "warning"
	prefix          = "roced check: "
)

// finding is one thing that is wrong, with the values of the first time. Its JSON is promised to users.
type finding struct {
	Kind     cause.Kind   `json:"kind"`
	Severity string       `json:"severity"`
	Message  string       `json:"message"`
	Fix      string       `json:"fix"`
	Count    int          `json:"count"`
	Program  string       `json:"program"`
	PID      int          `json:"pid"`
	Places   []place      `json:"places"` // the first is the finding's own
	Cause    *cause.Cause `json:"cause,omitempty"`

	topic string // tells apart the findings of one kind at one place
}

// place is where the program did something that has to do with a finding.
type place struct {
	What  string  `json:"what"`
	Stack []frame `json:"stack"`
	site  *site
}

func newFinding(severity string, kind cause.Kind, format string, args ...any) *finding {
	return &finding{Kind: kind, Severity: severity, Message: fmt.Sprintf(format, args...), Count: 1, Places: []place{}}
}

func fault(kind cause.Kind, format string, args ...any) *finding {
	return newFinding(severityError, kind, format, args...)
}

func warning(kind cause.Kind, format string, args ...any) *finding {
	return newFinding(severityWarning, kind, format, args...)
}

// at adds a place, if it is known.
func (f *finding) at(s *site, what string) *finding {
	if stack := s.stack(); len(stack) > 0 {
		f.Places = append(f.Places, place{what, stack, s})
	}
	return f
}

// fix replaces the remedy of the finding's kind.
func (f *finding) fix(format string, args ...any) *finding {
	f.Fix = fmt.Sprintf(format, args...)
	return f
}

func (f *finding) about(topic string) *finding {
	f.topic = topic
	return f
}

func (f *finding) String() string {
	var b strings.Builder
	line := func(format string, args ...any) { b.WriteString(text.Escape(fmt.Sprintf(format, args...)) + "\n") }
	line("%s%s: %s [%s]", prefix, f.Severity, f.Message, f.Kind)
	for i, p := range f.Places {
		line("    %s in %v", p.What, p.Stack[0])
		callers := p.Stack[1:]
		if i > 0 {
			callers = callers[:min(len(callers), 1)]
		}
		for _, caller := range callers {
			line("        called from %v", caller)
		}
	}
	line("    process: %s (PID %d)", f.Program, f.PID)
	line("    fix: %s", f.Fix)
	return b.String()
}

// identity makes two findings one.
type identity struct {
	kind                  cause.Kind
	severity, topic, site string
}

type report struct {
	stderr     io.Writer
	file       *os.File // nil unless JSON is wanted
	suppressed map[cause.Kind]bool
	findings   []*finding
	seen       map[identity]*finding
}

func newReport(o Options, stderr io.Writer) (r *report, err error) {
	r = &report{stderr: stderr, findings: []*finding{}, seen: map[identity]*finding{}}
	r.suppressed, err = o.suppressed()
	if err != nil || o.JSON == "" {
		return r, err
	}
	r.file, err = os.Create(o.JSON)
	if err != nil {
		return nil, fmt.Errorf("--check-json: %w", err)
	}
	return r, nil
}

// add prints a new finding to the standard error of its process, and counts one that is known.
func (r *report) add(p *process, f *finding) {
	if r.suppressed[f.Kind] {
		return
	}
	id := identity{f.Kind, f.Severity, f.topic, p.name}
	if len(f.Places) > 0 {
		id.site = f.Places[0].site.key
	}
	if first := r.seen[id]; first != nil {
		first.Count += f.Count
		return
	}
	f.Program, f.PID, f.Fix = p.name, p.pid, cmp.Or(f.Fix, remedies[f.Kind], remedies[failed])
	r.seen[id], r.findings = f, append(r.findings, f)
	if _, err := p.stderr.WriteString(f.String()); err != nil {
		fmt.Fprint(r.stderr, f)
	}
}

// finish sums up, with a line for each finding, since a test runner may have hidden its program's output.
func (r *report) finish() (anyError bool, err error) {
	totals := map[string]int{}
	var lines strings.Builder
	for _, f := range r.findings {
		totals[f.Severity]++
		where := f.Program
		if len(f.Places) > 0 {
			where = f.Places[0].Stack[0].String()
		}
		fmt.Fprintf(&lines, "    %s [%s] in %s, %s\n", f.Severity, f.Kind, text.Escape(where), plural(f.Count, "time"))
	}
	if len(r.findings) > 0 {
		fmt.Fprintf(r.stderr, "%s%s and %s\n%s", prefix, plural(totals[severityError], "error"), plural(totals[severityWarning], "warning"), &lines)
	}
	if r.file != nil {
		encoder := json.NewEncoder(r.file)
		encoder.SetIndent("", "  ")
		err = errors.Join(encoder.Encode(r.findings), r.file.Close())
	}
	if err != nil {
		fmt.Fprintf(r.stderr, "rocectl: --check-json: %s\n", text.Escape(err.Error()))
	}
	return totals[severityError] > 0, err
}

func plural(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

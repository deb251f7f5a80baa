package check

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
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
	Host     string       `json:"host"`
	Places   []place      `json:"places"` // the first is the finding's own
	Cause    *cause.Cause `json:"cause,omitempty"`

	origin *site  // of its own place, even if no frame there is the program's
	topic  string // tells apart the findings of one kind at one place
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
	f.origin = cmp.Or(f.origin, s)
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
	line("    process: %s (PID %d) on %s", f.Program, f.PID, f.Host)
	line("    fix: %s", f.Fix)
	return b.String()
}

// where names the finding's own place, after a space, if that is known.
func (f *finding) where() string {
	if len(f.Places) == 0 {
		return ""
	}
	return " in " + f.Places[0].Stack[0].String()
}

// identity makes two findings one.
type identity struct {
	kind                  cause.Kind
	severity, topic, site string
}

// row is a line of the summary. It stands for all the findings that would read the same there.
type row struct {
	head, program string
	count         int
	hosts         []string
}

// output is a file for the findings.
type output struct {
	flag  string
	file  *os.File
	write func(io.Writer, []*finding) error
}

type report struct {
	outputs      []output
	suppressions []suppression
	findings     []*finding
	seen         map[identity]*finding
	rows         []*row
}

func newReport(o Options) (r *report, err error) {
	r = &report{findings: []*finding{}, seen: map[identity]*finding{}}
	r.suppressions, err = parseSuppressions(o.Suppress)
	open := func(flag, path string, write func(io.Writer, []*finding) error) error {
		if path == "" {
			return nil
		}
		file, err := os.Create(path)
		if err != nil {
			return fmt.Errorf("%s: %w", flag, err)
		}
		r.outputs = append(r.outputs, output{flag, file, write})
		return nil
	}
	return r, cmp.Or(err, open("--check-json", o.JSON, writeJSON), open("--check-junit", o.JUnit, writeJUnit))
}

func writeJSON(w io.Writer, findings []*finding) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(findings)
}

// add prints a new finding to the standard error of its process, and counts one that is known.
func (r *report) add(p *process, f *finding) {
	covers := func(s suppression) bool { return s.covers(f) }
	if slices.ContainsFunc(r.suppressions, covers) || f.Kind != cause.Injected && f.Kind != leak && slices.ContainsFunc(probing, covers) {
		return
	}
	r.count(p, f)
	id := identity{f.Kind, f.Severity, f.topic, p.name}
	if len(f.Places) > 0 {
		id.site = f.Places[0].site.key
	}
	if first := r.seen[id]; first != nil {
		first.Count += f.Count
		return
	}
	f.Program, f.PID, f.Host, f.Fix = p.name, p.pid, p.host, cmp.Or(f.Fix, Remedy(f.Kind))
	r.seen[id], r.findings = f, append(r.findings, f)
	if _, err := p.stderr.WriteString(f.String()); err != nil {
		fmt.Fprint(os.Stderr, f)
	}
}

func (r *report) count(p *process, f *finding) {
	head := fmt.Sprintf("%s [%s]%s", f.Severity, f.Kind, f.where())
	i := slices.IndexFunc(r.rows, func(row *row) bool { return row.head == head && row.program == p.name })
	if i < 0 {
		i, r.rows = len(r.rows), append(r.rows, &row{head: head, program: p.name})
	}
	row := r.rows[i]
	row.count += f.Count
	if !slices.Contains(row.hosts, p.host) {
		row.hosts = append(row.hosts, p.host)
	}
}

// finish sums up, with the rows, since a test runner may have hidden its program's output.
func (r *report) finish() (status int) {
	totals := map[string]int{}
	for _, f := range r.findings {
		totals[f.Severity]++
	}
	if len(r.findings) > 0 {
		fmt.Fprintf(os.Stderr, "%s%s and %s\n", prefix, text.Count(totals[severityError], "error"), text.Count(totals[severityWarning], "warning"))
	}
	for _, row := range r.rows {
		fmt.Fprintln(os.Stderr, text.Escape(fmt.Sprintf("    %s, %s, by %s on %s", row.head, text.Count(row.count, "time"), row.program, text.Few(row.hosts))))
	}
	for _, o := range r.outputs {
		if err := errors.Join(o.write(o.file, r.findings), o.file.Close()); err != nil {
			status = 1
			fmt.Fprintf(os.Stderr, "rocectl: %s: %s\n", o.flag, text.Escape(err.Error()))
		}
	}
	if totals[severityError] > 0 {
		return errorStatus
	}
	return status
}

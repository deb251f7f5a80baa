package check

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

// A program is one of testdata, with the marks that rig.h describes.
type program struct {
	name  string
	marks []mark
}

type mark struct{ what, kind, pattern, line string }

func readPrograms(t *testing.T) (programs []program) {
	begins := regexp.MustCompile(`^PROGRAM\((\w+)\)`)
	marked := regexp.MustCompile(`// (error|warning|peer|maybe|place)(?: (\S+) ?(.*))?$`)
	for _, file := range []string{"failures.c", "hardware.c"} {
		text, err := os.ReadFile(testnet.Path(t, sources+file))
		testnet.Check(t, err)
		for i, line := range strings.Split(string(text), "\n") {
			if m := begins.FindStringSubmatch(line); m != nil {
				programs = append(programs, program{name: m[1]})
			} else if m := marked.FindStringSubmatch(line); m != nil {
				last := &programs[len(programs)-1]
				last.marks = append(last.marks, mark{m[1], m[2], m[3], fmt.Sprintf("%s:%d", file, i+1)})
			}
		}
	}
	return programs
}

func (m mark) matches(f finding) bool {
	lines := f.lines()
	if m.what == "place" {
		return slices.Contains(lines, m.line)
	}
	if f.Kind != m.kind || len(lines) == 0 || !regexp.MustCompile(m.pattern).MatchString(f.Message) {
		return false
	}
	switch m.what {
	case "peer":
		return f.Severity == "error" && strings.HasPrefix(lines[0], "rig.c:")
	case "maybe":
		return true
	}
	return f.Severity == m.what && lines[0] == m.line
}

func (p program) run(t *testing.T, h *testnet.Host, binary string) {
	r := check(t, h, noLeaks, "--", binary, p.name)
	status := 0
	for _, m := range p.marks {
		if m.what != "maybe" && !slices.ContainsFunc(r.findings, m.matches) {
			t.Errorf("%s: no finding matches %s %s %s", m.line, m.what, m.kind, m.pattern)
		}
		if m.what == "error" || m.what == "peer" {
			status = errorStatus
		}
	}
	for _, f := range r.findings {
		if !slices.ContainsFunc(p.marks, func(m mark) bool { return m.what != "place" && m.matches(f) }) {
			t.Errorf("a false alarm: %s [%s]", f.Message, f.Kind)
		}
		r.expect(t, status, regexp.QuoteMeta(fmt.Sprintf("roced check: %s: %s [%s]\n", f.Severity, f.Message, f.Kind)), `(?m)^    fix: \w`)
	}
	r.expect(t, status)
	if t.Failed() {
		t.Log(r.output)
	}
}

func TestEachProgramGetsItsFindings(t *testing.T) {
	h, binary, wrong := hostWithRoced(t), buildPrograms(t), 0
	for _, p := range readPrograms(t) {
		t.Run(p.name, func(t *testing.T) { p.run(t, h, binary) })
		wrong += min(len(p.marks), 1)
	}
	if wrong < 30 {
		t.Errorf("only %d wrong programs were found", wrong)
	}
}

// Without optimisation ibv_post_send is a function of the program, and several lines call it at one depth.
func TestOtherBuildsGiveTheSameLines(t *testing.T) {
	h, programs := hostWithRoced(t), readPrograms(t)
	for _, compiler := range []string{"cc -O0", "clang -O1 -no-pie"} {
		binary := buildWith(t, h, compiler)
		for _, p := range programs {
			if slices.Contains([]string{"remote_range_among_others", "short_receive", "freed_send", "iova_at_another_offset"}, p.name) {
				t.Run(compiler+" "+p.name, func(t *testing.T) { p.run(t, h, binary) })
			}
		}
	}
}

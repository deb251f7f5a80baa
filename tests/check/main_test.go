// Package check holds rocectl run --check to small programs that are wrong in one way each.
package check

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

func TestMain(m *testing.M) { testnet.Main(m) }

const (
	sources     = "tests/check/testdata/"
	otherFiles  = sources + "{failures,hangs,hardware,others}.c -g -libverbs -lrdmacm"
	errorStatus = 99
)

func buildPrograms(t *testing.T) string { return testnet.BuildC(t, sources+"rig.c", otherFiles) }

// buildWith builds the programs once more, with other flags.
func buildWith(t *testing.T, h *testnet.Host, compiler string) string {
	program := filepath.Join(testnet.Dir(t), "rig")
	h.Run("cd", testnet.Path(t, "."), "&&", compiler, "-o", program, sources+"rig.c", otherFiles)
	return program
}

// hostWithRoced has a neighbour that answers ARP, and nothing else.
func hostWithRoced(t *testing.T) *testnet.Host {
	h, _ := testnet.Pair(t, testnet.Link{})
	h.Roced("--group nogroup")
	return h
}

// openDir returns a folder in which any user can write.
func openDir(t *testing.T) string {
	dir := testnet.Dir(t)
	testnet.Check(t, os.Chmod(dir, 0o777))
	return dir
}

type finding struct {
	Kind, Severity, Message, Fix, Program string
	Count                                 int
	Places                                []struct {
		What  string
		Stack []frame
	}
}

type frame struct {
	Function, File string
	Line           int
}

func (f frame) place() string { return fmt.Sprintf("%s:%d", filepath.Base(f.File), f.Line) }

// lines returns the innermost line of each place.
func (f finding) lines() (lines []string) {
	for _, p := range f.Places {
		lines = append(lines, p.Stack[0].place())
	}
	return lines
}

type result struct {
	output   string
	status   int
	findings []finding
}

func readFindings(t *testing.T, file string, p *testnet.Proc) (r result) {
	t.Helper()
	r.output, r.status = p.Result()
	text, err := os.ReadFile(file)
	if err != nil || json.Unmarshal(text, &r.findings) != nil {
		t.Fatalf("no findings in JSON (%v):\n%s\n%s", err, text, r.output)
	}
	return r
}

// check runs a command as an ordinary user. It begins with any flags for rocectl run.
func check(t *testing.T, h *testnet.Host, command ...any) result {
	t.Helper()
	file := filepath.Join(openDir(t), "findings.json")
	return readFindings(t, file, h.In(t).Start(append([]any{"cd /; exec", testnet.AsNobody, "rocectl run --check-json", file}, command...)...))
}

// noLeaks is for the programs that leave their objects behind, which most do.
const noLeaks = "--check-suppress leak"

func lineOf(t *testing.T, comment string) string { return lineIn(t, "others.c", comment) }

// lineIn returns the place of the line that ends with a comment.
func lineIn(t *testing.T, file, comment string) string {
	text, err := os.ReadFile(testnet.Path(t, sources+file))
	testnet.Check(t, err)
	i := slices.IndexFunc(strings.Split(string(text), "\n"), func(line string) bool { return strings.HasSuffix(line, "// "+comment) })
	if i < 0 {
		t.Fatalf("no line has the comment %q", comment)
	}
	return fmt.Sprint(file, ":", i+1)
}

func (r result) expect(t *testing.T, status int, patterns ...string) {
	t.Helper()
	if r.status != status {
		t.Errorf("exit status %d, want %d:\n%s", r.status, status, r.output)
	}
	for _, pattern := range patterns {
		if !regexp.MustCompile(pattern).MatchString(r.output) {
			t.Errorf("no match for %q in:\n%s", pattern, r.output)
		}
	}
}

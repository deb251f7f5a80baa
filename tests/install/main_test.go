// Package install tests roced as a new operator meets it: the packages, the
// systemd unit, go install, and rocectl against real nodes.
package install

import (
	"encoding/json"
	"regexp"
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

func TestMain(m *testing.M) { testnet.Main(m) }

// matches checks that each pattern, in multi-line mode, is found in output.
func matches(t *testing.T, output string, patterns ...string) {
	t.Helper()
	for _, pattern := range patterns {
		if !regexp.MustCompile("(?m)" + pattern).MatchString(output) {
			t.Errorf("no match for %s in:\n%s", pattern, output)
		}
	}
}

// fails runs a script that must exit with 1, and say what the patterns do.
func fails(t *testing.T, h *testnet.Host, script string, patterns ...string) {
	t.Helper()
	output, status := h.Try(script)
	if status != 1 {
		t.Errorf("%s: exit status %d, want 1:\n%s", script, status, output)
	}
	matches(t, output, patterns...)
}

// threePings checks a run of rping -c -C 3 -v -V. In rdma-core 44, rping's event
// thread can find its channel closed as the program ends, and exits with 255.
func threePings(t *testing.T, h *testnet.Host, script string) {
	t.Helper()
	output, status := h.Try(script)
	if status != 0 && !strings.Contains(output, "rdma_get_cm_event: Bad file descriptor") || strings.Count(output, "ping data: ") != 3 {
		t.Errorf("rping ended with status %d:\n%s", status, output)
	}
}

// number returns what the pattern's first group matches in output.
func number(t *testing.T, output, pattern string) float64 {
	t.Helper()
	match := regexp.MustCompile(pattern).FindStringSubmatch(output)
	if match == nil {
		t.Fatalf("no match for %s in:\n%s", pattern, output)
	}
	return parse[float64](t, match[1])
}

func parse[T any](t *testing.T, output string) (v T) {
	t.Helper()
	if err := json.Unmarshal([]byte(output), &v); err != nil {
		t.Fatalf("%v in:\n%s", err, output)
	}
	return v
}

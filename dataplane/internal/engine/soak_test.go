//go:build soak

package engine

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

func TestSoakSimulation(t *testing.T) { simulateSeeds(t, 20_000) }

// Each case builds the simulation with one line added to the sending rule, and a test of overload must then fail.
func TestSoakSimulationCatchesFaultsOfTheSendingRule(t *testing.T) {
	for name, c := range map[string]struct{ file, after, added, test string }{
		"lone packets and repeats need no credit": {
			"../transport/credit.go", "count int) (int, Next) {\n",
			"if r := &q.req; r.next < r.high || r.inFlight() == 0 || r.probesDue > 0 { t.Credit = max(t.Credit, 1) }",
			"TestOverloadFailsNoQP/lone_WRITEs/roced",
		},
		"a probe frees the credit": {
			"../transport/credit.go", "(l Load) {\n", "if q.Unanswered() { q.req.charged = 0 }", "TestOverloadFailsNoQP/lone_WRITEs/roced",
		},
		"requests take every token": {
			"../congestion/dcqcn.go", "half Half, count, mtu int) int {\n",
			"if half == Responses { l.sendAt[Responses] = l.sendAt[Requests] }", "TestMarksSlowRequestsAndResponsesAlike",
		},
		"a round trip spans a late start": {
			"../transport/retransmission.go", "took > g.patience(g.timeout())\n", "g.doubtful, late = false, false", "TestALatePeerIsNotTakenForADistantOne",
		},
		"a round trip spans losses": {
			"../transport/retransmission.go", "took > g.patience(g.timeout())\n", "g.doubtful, late = false, false", "TestLossIsNotTakenForDistance",
		},
	} {
		t.Run(name, func(t *testing.T) {
			source, dir := string(must(os.ReadFile(c.file))), t.TempDir()
			if strings.Count(source, c.after) != 1 {
				t.Fatalf("%s must have %q once", c.file, c.after)
			}
			changed, overlay := filepath.Join(dir, "changed.go"), filepath.Join(dir, "overlay.json")
			check(os.WriteFile(changed, []byte(strings.Replace(source, c.after, c.after+c.added+"\n", 1)), 0o600))
			check(os.WriteFile(overlay, must(json.Marshal(map[string]any{"Replace": map[string]string{must(filepath.Abs(c.file)): changed}})), 0o600))
			output, _ := exec.Command("go", "test", "-count=1", "-vet=off", "-overlay", overlay, "-run", c.test, ".").CombinedOutput()
			t.Logf("%s", output)
			if !strings.Contains(string(output), "--- FAIL: "+c.test) {
				t.Error("the test has not failed")
			}
		})
	}
}

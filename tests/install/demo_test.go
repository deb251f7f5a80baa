package install

import (
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/tests/testnet"
)

// checkDemo runs the demo of one build, away from the checkout and from other builds.
func checkDemo(t *testing.T, rocectl string) {
	h, tmp := testnet.NewHost(t), testnet.Dir(t)
	report := parse[struct {
		Results []struct{ Messages int }
		QPs     []admin.QP
		Stats   []admin.Stats
	}](t, h.Run("cd /; env -i TMPDIR="+tmp, rocectl, "demo --json --duration 100ms"))
	if len(report.Results) != 4 || len(report.QPs) != 2 || len(report.Stats) != 2 {
		t.Fatalf("the report is incomplete: %+v", report)
	}
	const packetsPerMessage = 64
	b := report.Stats[1].Counters
	if least := (report.Results[0].Messages + report.Results[1].Messages) * packetsPerMessage; b["rcvd_pkts"] < uint64(least) ||
		b["xdp_redirected"] < b["rcvd_frames"] || b["rcvd_frames"]*packetsPerMessage < b["rcvd_pkts"] || b["xdp_passed"] == 0 || b["icrc_errors"] != 0 {
		t.Errorf("b's counters do not account for %d packets: %v", least, b)
	}
	checkEmpty(t, tmp)
}

func checkEmpty(t *testing.T, dir string) {
	t.Helper()
	if left, err := os.ReadDir(dir); err != nil || len(left) > 0 {
		t.Errorf("%s holds %v (%v)", dir, left, err)
	}
}

func TestDemoOutput(t *testing.T) {
	testnet.Product(t)
	h := testnet.NewHost(t)
	matches(t, h.Run("ROCED_XDP_MODE=nonsense rocectl demo --xdp-mode native --duration 100ms"),
		`XDP mode native`, `^  SEND .* verified$`, `^  WRITE .* verified$`, `^  READ .* verified$`, `^  FETCH_ADD .* verified$`,
		`ping took`, ` RC +RTS +192.0.2.2 `, `^xdp_redirected +[1-9]\d* +[1-9]`)
	matches(t, h.Run(asUser, "rocectl demo --duration 50ms"), `^Started h2 at 192.0.2.2: back end socket`, `^  FETCH_ADD .* verified$`, `ping took`)
	matches(t, h.Run(withoutNamespaces, "rocectl demo --duration 50ms"), `^One host talks to itself`, `^  FETCH_ADD .* verified$`)
}

func TestDemoLeavesNothingWhenStopped(t *testing.T) {
	testnet.Product(t)
	h := testnet.NewHost(t)
	demo := h.Start("exec env", mark(t), "rocectl demo --duration 1m")
	demo.Expect("Connected QP")
	if running := marked(t); len(running) != 2 {
		t.Fatalf("the demo and its keeper are %v", running)
	}
	demo.Signal(syscall.SIGINT)
	if output, status := demo.Result(); status != 1 || !strings.Contains(output, "interrupted") {
		t.Errorf("exit status %d after Ctrl-C:\n%s", status, output)
	}
	if left := marked(t); len(left) > 0 {
		t.Errorf("left running: %v", left)
	}
}

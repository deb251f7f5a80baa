package install

import (
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/lab"
)

// checkDemo runs the demo of one build, away from the checkout and from other builds.
func checkDemo(t *testing.T, rocectl string) {
	h, tmp := lab.NewHost(t), lab.Dir(t)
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
	lab.Product(t)
	h := lab.NewHost(t)
	matches(t, h.Run("ROCED_XDP_MODE=nonsense rocectl demo --xdp-mode native --duration 100ms"),
		`XDP mode native`, `^  SEND .* verified$`, `^  WRITE .* verified$`, `^  READ .* verified$`, `^  FETCH_ADD .* verified$`,
		`ping took`, ` RC +RTS +192.0.2.2 `, `^xdp_redirected +[1-9]\d* +[1-9]`)
	fails(t, h, "setpriv --reuid 65534 rocectl demo", `sudo rocectl demo`)
}

func TestDemoLeavesNothingWhenStopped(t *testing.T) {
	lab.Product(t)
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGKILL} {
		h, tmp := lab.NewHost(t), lab.Dir(t)
		demo := h.Start("exec env TMPDIR="+tmp, "rocectl demo --duration 1m")
		demo.Expect("Connected QP")
		daemons := strings.Fields(h.Run("pgrep -x roced -P", demo.PID))
		if len(daemons) != 2 {
			t.Fatalf("the demo's daemons are %v", daemons)
		}
		demo.Signal(signal)
		if output, status := demo.Result(); signal == syscall.SIGINT {
			if status != 1 || !strings.Contains(output, "interrupted") {
				t.Errorf("exit status %d after Ctrl-C:\n%s", status, output)
			}
			checkEmpty(t, tmp)
		}
		for _, pid := range daemons {
			lab.Eventually(t, "the daemon ends", func() bool {
				_, err := os.Readlink("/proc/" + pid + "/ns/net")
				return err != nil
			})
		}
	}
}

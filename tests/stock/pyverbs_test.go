package stock

import (
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

// The suite's vendor-neutral files.
const pyverbsModules = "test_addr test_atomic test_cq test_cq_events test_cqex test_device test_flow test_fork test_mr test_odp " +
	"test_parent_domain test_pd test_qp test_qpex test_rdmacm test_relaxed_ordering test_rss_traffic test_shared_pd test_tag_matching"

// pyverbs returns the command that runs the suite, less the names of its tests.
func pyverbs(t *testing.T, h *testnet.Host) string {
	t.Helper()
	dir := testnet.Dir(t)
	h.Run("cp -r /usr/share/doc/rdma-core/tests", testnet.Path(t, "tests/stock/testdata/pyverbs-tsv"), dir, "; gunzip", dir+"/tests/*.gz")
	return dir + "/pyverbs-tsv " + dir + " --dev rxe_roced0 --gid 1"
}

// pyverbsPassed returns the tests that have passed. None may fail, and none whose name matches required may skip.
func pyverbsPassed(t *testing.T, output, required string) map[string]bool {
	t.Helper()
	passed, counts, mustRun := map[string]bool{}, map[string]int{}, regexp.MustCompile(required)
	for line := range strings.Lines(output) {
		row := strings.Split(line, "\t") // test, result, seconds, detail
		if len(row) != 4 {
			continue
		}
		counts[row[1]]++
		switch {
		case row[1] == "ok":
			passed[row[0]] = true
		case row[1] != "skip", mustRun.MatchString(row[0]):
			t.Errorf("%s: %s: %s", row[0], row[1], row[3])
		}
	}
	t.Log(counts)
	return passed
}

func TestPyverbs(t *testing.T) {
	host, _ := testnet.Pair(t, testnet.Link{})
	a := onRoced(host)
	passed := pyverbsPassed(t, a.Run("rocectl run --", pyverbs(t, host), pyverbsModules), `xrc|DeviceMemory|\.DMTest|parent_domain.*(allocators|align)`)

	onRxe, err := os.ReadFile("testdata/pyverbs-on-rxe.txt")
	testnet.Check(t, err)
	beyond := maps.Clone(passed)
	for _, test := range strings.Split(strings.TrimSpace(string(onRxe)), "\n")[1:] {
		delete(beyond, test)
		if !passed[test] {
			t.Errorf("%s passes on kernel rxe, and did not here", test)
		}
	}
	t.Log("beyond kernel rxe:", slices.Sorted(maps.Keys(beyond)))
	if len(passed) < 100 {
		t.Errorf("%d tests passed, want at least 100", len(passed))
	}
	expectNoClients(t, a)
}

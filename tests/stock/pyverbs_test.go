package stock

import (
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

// The suite's vendor-neutral files.
const pyverbsModules = "test_addr test_atomic test_cq test_cq_events test_cqex test_device test_flow test_fork test_mr test_odp " +
	"test_parent_domain test_pd test_qp test_qpex test_rdmacm test_relaxed_ordering test_rss_traffic test_shared_pd test_tag_matching"

func TestPyverbs(t *testing.T) {
	host, _ := testnet.Pair(t, testnet.Link{})
	a := onRoced(host)
	dir := testnet.Dir(t)
	a.Run("cp -r /usr/share/doc/rdma-core/tests", testnet.Path(t, "tests/stock/testdata/pyverbs-tsv"), dir, "; gunzip", dir+"/tests/*.gz")
	output := a.Run("rocectl run --", dir+"/pyverbs-tsv", dir, "--dev rxe_roced0 --gid 1", pyverbsModules)

	passed, counts := map[string]bool{}, map[string]int{}
	for line := range strings.Lines(output) {
		row := strings.Split(line, "\t") // test, result, seconds, detail
		if len(row) != 4 {
			continue
		}
		counts[row[1]]++
		switch row[1] {
		case "ok":
			passed[row[0]] = true
		case "fail", "error":
			t.Errorf("%s: %s", row[0], row[3])
		}
	}
	t.Log(counts)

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

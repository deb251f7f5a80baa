package stock

import (
	"fmt"
	"runtime"
	"strconv"
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

const keptPagesChecks = "every-way ended-thread failed-calls windows-and-rereg forked-child random-regions moves-during-traffic other-hooks"

// The daemon reaches an ordinary user's memory through the mem file, and root's by PID.
func TestRegionsKeepTheirPages(t *testing.T) {
	a, check := rocedAlone(t), buildCheck(t, "pages")
	const unshared = " moved-pages protected-pages" // realloc copies shared pages, and the daemon can always write them
	runChecks(t, a, check, keptPagesChecks+unshared+" many-regions")
	const each = "; do rocectl run %s -- %s $check || exit; done"
	a.Run("for check in", keptPagesChecks, unshared, fmt.Sprintf(each, "", check))
	a.Run("for check in", keptPagesChecks, fmt.Sprintf(each, "--share-pages", check))
	a.Run("rocectl run --check --", check, "other-hooks")
	expectNoClients(t, a)
}

func TestRegistrationAndStores(t *testing.T) {
	runChecks(t, rocedAlone(t), buildCheck(t, "memory"), "faults-in stores-once")
}

const inNewIPCNamespace = "unshare --ipc rocectl run --"

// Such a kernel can only list all of a process's mappings, which registration must therefore not ask for.
func TestMemoryBeforeLinux611(t *testing.T) {
	host, _ := testnet.Pair(t, testnet.Link{})
	check := buildCheck(t, "memory")
	a := end{Host: host, node: host.RocedUnder(check+" on-old-kernel ", "--group nogroup --workers 2")}
	bytesRead := func() int {
		n, err := strconv.Atoi(strings.TrimSpace(a.Run(fmt.Sprintf("sed -n 's/rchar: //p' /proc/%d/io", a.node.PID))))
		testnet.Check(t, err)
		return n
	}
	before := bytesRead()
	runChecks(t, a, check, "among-many-mappings")
	if read := bytesRead() - before; read > 1<<20 { // each list of the mappings has 100 kB
		t.Errorf("the daemon has read %d bytes for 100 registrations", read)
	}
	runChecks(t, a, buildCheck(t, "pages"), "moves-during-traffic")
	a.Run(inNewIPCNamespace, check, "system-v-atomics")
}

func TestAtomicsInSystemVMemory(t *testing.T) {
	rocedAlone(t, "--workers 2").Run(inNewIPCNamespace, buildCheck(t, "memory"), "system-v-atomics")
}

func TestFasterCopiesAreUsed(t *testing.T) {
	a, check := rocedAlone(t), buildCheck(t, "memory")
	raise(t, a, check+" long-writes", "aligned_segments")
	raise(t, a, check+" neighbours", "shared_loads")
	if copies := a.node.Counter("pid_copies"); copies != 0 {
		t.Errorf("%d copies have reached an ordinary user's process by PID", copies)
	}
	a.Run("rocectl run --", check, "long-writes")
	if a.node.Counter("pid_copies") == 0 || runtime.GOARCH == "amd64" && a.node.Counter("joined_segments") == 0 {
		t.Errorf("root's process has had the slow copies: %v", a.node.Counters())
	}
}

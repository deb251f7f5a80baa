package install

import (
	"debug/elf"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

// oldestGlibc is the minor version of the oldest glibc that roced runs on.
const oldestGlibc = 28

// glibcNeeded returns the minor version of the newest glibc whose symbols the binaries use.
func glibcNeeded(t *testing.T, binaries ...string) (needed int) {
	t.Helper()
	for _, path := range binaries {
		binary, err := elf.Open(path)
		testnet.Check(t, err)
		symbols, _ := binary.ImportedSymbols() // a static program has none
		testnet.Check(t, binary.Close())
		for _, symbol := range symbols {
			minor := 0
			if _, err := fmt.Sscanf(symbol.Version, "GLIBC_2.%d", &minor); minor > oldestGlibc || err != nil && symbol.Version != "" && strings.HasPrefix(symbol.Library, "libc") {
				t.Errorf("%s needs %s of %s", path, symbol.Name, symbol.Version)
			}
			needed = max(needed, minor)
		}
	}
	return needed
}

func TestANewFunctionOfGlibcDoesNotLink(t *testing.T) {
	h, stubs := testnet.NewHost(t), testnet.Dir(t)
	h.Run(testnet.Path(t, "scripts/glibc-floor"), stubs, "cc")
	link := func(function string) string {
		return fmt.Sprintf("echo 'int %s(); int main() { return %[1]s(); }' | cc -L%s -o %[2]s/program -x c -", function, stubs)
	}
	h.Run(link("pthread_create")) // which glibc 2.34 moved, with a new version
	glibcNeeded(t, stubs+"/program")
	fails(t, h, link("gettid"), `undefined reference to .gettid`)
}

// Debian 12 has the headers of Linux 6.1 and rdma-core 44. These are all their names for RDMA that Linux 5.15 and rdma-core 39 lack.
var newerNames = regexp.MustCompile(`\b(IBV_(QP_EX_WITH|WC|WR)_ATOMIC_WRITE|ibv_wr_atomic_write|atomic_wr|ah_num|rxe_create_ah_resp|` +
	`IB_UVERBS_(DEVICE|RAW_PACKET_CAP)_\w+|ib_uverbs_(device_cap_flags|raw_packet_caps)|RDMA_DRIVER_ERDMA|verbs_provider_(erdma|mana)|` +
	`RDMA_NLDEV_(ATTR_STAT_HWCOUNTER_(DYNAMIC|INDEX)|CMD_STAT_GET_STATUS)|__DECLARE_FLEX_ARRAY|wr\.ud\.(av|pad|reserved))\b|->wr_atomic_write`)

func TestSourceNeedsNoNewHeaders(t *testing.T) {
	files, err := filepath.Glob(testnet.Path(t, "preload/*/*.[ch]"))
	if len(files) == 0 {
		t.Fatalf("found no source: %v", err)
	}
	comment := regexp.MustCompile(`//.*`)
	for _, file := range files {
		source, err := os.ReadFile(file)
		testnet.Check(t, err)
		if name := newerNames.Find(comment.ReplaceAll(source, nil)); name != nil {
			t.Errorf("%s uses %s, which Ubuntu 22.04's headers lack; declare it in package abi, with //c:export", file, name)
		}
	}
}

func TestMuslProgramIsToldWhy(t *testing.T) {
	testnet.Product(t)
	h, _ := testnet.Pair(t, testnet.Link{})
	h.Roced()
	program := testnet.Dir(t) + "/program"
	h.Run("echo 'int main() {}' | musl-gcc -x c - -o", program)
	fails(t, h, "rocectl run -- "+program, `program uses musl.* needs glibc`)
	for script, pattern := range map[string]string{
		"rocectl lab -- " + program:       `program uses musl.* needs glibc`,
		"rocectl run -- sh -c " + program: `roced_needs_glibc_but_this_program_uses_musl`,
	} {
		output, _ := h.Try(script)
		matches(t, output, pattern)
	}
}

// A container for another processor runs each of its programs under qemu-user.
func TestUnderQemuUser(t *testing.T) {
	testnet.Product(t)
	a, b := testnet.Pair(t, testnet.Link{})
	a.Roced()
	b.Roced()
	const pingpong = "ibv_rc_pingpong -g 1 -n 20 -c"
	server := b.Start("rocectl run --", pingpong)
	b.AwaitTCP(18515)
	matches(t, a.Run("rocectl run -- qemu-$(uname -m) /usr/bin/"+pingpong, b.Addr4), `^20 iters in`)
	server.Wait()
}

// sandbox is a command line that runs a script with tests/tools/sandbox.
func sandbox(t *testing.T, flags, script string) string {
	// A host's own /sys has no cgroups.
	return fmt.Sprintf("nsenter --mount --target %d %s %s %s", os.Getpid(), testnet.Quote(testnet.Path(t, "tests/tools/sandbox")), flags, testnet.Quote(script))
}

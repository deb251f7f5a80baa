//go:build soak

package install

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

// TestSoakArm64Library runs arm64 programs, with the arm64 library and Debian's libc and rdma-core, under qemu-user. The daemons are this machine's.
func TestSoakArm64Library(t *testing.T) {
	root, out := testnet.Path(t, "build/arm64-root"), testnet.Dir(t)
	testnet.Check(t, exec.Command(testnet.Path(t, "scripts/install-packages"), "cross-arm64").Run())
	if output, err := exec.Command(testnet.Path(t, "tests/tools/arm64-root"), root).CombinedOutput(); err != nil {
		t.Fatalf("arm64-root: %v\n%s", err, output)
	}
	a, b := testnet.Pair(t, testnet.Link{})
	a.Roced()
	b.Roced()
	const cc = "aarch64-linux-gnu-gcc"
	libraries := root + "/usr/lib/aarch64-linux-gnu"
	a.Run("make -s -C", testnet.Path(t, "preload"), "CC="+cc, "OUT="+out)
	a.Run(cc, "-pthread -o", out+"/check-pages", testnet.Path(t, "tests/stock/testdata/check-pages.c"), libraries+"/libibverbs.so.1 -Wl,--allow-shlib-undefined")
	glibcNeeded(t, out+"/libroced-preload.so", out+"/libroced-heap.so")
	emulated := "qemu-aarch64 -L " + root + " -E LD_PRELOAD=" + out + "/libroced-preload.so "

	for _, pingpong := range []string{"ibv_rc_pingpong -c", "ibv_rc_pingpong -c -e -N", "ibv_ud_pingpong -c -s 512"} {
		server := b.Start("rocectl run --", pingpong, "-g 1 -n 50")
		b.AwaitTCP(18515)
		matches(t, a.Run(emulated+root+"/usr/bin/"+pingpong, "-g 1 -n 50", b.Addr4), `^50 iters in`)
		if output := server.Wait(); strings.Contains(output, "invalid data") {
			t.Error(output)
		}
	}
	// These rest on the hooks whose code differs on arm64. The check every-way needs MADV_REMOVE, which qemu-user does not pass on.
	for _, check := range []string{"ended-thread", "other-hooks"} {
		t.Run(check, func(t *testing.T) { a.In(t).Run(emulated+out+"/check-pages", check) })
	}
}

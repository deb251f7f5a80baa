//go:build soak

package install

import (
	"fmt"
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

func buildCheckPages(t *testing.T, pageKiB int) string {
	return testnet.BuildArm64C(t, pageKiB, "tests/stock/testdata/check-pages.c", "-pthread -l:libibverbs.so.1")
}

// TestSoakArm64Package runs the arm64 package in an emulated guest. Package conformance runs its cases there too.
func TestSoakArm64Package(t *testing.T) {
	sw := testnet.NewSwitch(t, testnet.Link{Cut: true})
	arm := sw.AddNICs(testnet.VM{CPUs: 2, MemoryMiB: 4096, Arm64: true}, "virtio-net-pci")[0]
	matches(t, arm.Run("uname -m; getconf PAGESIZE; command -v roced"), `^aarch64$`, fmt.Sprintf(`^%d$`, testnet.Arm64PageKiB<<10), `/usr/bin/roced$`)
	peer := sw.AddHost()
	peer.Roced()

	t.Run("demo", func(t *testing.T) {
		for flags, backend := range map[string]string{"": "xdp", "--xdp-mode native": "xdp", "--xdp-mode off": "socket"} {
			matches(t, arm.In(t).Run("rocectl demo --duration 200ms", flags), `^Started h2 at 192.0.2.2: back end `+backend,
				`^  SEND .* verified$`, `^  WRITE .* verified$`, `^  READ .* verified$`, `^  FETCH_ADD .* verified$`, `ping took`)
		}
	})
	for _, mode := range []string{"native", "off"} {
		t.Run("transfers/"+mode, func(t *testing.T) {
			arm, peer := arm.In(t), peer.In(t)
			node := arm.Roced("--xdp-mode", mode)
			verifyTransfers(t, arm, peer)
			verifyTransfers(t, peer, arm)
			if c := node.Counters(); c["rcvd_pkts"] == 0 || (c["xdp_redirected"] > 0) != (mode == "native") || c["icrc_errors"] != 0 {
				t.Errorf("the guest's counters are %v", c)
			}
		})
	}
	t.Run("pages", func(t *testing.T) {
		arm.In(t).Roced()
		for check := range strings.FieldsSeq(`every-way ended-thread moved-pages failed-calls windows-and-rereg forked-child
			protected-pages random-regions moves-during-traffic many-regions other-hooks`) {
			t.Run(check, func(t *testing.T) {
				matches(t, arm.In(t).Run("rocectl run --", buildCheckPages(t, testnet.Arm64PageKiB), check), `^ok `+check+`$`)
			})
		}
	})
}

// verifyTransfers runs each operation from a client to a server, with every byte checked.
func verifyTransfers(t *testing.T, client, server *testnet.Host) {
	for _, test := range []string{"send_bw", "write_bw", "read_bw", "atomic_lat"} {
		serving := server.Start("rocectl perf", test)
		serving.Until("a listener", func() bool { return strings.Contains(server.Run("rocectl cm"), "LISTEN") })
		flags := "--size 70001 --depth 4" // more than a page, and no multiple of a word
		if test == "atomic_lat" {
			flags = ""
		}
		result := parse[struct {
			Messages int
			Verified bool
		}](t, client.Run("rocectl --json perf --verify --duration 200ms", test, flags, server.Addr4))
		serving.Wait()
		t.Logf("%s from %v: %+v", test, client.Addr4, result)
		if result.Messages == 0 || !result.Verified {
			t.Error("it verified nothing")
		}
	}
}

// TestSoakArm64Library runs arm64 programs, with the arm64 library and Debian's libc and rdma-core, under qemu-user. The daemons are this machine's.
func TestSoakArm64Library(t *testing.T) {
	root, out := testnet.Arm64Root(t), testnet.Dir(t)
	a, b := testnet.Pair(t, testnet.Link{})
	a.Roced()
	b.Roced()
	a.Run("make -s -C", testnet.Path(t, "preload"), "CC=aarch64-linux-gnu-gcc OUT="+out)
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
	// These rest on the hooks whose code differs on arm64. The check every-way runs only in the guest:
	// it needs MADV_REMOVE, for which qemu-user reports success and does nothing.
	for _, check := range []string{"ended-thread", "other-hooks"} {
		t.Run(check, func(t *testing.T) { a.In(t).Run(emulated+buildCheckPages(t, 4), check) })
	}
}

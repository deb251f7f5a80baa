//go:build soak

package install

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

const condaSysroot = "/x86_64-conda-linux-gnu/sysroot"

// TestSoakOldGlibc runs programs with the loader and the libraries of glibc 2.28, and conda-forge's rdma-core, which is built for it.
func TestSoakOldGlibc(t *testing.T) {
	prefix := testnet.Conda(t, "glibc-2.28", "sysroot_linux-64=2.28", "rdma-core", "jemalloc")
	sysroot := prefix + condaSysroot
	old := fmt.Sprintf("%s/lib64/ld-2.28.so --inhibit-cache --library-path %[1]s/lib64:%s/lib ", sysroot, prefix)
	testnet.Product(t)
	a, b := testnet.Pair(t, testnet.Link{})
	a.Roced("--group nogroup")
	b.Roced()

	for name, run := range map[string]string{
		"plain":    "rocectl run --",
		"checked":  "rocectl run --check --",
		"jemalloc": "rocectl run -- sh -c 'LD_PRELOAD=$LD_PRELOAD:" + prefix + `/lib/libjemalloc.so exec "$@"' sh`,
	} {
		t.Run(name, func(t *testing.T) {
			const pingpong = "ibv_rc_pingpong -g 1 -n 20 -c"
			server := b.In(t).Start("rocectl run --", pingpong)
			b.In(t).AwaitTCP(18515)
			matches(t, a.In(t).Run(run, old+prefix+"/bin/"+pingpong, b.Addr4), `^20 iters in`)
			server.Wait()
		})
	}

	t.Run("old calls", func(t *testing.T) {
		h, program := a.In(t), testnet.Dir(t)+"/old-calls"
		h.Run("cc -Wall -Werror --sysroot", sysroot, "-B"+sysroot+"/usr/lib64 -I"+prefix+"/include -L"+prefix+"/lib -Wl,-rpath-link,"+sysroot+"/lib64:"+prefix+"/lib",
			"-o", program, testnet.Path(t, "tests/install/testdata/old-calls.c"), "-libverbs -ldl")
		if output := h.Run("rocectl run --", old+program); output != "ok on glibc 2.28\n" {
			t.Errorf("the program or the library said:\n%s", output)
		}
	})

	t.Run("rocectl", func(t *testing.T) {
		h, bin := a.In(t), testnet.Dir(t)
		h.Run("make -s -C", testnet.Path(t, "."), "build LINK_FLAGS=-s CFLAGS=-O0 BIN="+bin)
		matches(t, h.Run(old+bin+"/rocectl link"), ` ACTIVE `)
	})
}

// TestSoakOtherHeaders builds the libraries as RHEL 9 and Ubuntu 24.04 would: with glibc 2.34 and Linux 5.14, and with glibc 2.39.
func TestSoakOtherHeaders(t *testing.T) {
	for _, version := range []string{"2.34", "2.39"} {
		t.Run(version, func(t *testing.T) {
			sysroot := testnet.Conda(t, "glibc-"+version, "sysroot_linux-64="+version) + condaSysroot
			h, out := testnet.NewHost(t), testnet.Dir(t)
			h.Run("ln -s /usr/include/infiniband", out)
			flags := strings.Join([]string{"--sysroot", sysroot, "-B" + sysroot + "/lib64", "-B" + sysroot + "/usr/lib64", "-idirafter", out}, " ")
			h.Run("make -s -C", testnet.Path(t, "preload"), "CFLAGS=-O0 OUT="+out, "CPPFLAGS="+testnet.Quote(flags))
			glibcNeeded(t, filepath.Join(out, "libroced-preload.so"), filepath.Join(out, "libroced-heap.so"))
		})
	}
}

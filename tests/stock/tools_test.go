package stock

import (
	"regexp"
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

func TestToolsFindTheDevice(t *testing.T) {
	a := rocedAlone(t)
	const port = "/sys/class/infiniband/rxe_roced0/ports/1"
	for _, c := range []struct{ script, want string }{
		{"/usr/sbin/ibstat", `(?s)CA 'rxe_roced0'.*State: Active.*Link layer: Ethernet`},
		{"/usr/sbin/ibstatus", `(?s)default gid:\s+fe80:.*sm lid:\s+0x0.*4: ACTIVE`},
		{"rdma link", `link rxe_roced0/1 state ACTIVE physical_state LINK_UP netdev eth0`},
		{"rdma dev; rdma system", `(?s)rxe_roced0: node_type ca.*copy-on-fork on`},
		{"rdma statistic show", `link rxe_roced0/1 .* sent_pkts \d+`},
		{"HWLOC_VIRTUAL_LINUX_OSDEV=1 lstopo-no-graphics -v", `OpenFabrics.*Port1State=4.*"rxe_roced0"`},
		{"ls -l /dev/infiniband", `(?m)^crw-rw-rw- .* uverbs0$`},
		{"cd /sys/class; ls", `(?m)^infiniband$`},
		{"find /dev /sys/class -maxdepth 2 -name uverbs0 | sort", `^/dev/infiniband/uverbs0\n/sys/class/infiniband_verbs/uverbs0\n`},
		{"readlink -f /sys/class/inf*d/*", `^/sys/devices/virtual/infiniband/rxe_roced0\n`},
		{"cd " + port + "; /bin/pwd; grep -r . counters", `(?s)^/sys/devices/virtual/infiniband/rxe_roced0/ports/1\n.*counters/port_xmit_data:0`},
		{`/usr/bin/python3 -c "import glob; print(glob.glob(\"/sys/class/*/rxe*/ports/1\"))"`, port},
	} {
		t.Run(strings.ReplaceAll(c.script, "/", "|"), func(t *testing.T) {
			expectOutput(t, a.in(t).start("sh -ec '"+c.script+"'").Wait(), c.want)
		})
	}
}

// Each tool passes a correct program with the library as it is shipped, and still finds a mistake.
func TestDevelopersTools(t *testing.T) {
	a := rocedAlone(t)
	const valgrind = "valgrind -q --error-exitcode=9 --leak-check=full --show-possibly-lost=no --errors-for-leak-kinds=definite"
	for _, c := range []struct{ name, compiler, launcher, mistake, finding string }{
		{"gcc address", "gcc -fsanitize=address,undefined", "", "overrun", "heap-buffer-overflow"},
		{"gcc address, own options", "gcc -fsanitize=address", "env ASAN_OPTIONS=detect_leaks=1", "leak", "detected memory leaks"},
		{"gcc address, own defaults", "gcc -fsanitize=address -DOWN_DEFAULTS", "", "overrun", "heap-buffer-overflow"},
		{"gcc leak", "gcc -fsanitize=leak", "", "leak", "detected memory leaks"},
		// Old runtimes need a fixed address layout, on any device.
		{"gcc thread", "gcc -fsanitize=thread", "setarch -R", "race", "data race"},
		{"clang address", "clang -fsanitize=address,undefined", "setarch -R", "overrun", "heap-buffer-overflow"},
		{"clang thread", "clang -fsanitize=thread", "setarch -R", "race", "data race"},
		{"valgrind", "gcc", valgrind, "overrun", "unaddressable byte"},
	} {
		t.Run(c.name, func(t *testing.T) {
			a, program := a.in(t), testnet.Dir(t)+"/check"
			a.Run(c.compiler, "-w -o", program, testnet.Path(t, "tests/stock/testdata/check-tools.c"), "-libverbs -lrdmacm")
			if output := a.start(c.launcher, program, "verbs cm").Wait(); output != "ok verbs\nok cm\n" {
				t.Errorf("a correct program draws:\n%s", output)
			}
			output, _ := a.start(c.launcher, program, c.mistake).Result()
			expectOutput(t, output, c.finding)
		})
	}
	expectNoClients(t, a)
}

// Libraries that are built without MemorySanitizer draw reports on any device. None may be the preload library's.
func TestMemorySanitizer(t *testing.T) {
	a, program := rocedAlone(t), testnet.Dir(t)+"/check"
	a.Run("clang -fsanitize=memory -fsanitize-recover=memory -w -o", program, testnet.Path(t, "tests/stock/testdata/check-tools.c"), "-libverbs -lrdmacm")
	output, _ := a.start("env MSAN_OPTIONS=symbolize=0 setarch -R", program, "verbs cm").Result()
	expectOutput(t, output, "ok verbs", "ok cm", `#0 .*libibverbs`)
	if report := regexp.MustCompile(`#0 .*libroced-preload.*`).FindString(output); report != "" {
		t.Error("a report begins with", report)
	}
}

func TestDebugger(t *testing.T) {
	a := rocedAlone(t)
	output := a.start("gdb -nx -batch -ex 'set breakpoint pending on' -ex 'break ibv_dereg_mr' -ex run -ex continue --args",
		buildCheck(t, "tools"), "verbs cm").Wait()
	expectOutput(t, output, `hit Breakpoint 1.* ibv_dereg_mr`, "ok cm", "exited normally")
}

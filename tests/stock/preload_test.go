package stock

import (
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

const (
	verbsChecks   = "srq-resize-and-limit send-queue-drain cq-overflow unread-events stale-completions on-demand read-only-memory early-send cq-resize window-of-type-1"
	processChecks = "threads fork-and-exec dup-and-close cm-channel channel-closed-unseen cm-waiter"
)

func buildCheck(t *testing.T, name string) string {
	return testnet.BuildC(t, "tests/stock/testdata/check-"+name+".c", "-libverbs -lrdmacm")
}

func rocedAlone(t *testing.T, args ...string) end {
	host, _ := testnet.Pair(t, testnet.Link{})
	return onRoced(host, args...)
}

func runChecks(t *testing.T, e end, command, checks string) {
	for check := range strings.FieldsSeq(checks) {
		t.Run(check, func(t *testing.T) { expectOutput(t, e.in(t).start(command, check).Wait(), "ok "+check) })
	}
}

func TestVerbs(t *testing.T) {
	a := rocedAlone(t)
	runChecks(t, a, buildCheck(t, "verbs"), verbsChecks)
	expectNoClients(t, a)
}

func TestProcesses(t *testing.T) {
	a := rocedAlone(t)
	check := buildCheck(t, "process")
	runChecks(t, a, check, processChecks)
	a.start(check, "event-costs-one-read").Wait()
	a.Run("rocectl run --share-pages --", check, "shared-pages")
	a.Run("rocectl run --share-pages --", check, "shared-pages-move")
	expectNoClients(t, a)
}

func TestConnectionSetUp(t *testing.T) {
	a := rocedAlone(t)
	runChecks(t, a, buildCheck(t, "cm"), "qp-attributes")
	expectNoClients(t, a)
}

func TestSharedPagesCarryPrograms(t *testing.T) {
	a, b := rocedPair(t, testnet.Link{})
	const share = "rocectl run --share-pages -- "
	runAll(t, a, b, both(share+"ibv_rc_pingpong -g 1 -n 20 -s 200000 -c", pingpongPort, "20 iters in"), perftest(share+"ib_write_bw", "-n 100"))
}

func TestSanitizers(t *testing.T) {
	a := rocedAlone(t)
	for sanitizer, programs := range map[string]map[string]string{
		"address,undefined": {"process": processChecks + " shared-pages", "verbs": verbsChecks, "fastpath": fastPathChecks, "cm": "qp-attributes"},
		"thread":            {"process": "threads", "verbs": "cq-resize", "fastpath": "shared-queues"},
	} {
		t.Run(sanitizer, func(t *testing.T) {
			a, dir := a.In(t), testnet.Dir(t)
			a.Run("make -s -C", testnet.Path(t, "preload"), "OUT="+dir, "CFLAGS=-g SANITIZE="+sanitizer)
			for program, checks := range programs {
				// Linked, the library comes after the sanitizer's runtime, and the program's children are spared both.
				a.Run("cc -g -fsanitize="+sanitizer, "-o", dir+"/check", testnet.Path(t, "tests/stock/testdata/check-"+program+".c"),
					"-Wl,--no-as-needed", dir+"/libroced-preload.so -libverbs -lrdmacm")
				// The checks leave objects of libibverbs behind on purpose. Old runtimes need a fixed address layout.
				a.Run("ROCED_SHARE_PAGES=1 ASAN_OPTIONS=detect_leaks=0 setarch -R", dir+"/check", checks)
			}
		})
	}
}

// runWithStoppedDaemon runs a check that calls await_stopped_daemon.
func runWithStoppedDaemon(t *testing.T, command ...any) {
	a := rocedAlone(t)
	p := a.start(command...)
	p.Expect("ready")
	a.node.Signal(syscall.SIGSTOP)
	testnet.Eventually(t, "roced to stop", func() bool {
		return strings.Trim(a.Run("ps -L -o state= -p", a.node.PID), "T\n") == ""
	})
	p.Signal(syscall.SIGUSR1)
	p.Wait()
}

func TestPostMakesNoSystemCall(t *testing.T) {
	runWithStoppedDaemon(t, buildCheck(t, "process"), "posts-without-system-calls")
}

func TestDaemonEnds(t *testing.T) {
	check := buildCheck(t, "process")
	for name, stop := range map[string]func(*testnet.Node){"killed": (*testnet.Node).Kill, "stopped": (*testnet.Node).Stop} {
		t.Run(name, func(t *testing.T) {
			a := rocedAlone(t)
			p := a.start(check, "daemon-ends")
			p.Expect("ready")
			stop(a.node)
			expectOutput(t, p.Wait(), "roced: the daemon has stopped", "ok daemon-ends")
		})
	}
}

func TestProgramGoesOnAfterARestart(t *testing.T) {
	a := rocedAlone(t)
	check := buildCheck(t, "restart")
	var programs []*testnet.Proc
	for _, checks := range []string{"rdma_cm", "verbs", "unpublished", "announced-only"} {
		p := a.start(check, checks)
		p.Expect("ready")
		programs = append(programs, p)
	}
	a.node.Kill()
	a = onRoced(a.Host)
	for _, p := range programs {
		p.Signal(syscall.SIGUSR1)
		p.Wait()
	}
	expectNoClients(t, a)
}

// ib_write_bw spins on its CQ, and makes no call in which it could be told.
func TestSpinningProgramOutlivesTheDaemon(t *testing.T) {
	a, b := rocedPair(t, testnet.Link{})
	server := a.start("ib_write_bw -F -D 600")
	a.AwaitTCP(pingpongPort)
	client := b.start("ib_write_bw -F -D 600", a.Addr4)
	client.Until("traffic", func() bool { return packets(a) > 1000 })
	b.node.Kill()
	if output, status := client.Result(); status == 0 || status > 128 {
		t.Errorf("exit status %d, want the program's own failure:\n%s", status, output)
	}
	server.Result()
	expectNoClients(t, a)
}

func TestProcessWithoutDevicesIsUnchanged(t *testing.T) {
	a := rocedAlone(t)
	calls := func(launcher string) string {
		trace := filepath.Join(testnet.Dir(t), "trace")
		output := a.Run(launcher, "strace -o", trace, "sh -c 'echo start; read line </etc/passwd; exec 5>&1 6</dev/null; test -d /sys/class; exec 5>&-'")
		// The loader's calls come before the first write.
		return output + a.Run("sed -n '/^write/,$ s/(.*//p'", trace)
	}
	if with, without := calls("rocectl run --"), calls(""); with != without || !strings.Contains(with, "dup2") {
		t.Errorf("system calls with the library:\n%s\nand without:\n%s", with, without)
	}
}

func TestMistakesAreExplained(t *testing.T) {
	a := rocedAlone(t, "--max-client-qps 4")
	dir, product := testnet.Dir(t), testnet.Product(t)
	a.Run("cd", dir, "; mkdir empty alone 'a b'; echo 'int main(void) { return 0; }' | cc -static -x c -o static -",
		"; cp /bin/true setuid; chown nobody setuid; chmod u+s setuid",
		"; cp", product+"/rocectl alone; cp", product+"/rocectl", product+"/libroced-preload.so 'a b'")
	// A server and its client, of which the client's output counts.
	pair := func(command string) string {
		return "rocectl run -- " + command + " & until ss -ltn | grep -q 18515; do sleep 0.1; done; rocectl run -- " + command + " 192.0.2.1"
	}
	preloaded := "env LD_PRELOAD=" + product + "/libroced-preload.so"
	const stranger = "setpriv --reuid daemon --regid daemon --clear-groups "
	for _, c := range []struct{ name, script, want string }{
		{"no daemon", "rocectl --run-dir empty run -- ibv_devinfo", "roced is not running.*start it"},
		{"no permission", stranger + "rocectl run -- ibv_devinfo", "permission denied; join the group"},
		{"no permission, later", stranger + preloaded + " ibv_devinfo", "no permission for .*verbs.sock; join the group"},
		{"no provider", "unshare -m sh -c 'mount --bind empty /etc/libibverbs.d; rocectl run -- ibv_devinfo'", "install ibverbs-providers"},
		{"no library", "alone/rocectl run -- ibv_devinfo", "make -C preload OUT="},
		{"no program", "rocectl run -- no-such-program", "no-such-program: executable file not found"},
		{"no link", "rocectl run --link eth7 -- ibv_devinfo", `no link "eth7"`},
		{"static", "rocectl run -- ./static", "statically linked.*link it dynamically"},
		{"setuid", "rocectl run -- ./setuid", "loader ignores LD_PRELOAD"},
		{"limit", "rocectl run -- ibv_srq_pingpong -g 1 -q 5", "at most 4 QPs; raise roced's max-client-qps"},
		{"no GID", pair("ibv_rc_pingpong"), `no GID.*give the program a GID index.*1: 192.0.2.1`},
	} {
		t.Run(c.name, func(t *testing.T) {
			output, status := a.In(t).Try("cd", dir, ";", c.script)
			if status == 0 {
				t.Error("exit status 0")
			}
			expectOutput(t, output, c.want)
		})
	}
	expectOutput(t, a.Run("cd", dir, "; 'a b/rocectl' run ibv_devinfo -l"), "rxe_roced0")
}

// Package testnet builds small networks for tests and benchmarks: hosts as network namespaces,
// switches that lose and mark packets, routers, and QEMU guests with the kernel's soft-RoCE.
//
//	func TestMain(m *testing.M) { testnet.Main(m) }
//
//	func TestWrite(t *testing.T) {
//		a, b := testnet.Pair(t, testnet.Link{})
//		a.Roced()
//		node := b.Roced("--xdp-mode", "native")
//		b.Start("rocectl perf write_bw")
//		a.Run("rocectl perf write_bw", b.Addr4)
//		t.Log(node.Counters()["xdp_redirected"])
//	}
//
// It needs root. Whatever goes wrong fails the test, and whatever was made goes when the test
// ends. If the test's process dies instead, a janitor process does the removing.
package testnet

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"time"
)

// T is the part of testing.TB that the lab uses.
type T interface {
	Helper()
	Cleanup(func())
	Logf(format string, args ...any)
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
	Failed() bool
}

// Patience bounds every wait. It is sized for an emulated guest on a busy machine.
const Patience = 2 * time.Minute

// Check fails the test on an error.
func Check(t T, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

// Eventually polls until cond holds, and fails the test if that takes longer than [Patience].
func Eventually(t T, what string, cond func() bool) {
	t.Helper()
	for start := time.Now(); !cond(); time.Sleep(min(2*time.Millisecond+time.Since(start)/8, time.Second/4)) {
		if time.Since(start) > Patience {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// janitorScript waits for its input to close, which happens however this process ends.
// Then it ends what still runs in this process's namespaces, and removes them and its folder.
const janitorScript = `
trap '' INT TERM HUP
read -r _
for path in /run/netns/"${1##*/}"-*; do
	[[ -e $path ]] || continue
	for pid in $(ip netns pids "${path##*/}"); do [[ $pid == "$PPID" ]] || kill -9 "$pid"; done
	ip netns delete "${path##*/}"
done
rm -rf "$1"`

// scratch is this process's folder. The folder's name starts the name of each of its namespaces.
var scratch struct {
	sync.Mutex
	dir     string
	janitor *exec.Cmd
	leash   io.Closer
}

const emptyConfig = "empty.yaml"

func scratchDir(t T) string {
	t.Helper()
	scratch.Lock()
	defer scratch.Unlock()
	if scratch.dir != "" {
		return scratch.dir
	}
	if os.Geteuid() != 0 {
		t.Fatalf("this makes network namespaces, which needs root; use make test, or sudo")
	}
	// Not $TMPDIR: socket paths must be short, and other users must be able to reach them.
	dir, err := os.MkdirTemp("/tmp", "lab")
	Check(t, err)
	scratch.janitor = exec.Command("bash", "-c", janitorScript, "janitor", dir)
	scratch.janitor.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	scratch.leash, err = scratch.janitor.StdinPipe()
	Check(t, err)
	Check(t, scratch.janitor.Start())
	Check(t, os.Mkdir(filepath.Join(dir, "bin"), 0o755))
	Check(t, os.WriteFile(filepath.Join(dir, emptyConfig), nil, 0o644))
	Check(t, os.Chmod(dir, 0o755))
	scratch.dir = dir
	return dir
}

// Dir makes a folder with a short path, which any user can read, for the length of the test.
func Dir(t T) string {
	t.Helper()
	dir, err := os.MkdirTemp(scratchDir(t), "")
	Check(t, err)
	t.Cleanup(func() { Check(t, os.RemoveAll(dir)) })
	Check(t, os.Chmod(dir, 0o755))
	return dir
}

const programFlag = "-lab.program"

var programs = map[string]func(args []string) error{}

// Program makes a function of this binary a command, so that it can run as a process of its own,
// in a host or a guest. Call it at package level. It returns the start of the command line.
func Program(name string, run func(args []string) error) string {
	self, err := os.Executable()
	if err != nil {
		panic(err)
	}
	programs[name] = run
	return Quote(self) + " " + programFlag + " " + name
}

// Main is the TestMain of a package that uses the lab. It runs the tests, or a [Program].
func Main(m interface{ Run() int }) {
	if len(os.Args) > 2 && os.Args[1] == programFlag {
		if err := programs[os.Args[2]](os.Args[3:]); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		os.Exit(0)
	}
	status := m.Run()
	if scratch.dir != "" {
		_ = scratch.leash.Close()
		_ = scratch.janitor.Wait()
	}
	os.Exit(status)
}

package testnet

import (
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

var moduleRoot = sync.OnceValues(func() (string, error) {
	out, err := exec.Command("go", "env", "GOMOD").Output()
	return filepath.Dir(strings.TrimSpace(string(out))), err
})

// Path gives the absolute name of a file of the source tree, such as "tests/tools/roce-dump".
func Path(t T, name string) string {
	t.Helper()
	root, err := moduleRoot()
	Check(t, err)
	return filepath.Join(root, name)
}

// Race reports whether this binary has the race detector. What the lab builds then has it too.
var Race = func() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}()

// built maps the name of a build to the function that does it once.
var built sync.Map

// build runs a script at the top of the source tree, once in this process. The script writes into
// $out, which is kept, so that the next test package finds it up to date. This process runs copies,
// which no later build can change and any user can reach. build returns their folder.
func build(t T, name, script string) string {
	t.Helper()
	return buildInto(t, "bin", name, script)
}

// buildInto is build with the name of the folder for the copies.
func buildInto(t T, folder, name, script string) string {
	t.Helper()
	root, bin := Path(t, "."), filepath.Join(scratchDir(t), folder)
	once, _ := built.LoadOrStore(name, sync.OnceValue(func() error {
		out := filepath.Join(root, "build", "testnet", name)
		if Race {
			out += "-race"
		}
		if err := os.MkdirAll(out, 0o755); err != nil {
			return err
		}
		lock, err := os.Open(out)
		if err != nil {
			return err
		}
		defer lock.Close()
		if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
			return err
		}
		cmd := exec.Command("bash", "-ec", script+"\n"+`cp -R "$out"/. "$bin"; chmod -R a+rX "$bin"`)
		cmd.Dir, cmd.Env = root, append(os.Environ(), "out="+out, "bin="+bin)
		if text, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w\n%s", script, err, text)
		}
		return nil
	}))
	Check(t, once.(func() error)())
	return bin
}

func goBuild(t T, pkg string, race bool) string {
	t.Helper()
	name := path.Base(pkg)
	script := fmt.Sprintf(`go build -buildvcs=false -race=%t -o "$out"/ %s`, race, Quote("./"+pkg))
	return filepath.Join(build(t, name, script), name)
}

// Build builds a main package of this module, such as "examples/copy", and returns the program's
// path. The program is on the PATH of every host and guest.
func Build(t T, pkg string) string {
	t.Helper()
	return goBuild(t, pkg, Race)
}

// BuildC does the same for a C file of the source tree.
func BuildC(t T, file string, flags ...string) string {
	t.Helper()
	return compileC(t, "cc", "bin", strings.TrimSuffix(path.Base(file), ".c"), file, flags)
}

func compileC(t T, compiler, folder, name, file string, flags []string) string {
	t.Helper()
	script := fmt.Sprintf(`%s -O2 -Wall -Wextra -Werror -o "$out"/%s %s %s`, compiler, name, Quote(file), strings.Join(flags, " "))
	return filepath.Join(buildInto(t, folder, name, script), name)
}

// BuildMPI does the same for a C file that uses MPI.
func BuildMPI(t T, file string) string {
	t.Helper()
	return BuildC(t, file, "$(mpicc --showme:compile) $(mpicc --showme:link)")
}

// RxePeer builds tests/tools/rxe-peer, and returns its path.
func RxePeer(t T) string {
	t.Helper()
	return BuildC(t, "tests/tools/rxe-peer/rxe-peer.c", "-libverbs")
}

// Product builds roced, rocectl and the preload library, and returns their folder.
// [Host.Roced] calls it.
func Product(t T) string {
	t.Helper()
	Build(t, "cmd/roced")
	Build(t, "cmd/rocectl")
	return build(t, "preload", `make -s -C preload OUT="$out"`)
}

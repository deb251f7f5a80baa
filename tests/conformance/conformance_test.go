// Package conformance holds roced to what programs expect of libibverbs and librdmacm.
// The cases are in C; testdata/conformance.h says how to write one.
package conformance

import (
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/tests/testnet"
)

func TestMain(m *testing.M) { testnet.Main(m) }

// A builder compiles a file of cases, and returns the program.
type builder func(t *testing.T, file string) string

// eachCase builds each file of cases, and calls run in a subtest for each of its cases.
func eachCase(t *testing.T, host *testnet.Host, build builder, run func(t *testing.T, program, name string)) {
	for _, file := range caseFiles(t) {
		t.Run(strings.TrimSuffix(filepath.Base(file), ".c"), func(t *testing.T) {
			program := build(t, file)
			names := strings.Fields(host.In(t).Run(program))
			if len(names) == 0 {
				t.Fatalf("%s has no case", file)
			}
			for _, name := range names {
				t.Run(name, func(t *testing.T) { run(t, program, name) })
			}
		})
	}
}

func caseFiles(t *testing.T) []string {
	files, err := filepath.Glob("testdata/*.c")
	if len(files) == 0 {
		t.Fatalf("found no files of cases: %v", err)
	}
	return files
}

func buildNative(t *testing.T, file string) string {
	return testnet.BuildC(t, "tests/conformance/"+file, "-pthread -libverbs -lrdmacm")
}

// await returns the output of a case, which must have reached its end.
func await(t *testing.T, p *testnet.Proc, name string) string {
	// A case that hangs is ended by its own alarm. One that makes progress can outlast the usual patience.
	select {
	case <-p.Done():
	case <-time.After(5 * testnet.Patience):
	}
	output := p.Wait()
	if !strings.Contains(output, "ok "+name+"\n") {
		t.Fatalf("the process ended before its case did:\n%s", output)
	}
	return output
}

// runOnRoced runs every case on a host whose daemon has started. holders counts the processes for which the daemon holds objects.
func runOnRoced(t *testing.T, host *testnet.Host, build builder, holders func(t *testing.T) int) {
	eachCase(t, host, build, func(t *testing.T, program, name string) {
		await(t, host.In(t).Start("cd /; exec rocectl run --", program, "roced", name), name)
		testnet.Eventually(t, "roced to free what the case held", func() bool { return holders(t) == 0 })
	})
}

func TestRoced(t *testing.T) {
	host, _ := testnet.Pair(t, testnet.Link{})
	node := host.Roced("--group nogroup")
	runOnRoced(t, host, buildNative, func(t *testing.T) int {
		held, err := node.Admin.Resources(t.Context(), admin.Filter{})
		testnet.Check(t, err)
		return len(held)
	})
}

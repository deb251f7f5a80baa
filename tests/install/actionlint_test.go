//go:build soak

package install

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

// TestSoakActionlint checks the manual's workflow, and with it the action, which actionlint reads only if it is a local one.
func TestSoakActionlint(t *testing.T) {
	actionlint := testnet.Conda(t, "actionlint", "actionlint") + "/bin/actionlint"
	manual, err := os.ReadFile(testnet.Path(t, "docs/lab.md"))
	testnet.Check(t, err)
	workflow := regexp.MustCompile("(?s)```yaml\n(on:.*?)```").FindSubmatch(manual)
	if workflow == nil {
		t.Fatal("docs/lab.md has no workflow")
	}
	local := strings.ReplaceAll(string(workflow[1]), "roced/roced@main", "./")
	h, repo := testnet.NewHost(t), testnet.Dir(t)
	h.Run("cd", repo, "; mkdir -p .git .github/workflows; cp", testnet.Path(t, "action.yml"), ".; echo", testnet.Quote(local), ">.github/workflows/test.yml;", actionlint)
	fails(t, h, "cd "+repo+"; sed -i 's/interface:/netdev:/' .github/workflows/test.yml; "+actionlint, `input "netdev" is not defined`)
}

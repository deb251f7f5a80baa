package testnet

import (
	"fmt"
	"os/exec"
	"path"
	"strings"
)

// Release is the released commit. Its daemon must keep working as a peer of this tree's.
const Release = "c470adf"

// unpackCommit leaves the script in the tree of $commit, with $top as the top of this one.
// The tree keeps its path, so that Go's build cache knows it again.
const unpackCommit = `
top=$PWD tree=$PWD/build/lab/trees/$commit
mkdir -p "$tree"
exec 9<"$tree"
flock 9
if [[ ! -e $tree/.unpacked ]]; then
	set -o pipefail
	git archive "$commit" | tar -x -C "$tree"
	touch "$tree/.unpacked"
fi
cd "$tree"
`

// Commit builds roced, rocectl and the preload library of a commit, and returns their folder,
// for [Host.Using]. It adds the main packages that are named, taken from this tree and compiled
// against that commit's API.
func Commit(t T, commit string, packages ...string) string {
	t.Helper()
	hash := resolve(t, commit)
	unpack := "commit=" + hash + unpackCommit
	folder := buildInto(t, hash, hash, unpack+`
		go build -buildvcs=false -o "$out"/ ./cmd/roced ./cmd/rocectl
		make -s -C preload OUT="$out"`)
	for _, pkg := range packages {
		buildInto(t, hash, hash+"-"+path.Base(pkg), unpack+fmt.Sprintf(`
			rm -rf %[1]s; mkdir -p %[1]s; cp "$top"/%[1]s/*.go %[1]s
			go build -buildvcs=false -o "$out"/ ./%[1]s`, Quote(pkg)))
	}
	return folder
}

// resolve returns a commit's short hash.
func resolve(t T, commit string) string {
	t.Helper()
	git := func(args ...string) (string, error) {
		out, err := exec.Command("git", append([]string{"-C", Path(t, ".")}, args...)...).CombinedOutput()
		return strings.TrimSpace(string(out)), err
	}
	hash, err := git("rev-parse", "--verify", "--short=12", "--end-of-options", commit+"^{commit}")
	if err == nil {
		return hash
	}
	if shallow, _ := git("rev-parse", "--is-shallow-repository"); shallow == "true" {
		t.Fatalf("commit %s is missing, because this clone is shallow; run git fetch --unshallow", commit)
	}
	t.Fatalf("git cannot find commit %s: %v: %s", commit, err, hash)
	return ""
}

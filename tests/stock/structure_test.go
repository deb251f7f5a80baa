package stock

import (
	"debug/elf"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

// preloadNeeds returns, for each of the library's C files, those whose symbols it uses.
func preloadNeeds(t *testing.T) map[string][]string {
	dir := t.TempDir()
	if output, err := exec.CommandContext(t.Context(), "make", "-C", testnet.Path(t, "preload"), "objects", "OUT="+dir).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	objects, err := filepath.Glob(dir + "/*/*.o")
	testnet.Check(t, err)

	definedIn, usedBy := map[string]string{}, map[string][]string{}
	for _, object := range objects {
		file, err := elf.Open(object)
		testnet.Check(t, err)
		symbols, err := file.Symbols()
		testnet.Check(t, err)
		testnet.Check(t, file.Close())
		part := strings.TrimSuffix(strings.TrimPrefix(object, dir+"/"), ".o")
		for _, symbol := range symbols {
			switch {
			case elf.ST_BIND(symbol.Info) == elf.STB_LOCAL:
			case symbol.Section == elf.SHN_UNDEF:
				usedBy[symbol.Name] = append(usedBy[symbol.Name], part)
			default:
				definedIn[symbol.Name] = part
			}
		}
	}
	needs := map[string][]string{}
	for symbol, definer := range definedIn {
		for _, user := range usedBy[symbol] {
			if !slices.Contains(needs[user], definer) {
				needs[user] = append(needs[user], definer)
			}
		}
	}
	return needs
}

// findCircle continues a path until it meets itself, and returns nil if it never does.
func findCircle(needs map[string][]string, path ...string) []string {
	for _, next := range needs[path[len(path)-1]] {
		longer := append(slices.Clone(path), next)
		if start := slices.Index(path, next); start >= 0 {
			return longer[start:]
		}
		if circle := findCircle(needs, longer...); circle != nil {
			return circle
		}
	}
	return nil
}

// This also catches a part that calls libc by a name which a hook takes over.
func TestPreloadHasNoCircle(t *testing.T) {
	needs := preloadNeeds(t)
	for part := range needs {
		if circle := findCircle(needs, part); circle != nil {
			t.Fatal("these parts need each other:", strings.Join(circle, " -> "))
		}
	}
	needs["util/process"] = append(needs["util/process"], "device/uverbs")
	if findCircle(needs, "util/process") == nil {
		t.Error("a planted circle went unnoticed")
	}
}

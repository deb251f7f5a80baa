package soft

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
)

func TestCanaryIsPrivateAndNotInherited(t *testing.T) {
	start := fmt.Sprintf("\n%x-", canaryPage())
	smaps, err := os.ReadFile("/proc/self/smaps")
	if err != nil {
		t.Fatal(err)
	}
	_, mapping, _ := strings.Cut(string(smaps), start)
	_, flags, _ := strings.Cut(mapping, "VmFlags:")
	flags, _, _ = strings.Cut(flags, "\n")
	if have := strings.Fields(flags); !slices.Contains(have, "wr") || !slices.Contains(have, "dc") || slices.Contains(have, "sh") {
		t.Errorf("the page at %#x has the flags %q", canaryPage(), flags)
	}
}

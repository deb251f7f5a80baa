//go:build soak

package conformance

import (
	"slices"
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

// TestSoakKernelRxe runs the same cases on the kernel. With -v it lists the differences.
func TestSoakKernelRxe(t *testing.T) {
	for _, file := range caseFiles(t) {
		buildNative(t, file) // a guest misses files that appear after it has looked
	}
	guest := testnet.NewGuest(t, testnet.VM{}, testnet.Link{})
	eachCase(t, guest, buildNative, func(t *testing.T, program, name string) {
		output := await(t, guest.In(t).Start("cd /; exec", program, "rxe", name), name)
		for _, line := range slices.Compact(strings.Split(output, "\n")) {
			if strings.HasPrefix(line, "differs: ") {
				t.Log(line)
			}
		}
	})
}

//go:build soak

package conformance

import (
	"encoding/json"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

// TestSoakArm64 is TestRoced with the arm64 package, in an emulated guest.
func TestSoakArm64(t *testing.T) {
	guest := testnet.NewSwitch(t, testnet.Link{}).AddNICs(testnet.VM{CPUs: 2, MemoryMiB: 4096, Arm64: true}, "virtio-net-pci")[0]
	host, _ := testnet.PairIn(guest, testnet.Link{})
	host.Roced("--group nogroup")
	build := func(t *testing.T, file string) string {
		return testnet.BuildArm64C(t, testnet.Arm64PageKiB, "tests/conformance/"+file, "-pthread -l:libibverbs.so.1 -l:librdmacm.so.1")
	}
	runOnRoced(t, host, build, func(t *testing.T) int {
		var held []any
		testnet.Check(t, json.Unmarshal([]byte(host.In(t).Run("rocectl res --json")), &held))
		return len(held)
	})
}

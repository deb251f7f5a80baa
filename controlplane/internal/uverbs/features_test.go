package uverbs

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/ipc"
	"github.com/roced/roced/tests/testnet"
)

func TestWelcomeNamesTheAcceptedFeatures(t *testing.T) {
	r := newRig(t, rigConfig{})
	page, err := unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	testnet.Check(t, err)
	defer unix.Munmap(page)
	var self []*os.File
	for i, name := range []string{"mem", "maps"} {
		f, err := os.OpenFile("/proc/self/"+name, []int{os.O_RDWR, os.O_RDONLY}[i], 0)
		testnet.Check(t, err)
		defer f.Close()
		self = append(self, f)
	}
	const known, unknown = abi.FeatureCopiedPayloads | abi.FeatureCanary, 1 << 31
	for name, c := range map[string]struct {
		greeting ipc.Greeting
		want     abi.Features
	}{
		"none":               {ipc.Greeting{Files: self}, 0},
		"all":                {ipc.Greeting{Files: self, Features: known | unknown, Canary: backend.AddressOf(page)}, known},
		"no memory files":    {ipc.Greeting{Features: known, Canary: backend.AddressOf(page)}, abi.FeatureCopiedPayloads},
		"an unmapped canary": {ipc.Greeting{Files: self, Features: abi.FeatureCanary, Canary: 1}, 0},
	} {
		c.greeting.Kind, c.greeting.Device = abi.FileVerbs, deviceName
		conn, fds, err := ipc.Greet(r.dial(t), c.greeting)
		testnet.Check(t, err)
		ipc.CloseFDs(fds)
		if conn.Features != c.want {
			t.Errorf("%s: the features are %#x, want %#x", name, conn.Features, c.want)
		}
	}
}

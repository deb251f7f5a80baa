//go:build soak

package cm

import (
	"os"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

// The first period fills time-wait and the allocators. After it nothing may grow.
func TestSoakChurn(t *testing.T) {
	const periods, count, slack = 6, 4000, 16 << 20
	a, b := pair(t)
	var first [3]testnet.Usage
	for i := range periods {
		began := time.Now()
		churn(t, a, b, ownQueues, 16, count)
		rate := count / time.Since(began).Seconds()
		now := [3]testnet.Usage{a.holdings(t), b.holdings(t), ownUsage(t)}
		t.Logf("%.0f connections a second; the two daemons and the client hold %+v", rate, now)
		if i == 0 {
			first = now
		}
		for j := range now {
			// A few descriptors belong to admin requests that are just ending.
			if now[j].Private > first[j].Private+slack || now[j].Descriptors > first[j].Descriptors+4 {
				t.Errorf("grew from %+v to %+v", first[j], now[j])
			}
		}
	}
}

func ownUsage(t *testing.T) testnet.Usage {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	fds, err := os.ReadDir("/proc/self/fd")
	testnet.Check(t, err)
	return testnet.Usage{Private: int(stats.HeapAlloc), Descriptors: len(fds)}
}

func TestSoakSilentHost(t *testing.T) {
	x, b := testnet.Pair(t, testnet.Link{})
	_, err := start(t, x).node.Dial(patient(t), at(b.Addr4, 7471), verbs.ConnConfig{})
	wantError(t, err, syscall.ETIMEDOUT, "check that the peer runs RoCEv2")
}

func TestSoakNewestKernel(t *testing.T) { testKernel(t, testnet.VM{Newest: true}) }

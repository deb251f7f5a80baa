//go:build soak

package stock

import (
	"testing"

	"github.com/roced/roced/tests/testnet"
)

// TestSoakKernelRxeKeepsQPsWaiting shows why perftest is given a longer time-out towards
// a guest: rxe's own requester runs out of retries there too, once they are counted.
func TestSoakKernelRxeKeepsQPsWaiting(t *testing.T) {
	finite := testnet.BuildC(t, "tests/stock/testdata/finite-retries.c", "-shared -fPIC")
	sw := testnet.NewSwitch(t, testnet.Link{})
	server, client := sw.AddGuest(testnet.VM{}), sw.AddGuest(testnet.VM{})
	server.Run("ping -c 1", client.Addr4)
	const reads = "ib_read_bw -F -q 128 -n 5"
	server.Start("exec", reads)
	server.AwaitTCP(pingpongPort)
	output, _ := client.Try("LD_PRELOAD="+finite, reads, server.Addr4)
	expectOutput(t, output, "Failed status 12:")
}

//go:build soak

package stock

import (
	"testing"

	"github.com/roced/roced/tests/testnet"
)

// Until July 2025, rping closed its channel without stopping the thread that reads it. A thread that is
// waiting by then sleeps on, but one that comes later finds no descriptor, whatever the device.
func TestSoakRpingRacesWithItselfOnKernelRxe(t *testing.T) {
	late := testnet.BuildC(t, "tests/stock/testdata/late-reader.c", "-shared -fPIC")
	guest := end{Host: testnet.NewSwitch(t, testnet.Link{}).AddGuest(testnet.VM{})}
	server := guest.Start("LD_PRELOAD="+late, "exec rping -s -C 1")
	server.Until("an rdma_cm listener", func() bool { return guest.hasCMListener(t) })
	finish(t, guest.Start("exec rping -c -C 1 -a", guest.Addr4))
	if output, status := server.Result(); !lostItsOwnRace(output, status) {
		t.Errorf("exit status %d:\n%s", status, output)
	}
}

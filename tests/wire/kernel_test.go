//go:build soak

package wire_test

import (
	"flag"
	"net"
	"net/netip"
	"os"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

var inGuest = flag.Bool("in-guest", false, "this process runs in TestSoakKernel's guest")

// TestSoakKernel runs the cases against the kernel's soft-RoCE, by running itself in a guest.
func TestSoakKernel(t *testing.T) {
	if !*inGuest {
		self, err := os.Executable()
		testnet.Check(t, err)
		t.Log(testnet.NewGuest(t, testnet.VM{}, testnet.Link{MTU: 4200}).Run(testnet.Quote(self), "-in-guest -test.v -test.run", t.Name()))
		return
	}
	peer := testnet.NewHost(t)
	peer.Addr4, peer.Addr6 = netip.MustParseAddr("192.0.2.2"), netip.MustParseAddr("2001:db8::2")
	peer.MAC = net.HardwareAddr{2, 0, 0, 0, 0, 2}
	guest := &testnet.Host{Addr4: peer.Addr4.Prev(), Addr6: peer.Addr6.Prev(), MAC: net.HardwareAddr{2, 0, 0, 0, 0, 1}}
	peer.Run("nsenter -t 1 -n ip link set eth1 netns $$; ip link set eth1 name eth0 address", peer.MAC, "up",
		"; ip address add 192.0.2.2/24 dev eth0; ip address add 2001:db8::2/64 dev eth0",
		"; ping -c1 -w30", guest.Addr4, "; ping -c1 -w30", guest.Addr6)
	(&rig{peer: peer, target: guest}).runCases(t)
}

//go:build soak

package network_test

import (
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

// This machine's kernel may lack 802.1Q, so both ends are in a guest: the kernel's rxe on eth0,
// and roced on the other end of that veth pair.
func TestSoakVLANAgainstKernelRxe(t *testing.T) {
	testnet.Product(t)
	g := testnet.NewGuest(t, testnet.VM{}, testnet.Link{})
	g.Run(`modprobe 8021q; ip netns add far; ip link set eth1 netns far
		ip link add link eth0 name eth0.7 up type vlan id 7; ip address add 198.51.100.1/24 dev eth0.7
		ip -n far -batch - <<-END
		link set eth1 up
		link add link eth1 name eth1.7 up type vlan id 7
		address add 198.51.100.2/24 dev eth1.7
		END`)
	gid := strings.TrimSpace(g.Run("cd /sys/class/infiniband/rxe0/ports/1/gids; until grep -l ffff:c633:6401 ?; do sleep .1; done"))
	for _, mode := range []string{"native", "generic"} {
		n := g.RocedUnder("ip netns exec far", "--interface eth1 --xdp-mode", mode)
		for _, offload := range []string{"on", "off"} {
			g.Run("f='rxvlan", offload, "txvlan", offload+"'; ethtool -K eth0 $f; ip netns exec far ethtool -K eth1 $f")
			const pingpong = "ibv_rc_pingpong -e -c -n 5 -s 5000 -g"
			server := g.Start(pingpong, gid)
			g.AwaitTCP(18515)
			expectMatch(t, g.Run("ip netns exec far rocectl run --", pingpong, "1 198.51.100.1"), "5 iters")
			server.Wait()
		}
		if counters := n.Counters(); counters["xdp_redirected"] < 50 || counters["icrc_errors"] != 0 {
			t.Errorf("%s: %v", mode, counters)
		}
		n.Stop()
	}
}

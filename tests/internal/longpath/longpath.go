// Package longpath joins two hosts by a path with delay, reordering and loss, which TCP crosses as RoCE does.
// It needs no netem, which many kernels for VMs and containers lack.
package longpath

import (
	"encoding/json"
	"fmt"
	"time"

	"github.com/roced/roced/tests/testnet"
)

// Path is the same in both directions, except for its bottleneck.
type Path struct {
	Delay  time.Duration // each way
	Jitter time.Duration // by which each frame is earlier or later, at most
	Loss   float64
	// Towards the second host there is a bottleneck of so many Mbit/s with a queue of so many bytes, unless they are 0.
	Mbit, Queue int
}

func (p Path) String() string {
	s := fmt.Sprint(p.Delay, " each way")
	if p.Jitter > 0 {
		s += fmt.Sprint(" ±", p.Jitter)
	}
	if p.Loss > 0 {
		s += fmt.Sprintf(", %g%% loss", 100*p.Loss)
	}
	if p.Mbit > 0 {
		s += fmt.Sprintf(", %d Mbit/s with %d KiB", p.Mbit, p.Queue>>10)
	}
	return s
}

// Pair makes the hosts. The line between them runs under wrapper, which may be empty.
func (p Path) Pair(t testnet.T, wrapper string) (a, b *testnet.Host) {
	t.Helper()
	line := testnet.BuildC(t, "tests/internal/longpath/testdata/delay-line.c")
	sw := testnet.NewSwitch(t, testnet.Link{Cut: true})
	a, b = sw.AddHost(), sw.AddHost()
	for _, h := range []*testnet.Host{a, b} {
		h.Run("ethtool -K eth0 tx off") // frames leave whole, and with their checksums
		sw.Run("ip link set", h.Port, "nomaster")
	}
	if p.Mbit > 0 {
		sw.Run("tc qdisc add dev", b.Port, "root tbf burst 16k rate", fmt.Sprint(p.Mbit, "mbit"), "limit", p.Queue)
	}
	// A network does not wait for the hosts' programs.
	sw.Start(wrapper, "nice -n -20", line, a.Port, b.Port, p.Delay.Microseconds(), p.Jitter.Microseconds(), p.Loss).Expect("ready")
	a.Run("ping -c 1 -w 10 -i 0.2", b.Addr4)
	return a, b
}

// TCP returns the Gbit/s that one CUBIC connection carries from a to b, in the seconds after its warm-up.
func TCP(t testnet.T, a, b *testnet.Host, wrapper string, warmUp, seconds int) float64 {
	t.Helper()
	const port = 5201
	server := b.Start(wrapper, "iperf3 --server --one-off --port", port)
	b.AwaitTCP(port)
	text := a.Run(wrapper, "iperf3 --json --congestion cubic --port", port, "--omit", warmUp, "--time", seconds, "--client", b.Addr4)
	server.Wait()
	var result struct {
		End struct {
			Received struct {
				Rate float64 `json:"bits_per_second"`
			} `json:"sum_received"`
		}
	}
	testnet.Check(t, json.Unmarshal([]byte(text), &result))
	return result.End.Received.Rate / 1e9
}

package wire_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/roced/roced/internal/lab"
	raw "github.com/roced/roced/tests/internal/rawpeer"
)

func TestHostIsUnharmed(t *testing.T) {
	for _, mode := range modes {
		t.Run(mode, func(t *testing.T) {
			r := newRig(t, mode) // which pings over IPv4 and IPv6
			r.target.Start("qperf")
			r.target.AwaitTCP(19765)
			for _, test := range []string{"tcp_bw", "udp_lat"} {
				r.peer.Run("qperf", r.target.Addr4, "-n 100 -m 8K", test)
			}
			counters := r.node.Counters()
			if mode != "off" && (counters["xdp_passed"] < 100 || counters["xdp_redirected"]+counters["xdp_dropped"] != 0) {
				t.Errorf("after ping, TCP and UDP: %v", counters)
			}

			attached := func() bool { return strings.Contains(r.target.Run("ip link show eth0"), "prog/xdp") }
			if attached() != (mode != "off") {
				t.Errorf("XDP attached: %t", attached())
			}
			r.node.Kill()
			lab.Eventually(t, "the XDP program to go", func() bool { return !attached() })
			r.peer.Run("ping -c1", r.target.Addr4)
		})
	}
}

func TestIdle(t *testing.T) {
	for _, mode := range modes {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, mode)
			c := r.open(t).connect()
			c.barrier()
			c.acknowledge(c.postSend(1)[0].PSN, raw.OK)

			// The garbage collector may run in one second, but not in all.
			var used time.Duration
			for range 5 {
				before := r.node.Usage().CPU
				time.Sleep(time.Second)
				if used = r.node.Usage().CPU - before; used < time.Second/100 {
					break
				}
			}
			resident := r.node.Usage().Resident >> 20
			report := fmt.Sprintf("idle with a connected QP: %v of CPU a second, %d MiB", used, resident)
			t.Log(report)
			if used >= time.Second/100 || resident >= 64 && !lab.Race {
				t.Error("want under 1% of a core and under 64 MiB")
			}
		})
	}
}

package wire_test

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	raw "github.com/roced/roced/tests/internal/rawpeer"
	"github.com/roced/roced/tests/testnet"
)

// crossTCP sends 4 MiB to TCP port 4791 of the target.
func (r *rig) crossTCP(t *testing.T) {
	address, data := fmt.Sprint(r.target.Addr4, ":4791"), random(4<<20)
	var listener net.Listener
	var out net.Conn
	var err error
	r.target.Do(func() { listener, err = net.Listen("tcp", address) })
	testnet.Check(t, err)
	defer listener.Close()
	r.peer.Do(func() { out, err = net.DialTimeout("tcp", address, testnet.Patience) })
	testnet.Check(t, err)
	go func() {
		defer out.Close()
		_, _ = out.Write(data) // the reader sees what is missing
	}()
	in, err := listener.Accept()
	testnet.Check(t, err)
	defer in.Close()
	testnet.Check(t, in.SetDeadline(time.Now().Add(testnet.Patience)))
	if got, err := io.ReadAll(in); !bytes.Equal(got, data) {
		t.Errorf("TCP delivered %d bytes of %d, or other ones: %v", len(got), len(data), err)
	}
}

func TestHostIsUnharmed(t *testing.T) {
	for _, mode := range modes {
		t.Run(mode, func(t *testing.T) {
			r := newRig(t, mode) // which pings over IPv4 and IPv6
			r.crossTCP(t)
			counters := r.node.Counters()
			if mode != "off" && (counters["xdp_passed"] < 20 || counters["xdp_redirected"]+counters["xdp_dropped"] != 0) {
				t.Errorf("after ping and TCP: %v", counters)
			}

			attached := func() bool { return strings.Contains(r.target.Run("ip link show eth0"), "prog/xdp") }
			if attached() != (mode != "off") {
				t.Errorf("XDP attached: %t", attached())
			}
			r.node.Kill()
			testnet.Eventually(t, "the XDP program to go", func() bool { return !attached() })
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
				used = r.node.Usage().CPU - before
				if used < time.Second/100 {
					break
				}
			}
			resident := r.node.Usage().Resident >> 20
			report := fmt.Sprintf("idle with a connected QP: %v of CPU a second, %d MiB", used, resident)
			t.Log(report)
			if used >= time.Second/100 || resident >= 64 && !testnet.Race {
				t.Error("want under 1% of a core and under 64 MiB")
			}
		})
	}
}

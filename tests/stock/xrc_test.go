package stock

import (
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

func xrcPrograms() []pairing {
	return append(perftests("-n 100 -c XRC"),
		both("ibv_xsrq_pingpong -g 1 -n 100 -s 5000", pingpongPort, "success"),
		pairing{server: "rdma_xserver -c x", client: "rdma_xclient -c x -s SERVER", want: "rdma_xclient: end 0"},
	)
}

func TestXRC(t *testing.T) {
	for name, args := range map[string]string{"sockets": "--xdp-mode off", "XDP": "", "loss": ""} {
		t.Run(name, func(t *testing.T) {
			a, b := rocedPair(t, testnet.Link{}, args)
			if name == "loss" {
				a.Run("rocectl fault add loss=1%")
				b.Run("rocectl fault add loss=1%")
			}
			runAll(t, a, b, xrcPrograms()...)
			expectNoClients(t, a, b)
		})
	}
}

// tshark knows XRC's opcodes, and none of its headers.
func TestXRCInALab(t *testing.T) {
	testnet.Product(t)
	h, _ := testnet.Pair(t, testnet.Link{})
	file := testnet.Dir(t) + "/xrc.pcapng"
	const pingpong = "ibv_xsrq_pingpong -g 1 -n 20 -s 12000"
	script := "rocectl lab exec h2 -- " + pingpong + " & until " + pingpong + " h2; do sleep 0.1; done; wait $!"
	expectOutput(t, h.Run("rocectl lab --hosts 2 --check --capture", file, "-- sh -c", testnet.Quote(script)), "(?s)success.*success")
	frames := strings.ToUpper(h.Run("tshark -r", file, "-V 2>/dev/null | grep Opcode: | sort -u"))
	expectOutput(t, frames, `XRC.*SEND FIRST`, `XRC.*SEND MIDDLE`, `XRC.*SEND LAST`, `XRC.*ACKNOWLEDGE`)
}

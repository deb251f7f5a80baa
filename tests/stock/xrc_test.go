package stock

import (
	"fmt"
	"regexp"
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

// captureInLab runs a server on h2 and its client on h1, and returns the capture and their output.
func captureInLab(t *testing.T, flags, server, client string) (h *testnet.Host, file, output string) {
	testnet.Product(t)
	h, _ = testnet.Pair(t, testnet.Link{})
	file = testnet.Dir(t) + "/xrc.pcapng"
	script := "rocectl lab exec h2 -- " + server + " >/dev/null & until " + client + " h2; do sleep 0.1; done; wait $!"
	return h, file, h.Run("rocectl lab --hosts 2", flags, "--capture", file, "-- sh -c", testnet.Quote(script))
}

// dissect returns a line of tshark's fields for each packet that a filter lets through.
func dissect(h *testnet.Host, file, filter string, fields ...string) string {
	return h.Run("tshark -r", file, "-Y", testnet.Quote(filter), "-T fields -E occurrence=l -E separator=/s -e infiniband."+strings.Join(fields, " -e infiniband."), "2>/dev/null")
}

func TestXRCInALab(t *testing.T) {
	const pingpong = "ibv_xsrq_pingpong -g 1 -n 20 -s 12000"
	h, file, output := captureInLab(t, "--check", pingpong, pingpong)
	expectOutput(t, output, "success")
	frames := strings.ToUpper(h.Run("tshark -r", file, "-V 2>/dev/null | grep Opcode: | sort -u"))
	expectOutput(t, frames, `XRC.*SEND FIRST`, `XRC.*SEND MIDDLE`, `XRC.*SEND LAST`, `XRC.*ACKNOWLEDGE`)
}

// tshark reads an XRC packet's BTH, and gives the rest as bytes. Both must hold what perftest has printed of its two ends.
func TestTsharkReadsXRCRequests(t *testing.T) {
	for program, want := range map[string]struct{ request, answer string }{
		"ib_write_bw": {"RDMA WRITE Only", "Acknowledge"},
		"ib_read_bw":  {"RDMA READ Request", "RDMA READ response Only"},
	} {
		t.Run(program, func(t *testing.T) {
			command := program + " -F -c XRC -n 5 -s 100"
			h, file, output := captureInLab(t, "", command, command)
			var ends [2]struct{ qpn, psn, key, addr, srq uint64 }
			for i, name := range []string{"local", "remote"} {
				e, line := &ends[i], regexp.MustCompile(name+` address:.*`).FindString(output)
				_, err := fmt.Sscanf(regexp.MustCompile(`.*QPN|OUT \S+ `).ReplaceAllString(line, ""), " %v PSN %v RKey %v VAddr %v SRQn %v", &e.qpn, &e.psn, &e.key, &e.addr, &e.srq)
				testnet.Check(t, err)
			}
			own, peer := ends[0], ends[1]
			first := fmt.Sprintf("infiniband.bth.destqp == %d && infiniband.bth.psn == %d", peer.qpn, own.psn)
			expectOutput(t, dissect(h, file, first, "vendor"), fmt.Sprintf("^00%06x%016x%08x%08x", peer.srq, peer.addr, peer.key, 100))
			expectOutput(t, h.Run("tshark -r", file, "-V -Y", testnet.Quote(first), "2>/dev/null"), `(?i)\(XRC\) - `+want.request)
			// An answer has no XRCETH, and so begins with the syndrome of an ACK.
			answers := fmt.Sprint("infiniband.bth.destqp == ", own.qpn)
			expectOutput(t, dissect(h, file, answers, "vendor"), `^(1f00000[1-5]\w+\n?)+$`)
			expectOutput(t, h.Run("tshark -r", file, "-V -Y", testnet.Quote(answers), "2>/dev/null"), `(?i)\(XRC\) - `+want.answer)
		})
	}
}

// As in Linux, the request has the extended transport type 1, and the reply names the receive QP in the place of an EE context.
func TestTsharkReadsAnXRCConnection(t *testing.T) {
	h, file, _ := captureInLab(t, "", "rdma_xserver -c x", "rdma_xclient -c x -s")
	expectOutput(t, dissect(h, file, "infiniband.cm.req", "cm.req.transpsvctype", "cm.req.ext_transport"), `^(0x03 0x01\n?)+$`)
	receiver := strings.Fields(dissect(h, file, "infiniband.cm.rep", "cm.rep.localeecn"))[0]
	expectOutput(t, dissect(h, file, "infiniband.bth.opcode == 0xa4", "bth.destqp"), "^"+receiver)
}

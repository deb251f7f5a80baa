package install

import (
	"fmt"
	"net"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/roced/roced/bpf"
	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/tests/testnet"
)

// pinging starts rping between two nodes, and returns the client and its QP.
func pinging(t *testing.T, a, b *testnet.Host, program string) (*testnet.Proc, admin.QP) {
	b.Start("rocectl run -- rping -s -V -S 60000 -a", b.Addr4).Until("rping listens", func() bool {
		return strings.Contains(b.Run("rocectl cm"), "LISTEN")
	})
	client := a.Start("exec rocectl run --", testnet.Quote(program), "-c -V -S 60000 -a", b.Addr4)
	var qps []admin.QP
	client.Until("data moves", func() bool {
		qps = parse[[]admin.QP](t, a.Run("rocectl qp --json --state rts --pid", client.PID))
		return len(qps) == 1 && qps[0].Detail.Counters.RcvdPackets > 10
	})
	return client, qps[0]
}

func TestWatchingAConnection(t *testing.T) {
	a, b := testnet.Pair(t, testnet.Link{})
	node := a.Roced("--metrics-listen 127.0.0.1:9791")
	b.Roced()
	dir := testnet.Dir(t)
	program := dir + "/\x1b[2Jping" // a process takes its name from its file
	a.Run(`cp "$(command -v rping)"`, testnet.Quote(program))
	client, qp := pinging(t, a, b, program)

	owner := fmt.Sprintf(` %d .*\\x1b\[2Jping$`, client.PID)
	matches(t, a.Run("rocectl link"), `^rxe_roced0 +eth0 +ACTIVE +1024 +xdp .*192.0.2.1`)
	matches(t, a.Run("rocectl qp"), fmt.Sprintf(` %d +RC +RTS +192.0.2.2 +%d .*`, qp.LQPN, qp.RQPN)+owner)
	matches(t, a.Run("rocectl cm"), fmt.Sprintf(`192.0.2.2:7174 +%d +%d +`, qp.LQPN, qp.RQPN)+owner[1:])
	matches(t, a.Run("rocectl res"), owner)
	matches(t, a.Run("rocectl stat qp", qp.LQPN), ` sent_bytes +[1-9]`)
	client.Until("stat shows a counter rise", func() bool {
		return regexp.MustCompile(` xdp_redirected +\d+ +\+[1-9]`).MatchString(a.Run("rocectl stat --watch --interval 200ms --count 2"))
	})
	client.Until("top shows the link's and the QP's rates", func() bool {
		type flows []struct {
			Gbps float64 `json:"tx_gbps"`
			PPS  float64 `json:"rx_pps"`
		}
		s := parse[struct{ Links, QPs flows }](t, a.Run("rocectl top --json --interval 200ms --count 1"))
		return s.Links[0].Gbps > 0 && s.Links[0].PPS > 0 && s.QPs[0].Gbps > 0 && s.QPs[0].PPS > 0
	})
	matches(t, a.Run("rocectl doctor"), `^ok +daemon `, `^ok +link +eth0 `, `^ok +providers `)

	t.Run("tshark reads a capture", func(t *testing.T) {
		a, file := a.In(t), dir+"/roce.pcapng"
		matches(t, a.Run("rocectl capture --count 300 --qp", qp.LQPN, "-w", file), `^300 packets captured`)
		matches(t, a.Run("rocectl decode", file), `^300 RoCE packets: 0 with a bad ICRC, 0 with the ICRC cut off; 0 other`)
		fields := a.Run("tshark -r", file, "-T fields -e frame.packet_flags_direction -e infiniband.bth.destqp 2>/dev/null | sort -u")
		if want := fmt.Sprintf("0x00000001\t%#06x\n0x00000002\t%#06x\n", qp.LQPN, qp.RQPN); fields != want {
			t.Errorf("tshark sees these directions and QPs:\n%swant:\n%s", fields, want)
		}
	})
	t.Run("decode splits the trains that tcpdump sees", func(t *testing.T) {
		summary := a.In(t).Run("tcpdump -i any -Q out -c 20 -w - udp port 4791 2>/dev/null | gzip | rocectl decode - >/dev/null")
		matches(t, summary, `^\d{3,} RoCE packets: 0 with a bad ICRC, 0 with the ICRC cut off; 0 other`)
	})
	t.Run("a stalled capture drops and counts", func(t *testing.T) {
		a := a.In(t)
		capture := a.Start("exec rocectl capture -w /dev/null")
		capture.Expect("capturing")
		capture.Signal(syscall.SIGSTOP)
		const moreThanTheBuffers = 100000
		target := node.In(t).Counter("rcvd_pkts") + moreThanTheBuffers
		client.Until("traffic goes on", func() bool { return node.Counter("rcvd_pkts") > target })
		capture.Signal(syscall.SIGCONT)
		target += moreThanTheBuffers / 3
		client.Until("the reader catches up", func() bool { return node.Counter("rcvd_pkts") > target })
		capture.Signal(syscall.SIGINT)
		matches(t, capture.Wait(), `packets captured, [1-9]\d* dropped$`)
	})
	t.Run("promtool accepts the metrics", func(t *testing.T) {
		a, file := a.In(t), dir+"/metrics"
		a.Run("busybox wget -qO", file, "http://127.0.0.1:9791/metrics; promtool check metrics <", file)
		matches(t, a.Run("cat", file), `^roced_\w*xdp_redirected\w*{.*} [1-9]`)
	})

	// A stopped program keeps its QP, so that the cause can be read.
	client.Signal(syscall.SIGSTOP)
	matches(t, a.Run(fmt.Sprintf("rocectl qp kill %#x", qp.LQPN)), ` RC +ERR `)
	matches(t, a.Run("rocectl qp show", qp.LQPN), `^state +ERR$`, `^last_error +.*kill`, `^sq_queued +\d+ of [1-9]`)
	client.Signal(syscall.SIGCONT)
}

func TestDoctorWithoutADaemon(t *testing.T) {
	testnet.Product(t)
	h, _ := testnet.Pair(t, testnet.Link{Queues: 3})
	matches(t, h.Run("rocectl doctor eth0"), `^warning +daemon `, `^ok +af_xdp `, `^ok +privileges `, `^ok +port `,
		`^ok +mtu +eth0 +1500 gives RoCE MTU 1024`, `^ok +xdp-mode +eth0 +driver veth has native XDP`, `RX queues: 3$`)
	advice := h.Run("ulimit -l 64; setpriv --reuid 65534 rocectl doctor eth0")
	matches(t, advice, `^warning +privileges .*CAP_BPF`, `^warning +memlock .*64.0KiB.*\n +remedy: `)

	// The limit that it advises covers what roced itself asks for.
	h.Run("install -d -o 65534", h.RunDir)
	refusal, _ := h.Try("ulimit -l 64; caps=+bpf,+net_admin,+net_raw; setpriv --reuid 65534 --inh-caps $caps --ambient-caps $caps roced --interface eth0 --xdp-mode generic")
	advised, needed := number(t, advice, `ulimit -l (\d+)`)*1024, number(t, refusal, `needs (\d+) bytes`)
	if advised < needed || advised > 2*needed {
		t.Errorf("doctor advises %.0f bytes of locked memory, and roced needs %.0f", advised, needed)
	}

	// Any program will do as another's.
	foreign, err := bpf.Load(false)
	testnet.Check(t, err)
	defer foreign.Close()
	h.Do(func() {
		eth0, err := net.InterfaceByName("eth0")
		testnet.Check(t, err)
		testnet.Check(t, foreign.Attach(eth0.Index, bpf.Generic))
		socket, err := net.ListenPacket("udp4", ":4791")
		testnet.Check(t, err)
		t.Cleanup(func() { socket.Close() })
	})
	fails(t, h, "rocectl doctor eth0", `^failure +xdp-program +eth0 .*\(\w+, id \d+\).*\n +remedy: `, `^warning +port `)
	fails(t, h, "rocectl doctor eth0 --xdp-mode off", `^failure +port .*0.0.0.0`)
	fails(t, h, "rocectl doctor --json eth9", `"check":"interface","netdev":"eth9","status":"failure"`)
	fails(t, h, "cd "+testnet.Dir(t)+"; echo 'intreface: eth0' >bad.yaml; rocectl doctor --config bad.yaml", `^failure +config .*bad.yaml.*intreface`)
}

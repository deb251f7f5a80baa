package install

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

// refused runs a command line that rocectl must refuse as wrong usage.
func refused(t *testing.T, h *testnet.Host, command, message string) {
	t.Helper()
	if output, status := h.Try(asUser, command); status != 2 || !strings.Contains(output, message) {
		t.Errorf("%s: want status 2 and %q, got %d:\n%s", command, message, status, output)
	}
}

func TestLabStandsInForANIC(t *testing.T) {
	h, _ := machine(t)
	program := testnet.BuildC(t, "tests/install/testdata/nic-limits.c", "-libverbs")
	for name, want := range map[string]string{
		"connectx-6": "requests=32768 sges=30 reads=16 srq=32767 end",
		"E810":       "requests=4063 sges=13 reads=127 srq=0 no-inline-102 no-uc no-srq no-atomics no-odp no-td no-dm end",
		"hns":        "requests=32768 sges=32 reads=128 srq=32768 no-uc no-ud no-windows no-odp no-cq-resize no-dm no-dmabuf end",
	} {
		matches(t, h.Run(asUser, "rocectl lab --nic", name, program, "2>/dev/null"), "^"+want+"$")
		matches(t, h.Run(asUser, inLab("--hosts 2 --nic "+name, pingPong("h2")+"ucmatose & until rocectl cm | grep -q LISTEN; do kill -0 $!; done; ucmatose -s h1; wait $!")), `return status 0`)
	}
	h.Run(asUser, "rocectl lab", program, "64")
	h.Run(asUser, "rocectl lab --nic hns", program, "32")
	fails(t, h, asUser+" rocectl lab --nic hns "+program+" 64", `ibv_post_send: Invalid argument`)
	refused(t, h, "rocectl lab --nic cx9 true", "choose from connectx-6, e810, hns")
}

// example writes a file of docs/lab.md into a folder, and returns the command that the comment on its first line gives for it.
func example(t *testing.T, work, name string) string {
	t.Helper()
	manual, err := os.ReadFile(testnet.Path(t, "docs/lab.md"))
	testnet.Check(t, err)
	block := regexp.MustCompile("(?s)```\\w+\n((?:#|//) " + regexp.QuoteMeta(name) + ", for: ([^\n]+).*?)```").FindSubmatch(manual)
	if block == nil {
		t.Fatal("docs/lab.md lacks", name)
	}
	testnet.Check(t, os.WriteFile(filepath.Join(work, name), block[1], 0o644))
	return "cd " + work + "; " + asUser + " sh -c " + testnet.Quote(string(block[2]))
}

func TestLabExampleOfRails(t *testing.T) {
	h, work := machine(t)
	output := h.Run(example(t, work, "rails.sh"))
	for _, device := range []string{"rxe_roced0", "rxe_roced1"} {
		if got := number(t, output, device+` .*rcvd_bytes +(\d+)`); got < 25<<20 {
			t.Errorf("%s received %v bytes of 110 MiB", device, got)
		}
	}
}

func TestLabRails(t *testing.T) {
	h, _ := machine(t)
	across := `rocectl lab exec h2 -- ibv_rc_pingpong -d rxe0 -g $g -n 9 -c -e >/dev/null &
		until rocectl lab exec h2 -- ss -Hltn | grep -q :18515; do kill -0 $!; done; ibv_rc_pingpong -d rxe2 -g $g -n 9 -c -e h2; wait $!`
	for _, mode := range []string{"", "--xdp-mode off"} {
		output := h.Run(asUser, inLab("--hosts 2 --devices 3 --device-name rxe --fault port-down,host=h2,link=rxe1 "+mode,
			`echo $(rocectl lab exec h2 -- busybox grep -o '[A-Z]*$' /sys/class/infiniband/rxe{0,1,2}/ports/1/state -h); ping -c 1 h2-eth2;`+
				transfer("h2", "198.18.2.2")+transfer("h2", "2001:db8:2::2")+`rocectl stat | grep -w sent_pkts; for g in 1 2; do `+across+`; done`))
		matches(t, output, `^ACTIVE DOWN ACTIVE$`, `rxe0 .*sent_pkts +0$`, `rxe2 .*sent_pkts +[1-9]`, `(?s)end 0.*end 0.*9 iters.*9 iters`)
	}
	refused(t, h, "rocectl lab --devices 17 true", "--devices must be 1 to 16")
	refused(t, h, "rocectl lab --hosts 129 --devices 2 true", "together can have 256")
	refused(t, h, "rocectl lab --device-name a/b true", "a device's name has")
	refused(t, h, "rocectl lab --devices 2 --fault port-down,link=eth2 true", "link needs one of")
	refused(t, h, "rocectl lab rocectl fault add loss=1%,link=rxe0", "link needs one of eth0, rxe_roced0")
	fails(t, h, withoutNamespaces+" rocectl lab --devices 2 true", `cannot make 2 devices`, `seccomp=unconfined`)
	matches(t, h.Run(asUser, "rocectl lab --hosts 010 rocectl lab exec h10 hostname"), `^h10$`)
}

func TestLabLimits(t *testing.T) {
	h, _ := machine(t)
	hold := testnet.BuildC(t, "tests/install/testdata/hold-objects.c", "-libverbs") + " 9 </dev/null"
	fails(t, h, asUser+" rocectl lab --max-client-qps 8 "+hold, `max-client-qps`)
	fails(t, h, asUser+" env ROCED_MAX_REGIONS=8 rocectl lab "+hold, `max-regions`)
	matches(t, h.Run(asUser, "env ROCED_MAX_CLIENT_QPS=8 rocectl lab --max-client-qps 50000 --max-message 1MiB ibv_devinfo -v"), `max_qp:\s+\d{5}`, `max_msg_sz:\s+0x100000$`)
	refused(t, h, "rocectl lab --max-qps lots true", `--max-qps: bad value "lots"`)
}

package install

import (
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
		"E810":       "requests=4063 sges=13 reads=127 srq=0 no-inline-102 no-uc no-srq no-atomics no-odp end",
		"hns":        "requests=32768 sges=32 reads=128 srq=32768 no-uc no-ud no-windows no-odp no-cq-resize end",
	} {
		matches(t, h.Run(asUser, "rocectl lab --nic", name, program, "2>/dev/null"), "^"+want+"$")
		matches(t, h.Run(asUser, inLab("--hosts 2 --nic "+name, pingPong("h2")+"ucmatose & until rocectl cm | grep -q LISTEN; do kill -0 $!; done; ucmatose -s h1; wait $!")), `return status 0`)
	}
	h.Run(asUser, "rocectl lab", program, "64")
	h.Run(asUser, "rocectl lab --nic hns", program, "32")
	fails(t, h, asUser+" rocectl lab --nic hns "+program+" 64", `ibv_post_send: Invalid argument`)
	refused(t, h, "rocectl lab --nic cx9 true", "choose from connectx-6, e810, hns")
}

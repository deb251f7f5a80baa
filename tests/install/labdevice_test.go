package install

import (
	"fmt"
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

// busybox is static, so it sees the kernel's /sys as a Go program does.
func TestLabDeviceIsInSysfs(t *testing.T) {
	h, _ := machine(t)
	const port = "/sys/class/infiniband/rxe_roced0/ports/1"
	output := h.Run(asUser, inLab("--hosts 2", `sent() { busybox cat `+port+`/counters/port_xmit_packets; }
		rocectl lab exec h2 -- busybox cat `+port+`/gids/1 /sys/class/infiniband_verbs/uverbs0/ibdev /sys/class/misc/rdma_cm/abi_version
		busybox realpath /sys/class/infiniband/rxe_roced0; echo classes $(ls /sys/class); echo before $(sent)
		`+pingPong("h2")+`until (($(sent) >= 800)); do sleep .01; done
		ibv_rc_pingpong -g 1 -e -n 1000000000 >/dev/null & until ss -Hltn | grep -q :18515; do kill -0 $!; done
		ibv_rc_pingpong -g 1 -e -n 1000000000 h1 >/dev/null & until (($(sent) >= 2000)); do kill -0 $!; done`))
	classes := h.Run("echo $( (ls /sys/class; echo infiniband; echo infiniband_verbs) | sort -u)")
	matches(t, output, `^0000:0000:0000:0000:0000:ffff:c000:0202\nrxe_roced0\n4\n/sys/devices/virtual/infiniband/rxe_roced0$`, `^classes `+classes, `^before 0$`)
	if strings.Contains(output, "statically") {
		t.Error(output)
	}
}

func TestLabDeviceOutlastsTheEnvironment(t *testing.T) {
	h, work := machine(t)
	program := testnet.BuildC(t, "tests/install/testdata/count-devices.c", "-libverbs")
	rocectl := testnet.Product(t) + "/rocectl"
	// A container has mounts in its /etc, which a user namespace cannot take apart.
	inContainer := `unshare --mount sh -c 'mount --bind /etc/passwd /etc/group; exec "$@"' - ` + asUser
	for _, user := range []string{asUser, "", inContainer} {
		output := h.Run(user, inLab("--hosts 2", fmt.Sprintf(`env -i %[1]s; LD_PRELOAD=libm.so.6 %[1]s
			env -i %[2]s lab exec h2 -- %[2]s link; env -i %[2]s lab -- /usr/bin/env -i %[1]s`, program, rocectl)))
		matches(t, output, `\A(1 devices\n){2}`, `192\.0\.2\.2`, `1 devices\n\z`)
	}
	matches(t, h.Run(asUser, "rocectl lab --check -- env -i", program), `\[leak\]`)
	h.Run("cp -r", testnet.Product(t)+"/{rocectl,libroced-*}", work, "; mkdir", work+"/'a b'; mv", work+"/{rocectl,lib*}", work+"/'a b'")
	matches(t, h.Run(asUser, work+"/'a b'/rocectl lab -- env -i", program), `\A1 devices\n\z`)
	h.Run("rocectl lab -- sh -ec 'ldconfig; touch /etc/made-in-a-lab'; test ! -e /etc/made-in-a-lab -a ! -e /etc/roced-lab")
}

func TestLabExplainsAStaticProgram(t *testing.T) {
	h, work := machine(t)
	program := work + "/static"
	h.Run("cc -static -o", program, testnet.Path(t, "tests/install/testdata/count-devices.c"), "-libverbs -lnl-route-3 -lnl-3 2>/dev/null")
	fails(t, h, asUser+" rocectl lab "+program, `^0 devices`, `statically linked.* link it dynamically`)
	fails(t, h, withoutNamespaces+" rocectl lab "+program, `^0 devices`, `static is statically linked`, `only programs that keep LD_PRELOAD`)
}

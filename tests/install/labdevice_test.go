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

func TestLabAddsAndDeletesLinks(t *testing.T) {
	h, _ := machine(t)
	output := h.Run(asUser, inLab("--hosts 2", `try() { rdma link "$@" 2>&1 || true; }
		rdma link add rxe0 type rxe netdev eth0; rocectl lab exec h2 -- rdma link add soft1 type rxe netdev eth0
		rdma link add rxe_lo type rxe netdev lo; echo have $(busybox ls /sys/class/infiniband)
		try add again type rxe netdev eth0; try add rxe0 type rxe netdev lo; try add x type rxe netdev eth7; try add x type siw netdev eth0; try add ../x type rxe netdev eth0
		rdma link delete rxe_lo; rdma link delete rxe0; echo then $(ls /sys/class/infiniband) $(rdma link) none
		rdma link add rxe0 type rxe netdev eth0; ibv_devinfo -d rxe0;`+transfer("h2", "h2")))
	matches(t, output, `^have rxe0 rxe_lo$`, `eth0 has the device rxe0 already`, `rxe0 is the device of eth0`, `eth7: no such interface`,
		`only links of type rxe`, `a device's name has`, `^then none$`, `PORT_ACTIVE`, transferred)
	h.Run("ip link add eth0 up type veth")
	h.Run(withoutNamespaces, inLab("", "rdma link add rxe0 type rxe netdev eth0; rdma link delete rxe0; rdma link add rxe1 type rxe netdev eth0; ibv_devinfo -d rxe1"))
}

func TestDaemonAddsAndNamesLinks(t *testing.T) {
	h, work := machine(t)
	h.Run("ip link add eth0 up type veth peer eth1; ip link set eth1 up; echo 'links: [{interface: eth0, name: first}]' >", work+"/roced.yaml")
	daemon := h.Start("exec roced --xdp-mode off --config", work+"/roced.yaml")
	daemon.Expect("serving")
	const add, show = " rocectl run -- rdma link add second type rxe netdev eth1", "rocectl run -- ibv_devices | awk 'NR > 2 { print $1 }' | sort | xargs"
	if output, status := h.Try(testnet.AsNobody + add); status == 0 || !strings.Contains(output, "admin-group") {
		t.Errorf("an ordinary user got status %d:\n%s", status, output)
	}
	matches(t, h.Run(add, "; rocectl reload >/dev/null;", show), `^first second$`)
	matches(t, h.Run("rocectl run -- rdma link delete first;", show), `^second$`)
	matches(t, h.Run("rocectl reload >/dev/null;", show), `^first second$`)
}

// The lists are longer than a netlink socket's buffer.
func TestLabListsResources(t *testing.T) {
	h, _ := machine(t)
	program := testnet.BuildC(t, "tests/install/testdata/hold-objects.c", "-libverbs")
	output := h.Run(asUser, inLab("", `coproc `+program+` 4000; read <&$COPROC
		ibv_srq_pingpong -g 1 -q 1 >/dev/null & rping -s -a 192.0.2.1 -p 7000 &
		until rocectl cm | grep -q LISTEN && ss -Hltn | grep -q :18515; do kill -0 $!; done
		rdma resource show; for kind in cq pd cm_id srq ctx; do rdma resource show $kind; done
		for kind in qp mr; do echo $kind $(rdma resource show $kind pid $COPROC_PID | sort -u | wc -l); done
		echo one $(rdma resource show qp link rxe_roced0/1 lqpn $(rocectl qp | awk '/hold-objects/ { print $2; exit }'))`))
	matches(t, output, `rxe_roced0: pd 3 cq 2 qp 4001 cm_id 1 mr 4001 ctx 3 srq 1`, `cqe 63 users 8000 .*comm hold-objects`, `pdn 1 users 8000 .*comm hold-objects`,
		`state LISTEN ps TCP .*comm rping src-addr 192.0.2.1:7000`, `srqn 1 type BASIC`, `^qp 4000\nmr 4000$`, `^one link rxe_roced0/1 lqpn \d+ type RC state RESET .* comm hold-objects$`)
}

func TestLabPassesOverSudoAndModprobe(t *testing.T) {
	h, work := machine(t)
	h.Run("cd", work, `; printf '#!/bin/sh\necho real ${0##*/} "$@"' | tee sudo >modprobe; chmod +x sudo modprobe`)
	matches(t, h.Run("PATH="+work+":$PATH;", asUser, inLab("", `sudo modprobe rdma_rxe; sudo rdma link add rxe0 type rxe netdev eth0
		ls /sys/class/infiniband; sudo id; modprobe dummy`)), `\Arxe0\nreal sudo id\nreal modprobe dummy\n\z`)
}

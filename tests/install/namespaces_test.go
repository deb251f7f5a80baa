package install

import (
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

// TestANodeForEachNamespace is the daemon as Kubernetes runs it, with hosts in the place of pods.
func TestANodeForEachNamespace(t *testing.T) {
	bin := testnet.Product(t)
	reopen := testnet.BuildC(t, "tests/install/testdata/reopen.c", "-libverbs")
	own, shared := testnet.NewHost(t), testnet.Dir(t)
	a, b := testnet.Pair(t, testnet.Link{})
	start := func(capabilities string) *testnet.Proc {
		daemon := own.Start("exec setpriv --bounding-set -all,"+capabilities, "roced --namespaces-dir", shared, "--interface eth0 --xdp-mode off --metrics-listen 127.0.0.1:9791")
		daemon.Expect("serving network namespaces")
		return daemon
	}
	inPod := "env ROCED_RUN_DIR=" + shared + " LD_PRELOAD=" + bin + "/libroced-preload.so " + testnet.AsNobody + " "

	daemon := start("+net_admin")
	fails(t, a, inPod+"cat /sys/class/infiniband/rxe_roced0/node_guid")
	daemon.Expect("takes CAP_SYS_ADMIN")
	daemon.Kill()

	daemon = start("+net_admin,+sys_admin")
	// A look at /sys is enough to start the node.
	matches(t, a.Run(inPod+"cat /sys/class/infiniband/rxe_roced0/ports/1/gids/1"), `:ffff:c000:0201$`)
	server := b.Start(inPod + "ibv_rc_pingpong -g 1 -n 20 -c")
	b.AwaitTCP(18515)
	matches(t, a.Run(inPod+"ibv_rc_pingpong -g 1 -n 20 -c", b.Addr4), `local address: .*192\.0\.2\.1$`, `^20 iters in`)
	server.Wait()

	holder := a.Start(inPod + reopen)
	qp := holder.Expect(`holding QP (\d+)`)[1]
	matches(t, a.Run(inPod+"rdma resource show qp"), `lqpn `+qp+` `)
	if seen := b.Run(inPod + "rdma resource show qp"); strings.Contains(seen, qp) {
		t.Errorf("another namespace sees the QP:\n%s", seen)
	}
	if sockets := strings.Fields(own.Run("find", shared, "-type s")); len(sockets) != 1 {
		t.Errorf("clients can reach the sockets %v", sockets)
	}
	get := func(path string) string {
		return own.Run(`exec 3<>/dev/tcp/127.0.0.1/9791; echo -ne 'GET`, path, `HTTP/1.0\r\n\r\n' >&3; cat <&3`)
	}
	matches(t, get("/healthz"), ` 200 OK`)
	matches(t, get("/metrics"), `^roced_queue_pairs\{address="192.0.2.1",.*netns="\d+"\} 1$`, `^roced_link_up\{address="192.0.2.2",.* 1$`)

	daemon.Kill()
	daemon = start("+net_admin,+sys_admin")
	matches(t, holder.Wait(), `^opened again$`)

	// A node goes with its interface, and the daemon keeps nothing that would hold the namespace.
	namespace := strings.TrimSpace(a.Run("readlink /proc/self/ns/net"))
	a.Run("ip link delete eth0")
	daemon.Expect(`msg=stopped netns=` + regexp.MustCompile(`\d+`).FindString(namespace))
	checkEmpty(t, filepath.Join(shared, "netns"))
	if held, _ := own.Try("readlink /proc/" + strings.TrimSpace(own.Run("cat $ROCED_RUN_DIR/roced.pid")) + "/{fd/*,task/*/ns/net}"); strings.Contains(held, namespace) {
		t.Errorf("the daemon still holds %s:\n%s", namespace, held)
	}
	daemon.Signal(syscall.SIGTERM)
	daemon.Wait()
	checkEmpty(t, own.RunDir)
}

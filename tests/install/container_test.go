package install

import (
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

// TestRunWithItsOwnNode runs both ends as the first process of a container that has no capability and a read-only root.
func TestRunWithItsOwnNode(t *testing.T) {
	testnet.Product(t)
	a, b := testnet.Pair(t, testnet.Link{})
	contained := func(command string) string {
		return "unshare --mount --ipc --pid --fork --kill-child --mount-proc bash -ec " + testnet.Quote(
			"mount -o remount,bind,ro /; mount -t tmpfs shm /dev/shm; exec "+withoutNamespaces+" env ROCED_RUN_DIR=/tmp/roced-absent "+command)
	}
	server := b.Start(contained("rocectl run --interface eth0 -- ibv_rc_pingpong -g 1 -n 50 -c"))
	b.AwaitTCP(18515)
	matches(t, a.Run(contained("rocectl run --interface eth0 -- ibv_rc_pingpong -g 1 -n 50 -c "+b.Addr4.String())),
		`^rocectl: eth0 falls back to the socket back end: .*not permitted`, `^50 iters in`)
	server.Wait()

	// It stops with the command, also as root, where it has XDP, and frees the interface and the run directory.
	output, status := a.Try("env", mark(t), "rocectl run --interface eth0 -- sh -c 'rocectl link; ls $ROCED_RUN_DIR; setsid sleep 600 & exit 9'")
	matches(t, output, ` ACTIVE +1024 +xdp `, `^admin.sock$`)
	if left, link := marked(t), a.Run("ip link show eth0"); status != 9 || len(left) > 0 || strings.Contains(link, "xdp") {
		t.Errorf("exit status %d; left running: %v; %s", status, left, link)
	}
	checkEmpty(t, a.RunDir)
	matches(t, a.Run("ROCED_XDP_MODE=off rocectl run --interface eth0 -- rocectl link"), ` ACTIVE +1024 +socket `)
	fails(t, a, "rocectl run --interface eth9 -- true", `eth9: no such interface`)
}

// TestContainers runs the recipes of docs/containers.md, with namespaces and
// capability sets in the place of a container engine.
func TestContainers(t *testing.T) {
	const (
		nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups --no-new-privs "
		five   = "-all,+bpf,+net_admin,+net_raw,+ipc_lock,+sys_nice"
	)
	for name, c := range map[string]struct{ daemon, mode, backend string }{
		"no privilege":      {nobody + "--bounding-set -all", "off", "socket"},
		"five capabilities": {nobody + "--bounding-set " + five + " --inh-caps " + five + " --ambient-caps " + five, "auto", "xdp"},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := testnet.Pair(t, testnet.Link{})
			a.Run("install -d -o 65534", a.RunDir)
			a.RocedUnder(c.daemon, "--xdp-mode", c.mode)
			b.Roced()
			matches(t, a.Run("rocectl link"), ` ACTIVE +1024 +`+c.backend)

			server := b.Start("rocectl run -- rping -s -C 3 -V -a", b.Addr4)
			server.Until("rping listens", func() bool { return strings.Contains(b.Run("rocectl cm"), "LISTEN") })
			// The client is another user of the group, in namespaces of its own, and finds the run directory at another path.
			mounted := testnet.Dir(t)
			threePings(t, a, "unshare --mount --net --ipc --pid --fork --kill-child --mount-proc bash -ec "+testnet.Quote(
				"mount --bind $ROCED_RUN_DIR "+mounted+"; mount -t tmpfs hidden $ROCED_RUN_DIR; export ROCED_RUN_DIR="+mounted+
					"; setpriv --reuid 4001 --regid 4001 --groups 65534 --bounding-set -all rocectl run -- rping -c -C 3 -v -V -a "+b.Addr4.String()))
		})
	}
}

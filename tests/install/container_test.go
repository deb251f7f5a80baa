package install

import (
	"strings"
	"testing"

	"github.com/roced/roced/internal/lab"
)

// TestContainers runs the recipes of docs/operating.md, with namespaces and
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
			a, b := lab.Pair(t, lab.Link{})
			a.Run("install -d -o 65534", a.RunDir)
			a.RocedUnder(c.daemon, "--xdp-mode", c.mode)
			b.Roced()
			matches(t, a.Run("rocectl link"), ` ACTIVE +1024 +`+c.backend)

			server := b.Start("rocectl run -- rping -s -C 3 -V -a", b.Addr4)
			server.Until("rping listens", func() bool { return strings.Contains(b.Run("rocectl cm"), "LISTEN") })
			// The client is another user of the group, in namespaces of its own, and finds the run directory at another path.
			mounted := lab.Dir(t)
			threePings(t, a, "unshare --mount --net --ipc --pid --fork --kill-child --mount-proc bash -ec "+lab.Quote(
				"mount --bind $ROCED_RUN_DIR "+mounted+"; mount -t tmpfs hidden $ROCED_RUN_DIR; export ROCED_RUN_DIR="+mounted+
					"; setpriv --reuid 4001 --regid 4001 --groups 65534 --bounding-set -all rocectl run -- rping -c -C 3 -v -V -a "+b.Addr4.String()))
		})
	}
}

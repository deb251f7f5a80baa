//go:build soak

package install

import (
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

// startSystemd boots a systemd that has no unit but roced's, in a network
// namespace that holds eth1. Kernel rxe stays outside, on eth0, as the peer.
const startSystemd = `
ip netns add node
ip link set eth1 netns node
ip -n node address add 192.0.2.2/24 dev eth1
ip -n node link set eth1 up
mkdir -p /run/none /run/units/roced.service.d
for target in sysinit basic network; do echo '[Unit]' >/run/units/$target.target; done
ln -s /usr/lib/systemd/system/roced.service /run/units/
printf '[Service]\nStandardOutput=append:/run/roced.log\n' >/run/units/roced.service.d/log.conf
export container=lab SYSTEMD_UNIT_PATH=/run/units SYSTEMD_GENERATOR_PATH=/run/none
exec ip netns exec node unshare -pf --kill-child --mount-proc /lib/systemd/systemd --system --unit=basic.target`

// smallDatabase gives dpkg a database with only what roced depends on. Reading
// the whole machine's takes an emulated guest most of a minute.
const smallDatabase = `
mkdir -p /run/dpkg/{info,updates}
dpkg-query -s libc6 systemd passwd >/run/dpkg/status
cp /var/lib/dpkg/info/{format,libc6:*.list,systemd.list,passwd.list} /run/dpkg/info/`

// TestSoakService follows docs/operating.md in a guest, from installing to purging.
func TestSoakService(t *testing.T) {
	deb, _ := buildPackages(t, testnet.NewHost(t))
	guest := testnet.NewGuest(t, testnet.VM{}, testnet.Link{})
	guest.Run(smallDatabase)
	guest.Start(startSystemd).Until("systemd runs", func() bool {
		_, status := guest.Try("test -S /run/systemd/private")
		return status == 0
	})
	systemd := strings.TrimSpace(guest.Run("pgrep -xo systemd"))
	inside := func(script string) string {
		return "nsenter -t " + systemd + " -m -n -p env -i PATH=/usr/sbin:/usr/bin DPKG_ADMINDIR=/run/dpkg bash -ec " + testnet.Quote(script)
	}
	run := func(script string) string { t.Helper(); return guest.Run(inside(script)) }
	t.Cleanup(func() {
		if t.Failed() {
			log, _ := guest.Try(inside("cat /run/roced.log; systemctl status roced"))
			t.Log(log)
		}
	})

	run(`dpkg -i ` + deb + `
		sed -i 's/^#interface:.*/interface: eth1/' /etc/roced/roced.yaml
		systemctl start roced`)
	matches(t, run(`rocectl link; cat /proc/$(systemctl show -P MainPID roced)/status`),
		`^rxe_roced0 +eth1 +ACTIVE +1024 +xdp `, `^Uid:\s+[1-9]`, `^Seccomp:\s+2$`, `^CapEff:\s+0000008000807000$`)

	const (
		member   = "setpriv --reuid 4001 --regid 4001 --groups roced "
		stranger = "setpriv --reuid 4002 --regid 4002 --clear-groups "
		rping    = "rocectl run -- rping -c -a 192.0.2.1 -C 3 -v -V"
	)
	server := guest.Start("rping -s -a 192.0.2.1 -C 3 -V")
	server.Until("rping listens", func() bool { return strings.Contains(guest.Run("rdma resource show cm_id"), "LISTEN") })
	fails(t, guest, inside(stranger+rping), `(?i)permission denied`, `group`)
	threePings(t, guest, inside(member+rping))
	matches(t, run(member+"rocectl stat"), ` xdp_redirected +[1-9]\d+$`)
	fails(t, guest, inside(member+"rocectl capture -w /tmp/no.pcapng"), `admin-group`)

	// A bad reload fails and changes nothing. A good one applies.
	fails(t, guest, inside(`echo 'dscp: many' >>/etc/roced/roced.yaml; systemctl reload roced`))
	matches(t, run(`sed -i '$d; s/^interface:.*/interface: [eth1, eth7]/' /etc/roced/roced.yaml
		systemctl reload roced; rocectl link; systemctl show -p NRestarts roced; cat /run/roced.log`),
		` eth1 +ACTIVE `, ` eth7 +ABSENT `, `^NRestarts=0$`, `roced.yaml: dscp`)

	// The unit's own watchdog would make this wait half a minute.
	matches(t, run(`systemctl show -p WatchdogUSec roced
		printf '[Service]\nWatchdogSec=4s\n' >/run/units/roced.service.d/quick.conf
		systemctl daemon-reload; systemctl restart roced`), `^WatchdogUSec=30s$`)
	matches(t, run(`stopped=$(systemctl show -P MainPID roced); kill -STOP $stopped
		rm /run/units/roced.service.d/quick.conf; systemctl daemon-reload
		while [[ -e /proc/$stopped ]]; do sleep .5; done
		until systemctl -q is-active roced; do sleep .5; done
		systemctl show -p NRestarts roced; rocectl link`), `^NRestarts=[1-9]`, ` eth1 +ACTIVE `)

	left := run(`files=$(dpkg -L roced | grep -e roced -e rocectl)
		dpkg --purge roced >/dev/null 2>&1
		for file in $files /run/roced; do [[ ! -e $file ]] || echo $file; done
		grep ^roced: /etc/{passwd,group} || :
		pgrep -lx roced || :
		ip link show eth1 | grep xdp || :`)
	if left != "" {
		t.Errorf("purging left:\n%s", left)
	}
}

package install

import (
	"testing"

	"github.com/roced/roced/tests/testnet"
)

// shorthands begin a script in which hosts fail.
const shorthands = `on() { rocectl lab exec "$@"; }
	fault() { rocectl fault "$@" >/dev/null; }
	count() { on $1 rocectl stat | awk -v name=$2 '$(NF - 1) == name { print $NF; exit }'; }
	pings() { for to in "${@:2}"; do on $1 ping -c 1 -W 0.2 $to >/dev/null && echo -n ' yes' || echo -n ' no'; done; }
	`

func TestLabExampleOfAReboot(t *testing.T) {
	h, work := machine(t)
	matches(t, h.Run(example(t, work, "reboot.sh")), `(?s)Failed status 12.*lost its server.*65536 +100 `, `hits of power-off,host=h2: 1`)
}

// The last pause outlasts the first repetition of a disconnect and of a FIN.
func TestLabPowerOffIsSilent(t *testing.T) {
	h, _ := machine(t)
	output := h.Run(asUser, inLab("--hosts 3", shorthands+`
		on h2 bash -c 'touch /dev/shm/old; ipcmk -M 4096; (setsid sleep 6001 &); unshare --user --net sleep 6001 & exec /usr/bin/python3 -m http.server 8080' &>/dev/null & server=$!
		on h2 rping -s & on h3 sleep 6002 & other=$!
		until on h2 rocectl cm | grep -q LISTEN && exec 7<>/dev/tcp/h2/8080; do kill -0 $server; done 2>/dev/null
		rping -c -a h2 & until (($(count h1 rcvd_pkts) > 100)); do kill -0 $!; done; kill -STOP $!
		boot=$(on h2 cat /proc/sys/kernel/random/boot_id)
		fault add power-off,host=h2; received=$(count h1 rcvd_pkts); wait $server || echo ended $?
		echo left $(pgrep -fc '^sleep 6001'); kill -0 $other; on h2 true || echo exec $?; echo off $(pings h1 h2 h3)
		fault clear; echo on $(pings h1 h2)
		echo empty $(on h2 sh -c "ss -Hta; ls /dev/shm/old; ipcs -m | grep 0x; grep $boot /proc/sys/kernel/random/boot_id" 2>/dev/null) host
		sleep 5; echo since $(($(count h1 rcvd_pkts) - received)) $(ss -Htn | cut -d ' ' -f 1); kill -KILL $!
		`+transfer("h2", "h2")))
	matches(t, output, `^ended 137$`, `^left 0$`, `h2 has no power\nexec 1$`, `^off no yes$`, `^on yes$`, `^empty host$`, `^since 0 ESTAB$`, transferred)
}

// The freeze outlasts all retries of the frozen sender.
func TestLabFreeze(t *testing.T) {
	h, work := machine(t)
	output := h.Run("cd", work, ";", asUser, inLab("--hosts 2", shorthands+`
		ib_write_bw -D 600 >/dev/null & until ss -Hltn | grep -q :18515; do kill -0 $!; done
		on h2 ib_write_bw -D 600 h1 >/dev/null & sender=$!
		on h2 sh -c 'while :; do echo >>ticks; sleep .01; done' &
		until (($(count h1 rcvd_pkts) > 0)) && test -s ticks; do kill -0 $sender; done
		fault add freeze,host=h2; on h2 touch late & echo frozen $(pings h1 h2)
		state() { echo $(wc -l <ticks) $(count h1 rcvd_pkts) $(ls); }
		before=$(state); sleep 2; test "$before" = "$(state)"; test ! -e late
		fault clear; wait $!; set -- $before
		until (($(wc -l <ticks) > $1 && $(count h1 rcvd_pkts) > $2 + 10000)); do kill -0 $sender; done; echo thawed $(pings h1 h2)`))
	matches(t, output, `^frozen no$`, `^thawed yes$`)
}

func TestLabCutsAllTraffic(t *testing.T) {
	h, _ := machine(t)
	output := h.Run(asUser, inLab("--hosts 3 --devices 2", shorthands+`
		fault add partition,host=h1,peer=h2; echo roce $(pings h1 h2)
		fault add partition,host=h1,peer=h2,traffic=all; echo all $(pings h1 h2 h2-eth1 2001:db8::2 h3) $(pings h2 h1 h3)
		fault clear; echo healed $(pings h1 h2 2001:db8::2)
		fault add port-down,host=h2,link=eth1,traffic=all; echo down $(pings h1 h2-eth1 h2) $(on h2 cat /sys/class/net/eth{0,1}/carrier)
		fault clear; echo up $(pings h1 h2-eth1);`+transfer("h2", "198.18.1.2")+`
		fault add partition,host=h3,traffic=all,after=10ms,for=1s
		while ping -c 1 -W 0.2 h3; do :; done >/dev/null; until ping -c 1 -W 0.2 h3; do :; done >/dev/null`))
	matches(t, output, `^roce yes$`, `^all no no no yes no yes$`, `^healed yes yes$`, `^down no yes 1 0$`, `^up yes$`, transferred)
	fails(t, h, withoutNamespaces+" rocectl lab --fault freeze,host=h1,after=1s true", `only a lab with namespaces`, `seccomp=unconfined`)
	refused(t, h, "rocectl lab --hosts 2 --fault power-off,host=h3 true", "host needs one of h1, h2")
}

func TestLabRequiresHits(t *testing.T) {
	h, _ := machine(t)
	hold := testnet.BuildC(t, "tests/install/testdata/hold-objects.c", "-libverbs") + " 500 </dev/null"
	fails(t, h, asUser+" rocectl lab --require-hits --fault loss=1% true", `--require-hits: loss=1% never struck`)
	fails(t, h, asUser+" "+inLab("--require-hits", "rocectl fault add rnr; rocectl fault clear"), `rnr never struck`)
	matches(t, h.Run(asUser, inLab("--require-hits --fault errno=EIO,verb=reg_mr,probability=10%", "! "+hold+"; rocectl fault clear")), `probability=10%: 1$`, `--seed \d+`)
}

package install

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

// machine returns a host from which to start labs, and a folder that any user can write.
func machine(t *testing.T) (h *testnet.Host, work string) {
	testnet.Product(t)
	work = testnet.Dir(t)
	testnet.Check(t, os.Chmod(work, 0o777))
	return testnet.NewHost(t), work
}

// inLab is the command line that runs a script in a lab.
func inLab(flags, script string) string {
	return "rocectl lab " + flags + " -- bash -ec " + testnet.Quote(script)
}

// transfer is a script that moves checked data from h1 to a server at an address of a host, by rdma_cm.
func transfer(host, address string) string {
	bind := ""
	if strings.Contains(address, ":") { // rdma_server's own choice is IPv4
		bind = "-s " + address
	}
	return fmt.Sprintf(`rocectl lab exec %[1]s -- rdma_server %[3]s >/dev/null &
		until rocectl lab exec %[1]s -- rocectl cm | grep -q LISTEN; do kill -0 $!; done
		eval "${meanwhile-}"; rdma_client -s %[2]s; wait $!
		`, host, address, bind)
}

const transferred = `^rdma_client: end 0$`

// pingPong is the same with plain verbs, for 200 messages of four packets each way.
func pingPong(host string) string {
	return fmt.Sprintf(`rocectl lab exec %[1]s -- ibv_rc_pingpong -g 1 -n 200 -c -e >/dev/null &
		until rocectl lab exec %[1]s -- ss -Hltn | grep -q :18515; do kill -0 $!; done
		ibv_rc_pingpong -g 1 -n 200 -c -e %[1]s; wait $!
		`, host)
}

func TestLabHosts(t *testing.T) {
	h, work := machine(t)
	describe := `echo host $(hostname) $(hostname -i) $(ls /sys/class/net) $(cat /sys/class/net/eth0/address) $(id -u):$(id -g) $(grep CapPrm /proc/self/status)
		echo own $(cat /proc/sys/kernel/random/boot_id) $(readlink /proc/self/ns/{ipc,net}) $(stat -c %d /dev/shm) $(ibv_devices | grep -o '\S*$' | tail -1)`
	output := h.Run("cd", work, ";", asUser, inLab("--hosts 3", `for h in h1 H2 192.0.2.3; do rocectl lab exec $h bash -c `+testnet.Quote(describe)+`; done
		touch made; rocectl link; rocectl doctor; ping -c 1 h3;`+transfer("h2", "h2")))
	for i := 1; i <= 3; i++ {
		matches(t, output, fmt.Sprintf(`^host h%d 192.0.2.%[1]d eth0 lo 02:00:00:00:00:0%[1]d 65534:65534 CapPrm: 0+$`, i))
	}
	own := strings.Fields(strings.Join(regexp.MustCompile(`(?m)^own .*`).FindAllString(output, -1), " "))
	if distinct := slices.Compact(slices.Sorted(slices.Values(own))); len(distinct) != 1+3*5 {
		t.Errorf("the hosts do not differ in all of: %q", own)
	}
	matches(t, output, ` ACTIVE +4096 +memory `, transferred)
	matches(t, h.Run("stat", "-c %u:%g", work+"/made"), `^65534:65534$`)

}

// Each way that packets can take carries IPv4 and IPv6, at the MTU that was asked for.
func TestLabModes(t *testing.T) {
	for _, c := range []struct{ user, flags, link, counter string }{
		{asUser, "", `4096 +memory`, "lent_payloads"},
		{"", "--mtu 1500", `1024 +memory`, "rcvd_frames"},
		{asUser, "--xdp-mode auto --mtu 2200", `2048 +socket`, "port_doorbells"},
		{"", "--xdp-mode auto", `4096 +xdp +generic`, "xdp_redirected"},
		{"", "--xdp-mode native", `4096 +xdp +native`, "xdp_redirected"},
	} {
		t.Run(c.link, func(t *testing.T) {
			h, _ := machine(t)
			output := h.Run(c.user, inLab("--hosts 2 "+c.flags, transfer("h2", "h2")+transfer("h2", "2001:db8::2")+pingPong("h2")+"rocectl link; rocectl stat"))
			matches(t, output, ` ACTIVE +`+c.link+` `, `(?s)end 0.*end 0.*200 iters in`, c.counter+` +[1-9]`)
		})
	}
	h, _ := machine(t)
	if output, status := h.Try("rocectl lab --mtu 1279 true"); status != 2 || !strings.Contains(output, "--mtu must be 1280 to 65535") {
		t.Errorf("status %d:\n%s", status, output)
	}
}

// The nodes' priority is not the commands'.
func TestLabLeavesCommandsTheirPriority(t *testing.T) {
	h, _ := machine(t)
	matches(t, h.Run("rocectl lab nice"), `^`+h.Run("nice"))
	matches(t, h.Run("nice -n 5 rocectl lab nice"), `^`+h.Run("nice -n 5 nice"))
}

// A fault is in force before the command starts, and as soon as rocectl fault has returned.
func TestLabFaultsActAtOnce(t *testing.T) {
	h, _ := machine(t)
	const state = "cat /sys/class/infiniband/*/ports/1/state;"
	for range 5 {
		output := h.Run(asUser, inLab("--fault port-down", state+strings.Repeat("rocectl fault clear >/dev/null;"+state+"rocectl fault add port-down >/dev/null;"+state, 3)))
		matches(t, output, `\A1: DOWN\n(4: ACTIVE\n1: DOWN\n){3}`)
	}
}

func TestLabOf32Hosts(t *testing.T) {
	h, _ := machine(t)
	matches(t, h.Run(asUser, inLab("--hosts 32", transfer("h32", "h32"))), transferred)
}

func TestLabRunsMakeAndMPI(t *testing.T) {
	h, work := machine(t)
	testnet.Check(t, os.WriteFile(work+"/Makefile", []byte("test:\n\tbash -e test.sh\n"), 0o644))
	testnet.Check(t, os.WriteFile(work+"/test.sh", []byte(pingPong("h1")), 0o644))
	matches(t, h.Run("cd", work, ";", asUser, "rocectl lab -- make test"), `^200 iters in`)

	program := testnet.BuildMPI(t, "tests/stock/testdata/check-mpi.c")
	output := h.Run("cd", work, ";", asUser, inLab("--hosts 4", "mpirun -n 4 "+program+`
		for h in h{1..4}; do echo $h $(rocectl lab exec $h -- rocectl stat | grep -w rcvd_pkts); done`))
	for i := range 4 {
		matches(t, output, fmt.Sprintf("ok rank %d of 4", i))
		// The largest all-to-all alone brings each rank 3 MiB, in packets of 4 KiB.
		if got := number(t, output, fmt.Sprintf(`h%d .* rcvd_pkts (\d+)`, i+1)); got < 3<<8 {
			t.Errorf("h%d received %v packets, too few to have carried the messages", i+1, got)
		}
	}
}

func TestLabWithFaults(t *testing.T) {
	h, _ := machine(t)
	output := h.Run(asUser, inLab("--hosts 2 --fault loss=1% --fault delay=2ms --seed 7", pingPong("h2")))
	matches(t, output, `^rocectl: hits of loss=1%: [1-9]`, `^rocectl: hits of delay=2ms: [1-9]`)
	if took := number(t, output, `= ([\d.]+) usec/iter`); took < 4000 || strings.Contains(output, "--seed") {
		t.Errorf("want round trips of 4 ms, and no seed told:\n%s", output)
	}
	matches(t, h.Run(asUser, "rocectl lab --fault loss=1% true"), `^rocectl: --seed \d+ `, `hits of loss=1%: 0$`)
	matches(t, h.Run(asUser, "rocectl lab rocectl fault add loss=1%"), `^rocectl: --seed \d+ `)
}

// Every lab listens on the same address and port, and none goes on until all do.
func TestLabsSideBySide(t *testing.T) {
	for name, c := range map[string]struct{ user, flags, host, address string }{
		"with namespaces": {asUser, "--hosts 2", "h2", "h2"},
		"without":         {withoutNamespaces, "", "h1", "127.0.0.1"},
	} {
		t.Run(name, func(t *testing.T) {
			const count = 8
			h, work := machine(t)
			var labs []*testnet.Proc
			for range count {
				labs = append(labs, h.Start("cd", work, ";", c.user, inLab(c.flags,
					fmt.Sprintf(`meanwhile='touch $$; until (($(ls | wc -l) == %d)); do sleep .05; done';`, count)+transfer(c.host, c.address))))
			}
			for _, l := range labs {
				matches(t, l.Wait(), transferred)
			}
		})
	}
}

func TestLabWithoutNamespaces(t *testing.T) {
	h, work := machine(t)
	h.Run("ip link add eth0 up type veth; ip address add 198.51.100.7/24 dev eth0")
	// This is a container's other way of refusing: no namespace may be made.
	limited := asUser + ` unshare --map-root-user sh -c 'echo 0 >/proc/sys/user/max_user_namespaces; exec "$@"' - setpriv --bounding-set -all`
	for user, cause := range map[string]string{withoutNamespaces: "user namespaces are forbidden", limited: "user.max_user_namespaces, is 0"} {
		fails(t, h, user+" rocectl lab --hosts 2 touch "+work+"/ran", `cannot make 2 hosts: .*`+cause, `seccomp=unconfined`)
		output := h.Run(user, inLab("--fault duplicate=10%", transfer("h1", "192.0.2.1")+transfer("h1", "198.51.100.7")+
			"ibv_rc_pingpong -g 1 -n 9 -c -e & until ss -Hltn | grep -q :18515; do kill -0 $!; done; ibv_rc_pingpong -g 1 -n 9 -c -e localhost; wait $!; rocectl doctor"))
		matches(t, output, `call it localhost: .*`+cause, `(?s)end 0.*end 0.*9 iters in`, `hits of duplicate=10%: [1-9]`)
	}
	checkEmpty(t, work)
}

func TestLabCapture(t *testing.T) {
	h, work := machine(t)
	file := filepath.Join(work, "lab.pcapng")
	output := h.Run(asUser, inLab("--hosts 3 --capture "+file, pingPong("h3")+transfer("h2", "h2")))
	if strings.Contains(output, "lacks") {
		t.Error(output)
	}
	frames := h.Run("tshark -r", file, "-T fields -e frame.interface_name -e ip.src -e infiniband.bth.opcode -e frame.time_delta 2>/dev/null")
	const sendFirst, cmDatagram = "0", "100"
	for _, n := range []string{"1", "3"} {
		if got := strings.Count(frames, "h"+n+"\t192.0.2."+n+"\t"+sendFirst+"\t"); got < 200 {
			t.Errorf("the capture has %d of h%s's 200 messages", got, n)
		}
	}
	matches(t, frames, `^h2\t192.0.2.2\t`+cmDatagram)
	matches(t, h.Run("rocectl decode", file, "| tail -1"), ` 0 with a bad ICRC`)
	// A device that a script makes is recorded too.
	h.Run(asUser, inLab("--hosts 2 --capture "+file, "rdma link delete rxe_roced0; rdma link add rxe0 type rxe netdev eth0;"+pingPong("h2")))
	if sent := number(t, h.Run("rocectl decode", file, "| tail -1"), `(\d+) RoCE packets`); sent < 1600 {
		t.Errorf("the capture has %v packets, and each host has sent 800", sent)
	}
	fails(t, h, asUser+" rocectl lab --capture /lab.pcapng touch "+work+"/ran", `--capture: open /lab.pcapng: permission denied`)
}

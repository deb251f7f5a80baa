package main

import (
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/roced/roced/tests/testnet"
)

// labRows are those of real programs in a lab. Their ratios are roced's speed over the baseline's.
func labRows() []row {
	var (
		rdma2, tcp2 = labMPI(2, true), labMPI(2, false)
		rdma8, tcp8 = labMPI(8, true), labMPI(8, false)
		floor       = twoCopies().in(gbps)
		writeBW     = labPerftest("ib_write_bw", bulk, "").in(gbps)
		start       = labStart(254)
	)
	mpiRow := func(name, what string, ours, theirs *probe, unit string, must, goal float64) row {
		return row{name: name, what: what, value: ours.in(unit), base: theirs.in(unit), must: must, goal: goal, lower: true, asSpeed: true}
	}
	valkeyRow := func(name, what string, clients, size int, must, goal float64) row {
		return row{name: name, what: what, value: labValkey(clients, size, true).in(perSecond), base: labValkey(clients, size, false).in(perSecond), must: must, goal: goal}
	}
	rows := []row{
		mpiRow("lab_ping_64", "MPI ping-pong, 64 B, one way", rdma2, tcp2, pingSmall, 1.2, 2.5),
		mpiRow("lab_ping_1M", "the same, 1 MiB", rdma2, tcp2, pingLarge, 1.8, 3),
		mpiRow("lab_allreduce_2", "MPI all-reduce, 64 KiB, 2 ranks", rdma2, tcp2, allReduce, 0.8, 2),
		mpiRow("lab_allreduce_8", "the same, 8 ranks on 8 hosts", rdma8, tcp8, allReduce, 0.9, 2),
		mpiRow("lab_barrier_8", "MPI barrier, 8 ranks", rdma8, tcp8, barrier, 1.2, 4),
		mpiRow("lab_alltoall_8", "MPI all-to-all, 4 KiB, 8 ranks", rdma8, tcp8, allToAll, 1.1, 2),
	}
	if *valkey == "" {
		log.Print("the Valkey rows are left out; give -valkey the folder of a build with BUILD_RDMA=yes")
	} else {
		const valkeysDefault = 3
		rows = append(rows,
			valkeyRow("lab_valkey_1", "Valkey GET, 1 client", 1, valkeysDefault, 1.3, 2.5),
			valkeyRow("lab_valkey_50", "the same, 50 clients", 50, valkeysDefault, 1, 2),
			valkeyRow("lab_valkey_16K", "the same, 16 KiB values", 50, 16<<10, 0.6, 2))
	}
	return append(rows,
		row{name: "lab_write_bw", what: "ib_write_bw, 64 KiB", value: writeBW, base: floor, must: 0.75, goal: 1.5},
		row{name: "lab_read_bw", what: "ib_read_bw, 64 KiB", value: labPerftest("ib_read_bw", bulk, "").in(gbps), base: floor, must: 0.75, goal: 1.5},
		row{name: "lab_write_bw_4K", what: "ib_write_bw, 4 KiB", value: labPerftest("ib_write_bw", 4<<10, "").in(gbps), base: floor, must: 0.4, goal: 0.8},
		row{name: "lab_shared", what: "lab_write_bw with --share-pages", value: labPerftest("ib_write_bw", bulk, shared).in(gbps), base: floor},
		row{name: "lab_check", what: "lab_write_bw with --check", value: labPerftest("ib_write_bw", bulk, checked).in(gbps), base: writeBW},
		row{name: "lab_capture", what: "lab_write_bw with --capture", value: labPerftest("ib_write_bw", bulk, "--capture /dev/null").in(gbps), base: writeBW},
		row{name: "lab_trace", what: "ib_write_bw, 64 B, with --trace", value: labPerftest("ib_write_bw", small, "--trace /dev/null").in(gbps),
			base: labPerftest("ib_write_bw", small, "").in(gbps), must: 0.7},
		row{name: "lab_fault", what: "lab_write_bw with a fault", value: labPerftest("ib_write_bw", bulk, "--fault loss=0.1%").in(gbps), base: writeBW},
		row{name: "lab_start", what: "254 hosts, until the command runs", value: start.in(seconds), must: 4, lower: true},
		row{name: "lab_memory", what: "their memory, the kernel's included", value: start.in(gibibytes), must: 1, lower: true})
}

// inLab runs a script in a lab of an ordinary user, and returns its output.
func (v version) inLab(t testnet.T, hosts int, flags, script string) string {
	return testnet.NewHost(t).Using(string(v)).Run("cd /;", bothCores, testnet.AsNobody, "rocectl lab --hosts", hosts, flags, "-- bash -ec", testnet.Quote(script))
}

// serveOnH2 is a script that starts a server on h2, and waits until that listens on a TCP port.
func serveOnH2(port int, command string) string {
	return fmt.Sprintf(`rocectl lab exec h2 -- %s >/dev/null &
		until rocectl lab exec h2 -- ss -Hltn | grep -q :%d; do kill -0 $!; done
		`, command, port)
}

// countPackets ends a script whose output checkCarried is given.
const countPackets = "; rocectl stat | grep -w rcvd_pkts"

// checkCarried makes sure that a run has used the transport that it is named after.
func checkCarried(t testnet.T, rdma bool, output string) {
	const many = 1000
	if packets := number(t, `rcvd_pkts +(\d+)`, output); packets > many != rdma {
		t.Fatalf("roced received %v packets:\n%s", packets, output)
	}
}

func over(rdma bool) string {
	if rdma {
		return " over RDMA"
	}
	return " over TCP"
}

func labMPI(ranks int, rdma bool) *probe {
	return &probe{name: fmt.Sprint("MPI, ", ranks, " hosts,", over(rdma)), compared: rdma, host: func(t testnet.T, v version) reading {
		transport := ""
		if !rdma {
			transport = mpiOverTCP
		}
		text := v.inLab(t, ranks, "", fmt.Sprint("mpirun -n ", ranks, " ", transport, " ", testnet.BuildMPI(t, collectives), countPackets))
		checkCarried(t, rdma, text)
		return readCollectives(t, text)
	}}
}

func labValkey(clients, size int, rdma bool) *probe {
	name := fmt.Sprint("Valkey, ", clients, " clients, ", sizeName(size), ",", over(rdma))
	return &probe{name: name, compared: rdma, host: func(t testnet.T, v version) reading {
		dir := reachableCopy(t, *valkey, "valkey-server", "valkey-benchmark")
		client := fmt.Sprint(dir, "/valkey-benchmark -h 192.0.2.2 --csv -d ", size)
		if rdma {
			client += " --rdma"
		}
		text := v.inLab(t, 2, "", serveOnH2(6379, dir+"/valkey-server --save '' --protected-mode no --rdma-bind 192.0.2.2 --rdma-port 6379")+
			fmt.Sprint(client, " -t set -c 1 -n 1; ", client, " -t get --duration 1 -c ", clients, countPackets))
		checkCarried(t, rdma, text)
		return reading{perSecond: number(t, `"GET","([\d.]+)"`, text)}
	}}
}

// reachableCopy copies programs to where other users can reach them, and a later build cannot change them.
func reachableCopy(t testnet.T, from string, names ...string) (dir string) {
	dir = testnet.Dir(t)
	for _, name := range names {
		program, err := os.ReadFile(filepath.Join(from, name))
		testnet.Check(t, err)
		testnet.Check(t, os.WriteFile(filepath.Join(dir, name), program, 0o755))
	}
	return dir
}

func labPerftest(program string, size int, flags string) *probe {
	name := strings.TrimSpace(fmt.Sprint(program, " ", sizeName(size), " in a lab ", flags))
	return &probe{name: name, compared: true, host: func(t testnet.T, v version) reading {
		test := perftest{program: program, size: size}
		command := program + test.withSize(" "+oneSecond)
		return test.read(t, v.inLab(t, 2, flags, serveOnH2(perftestPort, command)+command+" h2"))
	}}
}

func twoCopies() *probe {
	return &probe{name: "two_copies_bw", host: func(t testnet.T, _ version) reading {
		program := testnet.BuildC(t, "tests/bench/testdata/two-copies.c")
		return reading{gbps: number(t, `two_copies_bw (\S+)`, testnet.NewHost(t).Run(bothCores, program))}
	}}
}

// labStart takes the memory from what the kernel has left to give, so that namespaces and files count too.
func labStart(hosts int) *probe {
	return &probe{name: fmt.Sprint("a lab of ", hosts), compared: true, host: func(t testnet.T, v version) reading {
		const available, kibPerGiB = `MemAvailable: +(\d+)`, 1 << 20
		before, err := os.ReadFile("/proc/meminfo")
		testnet.Check(t, err)
		start := time.Now()
		text := v.inLab(t, hosts, "", "echo at $EPOCHREALTIME; cat /proc/meminfo")
		return reading{
			seconds:   number(t, `at (\S+)`, text) - float64(start.UnixMicro())/1e6,
			gibibytes: (number(t, available, string(before)) - number(t, available, text)) / kibPerGiB,
		}
	}}
}

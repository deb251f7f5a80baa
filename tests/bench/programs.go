package main

import (
	"fmt"
	"strings"
	"time"

	"github.com/roced/roced/tests/testnet"
)

const onRoced = "rocectl run --"

// rpc runs testdata/rpc.c over "rdma" or "tcp", with any flags of rocectl run.
func rpc(transport string, connections int, flags string) *probe {
	command, rdma := fmt.Sprint("rpc ", transport, " ", connections), transport == "rdma"
	return &probe{name: strings.TrimSpace(command + " " + flags), compared: rdma && flags != checked, host: func(t testnet.T, v version) reading {
		testnet.BuildC(t, "tests/bench/testdata/rpc.c", "-libverbs")
		a, b := v.pair(t, testnet.Link{})
		launcher := ""
		if rdma {
			startNodes(a, b, "")
			launcher = "rocectl run " + flags + " --"
		}
		b.Start(cores(1), launcher, command).Expect("listening")
		return reading{perSecond: number(t, `(\d+) per second`, a.Run(cores(0), launcher, command, b.Addr4, duration.Seconds()))}
	}}
}

func qperfRC() *probe {
	return &probe{name: "qperf rc_lat", compared: true, host: func(t testnet.T, v version) reading {
		a, b := v.pair(t, testnet.Link{})
		startNodes(a, b, "")
		b.Start(cores(1), onRoced, "qperf")
		b.AwaitTCP(qperfPort)
		text := a.Run(cores(0), onRoced, "qperf", b.Addr4, "-cm1 -t 1 -uu -e 6 -m", small, "rc_lat")
		return reading{micros: number(t, `latency += +(\S+) ns`, text) / 1e3}
	}}
}

func ucmatose(connections int) *probe {
	command := fmt.Sprint("ucmatose -c ", connections)
	return &probe{name: command, compared: true, host: func(t testnet.T, v version) reading {
		a, b := v.pair(t, testnet.Link{})
		node := startNodes(a, b, "")
		server := b.Start(cores(1), onRoced, command)
		node.AwaitListener(server)
		start := time.Now()
		a.Run(cores(0), onRoced, command, "-s", b.Addr4)
		took := time.Since(start)
		server.Wait()
		return reading{perSecond: float64(connections) / took.Seconds()}
	}}
}

const (
	collectives = "tests/bench/testdata/collectives.c"
	mpiOverTCP  = "--mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include 192.0.2.0/24"

	// The units of its reading.
	pingSmall, pingLarge         = "us ping-64B", "us ping-1MiB"
	allReduce, barrier, allToAll = "us all-reduce", "us barrier", "us all-to-all"
)

func readCollectives(t testnet.T, text string) reading {
	found := reading{}
	for _, unit := range []string{pingSmall, pingLarge, allReduce, barrier, allToAll} {
		if name := strings.TrimPrefix(unit, "us "); strings.Contains(text, name) {
			found[unit] = number(t, name+` (\S+)`, text)
		}
	}
	return found
}

// mpi runs the collectives with a rank on each of two hosts.
func mpi(rdma bool) *probe {
	return &probe{name: "MPI" + over(rdma), compared: rdma, host: func(t testnet.T, v version) reading {
		program := testnet.BuildMPI(t, collectives)
		a, b := v.pair(t, testnet.Link{})
		launcher := bothCores + " " + testnet.MPIRun(t, a, b)
		if !rdma {
			return readCollectives(t, a.Run(launcher, mpiOverTCP, program))
		}
		startNodes(a, b, "")
		text := a.Run(launcher, "--mca btl self --mca pml ucx -x UCX_TLS=rc_verbs,ud_verbs,self", onRoced, program, countPackets)
		checkCarried(t, true, text)
		return readCollectives(t, text)
	}}
}

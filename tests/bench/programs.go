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

// mpi runs testdata/mpi-latency.c with a rank on each host, over RDMA or TCP.
func mpi(rdma bool) *probe {
	name, transport := "MPI over TCP", "--mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include 192.0.2.0/24"
	if rdma {
		name, transport = "MPI over UCX", "--mca btl self --mca pml ucx -x UCX_TLS=rc_verbs,ud_verbs,self "+onRoced
	}
	return &probe{name: name, compared: rdma, host: func(t testnet.T, v version) reading {
		program := testnet.BuildMPI(t, "tests/bench/testdata/mpi-latency.c")
		a, b := v.pair(t, testnet.Link{})
		var node *testnet.Node
		if rdma {
			node = startNodes(a, b, "")
		}
		text := a.Run("taskset -c 0,1", testnet.MPIRun(t, a, b), transport, program, duration.Seconds()/2)
		if rdma && float64(node.Counter("rcvd_pkts")) < number(t, `ping-pong: (\d+) times`, text) {
			t.Fatalf("roced received too few packets to have carried the messages:\n%s", text)
		}
		return reading{
			micros:       number(t, `ping-pong: .* (\S+) us`, text) / 2,
			reduceMicros: number(t, `all-reduce: .* (\S+) us`, text),
		}
	}}
}

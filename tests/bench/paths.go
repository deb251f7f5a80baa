package main

import (
	"fmt"
	"time"

	"github.com/roced/roced/tests/internal/longpath"
	"github.com/roced/roced/tests/testnet"
)

// TCP and roced are both measured for pathSeconds, after pathWarmUp seconds.
const pathWarmUp, pathSeconds = 1, 3

// pathRows hold one QP against one TCP connection, on paths that are long or disorderly.
func pathRows() (rows []row) {
	const ms = time.Millisecond
	for _, c := range []struct {
		name       string
		path       longpath.Path
		must, goal float64
	}{
		{"10ms", longpath.Path{Delay: 10 * ms}, 0.7, 1},
		{"50ms", longpath.Path{Delay: 50 * ms}, 0.7, 1},
		{"reorder", longpath.Path{Delay: 10 * ms, Jitter: ms}, 0.4, 1},
		{"loss", longpath.Path{Delay: ms, Loss: 0.01}, 1, 3},
	} {
		base := tcpOnPath(c.path).in(gbps)
		for _, op := range []string{"write", "read"} {
			rows = append(rows, row{
				name: "path_" + c.name + "_" + op, what: "perftest, 64 KiB, " + c.path.String(),
				value: perftestOnPath(c.path, "ib_"+op+"_bw").in(gbps), base: base, must: c.must, goal: c.goal,
			})
		}
	}
	return rows
}

func tcpOnPath(path longpath.Path) *probe {
	return &probe{name: fmt.Sprint("iperf3, ", path), host: func(t testnet.T, _ version) reading {
		a, b := path.Pair(t, bothCores)
		return reading{gbps: longpath.TCP(t, a, b, bothCores, pathWarmUp, pathSeconds)}
	}}
}

func perftestOnPath(path longpath.Path, program string) *probe {
	// 256 requests of 64 KiB are the largest window. A QP has at most 128 READs outstanding.
	flags := fmt.Sprint("--report_gbits -t 256 -f ", pathWarmUp, " -D ", pathSeconds+2*pathWarmUp)
	if program == "ib_read_bw" {
		flags += " -o 128"
	}
	return &probe{name: fmt.Sprint(program, ", ", path), compared: true, host: func(t testnet.T, v version) reading {
		a, b := path.Pair(t, bothCores)
		return stock{program: program, size: bulk}.between(a.Using(string(v)), b.Using(string(v))).run(t, flags, 0)
	}}
}

package main

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/roced/roced/internal/lab"
)

// The units of a reading.
const (
	gbps       = "Gbit/s"
	mpps       = "Mpps"
	micros     = "us"
	tailMicros = "us p99"
	cpuPerGB   = "CPU s/GB"
	perSecond  = "per s"

	percentStolen = "% stolen"
)

// A reading is what one run found, by unit.
type reading map[string]float64

func (r reading) String() string {
	var parts []string
	for _, unit := range slices.Sorted(maps.Keys(r)) {
		parts = append(parts, short(r[unit])+" "+unit)
	}
	return strings.Join(parts, ", ")
}

// A probe is a run, either on this machine or in the guest. On this machine each has a new link
// and new daemons, because attaching XDP changes a veth for good.
type probe struct {
	name  string
	host  func(lab.T) reading
	guest func(lab.T, *guest) reading
}

// cores returns the command prefix for the side that sends (0) or receives (1).
// The ceilings use cores 0 and 1, so on a larger machine everything else keeps to them too.
func cores(side int) string {
	if *pin {
		return fmt.Sprint("taskset -c ", side)
	}
	return "taskset -c 0,1"
}

func startNodes(a, b *lab.Host, flags string) {
	a.RocedUnder(cores(0), flags, *extra)
	b.RocedUnder(cores(1), flags, *extra)
}

// number returns the first submatch of pattern in text.
func number(t lab.T, pattern, text string) float64 {
	match := regexp.MustCompile(pattern).FindStringSubmatch(text)
	if match == nil {
		t.Fatalf("no %q in:\n%s", pattern, text)
	}
	value, err := strconv.ParseFloat(match[1], 64)
	lab.Check(t, err)
	return value
}

func ceiling(name string) *probe {
	return &probe{name: name, host: func(t lab.T) reading {
		limits := exec.Command(lab.Path(t, "tests/lab/link-limits"), name)
		limits.Env, limits.Stderr = append(os.Environ(), "CEILING="+lab.Build(t, "tests/lab/ceiling")), os.Stderr
		out, err := limits.Output()
		lab.Check(t, err)
		line := string(out)
		fields := strings.Fields(line)
		return reading{fields[len(fields)-1]: number(t, name+` (\S+)`, line)}
	}}
}

// tcp runs qperf as link-limits does, at any size, and beside roced if that has flags.
func tcp(test string, size int, roced string) *probe {
	return &probe{name: strings.TrimSpace(fmt.Sprint("qperf ", test, " ", sizeName(size), " ", roced)), host: func(t lab.T) reading {
		a, b := lab.Pair(t, lab.Link{})
		if roced != "" {
			startNodes(a, b, roced)
		}
		b.Start("taskset -c 1 qperf")
		b.AwaitTCP(19765)
		return withCPU(t, time.Second, func() reading {
			text := a.Run("taskset -c 0 qperf", b.Addr4, "-t 1 -uu -e 6 -m", size, test)
			if test == "tcp_lat" {
				return reading{micros: number(t, `latency += +(\S+) ns`, text) / 1e3}
			}
			return reading{gbps: number(t, `bw += +(\S+) bytes/sec`, text) * 8 / 1e9}
		})
	}}
}

// perf is a run of rocectl perf.
type perf struct {
	test           string
	size, qps, mtu int
	roced          string
	embedded       bool
}

func (p perf) probe() *probe {
	name := strings.TrimSpace(fmt.Sprint(p.test, " ", sizeName(p.size), " ", p.roced))
	if p.qps > 1 {
		name += fmt.Sprint(" --qps ", p.qps)
	}
	return &probe{name: name, host: func(t lab.T) reading {
		a, b := lab.Pair(t, lab.Link{MTU: p.mtu})
		command := "rocectl perf " + p.test
		if p.embedded {
			command += " --embedded eth0 " + p.roced
		} else {
			startNodes(a, b, p.roced)
		}
		server := b.Start(cores(1), command)
		server.Expect("(?i)listening|waiting")
		defer server.Wait()
		return withCPU(t, *duration, func() reading {
			text := a.Run(cores(0), command, "--json --size", p.size, "--duration", *duration, "--qps", max(p.qps, 1), b.Addr4)
			var result struct {
				Gbps, Mpps float64
				P50        float64 `json:"p50_us"`
			}
			lab.Check(t, json.Unmarshal([]byte(text[max(0, strings.Index(text, "{")):]), &result))
			if strings.HasSuffix(p.test, "_lat") {
				return reading{micros: result.P50}
			}
			return reading{gbps: result.Gbps, mpps: result.Mpps}
		})
	}}
}

// A side is where one end of a stock program runs, and what precedes and follows its command.
type side struct {
	host          *lab.Host
	prefix, flags string
}

func perftest(t lab.T, program string, size int, client, server side, address any) reading {
	const column = `\s+\S+`
	flags := "-D 3 -f 1 --report_gbits" // measures the middle second of three
	if strings.HasSuffix(program, "_lat") {
		flags = "-n 20000"
	}
	flags += fmt.Sprint(" -F -x 1 -s ", size)
	serving := server.host.In(t).Start(server.prefix, program, flags, server.flags)
	server.host.In(t).AwaitTCP(18515)
	text := client.host.In(t).Run(client.prefix, program, flags, client.flags, address)
	serving.Wait()
	field := func(n int) float64 {
		return number(t, fmt.Sprintf(`(?m)^ *%d%s\s+(\S+)`, size, strings.Repeat(column, n-2)), text)
	}
	if strings.HasSuffix(program, "_lat") {
		return reading{micros: field(5), tailMicros: field(8)}
	}
	return reading{gbps: field(5) * float64(size) * 8 / 1e3, mpps: field(5)} // the rate has more digits
}

// throughRoced takes the flags of rocectl run.
func throughRoced(t lab.T, program string, size int, a, b *lab.Host, flags string) reading {
	run := fmt.Sprint(" rocectl run ", flags, " --")
	return perftest(t, program, size, side{host: a, prefix: cores(0) + run}, side{host: b, prefix: cores(1) + run}, b.Addr4)
}

func stock(program string, size int, flags string) *probe {
	return &probe{name: strings.TrimSpace(fmt.Sprint(program, " ", sizeName(size), " ", flags)), host: func(t lab.T) reading {
		a, b := lab.Pair(t, lab.Link{})
		startNodes(a, b, "")
		return throughRoced(t, program, size, a, b, flags)
	}}
}

// A guest has two cores and two veth pairs: one between rxe0 and rxe1, and one between two roced.
type guest struct{ kernel, a, b *lab.Host }

func bootGuest(t lab.T) *guest {
	g := &guest{kernel: lab.NewGuest(t, lab.VM{CPUs: 2, MemoryMiB: 2048}, lab.Link{})}
	// rxe receives only in the first namespace, so both of its ends are there.
	g.kernel.Run(`echo 1 >/proc/sys/net/ipv4/conf/all/accept_local
		ip address add 192.0.2.2/24 dev eth1
		rdma link add rxe1 type rxe netdev eth1`)
	g.a, g.b = lab.PairIn(g.kernel, lab.Link{})
	startNodes(g.a, g.b, "")
	return g
}

func rxeInGuest(size int) *probe {
	return &probe{name: "kernel rxe " + sizeName(size), guest: func(t lab.T, g *guest) reading {
		return perftest(t, "ib_write_bw", size, side{g.kernel, cores(0), "-d rxe0"}, side{g.kernel, cores(1), "-d rxe1"}, "127.0.0.1")
	}}
}

func rocedInGuest(size int, flags string) *probe {
	return &probe{name: strings.TrimSpace(fmt.Sprint("roced in the guest ", sizeName(size), " ", flags)), guest: func(t lab.T, g *guest) reading {
		return throughRoced(t, "ib_write_bw", size, g.a, g.b, flags)
	}}
}

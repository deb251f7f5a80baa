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

	"github.com/roced/roced/tests/testnet"
)

// The units of a reading.
const (
	gbps       = "Gbit/s"
	mpps       = "Mpps"
	micros     = "us"
	tailMicros = "us p99"
	cpuPerGB   = "CPU s/GB"
	perSecond  = "per s"

	percentCPU = "% of a core"
	seconds    = "s"
	gibibytes  = "GiB"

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
	name     string
	compared bool // -against repeats it on the other build
	host     func(testnet.T, version) reading
	guest    func(testnet.T, version, *guest) reading
}

// cores returns the command prefix for the side that sends (0) or receives (1).
// The ceilings use cores 0 and 1, so on a larger machine everything else keeps to them too.
func cores(side int) string {
	if *pin {
		return fmt.Sprint("taskset -c ", side)
	}
	return bothCores
}

const bothCores = "taskset -c 0,1"

// startNodes returns the node of b.
func startNodes(a, b *testnet.Host, flags string) *testnet.Node {
	a.RocedUnder(cores(0), flags, *extra)
	return b.RocedUnder(cores(1), flags, *extra)
}

// number returns the first submatch of pattern in text.
func number(t testnet.T, pattern, text string) float64 {
	match := regexp.MustCompile(pattern).FindStringSubmatch(text)
	if match == nil {
		t.Fatalf("no %q in:\n%s", pattern, text)
	}
	value, err := strconv.ParseFloat(match[1], 64)
	testnet.Check(t, err)
	return value
}

func ceiling(name string) *probe {
	return &probe{name: name, host: func(t testnet.T, _ version) reading {
		limits := exec.Command(testnet.Path(t, "tests/tools/link-limits"), name)
		limits.Env, limits.Stderr = append(os.Environ(), "CEILING="+testnet.Build(t, "tests/tools/ceiling")), os.Stderr
		out, err := limits.Output()
		testnet.Check(t, err)
		line := string(out)
		fields := strings.Fields(line)
		return reading{fields[len(fields)-1]: number(t, name+` (\S+)`, line)}
	}}
}

const qperfPort = 19765

// tcp runs qperf as link-limits does, at any size, and beside roced if that has flags.
func tcp(test string, size int, roced string) *probe {
	return &probe{name: strings.TrimSpace(fmt.Sprint("qperf ", test, " ", sizeName(size), " ", roced)), compared: roced != "", host: func(t testnet.T, v version) reading {
		a, b := v.pair(t, testnet.Link{})
		if roced != "" {
			startNodes(a, b, roced)
		}
		b.Start("taskset -c 1 qperf")
		b.AwaitTCP(qperfPort)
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
	return &probe{name: name, compared: true, host: func(t testnet.T, v version) reading {
		a, b := v.pair(t, testnet.Link{MTU: p.mtu})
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
			testnet.Check(t, json.Unmarshal([]byte(text[max(0, strings.Index(text, "{")):]), &result))
			if strings.HasSuffix(p.test, "_lat") {
				return reading{micros: result.P50}
			}
			return reading{gbps: result.Gbps, mpps: result.Mpps}
		})
	}}
}

// connections sets connections up and closes them, that many at a time.
func connections(atOnce int) *probe {
	return &probe{name: fmt.Sprint("Dial and Close, ", atOnce, " at once"), compared: true, host: func(t testnet.T, v version) reading {
		a, b := v.pair(t, testnet.Link{})
		startNodes(a, b, "")
		address := fmt.Sprint(b.Addr4, ":7471")
		b.Start(cores(1), "connect-rate -listen -parallel", atOnce, address).Expect("listening")
		text := a.Run(cores(0), "connect-rate -parallel", atOnce, "-duration", *duration, address)
		return reading{perSecond: number(t, `(\S+) per second`, text)}
	}}
}

// idle measures a daemon that has carried traffic, and whose client now waits for a connection.
func idle() *probe {
	return &probe{name: "idle", compared: true, host: func(t testnet.T, v version) reading {
		a, b := v.pair(t, testnet.Link{})
		node := startNodes(a, b, "")
		b.Start("rocectl perf send_lat --port 7471").Expect("(?i)listening|waiting")
		server := b.Start("rocectl perf send_lat")
		server.Expect("(?i)listening|waiting")
		a.Run("rocectl perf send_lat --duration 20ms", b.Addr4)
		server.Wait()
		time.Sleep(100 * time.Millisecond)
		before, start := node.Usage().CPU, time.Now()
		time.Sleep(2 * *duration)
		return reading{percentCPU: 100 * (node.Usage().CPU - before).Seconds() / time.Since(start).Seconds()}
	}}
}

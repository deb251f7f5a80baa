package main

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/roced/roced/tests/testnet"
)

// A side is where one end of perftest runs, and what precedes and follows its command.
type side struct {
	host          *testnet.Host
	prefix, flags string
}

// A perftest is one of perftest's programs between two sides.
type perftest struct {
	program        string
	size           int
	client, server side
	address        any
}

const perftestPort, oneSecond = 18515, "-D 1 -f 0 --report_gbits"

// withSize adds the flags that every run has.
func (p perftest) withSize(flags string) string { return fmt.Sprint(flags, " -F -x 1 -s ", p.size) }

// run returns nil if the client is still running after that many seconds. 0 sets no limit.
func (p perftest) run(t testnet.T, flags string, seconds int) reading {
	const timedOut = 124
	flags = p.withSize(flags)
	server := p.server.host.In(t).Start(p.server.prefix, p.program, flags, p.server.flags)
	p.server.host.In(t).AwaitTCP(perftestPort)
	client := p.client.host.In(t).Start("timeout --foreground", seconds, p.client.prefix, p.program, flags, p.client.flags, p.address)
	if _, status := client.Result(); status == timedOut {
		server.Kill()
		return nil
	}
	text := client.Wait()
	server.Wait()
	return p.read(t, text)
}

// read finds the figures in a client's output.
func (p perftest) read(t testnet.T, text string) reading {
	const column = `\s+\S+`
	field := func(n int) float64 {
		return number(t, fmt.Sprintf(`(?m)^ *%d%s\s+(\S+)`, p.size, strings.Repeat(column, n-2)), text)
	}
	if strings.HasSuffix(p.program, "_lat") {
		return reading{micros: field(5), tailMicros: field(8)}
	}
	return reading{gbps: field(5) * float64(p.size) * 8 / 1e3, mpps: field(5)} // the rate has more digits
}

// stock is a run of perftest on roced.
type stock struct {
	program string
	size    int
	flags   string // of rocectl run
	roced   string // more flags of the daemons
	mtu     int
	service bool // the daemons run as under systemd, and the programs as an ordinary user
	local   bool // both ends are on one host
}

func (s stock) String() string {
	name := strings.TrimSpace(fmt.Sprint(s.program, " ", sizeName(s.size), " ", s.flags))
	if s.roced != "" {
		name += " " + s.roced
	}
	if s.mtu != 0 {
		name += fmt.Sprint(", MTU ", s.mtu)
	}
	if s.service {
		name += " as a service"
	}
	if s.local {
		name += " on one host"
	}
	return name
}

// between starts the daemons.
func (s stock) between(a, b *testnet.Host) perftest {
	launcher := fmt.Sprint(" rocectl run ", s.flags, " --")
	switch {
	case s.service:
		a.RocedAsService(cores(0), *extra)
		b.RocedAsService(cores(1), *extra)
		launcher = " " + testnet.AsNobody + launcher
	case s.local:
		a.RocedUnder(cores(0), *extra)
		b = a
	default:
		startNodes(a, b, s.roced)
	}
	return perftest{s.program, s.size, side{host: a, prefix: cores(0) + launcher}, side{host: b, prefix: cores(1) + launcher}, b.Addr4}
}

func (s stock) probe() *probe {
	// perftest gives a median only for a count of iterations. A count that takes too long is cut,
	// for this round and the later ones.
	const mostIterations, fewestIterations, seconds = 6400, 100, 3
	iterations := map[version]int{}
	return &probe{name: s.String(), compared: s.flags != checked, host: func(t testnet.T, v version) reading {
		test := s.between(v.pair(t, testnet.Link{MTU: s.mtu}))
		if !strings.HasSuffix(s.program, "_lat") {
			return test.run(t, oneSecond, 0)
		}
		for n := cmp.Or(iterations[v], mostIterations); n > fewestIterations; n /= 8 {
			if found := test.run(t, fmt.Sprint("-n ", n), seconds); found != nil {
				return found
			}
			iterations[v] = n / 8
		}
		return test.run(t, fmt.Sprint("-n ", fewestIterations), 0)
	}}
}

// A guest has two cores and two veth pairs: one between rxe0 and rxe1, and one for two roced.
type guest struct{ kernel, a, b *testnet.Host }

// guestFlags measure the middle second of three, since emulated code is slow the first time it runs.
const guestFlags = "-D 3 -f 1 --report_gbits"

func bootGuest(t testnet.T) *guest {
	g := &guest{kernel: testnet.NewGuest(t, testnet.VM{CPUs: 2, MemoryMiB: 2048}, testnet.Link{})}
	// rxe receives only in the first namespace, so both of its ends are there.
	g.kernel.Run(`echo 1 >/proc/sys/net/ipv4/conf/all/accept_local
		ip address add 192.0.2.2/24 dev eth1
		rdma link add rxe1 type rxe netdev eth1`)
	g.a, g.b = testnet.PairIn(g.kernel, testnet.Link{})
	return g
}

func rxeInGuest(size int) *probe {
	return &probe{name: "kernel rxe " + sizeName(size), guest: func(t testnet.T, _ version, g *guest) reading {
		return perftest{"ib_write_bw", size, side{g.kernel, cores(0), "-d rxe0"}, side{g.kernel, cores(1), "-d rxe1"}, "127.0.0.1"}.run(t, guestFlags, 0)
	}}
}

func rocedInGuest(size int, flags string) *probe {
	s := stock{program: "ib_write_bw", size: size, flags: flags}
	return &probe{name: s.String() + " in the guest", compared: true, guest: func(t testnet.T, v version, g *guest) reading {
		return s.between(g.a.In(t).Using(string(v)), g.b.In(t).Using(string(v))).run(t, guestFlags, 0)
	}}
}

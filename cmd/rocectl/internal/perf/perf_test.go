package perf

import (
	"encoding/json"
	"fmt"
	"math"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

func TestMain(m *testing.M) { testnet.Main(m) }

// run runs a test from a to b, and checks that both ends report the same, sound result.
func run(t *testing.T, a, b *testnet.Host, test, serverFlags, clientArgs string) Result {
	server := b.In(t).Start("rocectl --json perf", test, serverFlags)
	server.Expect("listening")
	out := a.In(t).Run("rocectl --json perf --duration 50ms", test, clientArgs)
	if served := server.Wait(); !strings.HasSuffix(served, "\n"+out) {
		t.Errorf("the client printed %s and the server %s", out, served)
	}
	var r Result
	testnet.Check(t, json.Unmarshal([]byte(out), &r))
	bits := float64(r.Messages) * float64(r.Size) * 8
	if r.Test != test || r.Messages == 0 || r.Seconds < 0.05 || math.Abs(r.Gbps*1e9*r.Seconds/bits-1) > 1e-6 || r.P50 <= 0 || r.P99 < r.P50 {
		t.Errorf("got %+v", r)
	}
	return r
}

func TestWithDaemons(t *testing.T) {
	a, b := testnet.Pair(t, testnet.Link{})
	a.Roced("--workers 2")
	daemon := b.Roced("--workers 2")
	v4, v6 := b.Addr4.String(), b.Addr6.String()
	for _, test := range Tests() {
		t.Run(test, func(t *testing.T) {
			before := daemon.In(t).Counter("rcvd_pkts")
			if r := run(t, a, b, test, "", v4); r.Verified || r.QPs != 1 || daemon.In(t).Counter("rcvd_pkts")-before < r.Messages {
				t.Errorf("got %+v, and the server's link has too few packets for it", r)
			}
			size := map[bool]int{false: 1025, true: 8}[test == "atomic_lat"]
			if r := run(t, a, b, test, fmt.Sprint("--verify --qps 5 --size ", size), "--qps 3 "+v6); !r.Verified || r.QPs != 3 || r.Size != size {
				t.Errorf("got %+v", r)
			}
		})
	}
	t.Run("small", func(t *testing.T) { run(t, a, b, "send_bw", "", "--size 1 "+v4) })
	t.Run("many QPs", func(t *testing.T) { run(t, a, b, "write_bw", "", "--qps 1000 --size 1K --verify "+v4) })
	t.Run("polling", func(t *testing.T) { run(t, a, b, "write_lat", "--poll", "--size 301 --qps 2 --verify "+v4) })

	fails := func(t *testing.T, p *testnet.Proc, says string) {
		if out, status := p.Result(); status != 1 || !strings.Contains(out, says) {
			t.Errorf("got status %d, want 1 and %q in %s", status, says, out)
		}
	}
	t.Run("different tests", func(t *testing.T) {
		server := b.In(t).Start("rocectl perf read_bw")
		server.Expect("listening")
		fails(t, a.In(t).Start("rocectl perf write_bw", v4), "give both the same test")
		fails(t, server, "give both the same test")
	})
	for signal, says := range map[syscall.Signal]string{syscall.SIGKILL: "disconnected", syscall.SIGINT: "the other end"} {
		t.Run("the client gets "+signal.String(), func(t *testing.T) {
			before := daemon.In(t).Counter("rcvd_pkts")
			server := b.In(t).Start("rocectl perf write_bw")
			server.Expect("listening")
			client := a.In(t).Start("exec rocectl perf write_bw --duration 1m", v4)
			client.Until("traffic", func() bool { return daemon.In(t).Counter("rcvd_pkts") > before+1000 })
			client.Signal(signal)
			fails(t, server, says)
		})
	}
}

func TestEmbedded(t *testing.T) {
	testnet.Product(t)
	a, b := testnet.Pair(t, testnet.Link{})
	for test, mode := range map[string]string{"write_lat": "native", "read_lat": "off", "send_bw": "generic"} {
		flags := "--verify --embedded eth0 --xdp-mode " + mode + " "
		t.Run(test, func(t *testing.T) { run(t, a, b, test, flags, flags+b.Addr4.String()) })
	}
}

func TestVerifyFindsFaults(t *testing.T) {
	host, _ := testnet.Pair(t, testnet.Link{})
	host.Roced()
	node, err := verbs.OpenNode(host.RunDir)
	testnet.Check(t, err)
	defer node.Close()
	dev, err := node.Open("")
	testnet.Check(t, err)
	pd, err := dev.AllocPD()
	testnet.Check(t, err)
	e, err := newEnd(pd, newPlan(Options{Test: "send_bw", Size: 100, QPs: 1, Depth: 1, Verify: true}), false)
	testnet.Check(t, err)
	_, err = e.newQP(0)
	testnet.Check(t, err)

	deliver := func(message uint64, length int, damage byte) error {
		buffer := e.inbox.Bytes()[e.slot(0, e.received()):][:100]
		copy(buffer, e.pattern.Bytes()[e.shift(0, message):])
		buffer[99] ^= damage
		return e.arrived(&verbs.Completion{Length: length})
	}
	testnet.Check(t, deliver(0, 100, 0))
	for want, err := range map[string]error{
		"of message 1":           deliver(0, 100, 0),
		"byte 99 of message 2":   deliver(2, 100, 1),
		"has 99 bytes, not 100":  deliver(3, 99, 0),
		"5 fetch-adds of 1 add ": e.checkCounters(5),
	} {
		if !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestFlags(t *testing.T) {
	for text, want := range map[string]int{
		"1": 1, "4k": 4096, "64 KiB": 65536, "1MB": 1 << 20, "1G": 1 << 30, "512B": 512,
		"0": 0, "-1": 0, "2G": 0, "1.5K": 0, "1,024": 0, "": 0, "9999999999G": 0,
	} {
		if got, err := ParseSize(text); got != want || (err == nil) != (want != 0) {
			t.Errorf("--size %q: got %d (%v), want %d", text, got, err, want)
		}
	}
	for text, want := range map[string]time.Duration{"10": 10 * time.Second, "0.5": time.Second / 2, "1m": time.Minute, "0": 0, "-1s": 0, "soon": 0} {
		if got, err := ParseSeconds(text); got != want || (err == nil) != (want != 0) {
			t.Errorf("--duration %q: got %v (%v), want %v", text, got, err, want)
		}
	}
}

// FuzzPlan feeds the server a client's first message. Any plan that it accepts must be able to run.
func FuzzPlan(f *testing.F) {
	f.Add(`{"Options":{"Test":"write_bw"}}`)
	f.Add(`{"Options":{"Test":"send_bw","Size":1073741824,"QPs":16384,"Verify":true}}`)
	f.Add(`{"Options":{"Test":"read_bw","Size":1,"Depth":1}}`)
	f.Add(`{"Options":{"Test":"atomic_lat","Size":-8}}`)
	f.Fuzz(func(t *testing.T, text string) {
		var m message
		if json.Unmarshal([]byte(text), &m) != nil {
			return
		}
		o, err := agree(m.Options, Options{Test: m.Options.Test})
		if err != nil {
			return
		}
		if p := newPlan(o); o.Check() != nil || p.Size < 1 || p.QPs < 1 || p.chains() < 1 || !p.latency && p.receives > 0 && p.receives < p.sends {
			t.Errorf("got %+v", p)
		}
	})
}

package fault

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

var (
	addr2 = netip.MustParseAddr("192.0.2.2")
	hosts = hostTable{"h1": {netip.MustParseAddr("192.0.2.1")}, "h2": {addr2}}
	app   = Subject{Link: "eth0", PID: 42, Program: "a_long_program_", QP: 17, Peer: addr2}
)

func newSet(t *testing.T, seed uint64, texts ...string) *Set {
	t.Helper()
	s := NewSet(Config{Host: "h1", Hosts: hosts, Seed: seed})
	if err := s.Add(texts...); err != nil {
		t.Fatal(err)
	}
	return s
}

func names(s *Set) string {
	var texts []string
	for _, r := range s.List() {
		texts = append(texts, r.Fault)
	}
	return strings.Join(texts, " ")
}

func TestWaysOfWriting(t *testing.T) {
	for text, want := range map[string]string{
		" Loss = 1.50% , HOST=H1\r\n":                     "loss=1.5%,host=h1",
		"opcode=IBV_WR_RDMA_WRITE loss=1% opcode=read":    "loss=1%,opcode=read,opcode=write",
		"delay=2000us,jitter=0.5MS,peer=::ffff:192.0.2.2": "delay=2ms,peer=192.0.2.2 jitter=500us,peer=192.0.2.2",
		"rate=100Mbit/s,qp=0x11":                          "rate=100mbit,qp=17",
		"nth=010,verb=reg-mr,errno=12":                    "errno=ENOMEM,verb=ibv_reg_mr,nth=10",
		"errno=eopnotsupp,verb=ibv_create_qp_ex":          "errno=EOPNOTSUPP,verb=ibv_create_qp",
		"errno=EINVAL,verb=connect,nth=2-":                "errno=EINVAL,verb=rdma_connect,nth=2-",
		"status=12,process=./build/app":                   "status=RETRY_EXC_ERR,process=app",
		"event=IBV_EVENT_QP_FATAL,verb=post_send":         "event=QP_FATAL,verb=ibv_post_send",
		"port_down,":      "port-down",
		"loss=1%,host=h2": "",
	} {
		s := newSet(t, 1, text)
		if got := names(s); got != want {
			t.Errorf("%q is %q, want %q", text, got, want)
		}
		if again := names(newSet(t, 1, strings.Fields(want)...)); again != want {
			t.Errorf("%q is read back as %q", want, again)
		}
	}
}

func TestWrongFaultsGetARightOne(t *testing.T) {
	for text, cause := range map[string]string{
		"": "none of the kinds", "los=1%": "none of the kinds", "loss=1": "percentage", "loss=0.01": "percentage", "loss": "percentage",
		"loss=NaN%": "percentage", "loss=101%": "percentage", "loss=0,5%": "percentage", "delay=2": "unit", "delay=-1ms": "unit",
		"delay=1h": "up to 10s", "rate=100": "kbit", "rate=100MB": "kbit", "partition=h2": "no value", "loss=1%,hots=h1": `not take "hots"`,
		"loss=1%,host=h9": "host needs one of h1, h2", "loss=1%,peer=db": "IP address", "loss=1%,nth=0": "from 1 on", "loss=1%,nth=5-3": "range",
		"loss=1%,qp=1,qp=2": "QP number", "loss=1%,nth=1,nth=2": "twice", "loss=1%,opcode=recv": "ack, atomic", "loss=1%,host": "needs a value",
		"errno=ENOMEM": "needs the verb", "errno=EFOO,verb=reg_mr": "errno", "errno=0,verb=reg_mr": "errno", "errno=EIO,verb=x": "ibv_reg_mr",
		"status=SUCCESS": "REM_ACCESS_ERR", "event=QP_FATAL,nth=2": "names none", "event=QP_FATAL": "verb= or after=", "cm-reject=x": "reason",
		"power-off": "needs the host", "freeze,host=h1,link=eth0": `not take "link"`, "partition,traffic=tcp": "all or roce",
		"partition,traffic=all,qp=17": "neither process nor qp", "errno=EIO,verb=reg_mr,probability=5": "percentage",
		"rnr,process=\x1b[2J": "cannot be printed", strings.Repeat("loss=1%,", 200): "at most",
	} {
		err := newSet(t, 1).Check(text)
		if err == nil || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), "\x1b") {
			t.Errorf("%q: %v, want %q", text, err, cause)
			continue
		}
		_, example, _ := strings.Cut(err.Error(), "a right one is ")
		if err := newSet(t, 1).Check(example); err != nil {
			t.Errorf("the example for %q: %v", text, err)
		}
	}
}

func TestProbabilityFollowsTheSeed(t *testing.T) {
	struck := func(seed uint64) (calls []int) {
		s := newSet(t, seed, "errno=EIO,verb=reg_mr,probability=10%")
		for n := range 10_000 {
			if errno, _ := s.Call(app, "ibv_reg_mr"); errno != 0 {
				calls = append(calls, n)
			}
		}
		return calls
	}
	if first := struck(1); len(first) < 850 || len(first) > 1150 || !slices.Equal(first, struck(1)) || slices.Equal(first, struck(2)) {
		t.Errorf("seed 1 strikes %d of 10,000 calls; it must strike a tenth, the same ones again, and others than seed 2", len(first))
	}
}

func FuzzParse(f *testing.F) {
	for _, r := range rules {
		f.Add(r.example)
	}
	f.Fuzz(func(t *testing.T, text string) {
		specs, _ := parse(text, hosts)
		for _, s := range specs {
			if again, err := parse(s.text, hosts); len(s.text) <= maxText && (err != nil || again[0].text != s.text) {
				t.Errorf("%q became %q, and then %v, %v", text, s.text, again, err)
			}
		}
	})
}

func write(psn wire.PSN) *wire.Packet {
	return &wire.Packet{Opcode: wire.OpWriteOnly, DestQP: 99, PSN: psn & wire.Mask24, Payload: make([]byte, 1000)}
}

// lost sends 10,000 packets, with ACKs and repetitions between them that depend on noise.
func lost(s *Set, noise uint64) (numbers []int) {
	random := rand.New(rand.NewPCG(noise, 0))
	qp, first := s.NewQP(Subject{Program: "app", PID: random.Int(), QP: wire.QPN(random.Uint32())}), wire.Mask24-wire.PSN(random.IntN(9000))
	qp.StartRequests(first)
	for n := range 10_000 {
		if s.Active().Packet(&qp, write(first+wire.PSN(n)), false, 0).Lost {
			numbers = append(numbers, n)
		}
		if random.IntN(10) == 0 {
			s.Active().Packet(&qp, write(first+wire.PSN(n/2)), false, 0)
			s.Active().Packet(&qp, &wire.Packet{Opcode: wire.OpAck, DestQP: 99, PSN: wire.PSN(n)}, false, 0)
		}
	}
	return numbers
}

func TestOneSeedLosesTheSamePackets(t *testing.T) {
	s := newSet(t, 7, "loss=5%")
	first := lost(s, 1)
	if math.Abs(float64(len(first))-500) > 70 {
		t.Errorf("5%% of 10,000 packets are %d", len(first))
	}
	if !slices.Equal(first, lost(newSet(t, 7, "loss=5%"), 2)) || !slices.Equal(first, lost(newSet(t, 8, "loss=5%,seed=7"), 3)) {
		t.Error("one seed lost different packets")
	}
	if slices.Equal(first, lost(newSet(t, 8, "loss=5%"), 1)) || slices.Equal(first, lost(s, 1)) {
		t.Error("another seed, or the program's next QP, lost the same packets")
	}
}

func TestALostPacketPassesInTheEnd(t *testing.T) {
	s := newSet(t, 7, "loss=50%")
	qp, passed := s.NewQP(app), 0
	for range 1000 {
		if !s.Active().Packet(&qp, write(0), false, 0).Lost {
			passed++
		}
	}
	if passed < 400 || passed > 600 || s.List()[0].Hits != uint64(1000-passed) {
		t.Errorf("%d of 1,000 repetitions passed: %+v", passed, s.List())
	}
}

func TestNarrowing(t *testing.T) {
	for keys, want := range map[string]bool{
		"peer=h2": true, "peer=h1": false, "peer=h1,peer=192.0.2.2": true, "process=42": true, "process=43": false,
		"process=a_long_program_name": true, "process=a": false, "qp=17": true, "qp=18": false, "link=eth0": true, "link=eth1": false,
		"opcode=write": true, "opcode=send": false, "host=h2": false, "host=h2,host=h1": true, "nth=1": true, "nth=2": false,
	} {
		s := newSet(t, 1, "loss=100%,"+keys)
		qp := s.NewQP(app)
		if got := s.Active().Packet(&qp, write(0), false, 0).Lost; got != want {
			t.Errorf("%s: lost is %v", keys, got)
		}
	}
}

func TestNth(t *testing.T) {
	for nth, want := range map[string]string{"3": "..x...", "2-4": ".xxx..", "5-": "....xx"} {
		s, got := newSet(t, 1, "errno=ENOMEM,verb=reg_mr,nth="+nth), ""
		for range 6 {
			other, _ := s.Call(app, "ibv_alloc_pd")
			errno, _ := s.Call(app, "ibv_reg_mr")
			got += map[unix.Errno]string{0: ".", unix.ENOMEM: "x"}[errno+other]
		}
		if got != want || s.List()[0].Hits != uint64(strings.Count(want, "x")) {
			t.Errorf("nth=%s: %s, %+v", nth, got, s.List())
		}
	}
}

func TestRateQueuesMarksAndDrops(t *testing.T) {
	s := newSet(t, 1, "rate=8mbit")
	qp, size := s.NewQP(app), write(0).Size()+headerBytes
	for n := 1; ; n++ {
		fate := s.Active().Packet(&qp, write(wire.PSN(n)), false, time.Second)
		if queued := (n - 1) * size; fate.Lost != (queued > queueBytes) {
			t.Fatalf("behind %d bytes: %+v", queued, fate)
		} else if fate.Lost {
			return
		} else if fate.Marked != (queued > markBytes) || (fate.Delay-time.Duration(n*size)*time.Microsecond).Abs() > 10*time.Microsecond {
			t.Fatalf("behind %d bytes: %+v", queued, fate)
		}
	}
}

func TestTimes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSet(t, 1)
		var seen []string
		start := time.Now()
		note := func(what any) { seen = append(seen, fmt.Sprint(time.Since(start), " ", what)) }
		defer s.Watch(Watcher{
			Changed: func() { note(s.PortDown("eth0")) },
			Event:   func(event rdma.EventType, chosen func(Subject) bool) { note(fmt.Sprint(event, chosen(app))) },
		})()
		if err := errors.Join(s.Add("port-down,after=1s,for=2s", "event=PORT_ERR,after=2s", "rnr,after=4s"), s.Clear("rnr")); err != nil {
			t.Fatal(err)
		}
		time.Sleep(time.Minute)
		reports := s.List()
		if got := strings.Join(seen, ", "); got != "0s false, 0s false, 1s true, 2s 10 true, 2s true, 3s false" || s.Active() != nil {
			t.Error(got)
		}
		if len(reports) != 2 || reports[0].State != Ended || reports[0].Hits != 1 || reports[1].Hits != 1 {
			t.Errorf("%+v", reports)
		}
	})
}

func TestAddAndClear(t *testing.T) {
	s := newSet(t, 1, "loss=1%", "loss=2%", "delay=1ms", "rnr", "LOSS=1.0%")
	if err := s.Add("jitter=1ms", "jitter"); err == nil || names(s) != "loss=1% loss=2% delay=1ms rnr" {
		t.Fatalf("%v: %s", err, names(s))
	}
	if err := s.Clear("loss=3%"); !errors.Is(err, ErrNoSuchFault) {
		t.Errorf("clearing what is not set: %v", err)
	}
	for _, step := range [][2]string{{"delay=1000us", "loss=1% loss=2% rnr"}, {"Loss", "rnr"}, {"", ""}, {"", ""}} {
		if err := s.Clear(step[0]); err != nil || names(s) != step[1] {
			t.Errorf("after clearing %q: %v, %q", step[0], err, names(s))
		}
	}
	for n := range maxFaults + 1 {
		if err := s.Add(fmt.Sprint("rnr,nth=", n+1)); (err != nil) != (n == maxFaults) {
			t.Errorf("fault %d: %v", n+1, err)
		}
	}
}

func TestHistoryOutlastsTheFaults(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		s := newSet(t, 1, "delay=1ms,after=1s,for=1s", "partition,after=1h", "loss=100%,nth=3-5,qp=18")
		time.Sleep(3 * time.Second)
		if err := errors.Join(s.Clear("partition"), s.Clear("loss"), s.Add("loss=100%,nth=3-")); err != nil {
			t.Fatal(err)
		}
		var got []string
		for _, e := range s.History(nil) {
			got = append(got, fmt.Sprint(e.Fault, " ", e.Effect, " ", e.Began.Sub(start), " ", max(e.Ended.Sub(start), 0)))
		}
		// A loss of every packet from some point on cuts the path. The partition never began.
		want := []string{"loss=100%,qp=18,nth=3-5 hinders 0s 3s", "delay=1ms,after=1s,for=1s hinders 1s 2s", "loss=100%,nth=3- cuts 3s 0s"}
		if !slices.Equal(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
		if covering, all := len(s.History(&app)), len(s.ListAll()); covering != 2 || all != 4 {
			t.Errorf("%d cover QP 17 and there have been %d, want 2 and 4", covering, all)
		}
	})
}

package verbs_test

import (
	"flag"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/roced/roced/embedded"
	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

var deviceFlag = flag.String("device", "", "run TestHardware on this kernel `device`, and not in a guest")

// suite holds what every back end must do.
var suite = []struct {
	name string
	run  func(*rig)
}{
	{"Sizes", testSizes},
	{"IPv6", testIPv6},
	{"Immediate", testImmediate},
	{"Inline", testInline},
	{"GatherScatter", testGatherScatter},
	{"Fence", testFence},
	{"Atomics", testAtomics},
	{"AtomicWriteAndFlush", testAtomicWriteAndFlush},
	{"UC", testUC},
	{"UD", testUD},
	{"Multicast", testMulticast},
	{"ChainWraps", testChainWraps},
	{"ChainOverflows", testChainOverflows},
	{"NoAllocation", testNoAllocation},
	{"ConcurrentPosts", testConcurrentPosts},
	{"SRQ", testSRQ},
	{"WindowType1", testWindowType1},
	{"WindowType2", testWindowType2},
	{"RegistrationFaultsPagesIn", testRegistrationFaultsPagesIn},
	{"OnDemand", testOnDemand},
	{"Query", testQuery},
	{"Drain", testDrain},
	{"Reset", testReset},
	{"ResizeCQ", testResizeCQ},
	{"OverflowCQ", testOverflowCQ},
	{"Wait", testWait},
	{"WaitSolicited", testWaitSolicited},
	{"RemoteFaults", testRemoteFaults},
	{"LocalFaults", testLocalFaults},
	{"NoReceive", testNoReceive},
	{"NoPeer", testNoPeer},
	{"BadArguments", testBadArguments},
	{"Causes", testCauses},
	{"Busy", testBusy},
	{"UseAfterClose", testUseAfterClose},
	{"CloseDuringUse", testCloseDuringUse},
	{"ConcurrentControl", testConcurrentControl},
	{"ClosedQPLeavesNoCompletion", testClosedQPLeavesNoCompletion},
	{"Dial", testDial},
	{"Stream", testStream},
}

// A place is a device of a node.
type place struct {
	node *verbs.Node
	name string
}

func runSuite(t *testing.T, a, b place) {
	for _, test := range suite {
		t.Run(test.name, func(t *testing.T) { test.run(newRig(t, a, b)) })
	}
}

func openNode(t *testing.T, runDir string) *verbs.Node {
	node := must(verbs.OpenNode(runDir))(t)
	t.Cleanup(func() { testnet.Check(t, node.Close()) })
	return node
}

func TestRoced(t *testing.T) {
	for _, mode := range []string{"native", "generic", "off"} {
		t.Run(mode, func(t *testing.T) {
			a, b := testnet.Pair(t, testnet.Link{Queues: 2})
			a.Roced("--workers 2 --xdp-mode", mode)
			daemon := b.Roced("--workers 2 --xdp-mode", mode)
			runSuite(t, place{node: openNode(t, a.RunDir)}, place{node: openNode(t, b.RunDir)})
			if counters := daemon.Counters(); (counters["xdp_redirected"] > 0) != (mode != "off") || counters["icrc_errors"] > 0 {
				t.Errorf("in mode %s the counters are %v", mode, counters)
			}
		})
	}
}

func TestOneNode(t *testing.T) {
	host, _ := testnet.Pair(t, testnet.Link{MTU: 4200})
	host.Roced("--workers 2")
	here := place{node: openNode(t, host.RunDir)}
	runSuite(t, here, here)
}

func TestEmbedded(t *testing.T) {
	start := func(h *testnet.Host) (p place) {
		h.Do(func() { p.node = must(embedded.Start(embedded.Config{Interfaces: []string{"eth0"}}))(t) })
		t.Cleanup(func() { testnet.Check(t, p.node.Close()) })
		return p
	}
	a, b := testnet.Pair(t, testnet.Link{})
	runSuite(t, start(a), start(b))
}

// TestHardware runs the suite on the device that -device names. Without the flag
// it runs itself in a guest, where kernel rxe stands in for a NIC.
func TestHardware(t *testing.T) {
	if *deviceFlag != "" {
		nic := place{openNode(t, ""), *deviceFlag}
		if dev := must(nic.node.Open(nic.name))(t); !dev.Info().Hardware {
			t.Fatalf("%s is a device of roced, not of the kernel", nic.name)
		}
		runSuite(t, nic, nic)
		return
	}
	guest := testnet.NewGuest(t, testnet.VM{}, testnet.Link{})
	out := guest.Run(testnet.Quote(must(os.Executable())(t)), "-test.run TestHardware -test.v -device rxe0")
	t.Log(out)
	if passed := strings.Count(out, "\n    --- PASS: TestHardware/"); passed != len(suite) {
		t.Errorf("%d of %d tests passed", passed, len(suite))
	}
}

// TestLibibverbs runs the hardware back end on labs that stand in for NICs.
func TestLibibverbs(t *testing.T) {
	for nic, lacks := range map[string][]string{
		"connectx-6": {"resizing of SRQs"},
		"hns":        {"UC QPs", "UD QPs", "memory windows", "resizing of CQs", "resizing of SRQs", "room for 100 inline bytes"},
	} {
		t.Run(nic, func(t *testing.T) {
			host, lab := testnet.NewHost(t), "ROCED_LIBIBVERBS=1 rocectl lab --hosts 2 --nic "+nic+" --"
			out := host.Run(lab, testnet.Quote(must(os.Executable())(t)), "-test.run TestHardware -test.v -device rxe_roced0")
			var said []string
			for _, match := range regexp.MustCompile("this NIC has no (.*)").FindAllStringSubmatch(out, -1) {
				said = append(said, match[1])
			}
			slices.Sort(said)
			if strings.Count(out, "\n    --- PASS: TestHardware/") != len(suite) || !slices.Equal(slices.Compact(said), lacks) {
				t.Errorf("want all tests to pass, and the NIC to lack only %q:\n%s", lacks, out)
			}
			out = host.Run(lab, "bash -ec", testnet.Quote(`for test in {send,write,read}_{bw,lat} atomic_lat; do
				exec 3< <(rocectl lab exec h2 -- rocectl perf $test 2>&1); until [[ $line == *listening* ]]; do read -u 3 line; done; line=
				rocectl --json perf --verify --duration 20ms $test h2; wait $!; done`))
			if strings.Count(out, `"verified":true`) != 7 {
				t.Errorf("want seven verified runs of rocectl perf:\n%s", out)
			}
		})
	}
}

// withNode runs the tests beside a roced that ROCED_RUN_DIR leads to, which the examples use.
type withNode struct {
	*testing.M
	cleanups []func()
	failed   bool
}

func TestMain(m *testing.M) { testnet.Main(&withNode{M: m}) }

func (w *withNode) Run() int {
	flag.Parse()
	if *deviceFlag == "" {
		host, _ := testnet.Pair(w, testnet.Link{})
		host.Roced()
		testnet.Check(w, os.Setenv("ROCED_RUN_DIR", host.RunDir))
	}
	status := w.M.Run()
	for i := range w.cleanups {
		w.cleanups[len(w.cleanups)-1-i]()
	}
	if w.failed {
		return 1
	}
	return status
}

func (w *withNode) Helper()          {}
func (w *withNode) Cleanup(f func()) { w.cleanups = append(w.cleanups, f) }
func (w *withNode) Failed() bool     { return w.failed }

func (w *withNode) Logf(format string, args ...any) { fmt.Printf(format+"\n", args...) }

func (w *withNode) Errorf(format string, args ...any) {
	w.Logf(format, args...)
	w.failed = true
}

func (w *withNode) Fatalf(format string, args ...any) {
	w.Logf(format, args...)
	os.Exit(1) // the lab's janitor cleans up
}

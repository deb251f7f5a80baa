// Package trace holds --trace and rocectl report to transfers and programs whose figures are known.
package trace

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

func TestMain(m *testing.M) { testnet.Main(m) }

type event struct {
	Ph, Cat, Name string
	Pid, Tid, ID  int
	Ts, Dur       float64
	Args          struct {
		Name, Status, Peer string
		Bytes, Amount      uint64
		Unpolled           float64 `json:"unpolled_us"`
	}
}

type summary struct {
	Operations []struct {
		Op                   string
		Count, Failed, Bytes uint64
	}
	Traffic []struct {
		From, To        string
		Bytes, Messages uint64
	}
	Events []struct {
		Name          string
		Count, Amount uint64
	}
	Remarks  []struct{ Kind, Figure string }
	Programs []string
	LeftOut  []string `json:"left_out"`
}

// run is a traced command.
type run struct {
	h            *testnet.Host
	file, output string
	events       []event
	summary
}

func openDir(t *testing.T) string {
	dir := testnet.Dir(t)
	testnet.Check(t, os.Chmod(dir, 0o777))
	return dir
}

// traced runs a script as an ordinary user, under rocectl lab or rocectl run.
func traced(t *testing.T, h *testnet.Host, command, script string) *run {
	testnet.Product(t)
	r := &run{h: h, file: filepath.Join(openDir(t), "trace.json")}
	r.output = h.Run("cd /; exec", testnet.AsNobody, "rocectl", command, "--trace", r.file, "-- sh -ec", testnet.Quote(script))
	text, err := os.ReadFile(r.file)
	testnet.Check(t, err)
	if len(text) > 64<<20 {
		t.Errorf("the trace has %d bytes", len(text))
	}
	var file struct{ TraceEvents []event }
	testnet.Check(t, json.Unmarshal(text, &file))
	r.events = file.TraceEvents
	testnet.Check(t, json.Unmarshal([]byte(h.Run("rocectl report --json", r.file)), &r.summary))
	return r
}

func (r *run) find(matches func(event) bool) []event {
	return slices.DeleteFunc(slices.Clone(r.events), func(e event) bool { return !matches(e) })
}

func (r *run) amount(name string) (count, amount uint64) {
	for _, e := range r.Events {
		if e.Name == name {
			return e.Count, e.Amount
		}
	}
	return 0, 0
}

func perftest(command string) string {
	return fmt.Sprintf(`rocectl lab exec h2 -- %[1]s >/dev/null & until rocectl lab exec h2 -- ss -Hltn | grep -q 18515; do sleep .02; done; %[1]s h2 >/dev/null; wait; `, command)
}

func buildHabits(t *testing.T) string {
	return testnet.BuildC(t, "tests/trace/testdata/habits.c", "tests/check/testdata/rig.c -libverbs")
}

func TestTraceAgreesWithTheCounters(t *testing.T) {
	const messages, size = 1000, 10000
	r := traced(t, testnet.NewHost(t), "lab --hosts 2 --fault loss=1%,opcode=send --seed 1", perftest(fmt.Sprint("ib_send_bw -F -n ", messages, " -s ", size))+"rocectl stat -A --json")
	var counters []struct {
		Sends       uint64 `json:"rdma_sends"`
		Receives    uint64 `json:"rdma_recvs"`
		Retransmits uint64 `json:"retransmitted_pkts"`
	}
	testnet.Check(t, json.Unmarshal([]byte(regexp.MustCompile(`(?m)^\[.*`).FindString(r.output)), &counters))
	if got, want := fmt.Sprint(r.Operations, r.Traffic), fmt.Sprintf("[{SEND %d 0 %d}] [{h1 h2 %[2]d %[1]d}]", counters[0].Sends, messages*size); got != want {
		t.Errorf("the report has %s, want %s", got, want)
	}
	if _, packets := r.amount("retransmission"); packets != counters[0].Retransmits || packets == 0 {
		t.Errorf("the trace has %d retransmitted packets, and the counter %d", packets, counters[0].Retransmits)
	}
	for what, matches := range map[string]func(event) bool{
		"requests": func(e event) bool {
			return e.Cat == "request" && e.Args.Bytes == size && e.Args.Peer == "h2" && e.Args.Unpolled > 0
		},
		"polled arrivals":  func(e event) bool { return e.Cat == "arrival" && e.Args.Peer == "h1" && e.Args.Unpolled > 0 },
		"waits in a queue": func(e event) bool { return e.Name == "queued" },
		"arrows":           func(e event) bool { return e.Ph == "f" },
	} {
		if n := len(r.find(matches)); n != messages || counters[1].Receives != messages {
			t.Errorf("%d %s, and %d receives, want %d", n, what, counters[1].Receives, messages)
		}
	}
	for _, name := range []string{"loss=1%,opcode=send", "ibv_reg_mr", "ibv_modify_qp", "payload"} {
		if len(r.find(func(e event) bool { return e.Name == name })) == 0 {
			t.Errorf("no event is named %s", name)
		}
	}
	r.checkShape(t)
}

// checkShape holds a trace to what a viewer needs: slices of a row nest, and each end of an arrow lies in one.
func (r *run) checkShape(t *testing.T) {
	const rounding = 0.0005
	outer := map[int][]event{} // by row
	for _, e := range r.events {
		row := outer[e.Tid]
		within := func(o event) bool { return o.Ts <= e.Ts+rounding && e.Ts+e.Dur <= o.Ts+o.Dur+rounding }
		switch {
		case e.Ph == "X" && e.Cat != "":
			if len(row) > 0 && e.Ts < row[len(row)-1].Ts+row[len(row)-1].Dur {
				t.Fatalf("%+v overlaps %+v", e, row[len(row)-1])
			}
			outer[e.Tid] = append(row, e)
		case e.Ph == "X" || e.Ph == "s" || e.Ph == "f":
			if !slices.ContainsFunc(row, within) {
				t.Fatalf("%+v lies in no slice", e)
			}
		}
	}
}

func TestLongRunIsSampledAndCountedInFull(t *testing.T) {
	r := traced(t, testnet.NewHost(t), "lab --hosts 2", perftest("ib_write_bw -F -s 64 -n 500000"))
	kept, arrows := len(r.find(func(e event) bool { return e.Cat == "request" })), len(r.find(func(e event) bool { return e.Ph == "s" }))
	if fmt.Sprint(r.Operations) != "[{WRITE 500000 0 32000000}]" || kept < 2000 || kept > 32768 || arrows != kept {
		t.Errorf("%d requests with %d arrows are kept of %v", kept, arrows, r.Operations)
	}
	if len(r.LeftOut) != 1 || !strings.Contains(r.output, "leaves out the times of all but one in") {
		t.Errorf("it says that it leaves out %q:\n%s", r.LeftOut, r.output)
	}
	if len(r.Remarks) > 0 {
		t.Errorf("false remarks: %v", r.Remarks)
	}
}

func TestBandwidthTestDrawsNoRemark(t *testing.T) {
	if r := traced(t, testnet.NewHost(t), "lab --hosts 2", perftest("ib_write_bw -F")+perftest("ib_read_bw -F")); len(r.Remarks) > 0 || len(r.Traffic) != 2 {
		t.Errorf("the remarks are %v, on the traffic %v", r.Remarks, r.Traffic)
	}
}

func TestEachHabitDrawsItsRemark(t *testing.T) {
	for program, want := range map[string]string{
		"registers_each_buffer": `registration .*\d+%.* 802 registrations`,
		"waits_for_each":        `one-deep .*after (99|100)% of`,
		"signals_each":          `all-signalled It signalled 5000 of its 5000`,
		"posts_receives_late":   `rnr Its QPs waited \d+ times`,
		"sleeps_between_polls":  `unpolled .* for \d\d(\.\d)?ms or more`,
	} {
		t.Run(program, func(t *testing.T) {
			r := traced(t, testnet.NewHost(t), "lab", buildHabits(t)+" "+program)
			if got := fmt.Sprint(r.Remarks); len(r.Remarks) != 1 || !regexp.MustCompile(want).MatchString(got) {
				t.Errorf("the remarks are %s, want only %s", got, want)
			}
		})
	}
}

func TestRunTracesOnlyItsOwnCommand(t *testing.T) {
	h, _ := testnet.Pair(t, testnet.Link{})
	h.Roced("--group nogroup")
	program := buildHabits(t)
	r := traced(t, h, "run", "env -u ROCED_TRACE "+program+" waits_for_each; "+program+" does_one_of_each")
	if got, want := fmt.Sprint(r.Operations), "[{SEND 3 1 150} {READ 1 0 5000} {WRITE 1 0 3000} {fetch-add 1 0 8}]"; got != want || len(r.Programs) != 1 {
		t.Errorf("the operations of %q are %s, want %s", r.Programs, got, want)
	}
	unfinished, arrows := r.find(func(e event) bool { return e.Args.Status == "unfinished" }), r.find(func(e event) bool { return e.Ph == "s" })
	if len(unfinished) != 1 || len(arrows) != 5 {
		t.Errorf("%d requests are unfinished, and %d have an arrow", len(unfinished), len(arrows))
	}
	r.checkShape(t)
}

func TestPageInABrowser(t *testing.T) {
	const name = `<script>"\x1b&`
	link := filepath.Join(openDir(t), "<script>\"\x1b&")
	testnet.Check(t, os.Symlink("/usr/bin/rping", link))
	r := traced(t, testnet.NewHost(t), "lab --hosts 2", perftest("ib_write_lat -F -s 1024 -n 2000")+
		`rocectl lab exec h2 -- rping -s -C 1 & until rocectl cm -A | grep -q LISTEN; do sleep .02; done; `+testnet.Quote(link)+` -c -a 192.0.2.2 -C 1; wait`)
	if count, _ := r.amount("ESTABLISHED"); count == 0 || len(r.find(func(e event) bool { return strings.HasPrefix(e.Args.Name, "<script>\"\x1b& (PID") })) != 1 {
		t.Errorf("the trace lacks the connection, or its program's name: %v %q", r.Events, r.Programs)
	}
	page := filepath.Join(openDir(t), "report.html")
	if printed := r.h.Run("rocectl report", r.file, "-o", page); !regexp.MustCompile(`\nWRITE +4001 +0 +3.9MiB `).MatchString(printed) {
		t.Errorf("the report is:\n%s", printed)
	}
	// The host has no network, so all that shows is in the page.
	dom := r.h.Run("chromium --headless --no-sandbox --disable-gpu --no-first-run --disable-background-networking --disable-component-update",
		"--user-data-dir="+testnet.Dir(t), "--dump-dom file://"+page, "2>/dev/null")
	for _, want := range []string{
		`<td>WRITE</td><td>4001</td><td>0</td><td>3.9MiB</td>`, `(?s)<tr><th>h1</th>.*title="20480\d\d bytes in 200\d messages">2.0MiB<`,
		`(?s)id="bandwidth".*<svg.*>h2</text>.*id="sizes".*<svg.*>1.0KiB</text>.*id="latencies".*<svg.*s</text>.*id="waits".*<svg.*>on the wire</text>`,
		regexp.QuoteMeta(strings.NewReplacer("<", "&lt;", ">", "&gt;", "&", "&amp;").Replace(name)),
	} {
		if !regexp.MustCompile(want).MatchString(dom) {
			t.Errorf("no match for %s in the page", want)
		}
	}
	if regexp.MustCompile(`<script|src=|href=`).MatchString(dom) {
		t.Error("the page has a script, or needs another file")
	}
}

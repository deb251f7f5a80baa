package check

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

func TestRepeatsAreCountedAcrossProcesses(t *testing.T) {
	h, binary := hostWithRoced(t), buildPrograms(t)
	log := filepath.Join(openDir(t), "log")
	r := check(t, h, noLeaks, "-- sh -c", testnet.Quote(binary+" repeats 2>"+log+"; "+binary+" repeats"))
	r.expect(t, errorStatus, `^roced check: 1 error and 0 warnings\n +error \[post-refused\] in repeats \(.*others.c:\d+\), 200 times, by \S+ on \S+\n$`)
	logged, err := os.ReadFile(log)
	testnet.Check(t, err)
	if n := strings.Count(string(logged), "roced check: error:"); n != 1 || len(r.findings) != 1 || r.findings[0].Count != 200 {
		t.Errorf("printed %d times to the program's standard error, and the file has %+v", n, r.findings)
	}
}

func TestStatusAndSuppression(t *testing.T) {
	h, binary := hostWithRoced(t), buildPrograms(t)
	check(t, h, "--", binary, "repeats 3").expect(t, 3, "roced check: error:")
	check(t, h, "--check-suppress 'Leak, post_refused' --", binary, "repeats").expect(t, 0, `^$`)
	check(t, h, "-- sh -c 'exit 5'").expect(t, 5, `^$`)

	var r result
	r.output, r.status = h.Start("rocectl run --check-suppress leek -- true").Result()
	r.expect(t, 2, `no kind of finding is named "leek"; the kinds are .*leak`)
	r.output, r.status = h.Start("rocectl run --check-json /nowhere/findings -- echo ran").Result()
	r.expect(t, 1, `^rocectl: --check-json: .*/nowhere/findings: no such file`)
	r.output, r.status = h.Start("rocectl run --", binary, "repeats").Result()
	r.expect(t, 0, `^$`)
}

func TestLeaks(t *testing.T) {
	h, binary := hostWithRoced(t), buildPrograms(t)
	for argument, when := range map[string]string{"": "exit", "close": "ibv_close_device"} {
		check(t, h, "--", binary, "leaks", argument).expect(t, 0,
			"warning: a CQ is still alive at "+when+" .*\n.*"+lineOf(t, "the leaked CQs"), `0 errors and 1 warning\n.*3 times`)
	}
}

func TestProgramWithoutDebugInformation(t *testing.T) {
	h := hostWithRoced(t)
	binary := filepath.Join(testnet.Dir(t), "rig")
	h.Run("strip --strip-debug -o", binary, buildPrograms(t))
	check(t, h, noLeaks, "--", binary, "repeats").expect(t, errorStatus, `posted in repeats \(rig\+0x[0-9a-f]+\)`)
	h.Run("strip", binary)
	check(t, h, noLeaks, "--", binary, "repeats").expect(t, errorStatus, `posted in rig\+0x[0-9a-f]+\n`)
}

func TestStallsAreReportedWhileTheyLast(t *testing.T) {
	h, binary := hostWithRoced(t), buildPrograms(t)
	start := func(name string) *testnet.Proc { return h.Start("exec rocectl run --check --", binary, name) }
	rnr, early := start("endless_rnr"), start("endless_wait_for_rtr")
	rnr.Expect(`warning: the SEND .* is stalled: .* no receive posted \[rnr\]\n.*` + lineOf(t, "endless RNR"))
	rnr.Expect(`warning: QP \d+ keeps turning packets away: .* \[no-receive\]`)
	early.Expect(`warning: the SEND .* is stalled: .* is in RESET, not yet in RTR \[qp-not-ready\]\n.*` + lineOf(t, "endless wait"))
	early.Expect(`warning: QP \d+ keeps turning packets away: .* \[qp-not-ready\]`)
	for _, p := range []*testnet.Proc{rnr, early} {
		p.Signal(syscall.SIGTERM)
		if output, _ := p.Result(); !strings.Contains(output, "0 errors and 2 warnings") {
			t.Errorf("after SIGTERM:\n%s", output)
		}
	}
}

func TestAddressSanitizer(t *testing.T) {
	h := hostWithRoced(t)
	binary := "env ASAN_OPTIONS=detect_leaks=0 " + buildWith(t, h, "cc -fsanitize=address")
	freed := `(?s)\[stale-memory\].* freed in freed_inside_a_region \(\S*` + lineOf(t, "the free")
	check(t, h, noLeaks, "--", binary, "local_use_after_free").expect(t, errorStatus, `posted in .*`+lineOf(t, "the local use"), freed)
	check(t, h, noLeaks, "--", binary, "remote_use_after_free").expect(t, errorStatus, "WRITE_ONLY of 8 bytes", freed)
	check(t, h, noLeaks, "--", binary, "uses_received_data").expect(t, 0, `^$`)
}

func TestValgrindTakesReceivedDataAsInitialised(t *testing.T) {
	h, binary := hostWithRoced(t), buildPrograms(t)
	const valgrind = "-- valgrind -q --error-exitcode=7"
	check(t, h, noLeaks, valgrind, binary, "uses_received_data").expect(t, 0, `^$`)

	var r result
	r.output, r.status = h.Start("rocectl run", valgrind, binary, "uses_received_data and-more").Result()
	r.expect(t, 7)
	if n := strings.Count(r.output, "uninitialised"); n != 1 {
		t.Errorf("%d reports, want one for the byte that was not received:\n%s", n, r.output)
	}
}

// Each end has a checker of its own, as in two terminals.
func TestSeparateRuns(t *testing.T) {
	near, far := testnet.Pair(t, testnet.Link{})
	near.Roced("--group nogroup")
	far.Roced("--group nogroup")
	binary := buildPrograms(t)
	for serverHost, atClient := range map[*testnet.Host]string{near: `100 bytes at 0x\w+ \[key-range\]`, far: `remote access error \[peer-refused\]`} {
		dir := openDir(t)
		server := serverHost.Start(testnet.AsNobody, "rocectl run", noLeaks, "--", binary, "server", dir)
		check(t, near, noLeaks, "--", binary, "client", dir).expect(t, errorStatus, atClient+`\n.*`+lineOf(t, "the client's WRITE"))
		var r result
		r.output, r.status = server.Result()
		r.expect(t, errorStatus, `\[key-range\]\n.*`+lineOf(t, "the server's region"))
	}
}

func TestManualListsEveryKind(t *testing.T) {
	output, _ := hostWithRoced(t).Start("rocectl run --check-suppress none -- true").Result()
	kinds := strings.Split(regexp.MustCompile(`the kinds are (.*)`).FindStringSubmatch(output)[1], ", ")
	manual, err := os.ReadFile(testnet.Path(t, "docs/check.md"))
	testnet.Check(t, err)
	var listed []string
	for _, row := range regexp.MustCompile("(?m)^\\| (`[a-z][^|]*`) \\|").FindAllStringSubmatch(string(manual), -1) {
		listed = append(listed, strings.Split(strings.ReplaceAll(row[1], "`", ""), ", ")...)
	}
	slices.Sort(listed)
	if !slices.Equal(listed, kinds) {
		t.Errorf("the manual lists\n%q, and rocectl\n%q", listed, kinds)
	}
}

// checkInLab runs the server on h2 and the client on h1.
func checkInLab(t *testing.T, argument string) result {
	h, binary, dir := testnet.NewHost(t), buildPrograms(t), openDir(t)
	testnet.Product(t)
	file := filepath.Join(openDir(t), "findings.json")
	script := fmt.Sprintf("rocectl lab exec h2 -- %[1]s server %[2]s %[3]s & %[1]s client %[2]s %[3]s && wait", binary, dir, argument)
	return readFindings(t, file, h.Start("cd /; exec", testnet.AsNobody, "rocectl lab --hosts 2", noLeaks, "--check-json", file, "-- sh -c", testnet.Quote(script)))
}

func TestLabExplainsBothEnds(t *testing.T) {
	checkInLab(t, "").expect(t, errorStatus, `at 192.0.2.2 refused it: .* \[key-range\]\n.*`+lineOf(t, "the client's WRITE"),
		`went to the error state: .*\[key-range\]\n.*`+lineOf(t, "the server's region"))
}

// Its memory goes before its QPs do. That is neither a finding of its own nor a NAK to its peer.
func TestEndedProcessAnswersNothing(t *testing.T) {
	checkInLab(t, "ends").expect(t, errorStatus, `status 12 .* \[peer-failed\]`, `1 error and 0 warnings`)
}

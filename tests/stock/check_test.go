package stock

import (
	"regexp"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

// trueWarnings are the findings of --check that stock programs earn, each with the programs that do.
var trueWarnings = map[string]string{
	"leak":            `qperf|ib_send_bw|ib_atomic_lat`, // they exit with objects alive
	"in-use":          `qperf|fio`,                      // they destroy objects out of order
	"memlock":         `.`,                              // the tests leave ulimit -l at Linux's 8 MiB
	"no-such-qp":      `check-mpi`,                      // UCX may flush towards a rank that has finished
	"peer-failed":     `check-mpi`,
	"cm-rejected":     `check-mpi`, // of two ranks that connect to each other at once, libfabric rejects one
	"bad-argument":    `check-mpi`, // and that one may have given up already
	"cm-no-answer":    `.`,         // on a busy machine, a program may take half a second to answer
	"cm-not-accepted": `.`,
	"cm-event-unread": `.`,
	"buffer-changed":  `ucx_perftest`, // it marks its last put in the buffer of those before it
}

var finding = regexp.MustCompile(`(?s)roced check: (error|warning): [^\n]*\[(\S+)\]\n.*?process: (\S+)`)

// judgeFindings fails at any other finding.
func judgeFindings(t *testing.T, output string) {
	t.Helper()
	for _, f := range finding.FindAllStringSubmatch(output, -1) {
		programs, known := trueWarnings[f[2]]
		if f[1] == "error" || !known || !regexp.MustCompile(programs).MatchString(f[3]) {
			t.Errorf("a false alarm:\n%s", f[0])
		}
	}
}

func checkedPair(t *testing.T) (a, b end) {
	a, b = rocedPair(t, testnet.Link{})
	a.flags, b.flags = "--check", "--check"
	return a, b
}

func TestCheckRaisesNoFalseAlarm(t *testing.T) {
	a, b := checkedPair(t)
	runAll(t, a, b, commonPrograms()...)
	runAll(t, a, b, perftest("ib_write_bw", "-n 100"), perftest("ib_send_lat", "-n 100"))
	runMPI(t, testnet.NewHost(t), testnet.BuildMPI(t, checkMPI), "", "--check")
}

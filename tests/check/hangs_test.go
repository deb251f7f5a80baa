package check

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

type stall struct{ Program, Kind, Message string }

func stallsIn(t *testing.T, output string) []stall {
	var report struct{ Stalls []stall }
	if err := json.Unmarshal([]byte(output), &report); err != nil {
		t.Fatalf("%v:\n%s", err, output)
	}
	return report.Stalls
}

// All run at once, each under its own name, and why is asked about all of them together.
func TestEachHangIsExplained(t *testing.T) {
	h, binary, dir := hostWithRoced(t), buildPrograms(t), testnet.Dir(t)
	at := func(comment string) string { return `\n.*` + lineIn(t, "hangs.c", comment) + `\b` }
	hangs := []struct {
		program, kind, text string
		place               string // in the checker's finding
		onlyWhy             bool
	}{
		{"endless_rnr", "rnr", `the SEND with wr_id 7 on QP \d+ .* no receive posted`, "", false},
		{"endless_wait_for_rtr", "qp-not-ready", `the SEND with wr_id 7 .* is in RESET, not yet in RTR`, "", false},
		{"never_armed", "cq-not-armed", `the CQ of QP \d+ is not armed`, at("the wait for an event"), false},
		{"not_armed_again", "cq-not-armed", `holds 1 completion .* wr_id 7 .* not armed`, at("the wait for an event"), false},
		{"not_armed_in_poll", "cq-not-armed", `not armed`, at("the CQ with a channel"), false},
		{"not_armed_in_select", "cq-not-armed", `not armed`, "", false},
		{"not_armed_in_epoll", "cq-not-armed", `not armed`, "", false},
		{"armed_too_late", "cq-not-polled", `armed only afterwards`, "", false},
		{"does_not_poll", "cq-not-polled", `holds 1 completion that nobody polls`, "", true},
		{"cq_event_not_acked", "event-not-acked", `ibv_destroy_cq .* got 1 .* acknowledged 0 with ibv_ack_cq_events`, at("the destruction of the CQ"), false},
		{"async_event_not_acked", "event-not-acked", `ibv_destroy_qp .* ibv_ack_async_event`, "", false},
		{"rejection_not_acked", "event-not-acked", `rdma_destroy_id .* got 3 .* acknowledged 2`, "", false},
		{"send_dropped_by_reset", "work-dropped", `was reset, which dropped 1 signalled request, from wr_id 7`, at("the reset"), false},
		{"receive_dropped_by_destruction", "work-dropped", `was destroyed, which dropped 1 receive`, "", false},
		{"peer_has_gone", "no-such-qp", `waits for messages: QP \d+ on .* is gone`, "", true},
		{"request_not_read", "cm-not-accepted", `to 192.0.2.1:7001: the listener's event lies unread`, at("the listener"), false},
		{"request_not_answered", "cm-not-accepted", `neither rdma_accept nor rdma_reject`, "", false},
		{"host_does_not_answer", "cm-no-answer", `to 192.0.2.2:7003 has no answer`, at("the request for a connection"), false},
		{"rejection_not_read", "cm-event-unread", `REJECTED .* lies unread`, at("the request for a connection"), false},
	}
	start := func(name, program string) *testnet.Proc {
		return h.Start("cd", dir, "&& ln -s", binary, name, "&& exec rocectl run", noLeaks, "-- ./"+name, program)
	}
	idle := start("idles", "idles")
	idle.Expect("idle")
	if output := h.Run("rocectl why"); !strings.HasPrefix(output, "all is well") {
		t.Errorf("of an idle program, why says:\n%s", output)
	}
	var running []*testnet.Proc
	for i, hang := range hangs {
		running = append(running, start(fmt.Sprint("hang", i), hang.program))
	}
	var stalls []stall // of all looks, since the connection manager ends its waits after about a minute
	for i, hang := range hangs {
		matches := func(s stall) bool {
			return s.Program == fmt.Sprint("hang", i) && s.Kind == hang.kind && regexp.MustCompile(hang.text).MatchString(s.Message)
		}
		running[i].Until("why explains "+hang.program, func() bool {
			if !slices.ContainsFunc(stalls, matches) {
				stalls = append(stalls, stallsIn(t, h.Run("rocectl why --json"))...)
			}
			return slices.ContainsFunc(stalls, matches)
		})
	}
	for i, hang := range hangs {
		if !hang.onlyWhy {
			running[i].Expect(`roced check: warning: .*` + hang.text + `.*\[` + hang.kind + `\]` + hang.place)
		}
	}
	if output := h.Run("rocectl why"); strings.Count(output, "\n") > 20 || !strings.Contains(output, "more, which rocectl why --json lists") {
		t.Errorf("this does not fit on a screen:\n%s", output)
	}
	if slices.ContainsFunc(stalls, func(s stall) bool { return s.Program == "idles" }) || idle.Output() != "idle\n" {
		t.Errorf("a false alarm about the idle program:\n%s\n%+v", idle.Output(), stalls)
	}
	for i, p := range running {
		if hangs[i].onlyWhy && p.Output() != "" {
			t.Errorf("a false alarm about %s:\n%s", hangs[i].program, p.Output())
		}
		p.Signal(syscall.SIGTERM)
	}
	idle.Signal(syscall.SIGTERM)
}

// inLab runs a script as an ordinary user.
func inLab(t *testing.T, flags, script string) (r result) {
	testnet.Product(t)
	r.output, r.status = testnet.NewHost(t).Start("cd /; exec", testnet.AsNobody, "rocectl lab", flags, "-- sh -c", testnet.Quote(script)).Result()
	return r
}

// streaming starts a transfer from one host to another, and waits until its packets flow.
const streaming = `rocectl lab exec %[2]s -- ib_write_bw -F -D 100 %[3]s >/dev/null 2>&1 &
until rocectl lab exec %[2]s -- ss -Hltn | grep -q 18515; do sleep .05; done
rocectl lab exec %[1]s -- ib_write_bw -F -D 100 %[3]s %[2]s >/dev/null & client=$!
until rocectl stat qp --all-hosts | grep -Eq '^%[1]s .* sent_bytes +[0-9]{7}'; do sleep .05; done
`

func TestWhySeesEveryHostOfALab(t *testing.T) {
	script := fmt.Sprintf(streaming, "h3", "h4", "-u 22") + `rocectl fault add partition,host=h4 >/dev/null
		until rocectl why | grep -q 'has waited'; do :; done
		rocectl why; rocectl qp -A; rocectl res -A; rocectl stat -A --json; rocectl cm -A --json`
	inLab(t, "--hosts 4", script).expect(t, 0,
		`ib_write_bw \(PID \d+\) on h3: the WRITE with wr_id \d+ on QP \d+ has waited \d+\.\d s: QP \d+ of ib_write_bw \(PID \d+\) on h4 does not answer; `+
			`the cause is the injected fault partition,host=h4 \[injected\]`,
		`HOST +LINK +LQPN.*\nh3 .* RTS +192.0.2.4 .*\nh4 .* 192.0.2.3 `, `HOST +LINK +PID.*\nh3 .*ib_write_bw\nh4 `, `"host":"h1".*"host":"h4"`, `(?m)^\[\]$`)
}

func TestFaultsAreBlamedAndNamed(t *testing.T) {
	for _, fault := range []string{"partition", "port-down,host=h2", "loss=100%", "power-off,host=h2", "status=REM_ACCESS_ERR", "event=QP_FATAL,host=h2", "errno=EIO,verb=ibv_poll_cq"} {
		t.Run(fault, func(t *testing.T) {
			script := fmt.Sprintf(streaming, "h1", "h2", "") + "rocectl fault add " + fault + " >/dev/null; wait $client; true"
			inLab(t, "--hosts 2 "+noLeaks, script).expect(t, 0,
				`(?i)the cause is the injected fault `+regexp.QuoteMeta(fault), `0 errors`, `warning \[injected\]`)
		})
	}
	t.Run("cm-reject", func(t *testing.T) {
		inLab(t, "--hosts 2 --fault cm-reject "+noLeaks, "rping -c -a 192.0.2.2; true").expect(t, 0, `REJECTED.*the injected fault cm-reject \[injected\]`)
	})
	t.Run("a mistake is not excused", func(t *testing.T) {
		inLab(t, "--fault delay=1ms "+noLeaks, buildPrograms(t)+" peer_destroyed").expect(t, errorStatus, `was destroyed \[no-such-qp\]`)
	})
}

func TestRejectedConnection(t *testing.T) {
	inLab(t, "--hosts 2 "+noLeaks, "rping -c -a 192.0.2.2; true").expect(t, 0,
		`warning: the connection to 192.0.2.2:7174 failed with the event REJECTED: .*nothing listens on that port.*\[cm-rejected\]`, `by rping on h1`)
}

func TestQPOnAnSRQShowsItsDepth(t *testing.T) {
	inLab(t, "", `ibv_srq_pingpong -g 1 -q 1 -r 500 >/dev/null & until rocectl qp show | grep 'rq_queued *500'; do sleep .05; done`).
		expect(t, 0, `500 of 511, in an SRQ`)
}

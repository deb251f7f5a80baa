package stock

import (
	"fmt"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/tests/testnet"
)

// raise repeats a program, which checks its own results, until it has moved each of the counters.
func raise(t *testing.T, e end, program string, counters ...string) {
	before := e.node.Counters()
	for _, name := range counters {
		testnet.Eventually(t, name+" to rise", func() bool {
			if e.node.Counter(name) > before[name] {
				return true
			}
			e.start(program).Wait()
			return e.node.Counter(name) > before[name]
		})
	}
}

// Each mechanism that exists only for speed has a counter, and here the real library meets the real worker in it.
func TestMechanismsAreUsed(t *testing.T) {
	a, waiting := rocedAlone(t), buildCheck(t, "waiting")
	for _, c := range []struct{ counter, program string }{
		{"worker_yields", waiting + " short-sends"},
		{"copied_sends", waiting + " short-sends"},
		{"inline_recvs", waiting + " short-sends"},
		{"small_path_pkts", waiting + " writes"},
		{"acks_spared", waiting + " writes"},
		{"sent_run_pkts", waiting + " writes"},
		{"rcvd_run_pkts", waiting + " writes"},
		{"lent_payloads", waiting + " writes"},
		{"quiet_events", waiting + " epoll-names-each-event-once"},
		{"quiet_events", waiting + " epoll-set-changes"},
	} {
		t.Run(c.counter, func(t *testing.T) { raise(t, a.in(t), c.program, c.counter) })
	}
}

func TestWaiting(t *testing.T) {
	a, waiting := rocedAlone(t), buildCheck(t, "waiting")
	a.start(waiting, "arming-beside-a-sleeper").Wait()
	if quiet := a.node.Counter("quiet_events"); quiet != 0 {
		t.Errorf("%d events were left for a loop that was asleep", quiet)
	}
	runChecks(t, a, waiting, "yields-once-for-each-pass epoll-names-each-event-once epoll-misses-no-other-descriptor "+
		"epoll-without-timeout-yields epoll-number-is-used-again signal-interrupts-epoll")
	expectNoClients(t, a)
}

// onOneCore returns a wrapper that keeps a command to the first core that the test may use.
func onOneCore(t *testing.T) string {
	var allowed unix.CPUSet
	testnet.Check(t, unix.SchedGetaffinity(0, &allowed))
	core := 0
	for !allowed.IsSet(core) {
		core++
	}
	return fmt.Sprint("taskset -c ", core, " ")
}

func TestWaitingBesideABusyProcess(t *testing.T) {
	pin := onOneCore(t)
	host, _ := testnet.Pair(t, testnet.Link{})
	a := end{Host: host, node: host.RocedUnder(pin, "--group nogroup")}
	spinner := host.Start("exec timeout 120", pin, "sh -c 'while :; do :; done'")
	defer spinner.Kill()
	raise(t, a, pin+buildCheck(t, "waiting")+" short-sends", "yield_backoffs", "thread_wakeups")
}

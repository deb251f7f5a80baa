package testnet

import (
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A Proc is a script that runs in a host or a guest. It is killed when the test ends.
// If the test has failed by then, its output goes to the test's log.
type Proc struct {
	// PID is the script's process, which is the command itself if the script is just one.
	// It is 0 in a guest.
	PID int

	t      T
	name   string
	signal func(syscall.Signal)
	shown  bool // the output has been handed to the test, or logged
	*outcome
}

// outcome is filled in while a script runs.
type outcome struct {
	done   chan struct{}
	status int // valid once done is closed
	output buffer
}

type buffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *buffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (p *Proc) exit(status int) {
	p.status = status
	close(p.done)
}

func (p *Proc) cleanUp() {
	p.Kill()
	if out := p.Output(); p.t.Failed() && !p.shown && out != "" {
		p.t.Logf("%s:\n%s", p.name, excerpt(out))
	}
}

// excerpt keeps the start and the end of a long output.
func excerpt(out string) string {
	const keep = 6 << 10
	if len(out) <= 2*keep {
		return out
	}
	return out[:keep] + "\n[...]\n" + out[len(out)-keep:]
}

func (p *Proc) fail(why string) {
	p.t.Helper()
	p.shown = true
	p.t.Fatalf("%s: %s\n%s", p.name, why, excerpt(p.Output()))
}

// Output returns what has been written so far to standard output and standard error.
func (p *Proc) Output() string {
	p.output.mu.Lock()
	defer p.output.mu.Unlock()
	return p.output.text.String()
}

// Running reports whether the script has yet to end.
func (p *Proc) Running() bool {
	select {
	case <-p.done:
		return false
	default:
		return true
	}
}

// Done is closed when the script has ended.
func (p *Proc) Done() <-chan struct{} { return p.done }

// Signal signals the script's process group.
func (p *Proc) Signal(sig syscall.Signal) {
	if p.Running() {
		p.signal(sig)
	}
}

// Kill sends SIGKILL, and waits for the end.
func (p *Proc) Kill() {
	p.t.Helper()
	p.Signal(syscall.SIGKILL)
	p.Result()
}

// Result waits for the end, and returns the output and the exit status (128 + N after signal N).
func (p *Proc) Result() (output string, status int) {
	p.t.Helper()
	select {
	case <-p.done:
	case <-time.After(Patience):
		p.fail("still running after " + Patience.String())
	}
	return p.Output(), p.status
}

// Wait waits for the end, fails the test unless the status is 0, and returns the output.
func (p *Proc) Wait() string {
	p.t.Helper()
	out, status := p.Result()
	if status != 0 {
		p.fail(fmt.Sprint("exit status ", status))
	}
	return out
}

// Until waits for cond to hold, and fails the test at once if the script ends first.
func (p *Proc) Until(what string, cond func() bool) {
	p.t.Helper()
	Eventually(p.t, what+" ("+p.name+")", func() bool {
		running, holds := p.Running(), cond()
		if !running && !holds {
			p.fail(fmt.Sprintf("exit status %d while the test waited for %s", p.status, what))
		}
		return holds
	})
}

// Expect waits until the output matches a regular expression, and returns the submatches.
func (p *Proc) Expect(pattern string) (match []string) {
	p.t.Helper()
	re := regexp.MustCompile(pattern)
	p.Until("the output "+strconv.Quote(pattern), func() bool {
		match = re.FindStringSubmatch(p.Output())
		return match != nil
	})
	return match
}

// Usage is what a process holds and has used.
type Usage struct {
	CPU         time.Duration // user and system
	Resident    int           // bytes
	Private     int           // the bytes of Resident that are neither files nor shared memory
	Descriptors int
}

// Usage reads the process's use of the machine. It does not work in a guest.
func (p *Proc) Usage() Usage {
	p.t.Helper()
	dir := fmt.Sprint("/proc/", p.PID)
	statm, err := os.ReadFile(dir + "/statm")
	Check(p.t, err)
	var size, resident, shared int
	_, err = fmt.Sscan(string(statm), &size, &resident, &shared)
	Check(p.t, err)
	fds, err := os.ReadDir(dir + "/fd")
	Check(p.t, err)
	return Usage{
		CPU:      p.cpuTime(),
		Resident: resident * os.Getpagesize(), Private: (resident - shared) * os.Getpagesize(),
		Descriptors: len(fds),
	}
}

func (p *Proc) cpuTime() time.Duration {
	p.t.Helper()
	const schedClock = 2 // as in clock_getcpuclockid(3)
	var used unix.Timespec
	Check(p.t, unix.ClockGettime(int32(^p.PID<<3|schedClock), &used))
	return time.Duration(used.Nano())
}

package lab

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A command shares its client's process group. A signal to the group, such as Ctrl-C, reaches it directly, and must not
// be passed on too: many programs take a second one as an order to skip their cleaning up. A signal to the client
// alone must be passed on. A process cannot tell the two apart, so the client keeps a second process, the probe, in the group,
// and asks whether that got the signal too.

const (
	// probeWait is how long the probe gives a signal to arrive, once it is asked.
	probeWait = 50 * time.Millisecond
	// probeMemory is how long it keeps one that it is not asked about.
	probeMemory = 3 * time.Second
)

// signalled says that the client got a signal.
type signalled struct {
	Signal  syscall.Signal
	ToGroup bool // it was sent to the client's whole process group
}

// passTo gives a command the signal, unless it has had it as a member of the client's group.
func (s signalled) passTo(pid, clientGroup int) {
	switch group, err := unix.Getpgid(pid); {
	case err != nil: // it has ended
	case !s.ToGroup:
		_ = unix.Kill(pid, s.Signal)
	case group != clientGroup:
		_ = unix.Kill(-group, s.Signal)
	}
}

// ownSignals are not passed on: they are about the client itself, or stop it, which the keeper sees.
var ownSignals = []syscall.Signal{unix.SIGCHLD, unix.SIGPIPE, unix.SIGURG, unix.SIGTSTP, unix.SIGTTIN, unix.SIGTTOU, unix.SIGSTOP, unix.SIGKILL}

// notify leaves alone the signals that this process was started with ignored, as the command is too.
func notify(c chan<- os.Signal) {
	const lastSignal = 64
	for sig := syscall.Signal(1); sig <= lastSignal; sig++ {
		if !signal.Ignored(sig) && !slices.Contains(ownSignals, sig) {
			signal.Notify(c, sig)
		}
	}
}

// probeSignals reads the numbers of signals until its input closes, and answers each with 1 if it got that signal, or 0.
func probeSignals() error {
	caught := make(chan os.Signal, 16)
	notify(caught)
	var mu sync.Mutex
	seen := map[syscall.Signal][]time.Time{}
	go func() {
		for sig := range caught {
			mu.Lock()
			seen[sig.(syscall.Signal)] = append(seen[sig.(syscall.Signal)], time.Now())
			mu.Unlock()
		}
	}()
	take := func(sig syscall.Signal) bool {
		mu.Lock()
		defer mu.Unlock()
		times := slices.DeleteFunc(seen[sig], func(at time.Time) bool { return time.Since(at) > probeMemory })
		seen[sig] = times[min(len(times), 1):]
		return len(times) > 0
	}
	// The first answer, to no question, says that the probe is ready.
	for message := []byte{0}; ; {
		_, _ = os.Stdout.Write(message) // if the client has gone, the input closes
		if n, _ := os.Stdin.Read(message); n == 0 {
			return nil
		}
		sig := syscall.Signal(message[0])
		message[0] = 0
		// Steps, and not a deadline, so that time for which this process did not run counts for little.
		for range probeWait / time.Millisecond {
			if take(sig) {
				message[0] = 1
				break
			}
			time.Sleep(time.Millisecond)
		}
	}
}

// signals are those that a client gets while its command runs.
type signals struct {
	own       chan os.Signal
	probe     *exec.Cmd
	questions io.Writer
	answers   io.Reader
	done      chan struct{}
}

func catchSignals() (s *signals, err error) {
	s = &signals{own: make(chan os.Signal, 16), probe: part(probeName), done: make(chan struct{})}
	s.questions, err = s.probe.StdinPipe()
	if err == nil {
		s.answers, err = s.probe.StdoutPipe()
	}
	if err == nil {
		err = s.probe.Start()
	}
	if err != nil {
		return nil, fmt.Errorf("start %s: %w", probeName, err)
	}
	s.answer()
	notify(s.own)
	return s, nil
}

// answer is no if the probe has gone, so that every signal is then passed on.
func (s *signals) answer() bool {
	message := []byte{0}
	_, _ = s.answers.Read(message)
	return message[0] == 1
}

// stop ends the forwarding. The signals stay caught, so that a late one does not cut short what the client has left to do.
func (s *signals) stop() {
	close(s.done)
	_ = s.probe.Process.Kill()
	_ = s.probe.Wait()
}

// forward reports each signal, until stop. Call it when the command has started.
func (s *signals) forward(report func(signalled)) {
	// Those that wait already may have come before the command had joined the group.
	for early := len(s.own); ; early-- {
		select {
		case <-s.done:
			return
		case caught := <-s.own:
			sig := caught.(syscall.Signal)
			_, _ = s.questions.Write([]byte{byte(sig)}) // as for the answer
			report(signalled{sig, s.answer() && early <= 0})
		}
	}
}

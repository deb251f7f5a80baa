package lab

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A command shares its client's process group. A signal to the group, such as Ctrl-C, reaches it directly, and must not
// be passed on too: many programs take a second one as an order to skip their cleaning up. A signal to the client
// alone must be passed on. A process cannot tell the two apart, so the client keeps a witness in the group,
// which reports the signals that it gets.

// witnessDelay is how far apart the client and its witness may notice one signal.
const witnessDelay = 200 * time.Millisecond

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

// notify leaves alone the signals that this process was started with ignored, as the command is too.
func notify(c chan<- os.Signal) {
	for _, sig := range []syscall.Signal{unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM, unix.SIGUSR1, unix.SIGUSR2, unix.SIGALRM, unix.SIGWINCH} {
		if !signal.Ignored(sig) {
			signal.Notify(c, sig)
		}
	}
}

// witness writes a zero when it is ready, and then the number of each signal, until its input closes.
func witness() error {
	caught := make(chan os.Signal, 16)
	notify(caught)
	go func() {
		for number := byte(0); ; number = byte((<-caught).(syscall.Signal)) {
			_, _ = os.Stdout.Write([]byte{number}) // if the client has gone, the input closes
		}
	}()
	_, err := io.Copy(io.Discard, os.Stdin)
	return err
}

// signals are those that a client gets while its command runs.
type signals struct {
	own     chan os.Signal
	witness *exec.Cmd
	reports io.Reader
	done    chan struct{}
}

func catchSignals() (*signals, error) {
	s := &signals{own: make(chan os.Signal, 16), witness: part(witnessName), done: make(chan struct{})}
	_, err := s.witness.StdinPipe()
	if err == nil {
		s.reports, err = s.witness.StdoutPipe()
	}
	if err == nil {
		err = s.witness.Start()
	}
	if err != nil {
		return nil, fmt.Errorf("start %s: %w", witnessName, err)
	}
	_, _ = s.reports.Read(make([]byte, 1)) // without a witness, every signal is passed on
	notify(s.own)
	return s, nil
}

// stop ends the forwarding. The signals stay caught, so that a late one does not cut short what the client has left to do.
func (s *signals) stop() {
	close(s.done)
	_ = s.witness.Process.Kill()
	_ = s.witness.Wait()
}

// forward reports each signal once, until stop. Call it when the command has started.
func (s *signals) forward(report func(signalled)) {
	// These may have come before the command had joined the group.
	for len(s.own) > 0 {
		report(signalled{Signal: (<-s.own).(syscall.Signal)})
	}
	witnessed := make(chan syscall.Signal, 16)
	go func() {
		for number := make([]byte, 1); ; {
			if _, err := s.reports.Read(number); err != nil {
				return
			}
			select {
			case witnessed <- syscall.Signal(number[0]):
			case <-s.done:
			}
		}
	}()
	seen := map[syscall.Signal]time.Time{} // by the witness, and not yet by the client
	for {
		select {
		case <-s.done:
			return
		case sig := <-witnessed:
			seen[sig] = time.Now()
		case caught := <-s.own:
			sig := caught.(syscall.Signal)
			timeout := time.After(witnessDelay)
			for waiting := true; waiting && time.Since(seen[sig]) > witnessDelay; {
				select {
				case other := <-witnessed:
					seen[other] = time.Now()
				case <-timeout:
					waiting = false
				}
			}
			report(signalled{sig, time.Since(seen[sig]) <= witnessDelay})
			delete(seen, sig)
		}
	}
}

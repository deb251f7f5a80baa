package session

import (
	"errors"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// A session waits for its next command in the runtime's poller, which needs no
// thread. A busy one uses blocking system calls instead, which halves the cost of
// a command, and holds a thread and a P while it waits.

// MaxBlocking is how many sessions at a time may use blocking system calls.
const MaxBlocking = 4

const (
	// A session is busy after busyCommands commands in quick succession, and until it has had none for busyGap.
	busyCommands = 8
	busyGap      = 25 * time.Millisecond
	// The runtime preempts a goroutine that it has not rescheduled for 10 ms, which costs far more than a yield.
	yieldInterval = 8 * time.Millisecond
)

// activity follows how busy a session is.
type activity struct {
	lastCommand, lastYield time.Time
	commands               int
}

// noteCommand switches a busy session to blocking system calls.
func (s *Session) noteCommand() {
	now := time.Now()
	if now.Sub(s.lastCommand) > busyGap {
		s.commands = 0
	}
	s.lastCommand = now
	s.commands++
	switch {
	case s.sock.Blocking():
		if now.Sub(s.lastYield) >= yieldInterval {
			s.lastYield = now
			runtime.Gosched()
		}
	case s.commands > busyCommands && !s.Local:
		s.commands = 0
		if s.server.blocking.Add(1) > MaxBlocking || s.sock.SetBlocking(true, unix.NsecToTimeval(int64(busyGap))) != nil && !s.sock.Blocking() {
			s.server.blocking.Add(-1)
		}
	}
}

// retry runs a transfer. If a blocking one times out, it goes on in the poller.
func (s *Session) retry(transfer func() error) error {
	for {
		err := transfer()
		if !errors.Is(err, unix.EAGAIN) {
			return err
		}
		_ = s.sock.SetBlocking(false, unix.Timeval{}) // out of descriptors, it keeps the thread and tries again
		if !s.sock.Blocking() {
			s.server.blocking.Add(-1)
		}
	}
}

// releaseThread lets another session block, once this one has ended.
func (s *Session) releaseThread() {
	if s.sock.Blocking() {
		s.server.blocking.Add(-1)
	}
}

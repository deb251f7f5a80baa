package uverbs

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/yield"
)

// MaxAttended is how many sessions at a time may wait for commands on threads of their own.
const MaxAttended = 4

const (
	// A session is given a thread after this many commands in quick succession,
	busyCommands = 8
	// and gives it back after this long without one.
	busyGap = 25 * time.Millisecond
)

// pace follows how busy a session is.
type pace struct {
	last     time.Time
	commands int
}

// attend takes a busy session out of the runtime's poller, which halves the cost of a command.
func (s *session) attend() {
	now := time.Now()
	if s.commands++; now.Sub(s.last) > busyGap {
		s.commands = 0
	}
	if s.last = now; s.sock.Blocking() {
		yield.InPlace()
		return
	}
	if s.commands < busyCommands || s.local {
		return
	}
	s.commands = 0
	if s.server.attended.Add(1) <= MaxAttended {
		_ = s.sock.SetBlocking(true, unix.NsecToTimeval(int64(busyGap))) // or else it stays in the poller
	}
	if !s.sock.Blocking() {
		s.server.attended.Add(-1)
	}
}

// rest puts the session back in the poller.
func (s *session) rest() {
	if s.sock.Blocking() {
		_ = s.sock.SetBlocking(false, unix.Timeval{}) // out of descriptors, it keeps the thread and tries again
		if !s.sock.Blocking() {
			s.server.attended.Add(-1)
		}
	}
}

// patiently runs a transfer, and goes on waiting in the poller if it outlasts the thread's patience.
func (s *session) patiently(transfer func() error) error {
	for {
		err := transfer()
		if !errors.Is(err, unix.EAGAIN) {
			return err
		}
		s.rest()
	}
}

// leave gives the thread's place back when the session ends.
func (s *session) leave() {
	if s.sock.Blocking() {
		s.server.attended.Add(-1)
	}
}

package session

import (
	"errors"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/ipc"
)

// A session waits for its next command in the runtime's poller, which needs no
// thread. A busy one uses blocking system calls instead, which halves the cost of
// a command, and holds a thread and a P while it waits. That thread keeps to the client's core.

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
	core                   int       // the client's, plus 1; 0 if it has not told
	thread                 *affinity // of the goroutine that serves the connection now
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
			s.thread.release()
			runtime.Gosched()
		}
		s.server.Counters.BlockingCommands.Add(1)
		if s.core > 0 && s.thread.set(s.core-1) {
			s.server.Counters.Moves.Add(1)
		}
	case s.commands > busyCommands && !s.Local:
		s.commands = 0
		if s.server.blocking.Add(1) > MaxBlocking || s.sock.SetBlocking(true, unix.NsecToTimeval(int64(busyGap))) != nil && !s.sock.Blocking() {
			s.server.blocking.Add(-1)
		}
	}
}

// noteCore reports whether a message is an abi.CmdNoteCore, and takes it if so.
func (s *Session) noteCore(msg []byte) bool {
	var note struct{ Command, Core uint32 }
	if !ipc.Leads(msg, abi.CmdNoteCore) || abi.Unmarshal(msg, &note) != nil {
		return false
	}
	s.core = int(note.Core) + 1
	return true
}

// retry runs a transfer. If a blocking one times out, it goes on in the poller.
func (s *Session) retry(transfer func() error) error {
	for {
		err := transfer()
		if !errors.Is(err, unix.EAGAIN) {
			return err
		}
		s.thread.release()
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

package session

import (
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
)

// A client's threads share one connection, so a command that waits for a neighbour or for pages
// would hold up them all. Such a command goes on in the background: it keeps its goroutine, a new
// one serves the connection, and the client is told to repeat the command until its outcome is there.

const (
	// A command goes to the background when it has waited for one to two of these.
	slowTick = 2 * time.Millisecond
	// Past this many, a command holds up its connection.
	maxBackground = 256
)

// ErrRepeat tells a client to send the same command again in a moment.
var ErrRepeat = abi.Errorf(unix.EINPROGRESS, "the command is waiting; repeat it")

type outcome struct {
	data []byte
	err  error
}

type slowCommands struct {
	mu       sync.Mutex
	waiting  *Call // the command that holds up the connection
	overdue  bool  // it did so at the last tick too
	ticking  bool
	outcomes map[string]outcome // by message
}

// Meanwhile runs work, which may wait for long, and lets the file's other commands run until it returns.
func (c *Call) Meanwhile(work func() error) error {
	s := c.session
	s.file.using.Add(1)
	s.file.mu.Unlock()
	s.beginWait(c)
	err := work()
	s.endWait(c)
	s.file.mu.Lock()
	s.file.using.Done()
	return err
}

// beginWait leaves a running timer alone, since setting one costs more than most commands do.
func (s *Session) beginWait(c *Call) {
	p := &s.slow
	p.mu.Lock()
	defer p.mu.Unlock()
	if c.background {
		return
	}
	p.waiting, p.overdue = c, false
	if !p.ticking {
		p.ticking = true
		time.AfterFunc(slowTick, s.tick)
	}
}

func (s *Session) endWait(c *Call) {
	p := &s.slow
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.waiting == c {
		p.waiting = nil
	}
}

func (s *Session) tick() {
	p := &s.slow
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.waiting == nil || len(p.outcomes) == maxBackground:
		p.ticking = false
	case !p.overdue:
		p.overdue = true
		time.AfterFunc(slowTick, s.tick)
	default:
		if p.outcomes == nil {
			p.outcomes = map[string]outcome{}
		}
		p.outcomes[string(p.waiting.Msg)] = outcome{err: ErrRepeat}
		p.waiting.background = true
		p.waiting, p.ticking = nil, false
		go s.serve(ErrRepeat)
	}
}

// command runs a command, or gives the outcome of the background command that it repeats.
func (s *Session) command(c *Call) ([]byte, error) {
	p := &s.slow
	p.mu.Lock()
	result, repeated := p.outcomes[string(c.Msg)]
	if repeated && result.err != ErrRepeat { //nolint:errorlint // only this one value stands for no outcome yet
		delete(p.outcomes, string(c.Msg))
	}
	p.mu.Unlock()
	if repeated {
		return result.data, result.err
	}
	data, err := s.file.run(s.view, c)
	if c.background {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.outcomes[string(c.Msg)] = outcome{data, err}
	}
	return data, err
}

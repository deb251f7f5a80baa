package session

import (
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/ipc"
)

// A client's threads share one connection, so a command that waits for a neighbour or for pages
// would hold up them all. Such a command is parked: it keeps its goroutine, a new one serves the
// connection, and the client is told to repeat the command until its outcome is there.

const (
	// A command is parked when it has waited for one to two of these.
	parkingTick = 2 * time.Millisecond
	// Past this many, a command holds up its connection.
	maxParked = 256
)

// ErrRepeat tells a client with abi.FeatureRepeats to send the same command again in a moment.
var ErrRepeat = abi.Errorf(unix.EINPROGRESS, "the command is waiting; repeat it")

type outcome struct {
	data []byte
	err  error
}

type parking struct {
	mu      sync.Mutex
	waiting *Call // the command that holds up the connection
	overdue bool  // it did so at the last tick too
	ticking bool
	parked  map[string]outcome // by message
}

// Meanwhile runs work, which may wait for long, and lets the file's other commands run until it returns.
func (c *Call) Meanwhile(work func() error) error {
	s := c.session
	if s == nil || s.Accepted&abi.FeatureRepeats == 0 {
		return work()
	}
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
	p := &s.parking
	p.mu.Lock()
	defer p.mu.Unlock()
	if c.parked {
		return
	}
	p.waiting, p.overdue = c, false
	if !p.ticking {
		p.ticking = true
		time.AfterFunc(parkingTick, s.tick)
	}
}

func (s *Session) endWait(c *Call) {
	p := &s.parking
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.waiting == c {
		p.waiting = nil
	}
}

func (s *Session) tick() {
	p := &s.parking
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.waiting == nil || len(p.parked) == maxParked:
		p.ticking = false
	case !p.overdue:
		p.overdue = true
		time.AfterFunc(parkingTick, s.tick)
	default:
		if p.parked == nil {
			p.parked = map[string]outcome{}
		}
		p.parked[string(p.waiting.Msg)] = outcome{err: ErrRepeat}
		p.waiting.parked = true
		p.waiting, p.ticking = nil, false
		go s.serve(ErrRepeat)
	}
}

// command runs a command, or gives the outcome of the parked one that it repeats.
func (s *Session) command(c *Call) ([]byte, error) {
	if ipc.Leads(c.Msg, abi.CmdCommandPage) {
		return nil, s.makePage(c)
	}
	p := &s.parking
	p.mu.Lock()
	result, repeated := p.parked[string(c.Msg)]
	if repeated && result.err != ErrRepeat { //nolint:errorlint // only this one value stands for no outcome yet
		delete(p.parked, string(c.Msg))
	}
	p.mu.Unlock()
	if repeated {
		return result.data, result.err
	}
	data, err := s.file.run(s.view, c)
	if c.parked {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.parked[string(c.Msg)] = outcome{data, err}
	}
	return data, err
}

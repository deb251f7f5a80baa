package abi

import (
	"sync/atomic"
	"time"
)

// CommandPageBytes is the size of a CommandPage.
const CommandPageBytes = 4096

// CommandPage carries a busy connection's messages in place of its socket, at half the cost.
// The methods are the daemon's end. The client can rewrite the page at any moment.
type CommandPage struct {
	state  atomic.Uint32 // a futex
	length atomic.Uint32 // of the command, and then of the reply; 0 if that comes by the socket
	core   atomic.Uint32 // on which the client gave its last command
	data   [CommandPageBytes - 12]byte
}

// The states of a CommandPage. Either side may close one that is open.
const (
	pageClosed  = iota // the daemon reads the socket
	pageOpen           // it waits on the page
	pageCommand        // the client has put a command there, and looks for the reply
	pageAwaited        // it has gone to sleep on the socket instead
)

// OpenCommandPage views a mapping as a page.
func OpenCommandPage(mem []byte) *CommandPage { return view[CommandPage](mem) }

// Core returns where the client last was.
func (p *CommandPage) Core() int { return int(p.core.Load()) }

// Await copies the next command of an open page to buf. It returns nil if the page is closed, or has been silent for patience.
func (p *CommandPage) Await(buf []byte, patience time.Duration) []byte {
	if p.state.Load() == pageOpen {
		waitFutex(&p.state, pageOpen, patience)
	}
	if p.state.CompareAndSwap(pageOpen, pageClosed) || p.state.Load() == pageClosed {
		return nil
	}
	return buf[:copy(buf, p.data[:min(int(p.length.Load()), len(p.data))])]
}

// Reply answers the last message, however that came, and leaves the page open or closed.
// It reports false if the reply has to follow on the socket, as a nil one always has.
func (p *CommandPage) Reply(reply []byte, open bool) bool {
	if len(reply) > len(p.data) {
		reply = nil
	}
	p.length.Store(uint32(copy(p.data[:], reply)))
	next := uint32(pageClosed)
	if open {
		next = pageOpen
	}
	return p.state.Swap(next) == pageCommand && reply != nil
}

package engine

import (
	"github.com/roced/roced/dataplane/internal/fifo"
	"github.com/roced/roced/dataplane/internal/memory"
	"github.com/roced/roced/dataplane/internal/transport"
)

// A Copy is what one client's QPs have staged in one phase of a step. It blocks for as long
// as the client's pages do. Mostly it ends within the step. If it is late, the engine goes on
// without that client, and keeps its datagrams until the copy has ended.
type Copy struct {
	// Batch is for the Copier to run. It needs no ownership of the engine.
	Batch  memory.Batch
	Client *Client

	kind copyState
	qps  []*QP
	late bool
	loan *loan // of its buffer, if an inbox refers to that
}

// Copier runs copies for an engine.
type Copier interface {
	// Copy runs the batch and reports true, or has it run elsewhere and reports false.
	// In that case Control.Copied must follow.
	Copy(*Copy) bool
}

type copies struct {
	staged  fifo.Queue[*Copy]
	running *Copy                          // the one that the Copier has been called for
	sending *Copy                          // the one whose QPs are sending what it has loaded
	late    [loading + 1]fifo.Queue[*Copy] // those that were late and have ended, by kind
	spare   []*Copy
}

// maxSpareCopies bounds the buffers that a burst of many clients leaves behind.
const maxSpareCopies = 16

func (cs *copies) ended() bool { return cs.late[placing].Len()+cs.late[loading].Len() > 0 }

// batchFor points the turn at a client's batch, or at a spare one if the client has staged nothing yet.
func (e *Engine) batchFor(client *Client) {
	if client.copy != nil {
		e.turn.Batch = &client.copy.Batch
		return
	}
	cs := &e.copies
	if len(cs.spare) == 0 {
		cs.spare = append(cs.spare, new(Copy))
	}
	e.turn.Batch = &cs.spare[len(cs.spare)-1].Batch
}

// noteStaged follows each call of the transport that was given a batch.
func (e *Engine) noteStaged(q *QP, kind copyState) {
	if q.copying != notCopying || !q.transport.Staged() {
		return
	}
	client, cs := q.client, &e.copies
	if client.copy == nil {
		last := len(cs.spare) - 1
		client.copy, cs.spare = cs.spare[last], cs.spare[:last]
		client.copy.Client, client.copy.kind = client, kind
		cs.staged.Push(client.copy)
	}
	q.copying, client.copy.qps = kind, append(client.copy.qps, q)
}

// stalled reports whether the client waits for a late copy.
func (c *Client) stalled() bool { return c.copy != nil && c.copy.late }

// runCopies reports false if another step has taken over meanwhile.
func (e *Engine) runCopies(copier Copier) bool {
	return e.copies.staged.Len() == 0 || e.runStagedCopies(copier)
}

func (e *Engine) runStagedCopies(copier Copier) bool {
	for step := e.steps; e.copies.staged.Len() > 0; {
		e.flush() // nothing that is ready has to wait for this client's pages
		c := e.copies.staged.Pop()
		e.copies.running = c
		done := copier.Copy(c)
		if e.steps != step {
			if done {
				e.copied(c)
			}
			return false
		}
		if done {
			e.copies.running = nil
			e.endCopy(c)
		}
		e.leaveRunningCopy()
	}
	return true
}

// leaveRunningCopy goes on without the client whose copy the Copier still has.
func (e *Engine) leaveRunningCopy() {
	if c := e.copies.running; c != nil {
		c.late, e.copies.running = true, nil
		e.counters[transport.BlockedCopies]++
		if c.Batch.Borrows() {
			e.receiver.inbox.abandon()
		}
	}
}

// Copied reports the end of a copy that ran elsewhere.
func (c Control) Copied(done *Copy) { c.engine.copied(done) }

func (e *Engine) copied(c *Copy) {
	if c.Client.removed {
		e.endCopy(c) // there may be no further step
	} else {
		e.copies.late[c.kind].Push(c)
	}
}

func (e *Engine) endLateCopies(kind copyState) {
	for e.copies.late[kind].Len() > 0 {
		e.endLateCopy(kind)
	}
}

func (e *Engine) endLateCopy(kind copyState) {
	e.busy = true
	e.endCopy(e.copies.late[kind].Pop())
}

// endCopy lets the QPs go on, and then the requests that have waited.
func (e *Engine) endCopy(c *Copy) {
	client := c.Client
	if c.kind == loading {
		e.copies.sending = c
	}
	for _, q := range c.qps {
		q.copying = notCopying
		switch {
		case q.destroyed.Load():
		case c.kind == placing:
			e.settle(q)
		default:
			e.continueTurn(q)
		}
	}
	client.copy, e.copies.sending = nil, nil
	if c.late {
		e.resumeReceiving(client)
		e.resumeSending(client)
	}
	e.counters[transport.CopiesByPID] += c.Batch.Counts.ByPID
	e.counters[transport.JoinedSegments] += c.Batch.Counts.Joined
	e.counters[transport.AlignedSegments] += c.Batch.Counts.Aligned
	e.counters[transport.SharedLoads] += c.Batch.Counts.SharedLoads
	c.Batch.Reset()
	c.giveUpBuffer()
	clear(c.qps)
	*c = Copy{Batch: c.Batch, qps: c.qps[:0]}
	if len(e.copies.spare) < maxSpareCopies {
		e.copies.spare = append(e.copies.spare, c)
	}
	waiting := client.waiting
	client.waiting = nil
	for _, r := range waiting {
		e.run(r)
	}
}

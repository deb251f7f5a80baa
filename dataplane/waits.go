package dataplane

import (
	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/dataplane/internal/worker"
)

// CQStatus is a snapshot of a CQ.
type CQStatus = transport.CQStatus

// Status returns a snapshot, unless the CQ has gone. Any goroutine may call it.
func (cq *CQ) Status() (s CQStatus, ok bool) {
	cq.client.mu.Lock()
	defer cq.client.mu.Unlock()
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if cq.client.closed || cq.mapping.Size == 0 {
		return s, false
	}
	return cq.queue.Look(worker.Now()), true
}

// NoteDropping has the QP's CQs remember the work that a reset, or else its destruction, is about to drop.
func (q *QP) NoteDropping(destroying bool) { q.config.NoteDropping(worker.Now(), destroying) }

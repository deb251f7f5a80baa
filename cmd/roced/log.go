package main

import (
	"io"
	"log/slog"
	"sync/atomic"
	"time"
)

const (
	logQueueLen = 1024 // records
	// logFlushTimeout is how long roced waits, as it exits, for the log's reader.
	logFlushTimeout = time.Second
)

// logQueue is a writer that never blocks, so that a reader which has stopped
// holds up neither traffic nor the daemon's exit. What does not fit is dropped.
type logQueue struct {
	records chan []byte // nil asks for a signal on flushed
	flushed chan struct{}
	dropped atomic.Uint64
	log     atomic.Pointer[slog.Logger] // reports drops, once the reader has caught up
}

func newLogQueue(out io.Writer) *logQueue {
	q := &logQueue{records: make(chan []byte, logQueueLen), flushed: make(chan struct{}, 1)}
	go func() {
		for record := range q.records {
			if record == nil {
				q.flushed <- struct{}{}
				continue
			}
			_, _ = out.Write(record) // a failure has nowhere to be reported
			if log := q.log.Load(); log != nil && len(q.records) == 0 && q.dropped.Load() > 0 {
				log.Warn("the log's reader fell behind, and messages were dropped", "count", q.dropped.Swap(0))
			}
		}
	}()
	return q
}

func (q *logQueue) Write(record []byte) (int, error) {
	select {
	case q.records <- append([]byte{}, record...):
	default:
		q.dropped.Add(1)
	}
	return len(record), nil
}

// flush waits, for a bounded time, until what is queued has been written. Call it once, before exiting.
func (q *logQueue) flush() {
	timeout := time.After(logFlushTimeout)
	select {
	case q.records <- nil:
	case <-timeout:
		return
	}
	select {
	case <-q.flushed:
	case <-timeout:
	}
}

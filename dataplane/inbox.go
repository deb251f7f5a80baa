package dataplane

import (
	"sync"
	"sync/atomic"

	"github.com/roced/roced/dataplane/internal/port"
)

const (
	inboxBytes     = 8 << 20
	inboxDatagrams = 8192
)

// inbox holds copies of datagrams for one worker. Any worker may add to it.
// It has two halves: one fills while the owner reads the other.
type inbox struct {
	waiting atomic.Bool
	mu      sync.Mutex
	filling inboxHalf
	reading inboxHalf
}

type inboxHalf struct {
	datagrams []port.Datagram
	bytes     []byte
}

func (h *inboxHalf) keep(b []byte) []byte {
	h.bytes = append(h.bytes, b...)
	return h.bytes[len(h.bytes)-len(b):]
}

// add reports false if the inbox is full.
func (in *inbox) add(d *port.Datagram) bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	h := &in.filling
	if len(h.bytes)+len(d.Payload) > inboxBytes || len(h.datagrams) == inboxDatagrams {
		return false
	}
	kept := *d
	kept.Link, kept.Envelope, kept.Payload = h.keep(d.Link), h.keep(d.Envelope), h.keep(d.Payload)
	h.datagrams = append(h.datagrams, kept)
	in.waiting.Store(true)
	return true
}

func (in *inbox) empty() bool { return !in.waiting.Load() }

// Receive appends all that is waiting.
func (in *inbox) Receive(out []port.Datagram) []port.Datagram {
	if in.empty() {
		return out
	}
	in.mu.Lock()
	in.reading, in.filling = in.filling, inboxHalf{in.reading.datagrams[:0], in.reading.bytes[:0]}
	in.waiting.Store(false)
	in.mu.Unlock()
	return append(out, in.reading.datagrams...)
}

// FD is unused: whoever adds wakes the worker.
func (in *inbox) FD() int { return -1 }

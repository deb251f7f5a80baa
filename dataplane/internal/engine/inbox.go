package engine

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/roced/roced/dataplane/internal/port"
	"github.com/roced/roced/internal/wire"
)

const (
	inboxBytes     = 8 << 20
	inboxDatagrams = 8192
	// A batch from an inbox is about as large as one from an RX queue.
	batchBytes     = 256 << 10
	batchDatagrams = 256
)

// inbox holds copies of datagrams for one engine. Any engine may add to it.
// It has two halves: one fills while the owner reads the other.
type inbox struct {
	waiting atomic.Bool // filling is not empty
	crowded atomic.Bool // filling is half full

	mu      sync.Mutex
	filling inboxHalf
	open    *port.Path // of the last datagram, if more local packets may join it

	reading inboxHalf
	read    int // of its datagrams
}

type inboxHalf struct {
	datagrams []port.Datagram
	bytes     []byte
}

func (h *inboxHalf) keep(b []byte) []byte {
	h.bytes = append(h.bytes, b...)
	return h.bytes[len(h.bytes)-len(b):]
}

// admit reports whether there is room for a datagram. It is called with mu held.
func (in *inbox) admit(size int) bool {
	h := &in.filling
	if len(h.bytes)+size > inboxBytes || len(h.datagrams) == inboxDatagrams {
		return false
	}
	if len(h.bytes) > inboxBytes/2 || len(h.datagrams) > inboxDatagrams/2 {
		in.crowded.Store(true)
	}
	in.open = nil
	in.waiting.Store(true)
	return true
}

// add reports false if the inbox is full.
func (in *inbox) add(d *port.Datagram) bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	if !in.admit(len(d.Payload) + len(d.Run)) {
		return false
	}
	h, kept := &in.filling, *d
	kept.Link, kept.IPUDP, kept.Payload, kept.Run = h.keep(d.Link), h.keep(d.IPUDP), h.keep(d.Payload), h.keep(d.Run)
	h.datagrams = append(h.datagrams, kept)
	return true
}

// maxLocalDatagram is as much as a train holds.
const maxLocalDatagram = 64 << 10

// addLocal encodes a packet that this link sends to itself, and reports false if the inbox is full.
// A connected QP's packets of one size make one datagram, as in a train.
func (in *inbox) addLocal(path *port.Path, p *wire.Packet) bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	h, size := &in.filling, p.Size()
	if in.open != path || size > h.last().Segment || len(h.last().Payload)+size > maxLocalDatagram {
		in.open = nil
		if !in.admit(size) {
			return false
		}
		headers := wire.IPUDP(h.keep(path.IPUDP()))
		headers.SetLength(size, 0)
		h.bytes = slices.Grow(h.bytes, maxLocalDatagram)
		h.datagrams = append(h.datagrams, port.Datagram{IPUDP: headers, Payload: h.bytes[len(h.bytes):], Segment: size, Local: true})
	}
	d, end := h.last(), len(h.bytes)+size
	h.bytes = p.Append(h.bytes)[:end]
	d.Payload, in.open = d.Payload[:len(d.Payload)+size], nil
	if size == d.Segment && p.Opcode.Service() != wire.UD {
		in.open = path
	}
	return true
}

// extendLocal ends the last datagram with a run, if that datagram is still the path's. It returns how many packets it took.
func (in *inbox) extendLocal(path *port.Path, run wire.Run) int {
	in.mu.Lock()
	defer in.mu.Unlock()
	payloads := run.Data[:run.Count*run.MTU]
	if in.open != path || !in.admit(len(payloads)) {
		return 0
	}
	in.filling.last().Run = in.filling.keep(payloads)
	return run.Count
}

// abandon leaves the bytes of the last batch to a late copy that has borrowed some.
func (in *inbox) abandon() { in.reading.bytes = nil }

func (h *inboxHalf) last() *port.Datagram { return &h.datagrams[len(h.datagrams)-1] }

func (in *inbox) empty() bool { return in.read == len(in.reading.datagrams) && !in.waiting.Load() }

// Receive appends the next batch.
func (in *inbox) Receive(out []port.Datagram) []port.Datagram {
	if in.read == len(in.reading.datagrams) && in.waiting.Load() {
		in.mu.Lock()
		in.reading, in.filling = in.filling, inboxHalf{in.reading.datagrams[:0], in.reading.bytes[:0]}
		in.read, in.open = 0, nil
		in.waiting.Store(false)
		in.crowded.Store(false)
		in.mu.Unlock()
	}
	end := min(in.read+batchDatagrams, len(in.reading.datagrams))
	for bytes := 0; in.read < end && bytes < batchBytes; in.read++ {
		d := &in.reading.datagrams[in.read]
		out, bytes = append(out, *d), bytes+len(d.Payload)+len(d.Run)
	}
	return out
}

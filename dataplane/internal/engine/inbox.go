package engine

import (
	"sync"
	"sync/atomic"

	"github.com/roced/roced/dataplane/internal/port"
	"github.com/roced/roced/internal/wire"
)

const (
	// Senders wait for an inbox that holds this much.
	pauseBytes, pauseDatagrams = 4 << 20, 4096
	// It drops only at this much, since each of many senders may still finish its turn.
	inboxBytes, inboxDatagrams = 64 << 20, 64 << 10
	// InboxBacklog is how many packets of 1 KiB that is before senders wait.
	InboxBacklog = pauseBytes >> 10
	// A batch from an inbox is at least a sender's turn.
	batchBytes, batchDatagrams = 512 << 10, 256
)

// inbox holds datagrams for one engine. Any engine may add to it.
// It has two halves: one fills while the owner reads the other.
type inbox struct {
	waiting atomic.Bool // filling is not empty
	paused  atomic.Bool // senders are to wait

	mu      sync.Mutex
	filling inboxHalf
	open    *port.Path // of the last datagram, if a run may follow its packet

	reading inboxHalf
	read    int // of its datagrams
}

type inboxHalf struct {
	datagrams []port.Datagram
	packets   []wire.Packet
	bytes     []byte
	loans     []*loan
	size      int // of the payloads, whether copied or lent
}

// keep returns a copy of b that lasts as long as the half's datagrams.
func (h *inboxHalf) keep(b []byte) []byte {
	h.bytes = append(h.bytes, b...)
	return h.bytes[len(h.bytes)-len(b):]
}

// hold is keep, but makes no copy of a payload that is on loan.
func (h *inboxHalf) hold(payload []byte, from *loan) []byte {
	if from == nil {
		return h.keep(payload)
	}
	if n := len(h.loans); n == 0 || h.loans[n-1] != from {
		from.holders.Add(1)
		h.loans = append(h.loans, from)
	}
	return payload
}

func (h *inboxHalf) holdPacket(p *wire.Packet, from *loan) *wire.Packet {
	h.packets = append(h.packets, *p)
	held := &h.packets[len(h.packets)-1]
	held.Payload = h.hold(p.Payload, from)
	return held
}

// admit reports whether there is room for a datagram. It is called with mu held.
func (in *inbox) admit(size int) bool {
	h := &in.filling
	in.open = nil
	if h.size+size > inboxBytes || len(h.datagrams) == inboxDatagrams {
		return false
	}
	h.size += size
	if h.size > pauseBytes || len(h.datagrams) > pauseDatagrams {
		in.paused.Store(true)
	}
	if len(h.datagrams) == 0 {
		in.waiting.Store(true)
	}
	return true
}

// add copies a datagram, or reports false if the inbox is full.
func (in *inbox) add(d *port.Datagram) bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	if !in.admit(d.Size()) {
		return false
	}
	h, kept := &in.filling, *d
	kept.Link, kept.IPUDP, kept.Payload, kept.Run = h.keep(d.Link), h.keep(d.IPUDP), h.keep(d.Payload), h.keep(d.Run)
	if d.Packet != nil {
		kept.Packet = h.holdPacket(d.Packet, nil)
	}
	h.datagrams = append(h.datagrams, kept)
	return true
}

// addPacket is add for a packet that is not encoded, and whose payload may be on loan.
func (in *inbox) addPacket(path *port.Path, p *wire.Packet, from *loan, local bool) bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	if !in.admit(len(p.Payload)) {
		return false
	}
	h := &in.filling
	held := h.holdPacket(p, from)
	held.Truncate()
	h.datagrams = append(h.datagrams, port.Datagram{Link: path.Link(), IPUDP: path.IPUDP(), Packet: held, Local: local})
	in.open = path
	return true
}

// addRun ends the last datagram with the payloads of a run. It reports false if that datagram is no longer the path's.
func (in *inbox) addRun(path *port.Path, payloads []byte, from *loan) bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.open != path || !in.admit(len(payloads)) {
		return false
	}
	h := &in.filling
	h.datagrams[len(h.datagrams)-1].Run = h.hold(payloads, from)
	return true
}

// abandon leaves the payloads of the last batch to a late copy that has borrowed some. They are never used again.
func (in *inbox) abandon() { in.reading.bytes, in.reading.loans = nil, nil }

// returnLoans is called when the data of all batches so far has been placed.
func (in *inbox) returnLoans() {
	if h := &in.reading; len(h.loans) > 0 && in.read == len(h.datagrams) {
		for _, l := range h.loans {
			l.release()
		}
		clear(h.loans)
		h.loans = h.loans[:0]
	}
}

func (in *inbox) empty() bool { return in.read == len(in.reading.datagrams) && !in.waiting.Load() }

// Receive appends the next batch.
func (in *inbox) Receive(out []port.Datagram) []port.Datagram {
	if h := &in.reading; in.read == len(h.datagrams) && in.waiting.Load() {
		in.returnLoans()
		in.mu.Lock()
		in.reading, in.filling = in.filling, inboxHalf{h.datagrams[:0], h.packets[:0], h.bytes[:0], h.loans, 0}
		in.read, in.open = 0, nil
		in.waiting.Store(false)
		if in.paused.Load() {
			in.paused.Store(false)
		}
		in.mu.Unlock()
	}
	first, end := in.read, min(in.read+batchDatagrams, len(in.reading.datagrams))
	for bytes := 0; in.read < end && bytes < batchBytes; in.read++ {
		bytes += in.reading.datagrams[in.read].Size()
	}
	return append(out, in.reading.datagrams[first:in.read]...)
}

package engine

import (
	"math"

	"github.com/roced/roced/dataplane/internal/port"
	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/wire"
)

const loopbackQuantum = 128

// loopback is the port.Sender for the link's own addresses. It puts each packet straight
// into the inbox of its QP's engine. Nothing can damage it there, so it has no ICRC.
type loopback struct {
	from     *Engine
	toWake   *Engine
	departed uint32
	tapped   []byte
}

// Send returns the packet's bytes only if somebody captures.
func (l *loopback) Send(path *port.Path, p *wire.Packet, _ int) ([]byte, uint16) {
	to := l.from
	if q := to.link.lookUp(p.DestQP); q != nil {
		to = q.owner.Load()
	}
	if !to.receiver.inbox.addLocal(path, p) {
		l.from.counters[transport.DroppedBacklog]++
	}
	l.departed++
	if to != l.toWake {
		l.Flush()
		l.toWake = to
	}
	if to.link.Tap.Load() == nil {
		return nil, 0
	}
	l.tapped = append(p.Append(l.tapped[:0]), make([]byte, wire.ICRCLen)...)
	return l.tapped, 0
}

// Extend is part of port.Extender.
func (l *loopback) Extend(path *port.Path, run wire.Run) int {
	return l.toWake.receiver.inbox.extendLocal(path, run)
}

func (l *loopback) Flush() bool {
	if l.toWake != nil && l.toWake != l.from {
		l.toWake.wake()
	}
	l.toWake = nil
	return true
}

func (l *loopback) Room() (data, all int) {
	for _, e := range l.from.link.engines {
		if e.receiver.inbox.crowded.Load() {
			return 0, math.MaxInt
		}
	}
	return math.MaxInt, math.MaxInt
}

func (l *loopback) Departed() uint32 { return l.departed }

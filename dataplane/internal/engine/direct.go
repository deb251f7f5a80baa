package engine

import (
	"math"

	"github.com/roced/roced/dataplane/internal/port"
	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/wire"
)

// A packet that stays in the process, on its own link or on a Switch, goes straight into the inbox of
// its QP's engine. Nothing can damage it there, so it is encoded only for a capture or a fault.

// DirectQuantum is the turn of a client whose packets stay in the process. Its payloads fit a core's cache.
const DirectQuantum = 64

// direct is the port.Sender for such packets.
type direct struct {
	from *Engine
	// These are nil on the way to the link's own addresses.
	fabric *Switch
	table  *switchTable // that gave links
	path   *port.Path   // likewise

	links    []*Link // where the last packet went
	toWake   *Engine
	waitsFor *Engine // one whose inbox has paused its senders
	departed uint32
	encoded  []byte
}

func newDirect(from *Engine, fabric *Switch) *direct {
	return &direct{from: from, fabric: fabric, links: []*Link{from.link}}
}

// deliver calls add with the inbox of each engine that a packet is for. One that no link has the address for is lost.
func (s *direct) deliver(path *port.Path, p *wire.Packet, add func(*inbox) bool) {
	s.departed++
	if s.fabric != nil {
		s.from.counters[transport.SentFrames]++
		if table := s.fabric.table.Load(); path != s.path || table != s.table {
			s.links, s.table, s.path = table.linksAt(path.IPUDP()), table, path
		}
	}
	var to *Engine
	for _, link := range s.links {
		if s.fabric != nil && !s.from.link.reaches(link, p) {
			continue
		}
		to = link.engines[0]
		if q := link.lookUp(p.DestQP); q != nil {
			to = q.owner.Load()
		}
		if !add(&to.receiver.inbox) {
			s.from.counters[transport.DroppedBacklog]++
		}
		s.addedTo(to)
	}
	if to == nil {
		s.Flush() // so that no run is added to an earlier packet
	}
}

func (s *direct) addedTo(e *Engine) {
	if e.receiver.inbox.paused.Load() {
		s.waitsFor = e
	}
	if e != s.toWake {
		s.Flush()
		s.toWake = e
	}
}

// Send returns the packet's bytes, with no ICRC, only if somebody captures.
func (s *direct) Send(path *port.Path, p *wire.Packet, _ int) ([]byte, uint16) {
	from := s.from.lend(p.Payload)
	s.deliver(path, p, func(in *inbox) bool { return in.addPacket(path, p, from, s.fabric == nil) })
	if s.from.link.Tap.Load() == nil {
		return nil, 0
	}
	s.encoded = appendUnsealed(s.encoded[:0], p)
	return s.encoded, 0
}

// appendUnsealed encodes a packet, and leaves room for its ICRC.
func appendUnsealed(b []byte, p *wire.Packet) []byte {
	return append(p.Append(b), make([]byte, wire.ICRCLen)...)
}

// sendCorrupt sends a packet as a wire would carry it, with one bit inverted, and returns its bytes.
func (s *direct) sendCorrupt(path *port.Path, p *wire.Packet, bit uint64) []byte {
	s.encoded = appendUnsealed(s.encoded[:0], p)
	path.IPUDP().Seed(len(s.encoded)).Encode(s.encoded, p)
	corrupt(s.encoded, bit, path.IPUDP())
	d := port.Datagram{Link: path.Link(), IPUDP: path.IPUDP(), Payload: s.encoded, Segment: len(s.encoded), Local: s.fabric == nil}
	s.deliver(path, p, func(in *inbox) bool { return in.add(&d) })
	return s.encoded
}

// Extend is part of port.Extender.
func (s *direct) Extend(path *port.Path, run wire.Run) int {
	payloads := run.Data[:run.Count*run.MTU]
	if s.toWake == nil || len(s.links) > 1 || !s.toWake.receiver.inbox.addRun(path, payloads, s.from.lend(payloads)) {
		return 0
	}
	s.addedTo(s.toWake)
	return run.Count
}

func (s *direct) Flush() bool {
	if s.toWake != nil && s.toWake != s.from {
		s.toWake.wake()
	}
	s.toWake = nil
	return true
}

// Room makes all data wait for a receiver that is behind, as a fabric with flow control does.
func (s *direct) Room() (data, all int) {
	if e := s.waitsFor; e != nil && e.receiver.inbox.paused.Load() && !e.link.Down.Load() {
		return 0, math.MaxInt
	}
	s.waitsFor = nil
	return math.MaxInt, math.MaxInt
}

func (s *direct) Departed() uint32 { return s.departed }

// takePacket gives a packet that is not encoded, and its run, to their QP, or to QP 1 if q is nil.
func (e *Engine) takePacket(q *QP, d *port.Datagram) {
	r, p, headers := &e.receiver, d.Packet, d.IPUDP
	if !d.Local {
		e.counters[transport.ReceivedFrames]++
	}
	if p.Opcode.Service() == wire.UD { // its receive gets the IP header, lengths included
		r.headers = append(r.headers[:0], headers...)
		headers = r.headers
		headers.SetLength(p.Size(), 0)
	}
	tap := e.link.Tap.Load()
	for run := d.Run; ; {
		if tap != nil {
			r.encoded = appendUnsealed(r.encoded[:0], p)
			(*tap)(Tapped{q.numberOrGSI(), false, d.Link, d.IPUDP, 0, r.encoded, true})
		}
		if q != nil {
			e.turn.Batch.Lend(p.Payload)
		}
		e.receivePacket(q, p, headers)
		if q != nil {
			e.turn.Batch.Lend(nil)
		}
		if len(run) == 0 {
			return
		}
		mtu := len(p.Payload)
		if q != nil && q.to != nil && tap == nil {
			if room := q.transport.RunRoom(p); room.Len >= len(run) {
				e.deliverRun(q, p, room, wire.Run{Data: run, Count: len(run) / mtu, MTU: mtu, Stride: mtu})
				return
			}
		}
		p.PSN, p.AckReq, p.Payload, run = p.PSN.Add(1), false, run[:mtu], run[mtu:]
	}
}

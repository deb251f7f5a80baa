package dataplane

import (
	"encoding/binary"
	"slices"
	"sync/atomic"
	"time"

	"github.com/roced/roced/dataplane/internal/engine"
	"github.com/roced/roced/internal/wire"
)

// Captured is one packet as an ordinary Ethernet frame, also if it travelled in a train.
type Captured struct {
	Time     time.Time
	Outbound bool
	Frame    []byte
}

// Tap copies a link's packets to a reader. When the reader is slow, it drops and counts.
type Tap struct {
	dev      *Device
	qpn      wire.QPN
	outbound bool
	frames   chan Captured
	dropped  atomic.Uint64
}

// tapQueue holds one burst of a bandwidth test.
const tapQueue = 1 << 15

// Tap starts copying the packets of a local QP, or of all if qpn is 0. With outbound it copies only those that are sent.
func (d *Device) Tap(qpn wire.QPN, outbound bool) *Tap {
	t := &Tap{dev: d, qpn: qpn, outbound: outbound, frames: make(chan Captured, tapQueue)}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.setTaps(append(slices.Clone(d.taps), t))
	return t
}

// setTaps is called with mu held.
func (d *Device) setTaps(taps []*Tap) {
	d.taps = taps
	if len(taps) == 0 {
		d.link.Tap.Store(nil)
		return
	}
	d.link.Tap.Store(new(func(packet engine.Tapped) {
		for _, t := range taps {
			t.capture(packet)
		}
	}))
}

// Frames is closed when the tap or its device is.
func (t *Tap) Frames() <-chan Captured { return t.frames }

// Dropped is how many packets the reader was too slow for.
func (t *Tap) Dropped() uint64 { return t.dropped.Load() }

// Close stops the copying.
func (t *Tap) Close() {
	d := t.dev
	d.mu.Lock()
	open := slices.Contains(d.taps, t)
	d.setTaps(slices.DeleteFunc(slices.Clone(d.taps), func(other *Tap) bool { return other == t }))
	d.mu.Unlock()
	if open {
		d.Ping()
		close(t.frames)
	}
}

func (d *Device) closeTaps() {
	d.mu.Lock()
	taps := d.taps
	d.mu.Unlock()
	for _, t := range taps {
		t.Close()
	}
}

// capture makes up what a packet lacks: a socket shows no Ethernet header, and one that stays in the process has no ICRC.
func (t *Tap) capture(p engine.Tapped) {
	if t.qpn != 0 && t.qpn != p.QP || t.outbound && !p.Outbound {
		return
	}
	if len(t.frames) == cap(t.frames) {
		t.dropped.Add(1)
		return
	}
	if len(p.Link) == 0 {
		p.Link = wire.AppendEthernet(nil, t.dev.cfg.MAC, [6]byte{}, 0, !p.IPUDP.Is4())
	}
	frame := slices.Concat(p.Link, []byte(p.IPUDP), p.Packet)
	ipPacket := frame[len(p.Link):]
	wire.IPUDP(ipPacket[:len(p.IPUDP)]).SetLength(len(p.Packet), p.ID)
	if p.Unsealed {
		binary.LittleEndian.PutUint32(frame[len(frame)-wire.ICRCLen:], wire.ICRC(ipPacket))
	}
	select {
	case t.frames <- Captured{time.Now(), p.Outbound, frame}:
	default:
		t.dropped.Add(1)
	}
}

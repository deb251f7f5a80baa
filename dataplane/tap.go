package dataplane

import (
	"slices"
	"sync/atomic"
	"time"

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
	dev     *Device
	qpn     wire.QPN
	frames  chan Captured
	dropped atomic.Uint64
}

const tapQueue = 4096

// Tap starts copying the packets of a local QP, or of all if qpn is 0.
func (d *Device) Tap(qpn wire.QPN) *Tap {
	t := &Tap{dev: d, qpn: qpn, frames: make(chan Captured, tapQueue)}
	d.mu.Lock()
	defer d.mu.Unlock()
	taps := append(slices.Clone(d.openTaps()), t)
	d.taps.Store(&taps)
	return t
}

func (d *Device) openTaps() []*Tap {
	if taps := d.taps.Load(); taps != nil {
		return *taps
	}
	return nil
}

// Frames is closed when the tap or its device is.
func (t *Tap) Frames() <-chan Captured { return t.frames }

// Dropped is how many packets the reader was too slow for.
func (t *Tap) Dropped() uint64 { return t.dropped.Load() }

// Close stops the copying.
func (t *Tap) Close() {
	d := t.dev
	d.mu.Lock()
	open := d.openTaps()
	rest := slices.DeleteFunc(slices.Clone(open), func(other *Tap) bool { return other == t })
	if len(rest) > 0 {
		d.taps.Store(&rest)
	} else {
		d.taps.Store(nil)
	}
	d.mu.Unlock()
	if len(rest) < len(open) {
		d.Ping()
		close(t.frames)
	}
}

func (d *Device) closeTaps() {
	for _, t := range d.openTaps() {
		t.Close()
	}
}

// capture gives a packet of a local QP to the taps. A socket shows no Ethernet header, so one is made up.
func (d *Device) capture(qpn wire.QPN, outbound bool, link []byte, e wire.Envelope, id uint16, packet []byte) {
	for _, t := range d.openTaps() {
		if t.qpn != 0 && t.qpn != qpn {
			continue
		}
		if len(t.frames) == cap(t.frames) {
			t.dropped.Add(1)
			continue
		}
		if len(link) == 0 {
			link = wire.AppendEthernet(nil, d.cfg.MAC, [6]byte{}, 0, !e.Is4())
		}
		frame := slices.Concat(link, []byte(e), packet)
		wire.Envelope(frame[len(link):][:len(e)]).SetLength(len(packet), id)
		select {
		case t.frames <- Captured{time.Now(), outbound, frame}:
		default:
			t.dropped.Add(1)
		}
	}
}

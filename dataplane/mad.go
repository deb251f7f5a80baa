package dataplane

import (
	"bytes"
	"cmp"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// MAD is a management datagram that arrived for QP 1. The receiver owns Data.
type MAD struct {
	Src, Dst netip.Addr
	Data     []byte
}

const (
	madQueue       = 4096
	defaultMADRate = 50_000
	// gsiSourcePort is the UDP source port that Linux gives QP 1.
	gsiSourcePort = 55410
)

// receiveMAD hands a packet for QP 1 on, if the rate allows: a second's worth may come at once.
func (w *worker) receiveMAD(e wire.Envelope, p *wire.Packet) {
	w.mads++
	switch {
	case p.Opcode != wire.UD+wire.OpSendOnly || len(p.Payload) > wire.MaxPathMTU:
		w.counters[transport.DroppedService]++
		return
	case !p.InDefaultPartition():
		w.counters[transport.BadPKey]++
		return
	case p.QKey != wire.GSIQKey:
		w.counters[transport.BadQKey]++
		return
	}
	now := w.turn.Now
	if w.madsPaidAt = max(w.madsPaidAt, now-time.Second); w.madsPaidAt < now {
		w.madsPaidAt += time.Second / time.Duration(cmp.Or(w.dev.cfg.MADRate, defaultMADRate))
		src, dst := e.Addrs()
		select {
		case w.dev.mads <- MAD{src, dst, bytes.Clone(p.Payload)}:
			return
		default:
		}
	}
	w.counters[transport.DroppedMADs]++
}

func (d *Device) noteFirstPacket(qpn wire.QPN) {
	select {
	case d.heard <- qpn:
	default:
	}
}

func (d *Device) deliverMADs() {
	for {
		select {
		case mad := <-d.mads:
			d.cfg.OnMAD(mad)
		case qpn := <-d.heard:
			for range len(d.mads) { // the RTU may be among them
				d.cfg.OnMAD(<-d.mads)
			}
			d.cfg.OnFirstPacket(qpn)
		case <-d.closed:
			return
		}
	}
}

// SendMADs sends from QP 1 to QP 1, without blocking, and takes the slices over.
// The hop is ignored for the link's own addresses.
func (d *Device) SendMADs(a rdma.Address, next NextHop, mads [][]byte) error {
	if err := checkAddress(a); err != nil {
		return err
	}
	for _, mad := range mads {
		if len(mad) > wire.MaxPathMTU {
			return fmt.Errorf("a MAD of %d bytes does not fit a packet: %w", len(mad), unix.EMSGSIZE)
		}
	}
	w := d.workers[0]
	if w.backlog.Load() > madQueue {
		return fmt.Errorf("the worker is too far behind to send a MAD: %w", unix.ENOBUFS)
	}
	to := newTemplate(d.flowOf(a, gsiSourcePort, false), &hop{next, d.isLocal(a.Dst)})
	w.post(func() {
		w.out.to, w.out.mtu = to, wire.MaxPathMTU
		p := wire.Packet{Opcode: wire.UD + wire.OpSendOnly, PKey: wire.DefaultPKey, DestQP: wire.GSI, QKey: wire.GSIQKey, SrcQP: wire.GSI}
		for _, p.Payload = range mads {
			p.PSN = wire.PSN(d.madPSN.Add(1))
			w.out.Send(&p)
			w.mads++
		}
	})
	return nil
}

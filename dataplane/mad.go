package dataplane

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/dataplane/internal/engine"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// MAD is a management datagram that arrived for QP 1. The receiver owns Data.
type MAD = engine.MAD

const (
	defaultMADRate = 50_000
	// gsiSourcePort is the UDP source port that Linux gives QP 1.
	gsiSourcePort = 55410
	// cmBacklog is how many messages may wait for the connection manager.
	cmBacklog = 4096
)

// A cmMessage is a MAD for the connection manager or, if it has a QPN, the news of that QP's first packet.
// Both take one queue, since an RTU may come just before the first packet.
type cmMessage struct {
	mad MAD
	qpn wire.QPN
}

// tellCM never makes a worker wait. It reports false if the queue is full.
func (d *Device) tellCM(m cmMessage) bool {
	if d.cfg.OnMAD == nil {
		return true
	}
	select {
	case d.toCM <- m:
		return true
	default:
		return false
	}
}

func (d *Device) noteMAD(mad MAD) bool { return d.tellCM(cmMessage{mad: mad}) }

// noteFirstPacket leaves room for MADs.
func (d *Device) noteFirstPacket(qpn wire.QPN) {
	if len(d.toCM) < cmBacklog/2 {
		d.tellCM(cmMessage{qpn: qpn})
	}
}

func (d *Device) serveCM() {
	for {
		select {
		case m := <-d.toCM:
			if m.qpn == 0 {
				d.cfg.OnMAD(m.mad)
			} else {
				d.cfg.OnFirstPacket(m.qpn)
			}
		case <-d.closed:
			return
		}
	}
}

// SendMADs sends from QP 1 to QP 1, without blocking, and takes the slices over.
// The hop is ignored for the link's own addresses.
func (d *Device) SendMADs(a rdma.Address, next wire.NextHop, mads [][]byte) error {
	if err := checkAddress(a); err != nil {
		return err
	}
	for _, mad := range mads {
		if len(mad) > wire.MaxPathMTU {
			return fmt.Errorf("a MAD of %d bytes does not fit a packet: %w", len(mad), unix.EMSGSIZE)
		}
	}
	flow, hop := d.flowOf(a, gsiSourcePort, false), &engine.Hop{NextHop: next, Local: d.isLocal(a.Dst)}
	d.workers[0].Submit(engine.Request{Run: func(c engine.Control) { c.SendMADs(flow, hop, mads) }})
	return nil
}

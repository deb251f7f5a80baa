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
)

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
	flow, hop := d.flowOf(a, gsiSourcePort, false), &engine.Hop{NextHop: next, Local: d.isLocal(a.Dst)}
	d.workers[0].Submit(engine.Request{Run: func(c engine.Control) { c.SendMADs(flow, hop, mads) }})
	return nil
}

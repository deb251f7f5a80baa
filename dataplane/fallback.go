package dataplane

import (
	"errors"

	"github.com/roced/roced/dataplane/internal/port"
	"github.com/roced/roced/internal/linkmode"
)

// Progress counts the frames that XDP has taken for a link, and those that arrived.
type Progress = port.Progress

// Progress is zero for a link that has never used XDP.
func (d *Device) Progress() Progress {
	if xdp, ok := d.port.(port.XDP); ok {
		return xdp.Progress()
	}
	return Progress{}
}

// FallBack moves a link from XDP to UDP sockets. Its QPs go on, and lose at most the packets that are
// under way. After an error, Info tells which of the two serves the link.
func (d *Device) FallBack() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	xdp, ok := d.port.(port.XDP)
	if !ok || xdp.Info().Mode == linkmode.Off {
		return nil
	}
	var queue port.Queue
	err := d.inNamespace(func() (err error) {
		queue, err = xdp.OpenSockets(d.destinations())
		return err
	})
	if err != nil {
		return err
	}
	// The ICRC covers the source port, so QPs take the sockets' port before they take the sockets.
	d.sourcePort.Store(uint32(xdp.Info().SourcePort))
	for _, r := range d.routes {
		d.setHop(r, *r.hop.Load())
	}
	queues := []port.Queue{queue} // for the first worker
	for _, w := range d.workers {
		sender, senderErr := xdp.NewSender(w.index, &w.sent)
		if senderErr == nil {
			w.Reroute(sender, queues...)
		}
		queues, err = nil, errors.Join(err, senderErr)
	}
	return errors.Join(err, xdp.Detach())
}

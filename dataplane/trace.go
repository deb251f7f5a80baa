package dataplane

import (
	"net/netip"
	"time"

	"github.com/roced/roced/dataplane/internal/engine"
	"github.com/roced/roced/dataplane/internal/transport"
	"github.com/roced/roced/internal/trace"
)

// Trace has the QPs that the client makes from now on recorded on a track.
func (c *Client) Trace(track *trace.Track) {
	c.track = track
	c.doorbells.SetTraced()
}

// LastCall returns when the client's latest verb began and returned, if it is traced and has said so. Do not call it once Close has begun.
func (c *Client) LastCall() (begin, end trace.Time) { return c.doorbells.LastCall() }

// newTracer returns nil unless the client is traced.
func (c *Client) newTracer() *transport.Tracer {
	if c.track == nil {
		return nil
	}
	return &transport.Tracer{Track: c.track, PeerOf: func(number uint32) (peer netip.Addr) {
		if ah := c.ahs.Get(number); ah != nil && *ah != nil {
			peer = (*ah).To.Flow.Dst
		}
		return peer
	}}
}

// endTrace does not wait long for a worker, which may be frozen.
func (q *QP) endTrace() {
	q.worker.DoWithin(100*time.Millisecond, engine.Request{QP: q.onEngine, DuringCopy: true, Run: engine.Control.EndTrace})
}

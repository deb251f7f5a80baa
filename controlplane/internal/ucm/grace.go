package ucm

import (
	"time"

	"github.com/roced/roced/controlplane/internal/cm"
)

// Programs often tell their peer to connect a moment before they listen, and get
// away with it on hardware, where the peer is slower than the call. So a request
// that finds no listener is given listenGrace if there is a sign that one is coming:
//
//   - At the server, the port is bound. The request is held there.
//   - At the client, the process's latest connection goes to that port and is still
//     up. The request is repeated, which works with any kind of server.
//
// Every other request is rejected at once.
const (
	listenGrace    = time.Second
	repeatInterval = 50 * time.Millisecond
)

// hold keeps a request at a bound ID until that listens or goes, or the grace is over.
func (id *id) hold(r *request) {
	if id.held == nil {
		id.held = map[*request]struct{}{}
	}
	id.held[r], r.waited = struct{}{}, true
	time.AfterFunc(listenGrace, func() {
		id.s.mu.Lock()
		defer id.s.unlock()
		if _, held := id.held[r]; held {
			delete(id.held, r)
			r.link.offer(r)
		}
	})
}

func (id *id) offerHeld() {
	held := id.held
	id.held = nil
	for r := range held {
		r.link.offer(r)
	}
}

// repeat is a request that may be repeated.
type repeat struct {
	params cm.Params
	until  time.Time
}

// newRepeat returns nil unless the ID's process is connected to its destination.
func (id *id) newRepeat(p cm.Params) *repeat {
	latest := id.client.latest
	if latest == nil || latest.State != cm.Established || latest.Service.ID != id.service.ID || latest.Service.Remote != id.service.Remote {
		return nil
	}
	return &repeat{p, time.Now().Add(listenGrace)}
}

// repeatLater reports whether a rejection will be answered with another request.
func (id *id) repeatLater(e cm.Event) bool {
	if id.repeat == nil || cm.Reason(e.Status) != cm.ReasonInvalidServiceID || time.Now().After(id.repeat.until) {
		return false
	}
	time.AfterFunc(repeatInterval, func() {
		id.s.mu.Lock()
		defer id.s.unlock()
		if id.state != connecting {
			return
		}
		id.conn.Release(time.Now())
		id.request(id.repeat.params)
	})
	return true
}

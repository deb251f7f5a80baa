package ucm

import (
	"time"

	"github.com/roced/roced/controlplane/internal/cm"
)

// perftest -R connects to a port and then, while that connection lasts, has
// its server listen on the port anew. Its client does not wait for that, and
// crashes if it is rejected, as it is when the server is the slower machine.
// So a request that finds no listener is repeated for a while, but only where
// the process's latest connection goes to the same port and is still up.
const (
	redialFor   = 2 * time.Second
	redialEvery = 50 * time.Millisecond
)

// redial is a request that may be repeated.
type redial struct {
	params cm.Params
	until  time.Time
}

// newRedial returns nil unless the ID's process is connected to its destination.
func (id *id) newRedial(p cm.Params) *redial {
	latest := id.client.latest
	if latest == nil || latest.State != cm.Established || latest.Service.ID != id.service.ID || latest.Service.Remote != id.service.Remote {
		return nil
	}
	return &redial{p, time.Now().Add(redialFor)}
}

// redials reports whether a rejection will be answered with another request.
func (id *id) redials(e cm.Event) bool {
	if id.redial == nil || cm.Reason(e.Status) != cm.ReasonInvalidServiceID || time.Now().After(id.redial.until) {
		return false
	}
	time.AfterFunc(redialEvery, func() {
		id.s.mu.Lock()
		defer id.s.unlock()
		if id.state != connecting {
			return
		}
		id.conn.Release(time.Now())
		_ = id.request(id.redial.params) // it took these parameters before
	})
	return true
}

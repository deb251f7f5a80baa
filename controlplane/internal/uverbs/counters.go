package uverbs

import (
	"errors"
	"time"
)

// counterLifespan is how old the counters in a mounted tree may be. The preload library has them written before each read.
const counterLifespan = 100 * time.Millisecond

// counters returns nil once the link is removed. The caller holds l.updating.
func (l *Link) counters() map[string]uint64 {
	if l.removed {
		return nil
	}
	values := map[string]uint64{}
	for _, c := range l.config.Device.Counters() {
		values[c.Name] = c.Value
	}
	return values
}

// refreshCounters writes the link's counters to the device tree. A context must not call it,
// because Remove waits for the contexts under the same lock.
func (l *Link) refreshCounters() error {
	l.updating.Lock()
	defer l.updating.Unlock()
	if l.removed || l.files.Tree == nil {
		return nil
	}
	return l.files.Count(l.counters())
}

func (s *Server) refreshCounters() error {
	var errs []error
	for _, l := range s.sortedLinks() {
		errs = append(errs, l.refreshCounters())
	}
	return errors.Join(errs...)
}

// refreshCountersIn has a mounted tree's counters written after a time, and from then on while the device is open. Server.mu must be held.
func (l *Link) refreshCountersIn(wait time.Duration) {
	switch {
	case !l.server.config.TreeMounted:
	case l.refresh != nil:
		l.refresh.Reset(wait)
	default:
		l.refresh = time.AfterFunc(wait, func() {
			_ = l.refreshCounters() // the files keep their last values
			l.server.mu.Lock()
			defer l.server.mu.Unlock()
			if len(l.contexts) > 0 {
				l.refresh.Reset(counterLifespan)
			}
		})
	}
}

// Package rates turns successive readings of counters into rates.
package rates

import "time"

// Meter follows counters, known by their keys, from one round of readings to
// the next. It forgets those that a round leaves out. Its zero value is ready.
type Meter[K comparable] struct {
	previous, current map[K]uint64
	began             time.Time
	seconds           float64
}

// Begin starts a round, and reports whether it is the first, which has no rates.
func (m *Meter[K]) Begin(now time.Time) (first bool) {
	m.previous, m.current = m.current, make(map[K]uint64, len(m.current))
	m.seconds, m.began = now.Sub(m.began).Seconds(), now
	return m.previous == nil
}

// Rate records a reading and returns its growth per second. A counter that is
// new, or has gone back because the daemon restarted, grew from zero.
func (m *Meter[K]) Rate(key K, value uint64) float64 {
	m.current[key] = value
	if m.previous == nil || m.seconds <= 0 {
		return 0
	}
	if before := m.previous[key]; before <= value {
		value -= before
	}
	return float64(value) / m.seconds
}

package idle

import "time"

// A vigil is a worker's wait for a packet, without yielding, while its program has nothing to do.
// Otherwise the two would pass the core to and fro, and the packet would mostly find it with the wrong one.
//
// But whoever is to send that packet may need this very core. So after a vigil that nothing has
// ended, the worker passes over some, and twice as many if that recurs.
type vigil struct {
	until         Time // 0 unless one is under way
	skip, penalty int
}

const (
	vigilTime  = 30 * time.Microsecond
	maxPenalty = 1024
)

// goesOn follows each step, and reports whether the worker is to keep the core.
func (v *vigil) goesOn(r Report, cooperates bool, now Time) bool {
	switch {
	case r.News || !r.Given || !cooperates:
		if v.until != 0 && r.News {
			v.penalty /= 2
		}
		v.until = 0
	case v.until == 0 && v.skip > 0:
		v.skip--
	case v.until == 0:
		v.until = now + vigilTime
	case now > v.until:
		v.penalty = min(2*v.penalty+1, maxPenalty)
		v.until, v.skip = 0, v.penalty
	}
	return v.until != 0
}

package engine

import (
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/roced/roced/dataplane/internal/transport"
)

// peers are those of all the engines of a link.
type peers struct {
	mu     sync.Mutex
	byAddr map[netip.Addr]*peer
	held   transport.HeldBytes
}

type peer struct {
	accounts int          // guarded by peers.mu
	active   atomic.Int32 // accounts that are in use, and so divide the peer's ring
	path     transport.Path
}

func (ps *peers) join(addr netip.Addr) *peer {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if ps.byAddr == nil {
		ps.byAddr = map[netip.Addr]*peer{}
	}
	if ps.byAddr[addr] == nil {
		ps.byAddr[addr] = new(peer)
	}
	ps.byAddr[addr].accounts++
	return ps.byAddr[addr]
}

func (ps *peers) leave(addr netip.Addr) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	ps.byAddr[addr].accounts--
	if ps.byAddr[addr].accounts == 0 {
		delete(ps.byAddr, addr)
	}
}

// distance follows how many of an account's packets are between the hosts, where they fill no ring.
type distance struct {
	onPath     int
	delivered  int // since measuredAt
	measuredAt Time

	epoch   uint32 // of the path
	drainTo int    // nothing is added until so few are in flight; 0 if there is no such wait
}

const (
	// pathGain lets an account double in each round trip, as a window does.
	pathGain = 2
	// At each epoch of the path an account drains to this part, unless it has less than minDrained in flight.
	drainedPart, minDrained = 8, 32
)

// follow counts packets that have arrived.
func (d *distance) follow(now Time, path *transport.Path, delivered, inFlight int) {
	if epoch := path.Epoch(); epoch != d.epoch {
		d.epoch = epoch
		if inFlight >= minDrained {
			d.drainTo = inFlight / drainedPart
		}
	}
	d.delivered += delivered
	if elapsed := now - d.measuredAt; elapsed > path.Least() {
		d.onPath = max(int(pathGain*Time(d.delivered)*path.Distance()/elapsed), d.onPath*3/4)
		d.delivered, d.measuredAt = 0, now
	}
}

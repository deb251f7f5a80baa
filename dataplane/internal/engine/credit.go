package engine

import (
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/roced/roced/dataplane/internal/transport"
)

// credit keeps what a link's QPs have in flight to one peer within what that peer's receive
// ring can hold. Each client that sends to the peer from some engine has an equal share, so
// none waits for another, and the QPs of a share take turns at it. Packets that are between the
// hosts fill no ring, so on a long path a share is larger by what the path has been seen to hold.
type credit struct {
	window, quantum int
	peers           *peers
	shares          map[shareKey]*share
}

// peers are those of all the engines of a link.
type peers struct {
	mu     sync.Mutex
	byAddr map[netip.Addr]*peer
	held   transport.HeldBytes
}

type peer struct {
	shares int          // guarded by peers.mu
	active atomic.Int32 // shares that are in use
	path   transport.Path
}

type shareKey struct {
	client *Client
	addr   netip.Addr
}

type share struct {
	shareKey
	peer    *peer
	qps     int
	used    int // packets in flight, and those granted
	waiting queue[*QP]

	onPath     int // packets that it may have beyond its part of the ring
	delivered  int // since measuredAt
	measuredAt Time

	epoch   uint32 // of the path
	drainTo int    // nothing is added until so few are in flight; 0 if there is no such wait
}

// creditState is a connected QP's part of its share.
type creditState struct {
	share          *share
	charged        int // packets in flight
	granted        int // packets set aside for its next turn
	waitsForCredit bool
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
	ps.byAddr[addr].shares++
	return ps.byAddr[addr]
}

func (ps *peers) leave(addr netip.Addr) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	ps.byAddr[addr].shares--
	if ps.byAddr[addr].shares == 0 {
		delete(ps.byAddr, addr)
	}
}

func (c *credit) join(q *QP) {
	key := shareKey{q.client, q.to.Flow.Dst}
	if c.shares[key] == nil {
		c.shares[key] = &share{shareKey: key, peer: c.peers.join(key.addr)}
	}
	q.share = c.shares[key]
	q.share.qps++
	q.transport.Share(&q.share.peer.path, &c.peers.held)
}

func (c *credit) leave(q *QP, schedule func(*QP)) {
	s := q.share
	if s == nil {
		return
	}
	q.transport.Share(nil, nil)
	s.use(-q.granted - q.charged)
	q.creditState = creditState{} // its place in the queue is passed over
	c.grant(s, schedule)
	s.qps--
	if s.qps == 0 {
		delete(c.shares, s.shareKey)
		c.peers.leave(s.addr)
	}
}

func (s *share) use(packets int) {
	wasActive := min(s.used, 1)
	s.used += packets
	if change := min(s.used, 1) - wasActive; change != 0 {
		s.peer.active.Add(int32(change))
	}
	if s.used <= s.drainTo {
		s.drainTo = 0
	}
}

const (
	// pathGain lets a share double in each round trip, as a window does.
	pathGain = 2
	// At each epoch of the path a share drains to this part, unless it has less than minDrained in flight.
	drainedPart, minDrained = 8, 32
)

// follow counts packets that have arrived, and keeps the share in step with its path.
func (s *share) follow(now Time, delivered int) {
	path := &s.peer.path
	if epoch := path.Epoch(); epoch != s.epoch {
		s.epoch = epoch
		if s.used >= minDrained {
			s.drainTo = s.used / drainedPart
		}
	}
	s.delivered += delivered
	if elapsed := now - s.measuredAt; elapsed > path.Least() {
		s.onPath = max(int(pathGain*Time(s.delivered)*path.Distance()/elapsed), s.onPath*3/4)
		s.delivered, s.measuredAt = 0, now
	}
}

// minShare lets every client move, however many there are.
const minShare = 4

// limit is the size of a share that is in use, or about to be.
func (c *credit) limit(s *share) int {
	if s.drainTo > 0 {
		return 0
	}
	return max((c.window+c.quantum)/(int(s.peer.active.Load())+1-min(s.used, 1)), minShare) + s.onPath
}

// take returns how many packets a QP may add to its flight in this turn.
func (c *credit) take(q *QP) int {
	switch s, granted := q.share, q.granted; {
	case s == nil:
		return 0
	case granted > 0:
		q.granted = 0
		s.use(-granted)
		return granted
	case s.waiting.len() > 0:
		return 0
	default:
		return max(c.limit(s)-s.used, 0)
	}
}

// keep sets credit aside for the rest of a turn that waits for a copy.
func (c *credit) keep(q *QP, packets int) {
	if q.share != nil && packets > 0 {
		q.granted += packets
		q.share.use(packets)
	}
}

// wait queues a QP that has run out of credit.
func (c *credit) wait(q *QP) {
	if !q.waitsForCredit {
		q.waitsForCredit = true
		q.share.waiting.push(q)
	}
}

// charge records what a QP has in flight, and grants what that frees.
func (c *credit) charge(q *QP, inFlight int, schedule func(*QP)) {
	if q.share == nil {
		return
	}
	if inFlight == 1 {
		inFlight = 0 // a lone packet needs no credit
	}
	q.share.use(inFlight - q.charged)
	if inFlight < q.charged {
		q.share.follow(q.client.engine.turn.Now, q.charged-inFlight)
	}
	q.charged = inFlight
	c.grant(q.share, schedule)
}

func (c *credit) grant(s *share, schedule func(*QP)) {
	for s.waiting.len() > 0 {
		limit := c.limit(s)
		packets := min(c.quantum, limit)
		if s.used+packets > limit {
			return
		}
		if q := s.waiting.pop(); s.client.engine.owns(q) && q.waitsForCredit && q.share == s {
			q.waitsForCredit = false
			c.keep(q, packets-q.granted)
			schedule(q)
		}
	}
}

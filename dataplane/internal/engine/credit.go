package engine

import (
	"net/netip"
	"sync"
	"sync/atomic"
)

// credit keeps what a link's QPs have in flight to one peer within what that peer's receive
// ring can hold. Each client that sends to the peer from some engine has an equal share, so
// none waits for another, and the QPs of a share take turns at it.
type credit struct {
	window, quantum int
	peers           *peers
	shares          map[shareKey]*share
}

// peers are those of all the engines of a link.
type peers struct {
	mu     sync.Mutex
	byAddr map[netip.Addr]*peer
}

type peer struct {
	shares int          // guarded by peers.mu
	active atomic.Int32 // shares that are in use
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
}

func (c *credit) leave(q *QP, schedule func(*QP)) {
	s := q.share
	if s == nil {
		return
	}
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
}

// minShare lets every client move, however many there are.
const minShare = 4

// limit is the size of a share that is in use, or about to be.
func (c *credit) limit(s *share) int {
	return max((c.window+c.quantum)/(int(s.peer.active.Load())+1-min(s.used, 1)), minShare)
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

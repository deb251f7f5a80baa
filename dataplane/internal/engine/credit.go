package engine

import "net/netip"

// credit keeps what an engine's QPs have in flight to one peer within what that peer's
// receive ring can hold. The clients that send to the peer have equal shares, so none waits
// for another, and a client's QPs take turns at its share.
type credit struct {
	window, quantum int
	peers           map[netip.Addr]*peer
}

type peer struct {
	addr   netip.Addr
	shares map[*Client]*share
	active int // shares that are in use
}

type share struct {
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

func newCredit(window, quantum int) credit {
	return credit{window: window, quantum: quantum, peers: map[netip.Addr]*peer{}}
}

func (c *credit) join(q *QP) {
	addr := q.to.Flow.Dst
	p := c.peers[addr]
	if p == nil {
		p = &peer{addr: addr, shares: map[*Client]*share{}}
		c.peers[addr] = p
	}
	if p.shares[q.client] == nil {
		p.shares[q.client] = &share{peer: p}
	}
	q.share = p.shares[q.client]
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
		delete(s.peer.shares, q.client)
	}
	if len(s.peer.shares) == 0 {
		delete(c.peers, s.peer.addr)
	}
}

func (s *share) use(packets int) {
	s.peer.active -= min(s.used, 1)
	s.used += packets
	s.peer.active += min(s.used, 1)
}

// minShare lets every client move, however many there are.
const minShare = 4

// limit is the size of a share that is in use, or about to be.
func (c *credit) limit(s *share) int {
	return max((c.window+c.quantum)/(s.peer.active+1-min(s.used, 1)), minShare)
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
		if q := s.waiting.pop(); q.waitsForCredit && q.share == s {
			q.waitsForCredit = false
			c.keep(q, packets-q.granted)
			schedule(q)
		}
	}
}

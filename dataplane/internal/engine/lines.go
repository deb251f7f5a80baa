package engine

// pool is some of an account's credit, and the lines that take turns at it.
type pool struct {
	used    int
	waiting int // QPs
	lines   queue[*line]
}

// line is QPs of one client that wait for credit. The place of one that has left is passed over.
type line struct {
	share  *share
	pool   *pool
	qps    queue[*QP]
	queued bool // in the pool, or with its stalled client
}

func (l *line) add(q *QP) {
	q.leaveLine()
	q.line = l
	l.pool.waiting++
	l.qps.push(q)
	if !l.queued {
		l.queued = true
		l.pool.lines.push(l)
	}
}

func (q *QP) leaveLine() {
	if q.line != nil {
		q.line.pool.waiting--
		q.line = nil
	}
}

// first returns the QP whose turn it is, or nil.
func (p *pool) first() *QP {
	for p.lines.len() > 0 {
		switch l := p.lines.front(); {
		case l.qps.len() == 0:
			p.lines.pop().queued = false
		case !l.share.client.engine.owns(l.qps.front()) || l.qps.front().line != l:
			l.qps.pop()
		case l.share.client.stalled():
			l.share.client.stalledLines = append(l.share.client.stalledLines, p.lines.pop())
		default:
			return l.qps.front()
		}
	}
	return nil
}

// rotate follows first, and gives the turn to the next line.
func (p *pool) rotate() {
	l := p.lines.pop()
	l.qps.pop()
	p.lines.push(l)
}

// resumeSending gives a client that was stalled its places back.
func (e *Engine) resumeSending(c *Client) {
	lines := c.stalledLines
	c.stalledLines = nil
	for _, l := range lines {
		l.pool.lines.push(l)
		l.share.account.grant()
	}
	for i := range c.ready {
		e.lanes[i%laneCount].activate(&c.ready[i])
	}
}

package engine

import "github.com/roced/roced/dataplane/internal/fifo"

// pool is some of an account's credit, and the lines that take turns at it.
type pool struct {
	used    int
	waiting int // QPs
	lines   fifo.Queue[*line]
}

// line is QPs of one client that wait for credit. The place of one that has left is passed over.
type line struct {
	share  *share
	pool   *pool
	qps    fifo.Queue[*QP]
	queued bool // in the pool, or with its stalled client
}

func (l *line) add(q *QP) {
	q.leaveLine()
	q.line = l
	l.pool.waiting++
	l.qps.Push(q)
	if !l.queued {
		l.queued = true
		l.pool.lines.Push(l)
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
	for p.lines.Len() > 0 {
		switch l := *p.lines.Front(); {
		case l.qps.Len() == 0:
			p.lines.Pop().queued = false
		case !l.share.client.engine.owns(*l.qps.Front()) || (*l.qps.Front()).line != l:
			l.qps.Pop()
		case l.share.client.stalled():
			l.share.client.stalledLines = append(l.share.client.stalledLines, p.lines.Pop())
		default:
			return *l.qps.Front()
		}
	}
	return nil
}

// rotate follows first, and gives the turn to the next line.
func (p *pool) rotate() {
	l := p.lines.Pop()
	l.qps.Pop()
	p.lines.Push(l)
}

// resumeSending gives a client that was stalled its places back.
func (e *Engine) resumeSending(c *Client) {
	lines := c.stalledLines
	c.stalledLines = nil
	for _, l := range lines {
		l.pool.lines.Push(l)
		l.share.account.grant()
	}
	for i := range c.ready {
		e.lanes[i%laneCount].activate(&c.ready[i])
	}
}

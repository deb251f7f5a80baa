package engine

import (
	"sync"
	"sync/atomic"

	"github.com/roced/roced/dataplane/internal/transport"
)

// A loan is the buffer of a copy that has loaded payloads, while inboxes refer to them. So a payload
// between two programs is copied only twice, by the kernel: into this buffer and out of it.
type loan struct {
	buffer  []byte // set when the lender has let go
	holders atomic.Int32
}

// spareLoans have buffers that nobody refers to. The last to come back, which is still in the cache, is used first.
var spareLoans = sync.Pool{New: func() any { return new(loan) }}

func (l *loan) release() {
	if l.holders.Add(-1) == 0 {
		spareLoans.Put(l)
	}
}

// minLent is the length from which a payload is lent. A shorter one costs less to copy than to account for.
const minLent = 512

// lend returns the loan of the buffer that a payload lies in, or nil if the payload has to be copied.
func (e *Engine) lend(payload []byte) *loan {
	c := e.copies.sending
	if len(payload) < minLent || c == nil || !c.Batch.Holds(payload) {
		return nil
	}
	e.counters[transport.LentPayloads]++
	if c.loan == nil {
		c.loan = spareLoans.Get().(*loan)
		c.loan.holders.Store(1)
	}
	return c.loan
}

// giveUpBuffer leaves a copy's buffer to its loan, if it has one, and takes the loan's old buffer instead.
func (c *Copy) giveUpBuffer() {
	if l := c.loan; l != nil {
		l.buffer = c.Batch.SwapBuffer(l.buffer)
		l.release()
	}
}

package soft

import (
	"math"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/rdma"
)

// A workQueue is the producer's side of a ring. A chain reads the indexes once
// when it starts, and publishes the head once when it ends.
type workQueue struct {
	abi.Ring
	dev    *device
	verb   abi.ProgramVerb // that posts to it
	owner  uint32          // the handle of its QP or SRQ
	head   uint32
	free   int
	staged int
}

// next returns the slot for the chain's next request. The caller fills it and adds one to staged.
func (q *workQueue) next() (abi.Slot, error) {
	if q.staged == 0 {
		if err := q.dev.Err(); err != nil {
			return nil, err
		}
		if err := q.dev.injected(q.verb, q.owner); err != nil {
			return nil, err
		}
		q.head, q.free = q.Reserve()
	}
	if q.staged == q.free {
		return nil, backend.ErrQueueFull
	}
	return q.Slot(q.head + uint32(q.staged)), nil
}

func (q *workQueue) publish() int {
	n := q.staged
	if n > 0 {
		q.SetProducer(q.head + uint32(n))
		q.staged = 0
	}
	return n
}

// copySpans fills a request's list and returns its length in bytes.
func copySpans(to []rdma.SGE, from []rdma.SGE) uint32 {
	var total uint64
	for i, s := range from {
		to[i] = s
		total += uint64(s.Length)
	}
	return uint32(min(total, math.MaxUint32))
}

// A recvQueue is the receive queue of a QP or an SRQ.
type recvQueue struct {
	workQueue
	maxSGE int
}

func (q *recvQueue) StageRecv(id uint64, sgl []rdma.SGE) error {
	if len(sgl) > q.maxSGE {
		return abi.Errorf(unix.EINVAL, "the request has %d spans, and the queue takes %d", len(sgl), q.maxSGE)
	}
	slot, err := q.next()
	if err != nil {
		return err
	}
	wqe := slot.Recv()
	wqe.ID, wqe.NumSGE, wqe.Length = id, uint32(len(sgl)), copySpans(slot.RecvSGEs(), sgl)
	q.staged++
	return nil
}

func (q *recvQueue) CommitRecv() (int, error) { return q.publish(), nil }

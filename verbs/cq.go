package verbs

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
)

// A CQ is a completion queue.
type CQ struct {
	obj        object
	impl       backend.CQ
	overflowed atomic.Bool
	waiter     chan struct{} // held by the one waiter that arms and sleeps
	wake       chan struct{} // tells that waiter to look again

	mu    sync.Mutex
	batch [16]rdma.WC
}

// CreateCQ makes a queue for at least depth completions. Make it as deep as all
// the work queues that use it, because a CQ that overflows fails for good.
func (d *Device) CreateCQ(depth int) (*CQ, error) {
	cq := &CQ{waiter: make(chan struct{}, 1), wake: make(chan struct{}, 1)}
	onEvent := func(e rdma.EventType) {
		if e != backend.EventCompletion {
			d.events.push(Event{Type: EventType(e), CQ: cq})
			cq.overflowed.Store(true)
		}
		signal(cq.wake)
	}
	return created(cq, d.control("create CQ", func() (err error) {
		if err := cause.CheckSize("depth", depth, 1, d.limits.MaxCQE); err != nil {
			return err
		}
		cq.impl, err = d.impl.CreateCQ(depth, onEvent)
		if err == nil {
			d.adopt(&cq.obj, kindCQ, cq.impl.Close, &cq.mu)
		}
		return err
	}))
}

// Depth returns how many completions the queue holds.
func (cq *CQ) Depth() int {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	return cq.impl.Depth()
}

// Poll moves the completions that are ready into out, and returns how many. It does not block.
func (cq *CQ) Poll(out []Completion) (int, error) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	return cq.poll(out)
}

func (cq *CQ) poll(out []Completion) (int, error) {
	if cq.obj.closed.Load() {
		return 0, failed("poll CQ", ErrClosed)
	}
	// Read first, so that what arrived before the overflow is still delivered.
	overflowed := cq.overflowed.Load()
	total := 0
	for total < len(out) {
		batch := cq.batch[:min(len(cq.batch), len(out)-total)]
		n, err := cq.impl.Poll(batch)
		if err != nil && total == 0 {
			return 0, failed("poll CQ", err)
		}
		for i := range batch[:n] {
			out[total+i].set(&batch[i])
		}
		total += n
		if n < len(batch) {
			break
		}
	}
	if total == 0 && overflowed {
		return 0, failed("poll CQ", ErrCQOverflow)
	}
	return total, nil
}

// Wait is Poll, but sleeps until there is a completion or ctx ends. A request
// that failed is reported in its completion, not in the error.
func (cq *CQ) Wait(ctx context.Context, out []Completion) (int, error) {
	return cq.wait(ctx, out, false)
}

// WaitSolicited is Wait, but once asleep it wakes only for a failed request or
// for a message that was sent with [Solicited]. Other waits on the CQ queue behind it.
func (cq *CQ) WaitSolicited(ctx context.Context, out []Completion) (int, error) {
	return cq.wait(ctx, out, true)
}

// Next waits for one completion. Its error is also the request's: [Completion.Err].
func (cq *CQ) Next(ctx context.Context) (Completion, error) {
	var one [1]Completion
	if _, err := cq.Wait(ctx, one[:]); err != nil {
		return Completion{}, err
	}
	return one[0], one[0].Err()
}

func (cq *CQ) wait(ctx context.Context, out []Completion, solicitedOnly bool) (int, error) {
	if n, err := cq.Poll(out); n > 0 || err != nil || len(out) == 0 {
		return n, err
	}
	select {
	case cq.waiter <- struct{}{}:
		defer func() { <-cq.waiter }()
	case <-ctx.Done():
		return 0, ctx.Err()
	}
	dev := cq.obj.dev
	for {
		if n, err := cq.armAndPoll(out, solicitedOnly); n > 0 || err != nil {
			return n, err
		}
		select {
		case <-cq.wake:
		case <-dev.impl.Lost():
		case <-dev.done:
			return 0, failed("wait on CQ", ErrClosed)
		case <-ctx.Done():
			return 0, ctx.Err()
		}
		if n, err := cq.Poll(out); n > 0 || err != nil {
			return n, err
		}
	}
}

// armAndPoll looks again after arming, for a completion that came just before.
func (cq *CQ) armAndPoll(out []Completion, solicitedOnly bool) (int, error) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if cq.obj.closed.Load() {
		return 0, failed("wait on CQ", ErrClosed)
	}
	select {
	case <-cq.wake: // left by an arming whose completion was polled first
	default:
	}
	if err := cq.impl.Arm(solicitedOnly); err != nil {
		return 0, failed("wait on CQ", err)
	}
	return cq.poll(out)
}

// Resize makes the queue hold at least depth completions, and keeps those in it.
func (cq *CQ) Resize(depth int) error {
	return cq.obj.control("resize CQ", func() error {
		if err := cause.CheckSize("depth", depth, 1, cq.obj.dev.limits.MaxCQE); err != nil {
			return err
		}
		cq.mu.Lock()
		defer cq.mu.Unlock()
		return cq.impl.Resize(depth)
	})
}

// Close destroys the queue, and wakes the calls that wait on it.
func (cq *CQ) Close() error {
	defer signal(cq.wake)
	return cq.obj.close()
}

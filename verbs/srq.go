package verbs

import (
	"cmp"
	"errors"

	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
)

// SRQAttr is the size and the limit of an SRQ.
type SRQAttr struct {
	MaxWR  int // receives that it holds; 0 means 128
	MaxSGE int // spans in a receive; 0 means 1
	Limit  int // see [SRQ.SetLimit]; 0 means none
}

// An SRQ is a receive queue that several QPs share.
type SRQ struct {
	obj  object
	impl backend.SRQ
	recv recvQueue
}

// CreateSRQ makes a shared receive queue, at least as large as attr says.
func (pd *PD) CreateSRQ(attr SRQAttr) (*SRQ, error) {
	srq, dev := &SRQ{}, pd.obj.dev
	attr.MaxWR, attr.MaxSGE = cmp.Or(attr.MaxWR, defaultDepth), cmp.Or(attr.MaxSGE, 1)
	onEvent := func(e rdma.EventType) { dev.events.push(Event{Type: EventType(e), SRQ: srq}) }
	return created(srq, pd.obj.control("create SRQ", func() error {
		err := cmp.Or(cause.CheckSize("MaxWR", attr.MaxWR, 1, dev.limits.MaxWR), cause.CheckSize("MaxSGE", attr.MaxSGE, 1, dev.limits.MaxSGE),
			cause.CheckSize("Limit", attr.Limit, 0, attr.MaxWR))
		if err != nil {
			return err
		}
		srq.impl, err = pd.impl.CreateSRQ(rdma.SRQAttr{MaxWR: attr.MaxWR, MaxSGE: attr.MaxSGE}, onEvent)
		if err != nil {
			return err
		}
		if attr.Limit > 0 { // devices ignore a limit that is given at creation
			if err := srq.impl.SetLimit(attr.Limit); err != nil {
				return errors.Join(err, srq.impl.Close())
			}
		}
		srq.recv.impl = srq.impl
		dev.adopt(&srq.obj, kindSRQ, srq.impl.Close, &srq.recv.mu)
		return nil
	}))
}

// PostRecv posts a chain of receives. An error is a [*PostError].
func (srq *SRQ) PostRecv(chain ...RecvWR) error { return srq.recv.post(&srq.obj, chain) }

// Query returns the queue's size and its limit.
func (srq *SRQ) Query() (SRQAttr, error) {
	var attr rdma.SRQAttr
	err := srq.obj.control("query SRQ", func() (err error) {
		attr, err = srq.impl.Query()
		return err
	})
	return SRQAttr(attr), err
}

// Resize makes the queue hold at least maxWR receives, and keeps those in it.
func (srq *SRQ) Resize(maxWR int) error {
	return srq.obj.control("resize SRQ", func() error {
		if err := cause.CheckSize("the size", maxWR, 1, srq.obj.dev.limits.MaxWR); err != nil {
			return err
		}
		srq.recv.mu.Lock()
		defer srq.recv.mu.Unlock()
		return srq.impl.Resize(maxWR)
	})
}

// SetLimit asks for one [EventSRQLimit] when fewer than limit receives remain.
func (srq *SRQ) SetLimit(limit int) error {
	return srq.obj.control("set SRQ limit", func() error {
		if err := cause.CheckSize("the limit", limit, 0, srq.obj.dev.limits.MaxWR); err != nil {
			return err
		}
		return srq.impl.SetLimit(limit)
	})
}

// Close destroys the queue.
func (srq *SRQ) Close() error { return srq.obj.close() }

package perf

import (
	"context"
	"time"

	"github.com/roced/roced/verbs"
)

// A stream is the client of a bandwidth test. It posts whole chains, of which only
// the last request is signalled, and sleeps until one completes. So it costs the
// workers, which may share its core, one wake-up for each chain at most.
type stream struct {
	*end
	*meter
	wrs    []verbs.SendWR
	posted []time.Duration // when each chain in flight was posted, by lane and then in turn
}

func (e *end) stream(ctx context.Context) (Result, error) {
	s := &stream{end: e, wrs: make([]verbs.SendWR, e.chain), posted: make([]time.Duration, e.QPs*e.chains())}
	for j := range s.wrs {
		s.wrs[j].Flags = verbs.Unsignaled
		s.aim(&s.wrs[j], 0, 0)
	}
	s.wrs[e.chain-1].Flags = verbs.Solicited
	s.meter = newMeter()
	inFlight := 0
	for ; inFlight < len(s.posted); inFlight++ {
		if err := s.post(inFlight%e.QPs, 0); err != nil {
			return Result{}, err
		}
	}
	for inFlight > 0 {
		n, err := e.cq.Wait(ctx, e.batch)
		now := s.now()
		for j := 0; j < n && err == nil; j++ {
			c := &e.batch[j]
			err = s.retire(c, now)
			if err == nil && now < e.Duration {
				err = s.post(int(c.ID), now)
			} else {
				inFlight--
			}
		}
		if err != nil {
			return Result{}, err
		}
		if err := ctx.Err(); err != nil {
			return Result{}, err
		}
	}
	return s.result(e.plan), nil
}

// chains is how many chains each QP has in flight.
func (p plan) chains() int { return p.sends / p.chain }

// postedAt returns the time of the chain that starts with lane i's nth message.
func (s *stream) postedAt(i int, n uint64) *time.Duration {
	return &s.posted[i*s.chains()+int(n/uint64(s.chain)%uint64(s.chains()))]
}

// aim makes wr the nth message of lane i.
func (s *stream) aim(wr *verbs.SendWR, i int, n uint64) {
	wr.Op = s.op
	if s.op == verbs.OpRead {
		wr.Local, wr.Remote = s.inbox.SGE(s.slot(i, n), s.Size), s.peer.Pattern.Add(s.shift(i, n))
		return
	}
	wr.Local, wr.Remote = s.pattern.SGE(s.shift(i, n), s.Size), s.peer.Inbox.Add(s.slot(i, n))
	if s.op == verbs.OpWrite && s.Verify { // so that the server learns of each one
		wr.Op = verbs.OpWriteImm
	}
}

func (s *stream) post(i int, now time.Duration) error {
	l := &s.lanes[i]
	if s.Verify {
		for j := range s.wrs {
			s.aim(&s.wrs[j], i, l.sent+uint64(j))
		}
	}
	s.wrs[s.chain-1].ID = uint64(i)
	*s.postedAt(i, l.sent) = now
	l.sent += uint64(s.chain)
	return l.qp.PostSend(s.wrs...)
}

// retire accounts for a chain that has completed.
func (s *stream) retire(c *verbs.Completion, now time.Duration) error {
	if c.Err() != nil {
		return requestFailed(c)
	}
	i, l := int(c.ID), &s.lanes[c.ID]
	s.sample(now - *s.postedAt(i, l.completed))
	if s.Verify && s.op == verbs.OpRead {
		for j := range uint64(s.chain) {
			if err := s.check(i, l.completed+j, s.Size); err != nil {
				return err
			}
		}
	}
	l.completed += uint64(s.chain)
	s.messages += uint64(s.chain)
	return nil
}

// sink is the server of a bandwidth test that takes receives. It returns after
// total messages, or when ctx ends.
func (e *end) sink(ctx context.Context, total uint64) error {
	for seen := e.received(); seen < total; {
		n, err := e.cq.WaitSolicited(ctx, e.batch)
		for j := 0; j < n && err == nil; j++ {
			c := &e.batch[j]
			err = e.arrived(c)
			if err == nil && e.lanes[c.ID].received%uint64(e.chain) == 0 {
				err = e.replenish(int(c.ID))
			}
		}
		if err != nil {
			return err
		}
		seen += uint64(n)
	}
	return nil
}

func (e *end) received() (total uint64) {
	for i := range e.lanes {
		total += e.lanes[i].received
	}
	return total
}

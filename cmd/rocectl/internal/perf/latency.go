package perf

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/roced/roced/verbs"
)

// measure is the client of a latency test: one message at a time, on each QP in turn.
func (e *end) measure(ctx context.Context) (Result, error) {
	trip, halves := e.fetch, 1
	if e.pingPong() {
		trip, halves = e.ping, 2
	}
	m := newMeter()
	for before := m.now(); m.messages == 0 || before < e.Duration; m.messages++ {
		if err := trip(ctx, int(m.messages%uint64(e.QPs))); err != nil {
			return Result{}, err
		}
		after := m.now()
		m.sample((after - before) / time.Duration(halves))
		before = after
	}
	return m.result(e.plan), nil
}

// reap takes completions, if need be after sleeping for one.
func (e *end) reap(ctx context.Context) (err error) {
	var n int
	err = ctx.Err()
	if err == nil && e.Poll {
		n, err = e.cq.Poll(e.batch)
	} else if err == nil {
		n, err = e.cq.Wait(ctx, e.batch)
	}
	for j := 0; j < n && err == nil; j++ {
		switch c := &e.batch[j]; {
		case c.Err() != nil:
			err = requestFailed(c)
		case c.Op == verbs.OpRecv || c.Op == verbs.OpRecvWrite:
			err = e.arrived(c)
		default:
			e.lanes[c.ID].completed++
		}
	}
	return err
}

// fetch does one READ or one fetch-add.
func (e *end) fetch(ctx context.Context, i int) error {
	l := &e.lanes[i]
	n, slot := l.sent, e.slot(i, 0)
	wr := verbs.SendWR{ID: uint64(i), Op: e.op, Local: e.inbox.SGE(slot, e.Size), Remote: e.peer.Pattern.Add(e.shift(i, n))}
	if e.op == verbs.OpFetchAdd {
		wr.Remote, wr.Value = e.peer.Inbox.Add(slot), 1
	}
	l.sent++
	err := l.qp.PostSend(wr)
	for err == nil && l.completed < l.sent {
		err = e.reap(ctx)
	}
	switch {
	case err != nil || !e.Verify:
		return err
	case e.op == verbs.OpRead:
		return e.check(i, n, e.Size)
	case e.counter(i) != n:
		return fmt.Errorf("verification failed: fetch-add %d on QP %d found %d", n, l.qp.Number(), e.counter(i))
	}
	return nil
}

// counter returns lane i's atomic word, or at the client what it last held.
func (e *end) counter(i int) uint64 {
	return binary.NativeEndian.Uint64(e.inbox.Bytes()[e.slot(i, 0):])
}

// checkCounters is the server's check that each fetch-add ran once.
func (e *end) checkCounters(total uint64) error {
	var sum uint64
	for i := range e.lanes {
		sum += e.counter(i)
	}
	if sum != total {
		return fmt.Errorf("verification failed: %d fetch-adds of 1 add up to %d", total, sum)
	}
	return nil
}

func (e *end) ping(ctx context.Context, i int) error {
	if err := e.say(ctx, i); err != nil {
		return err
	}
	return e.hear(ctx, i)
}

// echo is the server of a ping-pong. It returns when ctx ends.
func (e *end) echo(ctx context.Context) error {
	for i := 0; ; i = (i + 1) % e.QPs {
		if err := e.hear(ctx, i); err != nil {
			return err
		}
		if err := e.say(ctx, i); err != nil {
			return err
		}
	}
}

// watchesMemory says whether a message is known by its last byte, and takes no receive.
func (p plan) watchesMemory() bool { return p.op == verbs.OpWrite && p.Poll }

// mark is the last byte of a lane's nth message, when that is watched.
func mark(n uint64) byte { return byte(n + 1) }

// say sends lane i's next message. The outbox is free, because the peer has answered the last one.
func (e *end) say(ctx context.Context, i int) error {
	l, message := &e.lanes[i], e.outbox.Bytes()
	wr := verbs.SendWR{ID: uint64(i), Op: e.op, Flags: verbs.Unsignaled, Remote: e.peer.Inbox.Add(e.slot(i, 0))}
	if e.Verify {
		copy(message, e.pattern.Bytes()[e.shift(i, l.sent):])
	}
	if e.watchesMemory() {
		message[e.Size-1] = mark(l.sent)
	} else if e.op == verbs.OpWrite {
		wr.Op = verbs.OpWriteImm
	}
	if e.inline {
		wr.Inline = message
	} else {
		wr.Local = e.outbox.SGE(0, e.Size)
	}
	l.sent++
	if l.sent%pingPongChain == 0 {
		wr.Flags = 0
	}
	for {
		err := l.qp.PostSend(wr)
		if err == nil {
			return e.replenish(i)
		}
		if errors.Is(err, verbs.ErrQueueFull) { // ACKs were lost
			err = e.reap(ctx)
		}
		if err != nil {
			return err
		}
	}
}

// hear waits for lane i's next message.
func (e *end) hear(ctx context.Context, i int) error {
	l := &e.lanes[i]
	n := l.heard
	l.heard++
	for l.received == n {
		// Polling also runs the engine of an embedded node.
		if err := e.reap(ctx); err != nil {
			return err
		}
		if e.watchesMemory() && loadByte(e.inbox.Bytes(), e.slot(i, 0)+e.Size-1) == mark(n) {
			l.received++
			if e.Verify {
				return e.check(i, n, e.Size-1)
			}
		}
	}
	return nil
}

package perf

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"syscall"

	"github.com/roced/roced/verbs"
)

// An end is one host's share of a run. All its QPs complete on one CQ.
type end struct {
	plan
	pd    *verbs.PD
	cq    *verbs.CQ
	lanes []lane
	// pattern is what messages are made of, and what a peer READs. Messages arrive
	// in inbox. A ping-pong puts its message together in outbox.
	pattern, inbox, outbox *verbs.Region
	peer                   keys
	batch                  []verbs.Completion
	recvs                  []verbs.RecvWR
}

// keys is how the peer reaches an end's memory.
type keys struct{ Pattern, Inbox verbs.Remote }

// A lane is one QP and its counts of messages. The ID of its requests is its index.
type lane struct {
	qp             *verbs.QP
	sent, received uint64
	completed      uint64 // of those sent
	heard          uint64 // of those received, the ones that a ping-pong has waited for
	receivesPosted uint64
}

func newEnd(pd *verbs.PD, p plan, client bool) (*end, error) {
	if client && !p.pingPong() {
		p.receives = 0
	}
	e := &end{plan: p, pd: pd, lanes: make([]lane, p.QPs), batch: make([]verbs.Completion, 256)}
	var err error
	e.cq, err = pd.Device().CreateCQ(p.QPs * (p.sends/p.chain + 1 + p.receives))
	if err != nil {
		return nil, fmt.Errorf("%w; try a smaller --qps or --depth", err)
	}
	inbox := max(p.QPs*p.slots, 1) * p.stride()
	if !p.latency && client != (p.op == verbs.OpRead) { // the data flows the other way
		inbox = 1
	}
	e.inbox, err = pd.Alloc(inbox, verbs.AccessLocalWrite|verbs.AccessRemoteWrite|verbs.AccessRemoteAtomic)
	if err != nil {
		return nil, err
	}
	e.pattern, err = pd.Alloc(p.Size+patternShifts, verbs.AccessRemoteRead)
	if err != nil {
		return nil, err
	}
	_, _ = rand.NewChaCha8([32]byte{}).Read(e.pattern.Bytes()) // cannot fail
	if p.pingPong() {
		e.outbox, err = pd.Alloc(p.Size, 0)
	}
	return e, err
}

func (e *end) keys() keys { return keys{e.pattern.Remote(0), e.inbox.Remote(0)} }

// newQP makes the QP of lane i, with its receives posted.
func (e *end) newQP(i int) (*verbs.QP, error) {
	// The smaller the entries, the more of the ring stays in cache.
	caps := verbs.QPCaps{MaxSendWR: e.sends, MaxRecvWR: max(e.receives, 1), MaxInline: 1}
	if e.inline {
		caps.MaxInline = e.Size
	}
	qp, err := e.pd.CreateQP(verbs.QPConfig{SendCQ: e.cq, RecvCQ: e.cq, Caps: caps})
	if e.inline && errors.Is(err, syscall.EINVAL) { // no query tells how much a device takes inline
		e.inline = false
		return e.newQP(i)
	}
	if err != nil {
		return nil, err
	}
	e.lanes[i].qp = qp
	return qp, e.replenish(i)
}

// replenish posts as many receives as lane i has used.
func (e *end) replenish(i int) error {
	if e.receives == 0 {
		return nil
	}
	l := &e.lanes[i]
	e.recvs = e.recvs[:0]
	for ; l.receivesPosted < l.received+uint64(e.receives); l.receivesPosted++ {
		e.recvs = append(e.recvs, verbs.RecvWR{ID: uint64(i), Local: e.inbox.SGE(e.slot(i, l.receivesPosted), e.Size)})
	}
	return l.qp.PostRecv(e.recvs...)
}

// check compares the first length bytes of lane i's nth incoming message with what was sent.
func (e *end) check(i int, n uint64, length int) error {
	got, want := e.inbox.Bytes()[e.slot(i, n):][:length], e.pattern.Bytes()[e.shift(i, n):][:length]
	if bytes.Equal(got, want) {
		return nil
	}
	at := 0
	for at < length-1 && got[at] == want[at] {
		at++
	}
	return fmt.Errorf("verification failed: byte %d of message %d on QP %d is %#02x, not %#02x", at, n, e.lanes[i].qp.Number(), got[at], want[at])
}

// arrived checks the completion of a receive, and counts it.
func (e *end) arrived(c *verbs.Completion) error {
	l := &e.lanes[c.ID]
	n := l.received
	l.received++
	switch {
	case c.Status != verbs.StatusSuccess:
		return requestFailed(c)
	case c.Length != e.Size:
		return fmt.Errorf("message %d on QP %d has %d bytes, not %d", n, c.QP, c.Length, e.Size)
	case e.Verify:
		return e.check(int(c.ID), n, e.Size)
	}
	return nil
}

func requestFailed(c *verbs.Completion) error {
	return fmt.Errorf("a request on QP %d failed: %w", c.QP, c.Err())
}

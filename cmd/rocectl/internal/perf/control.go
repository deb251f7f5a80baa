package perf

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/roced/roced/verbs"
)

const (
	// greeting is the private data of the control connection. That of each
	// other connection is the token that the server gave.
	greeting = "rocectl perf 1"

	messageBytes = 2048
	maxMessages  = 3 // that either end sends
	// patience bounds a wait for a peer that has gone without a word.
	patience = 2 * time.Minute
	// farewell bounds the wait for the last message's ACK, because the peer may leave first.
	farewell = 2 * time.Second
)

// A message is what the control connection carries, as JSON. The client sends its
// options, its keys and its result. The server sends the agreed options with its
// keys and a token, an empty message when it is ready, and one when its checks
// have passed. Either end may send an error instead, which is its last message.
type message struct {
	Options Options `json:",omitzero"`
	Keys    keys    `json:",omitzero"`
	Token   string  `json:",omitzero"`
	Result  Result  `json:",omitzero"`
	Error   string  `json:",omitzero"`
}

// A peerError is an error that the other end reported.
type peerError string

func (e peerError) Error() string { return "the other end reports: " + string(e) }

// A control is the control connection, whose PD also serves the run.
type control struct {
	qp  *verbs.QP
	mem *verbs.Region // a buffer for each incoming message, and then one for sending
}

// prepare posts the receives on a connection's new QP.
func (c *control) prepare(qp *verbs.QP) (err error) {
	c.qp = qp
	c.mem, err = qp.PD().Alloc((maxMessages+1)*messageBytes, verbs.AccessLocalWrite)
	for i := 0; i < maxMessages && err == nil; i++ {
		err = qp.PostRecv(verbs.RecvWR{ID: uint64(i), Local: c.mem.SGE(i*messageBytes, messageBytes)})
	}
	return err
}

func (c *control) send(ctx context.Context, m message) error {
	text, err := json.Marshal(m)
	if err != nil {
		return err
	}
	const offset = maxMessages * messageBytes
	if err := c.qp.PostSend(verbs.SendWR{Local: c.mem.SGE(offset, copy(c.mem.Bytes()[offset:], text))}); err != nil {
		return err
	}
	_, err = c.qp.SendCQ().Next(ctx)
	return gone(err)
}

// finish sends the last message, and returns outcome.
func (c *control) finish(outcome error) error {
	var m message
	if errors.As(outcome, new(peerError)) {
		return outcome
	} else if outcome != nil {
		m.Error = fmt.Sprintf("%.300s", outcome)
	}
	ctx, cancel := context.WithTimeout(context.Background(), farewell)
	defer cancel()
	_ = c.send(ctx, m) // a peer that misses it reports that itself
	return outcome
}

func (c *control) receive(ctx context.Context, within time.Duration) (m message, err error) {
	ctx, cancel := context.WithTimeout(ctx, within)
	defer cancel()
	done, err := c.qp.RecvCQ().Next(ctx)
	if err != nil {
		return m, gone(err)
	}
	if err := json.Unmarshal(c.mem.Bytes()[done.ID*messageBytes:][:done.Length], &m); err != nil {
		return m, fmt.Errorf("the other end is not rocectl perf: %w", err)
	}
	if m.Error != "" {
		return m, peerError(m.Error)
	}
	return m, nil
}

func gone(err error) error {
	switch {
	case errors.Is(err, verbs.StatusFlushed):
		return errors.New("the other end has disconnected")
	case errors.Is(err, context.DeadlineExceeded):
		return errors.New("the other end has stopped answering")
	}
	return err
}

// during runs work, which is interrupted when the peer's next message comes or
// the connection ends. It returns that message. If work fails by itself, it
// does not wait for one.
func (c *control) during(ctx context.Context, within time.Duration, work func(context.Context) error) (message, error) {
	var (
		m        message
		received error
	)
	working, interrupt := context.WithCancel(ctx)
	defer interrupt()
	done := make(chan struct{})
	go func() {
		defer close(done)
		m, received = c.receive(working, within)
		interrupt()
	}()
	err := work(working)
	if errors.Is(err, context.Canceled) {
		err = nil
	} else if err != nil {
		interrupt()
	}
	<-done
	if errors.As(received, new(peerError)) { // the cause of whatever work then met
		return m, received
	}
	return m, cmp.Or(err, received)
}

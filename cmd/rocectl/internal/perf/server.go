package perf

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"math"

	"github.com/roced/roced/verbs"
)

// Serve serves one run, and returns the client's result. What it makes on the
// listener's node stays there until the node is closed.
func Serve(ctx context.Context, listener *verbs.Listener, wishes Options) (Result, error) {
	c, err := acceptControl(ctx, listener)
	if err != nil {
		return Result{}, err
	}
	e, err := c.setUpServer(ctx, listener, wishes)
	if err != nil {
		return Result{}, c.finish(err)
	}
	m, err := c.during(ctx, e.Duration+patience, func(running context.Context) error {
		if err := c.send(ctx, message{}); err != nil {
			return err
		}
		return e.serve(running)
	})
	if err == nil {
		err = e.settle(ctx, m.Result.Messages)
	}
	return m.Result, c.finish(err)
}

// request waits for a request with that private data, and rejects any other.
func request(ctx context.Context, listener *verbs.Listener, token string) (*verbs.Request, error) {
	for {
		r, err := listener.Request(ctx)
		if err != nil || string(bytes.TrimRight(r.PrivateData(), "\x00")) == token {
			return r, err
		}
		_ = r.Reject(nil) // fails only if that peer has gone already
	}
}

func acceptControl(ctx context.Context, listener *verbs.Listener) (*control, error) {
	r, err := request(ctx, listener, greeting)
	if err != nil {
		return nil, err
	}
	pd, err := r.Device().AllocPD()
	if err != nil {
		return nil, err
	}
	qp, err := pd.CreateQP(verbs.QPConfig{})
	if err != nil {
		return nil, err
	}
	c := new(control)
	if err := c.prepare(qp); err != nil {
		return nil, err
	}
	_, err = r.Accept(ctx, qp, nil)
	return c, err
}

func (c *control) setUpServer(ctx context.Context, listener *verbs.Listener, wishes Options) (*end, error) {
	m, err := c.receive(ctx, patience)
	if err != nil {
		return nil, err
	}
	agreed, err := agree(m.Options, wishes)
	if err != nil {
		return nil, err
	}
	e, err := newEnd(c.qp.PD(), newPlan(agreed), false)
	if err != nil {
		return nil, err
	}
	token := rand.Text()
	if err := c.send(ctx, message{Options: agreed, Keys: e.keys(), Token: token}); err != nil {
		return nil, err
	}
	m, err = c.receive(ctx, patience)
	if err != nil {
		return nil, err
	}
	e.peer = m.Keys
	// The client says nothing more until we are ready, unless it fails.
	connected, finish := context.WithCancel(ctx)
	defer finish()
	accepted := 0
	_, err = c.during(connected, patience, func(ctx context.Context) error {
		defer finish()
		for ; accepted < e.QPs; accepted++ {
			if err := e.accept(ctx, listener, accepted, token); err != nil {
				return err
			}
		}
		return nil
	})
	if accepted < e.QPs {
		return nil, fmt.Errorf("after %d of %d QPs: %w", accepted, e.QPs, cmp.Or(err, errors.New("the client has stopped connecting")))
	}
	return e, listener.Close()
}

func (e *end) accept(ctx context.Context, listener *verbs.Listener, i int, token string) error {
	qp, err := e.newQP(i)
	if err != nil {
		return err
	}
	r, err := request(ctx, listener, token)
	if err != nil {
		return err
	}
	_, err = r.Accept(ctx, qp, nil)
	return err
}

// serve does the server's part until ctx ends. READs, atomics and plain WRITEs need none.
func (e *end) serve(ctx context.Context) error {
	switch {
	case e.pingPong():
		return e.echo(ctx)
	case e.receives > 0:
		return e.sink(ctx, math.MaxUint64)
	case e.Poll: // which runs the engine of an embedded node
		for {
			if err := e.reap(ctx); err != nil {
				return err
			}
		}
	}
	return nil
}

// settle checks that all the messages that the client counts have come.
func (e *end) settle(ctx context.Context, messages uint64) error {
	if e.op == verbs.OpFetchAdd && e.Verify {
		return e.checkCounters(messages)
	}
	if !e.pingPong() && e.receives == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if err := e.sink(ctx, messages); err != nil && ctx.Err() == nil {
		return err
	}
	if e.received() != messages {
		return fmt.Errorf("the client completed %d messages, and %d arrived", messages, e.received())
	}
	return nil
}

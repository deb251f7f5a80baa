package perf

import (
	"context"
	"errors"
	"time"

	"github.com/roced/roced/verbs"
)

const (
	// serverStart is how long a client tries a closed port, for a server that was started beside it.
	serverStart = 3 * time.Second
	noListener  = 8 // a reason for a rejection
)

// Run runs a test against the server at "host:port". What it makes on the node
// stays there until the node is closed.
func Run(ctx context.Context, node *verbs.Node, address string, wishes Options) (Result, error) {
	c := new(control)
	conn, err := dial(ctx, node, address, verbs.ConnConfig{PrivateData: []byte(greeting), Prepare: c.prepare})
	if err != nil {
		return Result{}, err
	}
	// A host name may stand for several hosts.
	e, err := c.setUpClient(ctx, node, conn.RemoteAddr().String(), wishes)
	if err != nil {
		return Result{}, c.finish(err)
	}
	var result Result
	_, err = c.during(ctx, e.Duration+patience, func(ctx context.Context) (err error) {
		if e.latency {
			result, err = e.measure(ctx)
		} else {
			result, err = e.stream(ctx)
		}
		if err != nil {
			return err
		}
		return c.send(ctx, message{Result: result})
	})
	if err != nil {
		return Result{}, c.finish(err)
	}
	return result, nil
}

func dial(ctx context.Context, node *verbs.Node, address string, config verbs.ConnConfig) (*verbs.Conn, error) {
	for start := time.Now(); ; time.Sleep(50 * time.Millisecond) {
		conn, err := node.Dial(ctx, address, config)
		if rejected, ok := errors.AsType[*verbs.RejectError](err); !ok || rejected.Reason != noListener || time.Since(start) > serverStart {
			return conn, err
		}
	}
}

func (c *control) setUpClient(ctx context.Context, node *verbs.Node, address string, wishes Options) (*end, error) {
	if err := c.send(ctx, message{Options: wishes}); err != nil {
		return nil, err
	}
	offer, err := c.receive(ctx, patience)
	if err != nil {
		return nil, err
	}
	agreed, err := agree(offer.Options, wishes)
	if err != nil {
		return nil, err
	}
	e, err := newEnd(c.qp.PD(), newPlan(agreed), true)
	if err != nil {
		return nil, err
	}
	e.peer = offer.Keys
	_, err = c.during(ctx, patience, func(receiving context.Context) error {
		if err := c.send(receiving, message{Keys: e.keys()}); err != nil {
			return err
		}
		for i := range e.lanes {
			// Not under receiving: the server can be ready before the last call returns.
			if err := e.connect(ctx, node, address, i, offer.Token); err != nil {
				return err
			}
		}
		return nil
	})
	return e, err
}

func (e *end) connect(ctx context.Context, node *verbs.Node, address string, i int, token string) error {
	qp, err := e.newQP(i)
	if err != nil {
		return err
	}
	route, err := node.Resolve(ctx, address)
	if err != nil {
		return err
	}
	_, err = route.Connect(ctx, qp, []byte(token))
	return err
}

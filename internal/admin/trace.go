package admin

import (
	"context"
	"encoding/gob"
	"fmt"
	"io"
	"net/http"

	"github.com/roced/roced/internal/trace"
)

// Trace is a trace that a node records. Its stream, in encoding/gob, has the token and, once it is ended, the data.
type Trace struct {
	Token uint64 // for abi.TraceEnv

	client  *Client
	body    io.ReadCloser
	records *gob.Decoder
}

// StartTrace has the node record the programs that open a device from now on: everyone's, which needs an admin,
// or those that have the token. nodes is how many record for the same trace. It ends with ctx or Finish.
func (c *Client) StartTrace(ctx context.Context, everyone bool, nodes int) (*Trace, error) {
	body, err := c.do(ctx, http.MethodPost, fmt.Sprintf("%s?everyone=%t&nodes=%d", PathTrace, everyone, nodes))
	if err != nil {
		return nil, err
	}
	t := &Trace{client: c, body: body, records: gob.NewDecoder(body)}
	if err := t.records.Decode(&t.Token); err != nil {
		_ = body.Close()
		return nil, err
	}
	return t, nil
}

// Finish returns what the node has recorded.
func (t *Trace) Finish(ctx context.Context) (*trace.Data, error) {
	defer context.AfterFunc(ctx, func() { _ = t.body.Close() })()
	defer t.body.Close()
	if reply, err := t.client.do(ctx, http.MethodDelete, fmt.Sprintf("%s?token=%d", PathTrace, t.Token)); err == nil {
		_ = reply.Close()
	}
	data := new(trace.Data)
	if err := t.records.Decode(data); err != nil {
		return nil, fmt.Errorf("the node stopped before the trace ended: %w", err)
	}
	return data, nil
}

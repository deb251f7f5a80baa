package admin

import (
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"
)

// Frame is one record of the capture stream, which is a sequence of them in
// encoding/gob.
type Frame struct {
	Time     time.Time
	Link     string // the verbs device
	Netdev   string
	Outbound bool
	Dropped  uint64 // frames lost so far because the reader was slow
	Data     []byte // an Ethernet frame; empty in a record that only updates Dropped
}

// Capture is a running capture.
type Capture struct {
	body    io.ReadCloser
	records *gob.Decoder
	dropped uint64
}

// Capture starts capturing the frames that match f, in both directions. Frames
// sent after it returns are seen. The capture ends with ctx or Close.
func (c *Client) Capture(ctx context.Context, f Filter) (*Capture, error) {
	body, err := c.do(ctx, http.MethodGet, PathCapture+f.query())
	if err != nil {
		return nil, err
	}
	return &Capture{body: body, records: gob.NewDecoder(body)}, nil
}

// Next waits for a frame. It returns io.EOF once the captured links have gone.
func (c *Capture) Next() (Frame, error) {
	for {
		var f Frame
		if err := c.records.Decode(&f); errors.Is(err, io.ErrUnexpectedEOF) {
			return Frame{}, fmt.Errorf("roced stopped during the capture: %w", err)
		} else if err != nil {
			return Frame{}, err
		}
		c.dropped = f.Dropped
		if len(f.Data) > 0 {
			return f, nil
		}
	}
}

// Dropped returns how many frames were lost, as of the last call to Next.
func (c *Capture) Dropped() uint64 { return c.dropped }

// Close ends the capture.
func (c *Capture) Close() error { return c.body.Close() }

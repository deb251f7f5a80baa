package adminapi

import (
	"context"
	"encoding/gob"
	"net/http"
	"sync"
	"time"

	"github.com/roced/roced/dataplane"
	"github.com/roced/roced/internal/admin"
)

// dropReportInterval bounds how late a reader learns of drops when no frame follows them.
const dropReportInterval = 200 * time.Millisecond

// Source is one link of a capture.
type Source struct {
	Link, Netdev string
	Tap          *dataplane.Tap
}

// capture streams frames until the client leaves or the links have gone. A slow
// client holds up this goroutine only; the taps then drop and count.
func (a *API) capture(w http.ResponseWriter, r *http.Request) {
	var sources []Source
	f, err := filterOf(r)
	if err == nil {
		sources, err = a.node.OpenTaps(f)
	}
	if err != nil {
		writeError(w, err)
		return
	}
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	frames := make(chan admin.Frame, 64)
	var forwarders sync.WaitGroup
	var mu sync.Mutex
	var taps []*dataplane.Tap
	add := func(s Source) {
		mu.Lock()
		defer mu.Unlock()
		taps = append(taps, s.Tap)
		forwarders.Go(func() { s.forward(ctx, frames) })
	}
	for _, s := range sources {
		add(s)
	}
	if f.LaterLinks {
		forwarders.Add(1)
		stop := a.node.TapLaterLinks(f, add)
		context.AfterFunc(ctx, func() {
			stop()
			forwarders.Done()
		})
	}
	go func() {
		forwarders.Wait()
		close(frames)
	}()

	// A capture outlives the server's time limits.
	control := http.NewResponseController(w)
	_, _ = control.SetReadDeadline(time.Time{}), control.SetWriteDeadline(time.Time{})
	w.Header().Set("Content-Type", "application/x-gob")
	records := gob.NewEncoder(w)
	report := time.NewTicker(dropReportInterval)
	defer report.Stop()
	var reported uint64
	for open := true; open; {
		if len(frames) == 0 && control.Flush() != nil {
			return
		}
		var frame admin.Frame
		select {
		case frame, open = <-frames:
		case <-report.C:
		}
		mu.Lock()
		for _, tap := range taps {
			frame.Dropped += tap.Dropped()
		}
		mu.Unlock()
		if frame.Data == nil && frame.Dropped == reported {
			continue
		}
		reported = frame.Dropped
		if records.Encode(frame) != nil {
			return
		}
	}
}

func (s Source) forward(ctx context.Context, frames chan<- admin.Frame) {
	defer s.Tap.Close()
	for {
		select {
		case c, open := <-s.Tap.Frames():
			if !open {
				return
			}
			select {
			case frames <- admin.Frame{Time: c.Time, Link: s.Link, Netdev: s.Netdev, Outbound: c.Outbound, Data: c.Frame}:
			case <-ctx.Done():
				return
			}
		case <-ctx.Done():
			return
		}
	}
}

package controlplane

import (
	"context"
	"encoding/gob"
	"net/http"
	"sync"
	"time"

	"github.com/roced/roced/dataplane"
	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/wire"
)

// dropReportInterval bounds how late a reader learns of drops when no frame follows them.
const dropReportInterval = 200 * time.Millisecond

// source is one link of a capture.
type source struct {
	*software
	tap *dataplane.Tap
}

// capture streams frames until the client leaves or the links have gone. A slow
// client holds up this goroutine only; the taps then drop and count.
func (n *Node) capture(w http.ResponseWriter, r *http.Request) {
	sources, err := n.openTaps(r)
	if err != nil {
		writeError(w, err)
		return
	}
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	frames := make(chan admin.Frame, 64)
	var forwarders sync.WaitGroup
	for _, s := range sources {
		forwarders.Go(func() { s.forward(ctx, frames) })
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
		for _, s := range sources {
			frame.Dropped += s.tap.Dropped()
		}
		if frame.Data == nil && frame.Dropped == reported {
			continue
		}
		if reported = frame.Dropped; records.Encode(frame) != nil {
			return
		}
	}
}

func (n *Node) openTaps(r *http.Request) ([]source, error) {
	f, err := filterOf(r)
	if err != nil {
		return nil, err
	}
	sources, err := collect(n, f, func(l *link) ([]source, error) {
		if l.software == nil {
			return nil, nil
		}
		return []source{{l.software, l.software.device.Tap(wire.QPN(f.QPN))}}, nil
	})
	if err == nil && len(sources) == 0 {
		err = refuse(http.StatusConflict, "no packets pass through roced there: the link is hardware or not served; see 'rocectl link'")
	}
	return sources, err
}

func (s source) forward(ctx context.Context, frames chan<- admin.Frame) {
	defer s.tap.Close()
	for {
		select {
		case c, open := <-s.tap.Frames():
			if !open {
				return
			}
			select {
			case frames <- admin.Frame{Time: c.Time, Link: s.name, Netdev: s.config.Interface, Outbound: c.Outbound, Data: c.Frame}:
			case <-ctx.Done():
				return
			}
		case <-ctx.Done():
			return
		}
	}
}

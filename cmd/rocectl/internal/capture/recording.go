package capture

import (
	"cmp"
	"context"
	"errors"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/roced/roced/internal/admin"
)

const (
	// sortWindow is how long frames are held, so that those of different nodes can be written in the order of time.
	sortWindow = 250 * time.Millisecond
	// drainPatience is how long Finish waits for a node that has no frame to give.
	drainPatience = time.Second
)

// Recording writes to one file what several nodes send. So each packet is there once, whether or not it arrived.
type Recording struct {
	taps    []*tap
	cancel  context.CancelFunc
	reading sync.WaitGroup
	frames  chan admin.Frame
	written uint64
	done    chan error
}

type tap struct {
	node          *admin.Client
	sent, dropped atomic.Uint64
}

// Record starts to record nodes that have sent nothing yet, each as an interface with its host's name.
// Only the file's owner may read it, since it holds programs' data.
func Record(ctx context.Context, path string, nodes []*admin.Client) (*Recording, error) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return nil, err
	}
	w, err := NewWriter(file, nodes[0].Host, 0)
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	r := &Recording{frames: make(chan admin.Frame, 1024), done: make(chan error, 1)}
	ctx, r.cancel = context.WithCancel(ctx)
	go func() { r.done <- cmp.Or(r.write(w), file.Close()) }()
	for _, node := range nodes {
		stream, err := node.Capture(ctx, admin.Filter{Outbound: true, LaterLinks: true})
		if err != nil {
			return nil, errors.Join(err, r.stop())
		}
		t := &tap{node: node}
		r.taps = append(r.taps, t)
		r.reading.Go(func() { t.read(stream, r.frames) })
	}
	return r, nil
}

func (t *tap) read(stream *admin.Capture, frames chan<- admin.Frame) {
	defer stream.Close()
	for {
		f, err := stream.Next()
		t.dropped.Store(stream.Dropped())
		if err != nil {
			return
		}
		f.Netdev = t.node.Host
		frames <- f
		t.sent.Add(1)
	}
}

// write goes on taking frames after an error, so that no reader blocks.
func (r *Recording) write(w *Writer) (err error) {
	var held []admin.Frame
	var newest time.Time
	writeUntil := func(limit time.Time) {
		slices.SortStableFunc(held, func(a, b admin.Frame) int { return a.Time.Compare(b.Time) })
		n := 0
		for ; n < len(held) && !held[n].Time.After(limit); n++ {
			if err == nil {
				err = w.write(held[n])
				r.written++
			}
		}
		held, err = slices.Delete(held, 0, n), cmp.Or(err, w.file.Flush())
	}
	tick := time.NewTicker(sortWindow)
	defer tick.Stop()
	for limit := newest; ; {
		select {
		case f, open := <-r.frames:
			if !open {
				writeUntil(newest)
				return err
			}
			held = append(held, f)
			if f.Time.After(newest) {
				newest = f.Time
			}
		case <-tick.C:
			writeUntil(limit)
			limit = newest
		}
	}
}

// Finish waits for the packets that have been sent so far, and closes the file. It counts those that the file has and lacks.
func (r *Recording) Finish() (written, missing uint64, err error) {
	for _, t := range r.taps {
		missing += t.drain()
	}
	err = r.stop()
	return r.written, missing, err
}

// drain returns how many packets never came.
func (t *tap) drain() (missing uint64) {
	ctx, cancel := context.WithTimeout(context.Background(), 10*drainPatience)
	defer cancel()
	stats, err := t.node.Stats(ctx, admin.Filter{})
	if err != nil || len(stats) == 0 {
		return t.dropped.Load() // the node has gone, and its stream has ended
	}
	var want uint64
	for _, link := range stats {
		want += link.Counters["sent_pkts"]
	}
	got, progress := t.sent.Load(), time.Now()
	for got < want && time.Since(progress) < drainPatience {
		time.Sleep(5 * time.Millisecond)
		if now := t.sent.Load(); now > got {
			got, progress = now, time.Now()
		}
	}
	return want - min(got, want)
}

func (r *Recording) stop() error {
	r.cancel()
	r.reading.Wait()
	close(r.frames)
	return <-r.done
}

package timeline

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/fault"
	"github.com/roced/roced/internal/trace"
)

// Recording is a trace that nodes are recording.
type Recording struct {
	file    *os.File
	nodes   []*node
	hostAt  map[netip.Addr]string
	cancel  context.CancelFunc
	began   time.Time
	beganAt trace.Time
}

type node struct {
	*admin.Client
	trace  *admin.Trace
	data   *trace.Data
	faults []fault.Episode
	err    error
}

// Record starts to record every program on the nodes, or else those that are given Token.
func Record(path string, sources []*admin.Client, everyone bool) (*Recording, error) {
	file, err := os.Create(path)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	r := &Recording{file: file, hostAt: map[netip.Addr]string{}, cancel: cancel, began: time.Now(), beganAt: trace.Now()}
	for _, source := range sources {
		n := &node{Client: source}
		r.nodes = append(r.nodes, n)
		links, err := source.Links(ctx)
		if err == nil {
			n.trace, err = source.StartTrace(ctx, everyone, len(sources))
		}
		if err != nil {
			cancel()
			return nil, errors.Join(err, file.Close())
		}
		for _, link := range links {
			for _, gid := range link.GIDs {
				r.hostAt[gid.Addr] = source.Host
			}
		}
	}
	return r, nil
}

// Token is the value of abi.TraceEnv by which a program joins the first node's trace.
func (r *Recording) Token() string { return fmt.Sprint(r.nodes[0].trace.Token) }

// Finish writes the file, and says what it leaves out.
func (r *Recording) Finish() (leftOut []string, err error) {
	defer r.cancel()
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	var finishing sync.WaitGroup
	for _, n := range r.nodes {
		finishing.Go(func() {
			n.faults, _ = n.FaultHistory(ctx, nil) // if the node has gone, the trace says so
			n.data, n.err = n.trace.Finish(ctx)
		})
	}
	finishing.Wait()
	f := r.build()
	err = errors.Join(f.write(r.file), r.file.Close())
	return f.Summary.LeftOut, err
}

// Package ping checks the path from a roced node to any RoCE host that has a connection manager.
package ping

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/backend/soft"
	"github.com/roced/roced/internal/rdma"
)

// resolveTime outlasts the three seconds for which Linux asks for a neighbour.
const resolveTime = 5 * time.Second

// Options says what to check. The zone of an address is an interface's index.
type Options struct {
	RunDir         string
	Node           *admin.Client // in RunDir
	Source, Peer   netip.Addr    // Source may be the zero Addr
	Count          int
	Interval, Wait time.Duration
	// Progress is told of each probe. The round trip of a lost one is 0.
	Progress func(number int, roundTrip time.Duration)
}

// Values of Result.ICRC.
const (
	ICRCGood    = "good" // each end has accepted the other's
	ICRCBad     = "bad"  // packets with a wrong one arrived meanwhile
	ICRCUnknown = "unknown"
)

// Result is what a check found. The path is sound unless it has a Cause.
type Result struct {
	Peer     netip.Addr `json:"peer"`
	Source   netip.Addr `json:"source,omitzero"`
	Link     string     `json:"link,omitempty"`
	Roced    bool       `json:"roced"` // the peer has answered as one
	Sent     int        `json:"sent"`
	Answered int        `json:"answered"`
	MinUS    float64    `json:"min_us"`
	MedianUS float64    `json:"median_us"`
	MaxUS    float64    `json:"max_us"`
	PathMTU  int        `json:"path_mtu"` // in bytes; 0 if it is not known
	ICRC     string     `json:"icrc"`
	Warnings []string   `json:"warnings,omitempty"`
	Cause    string     `json:"cause,omitempty"`
	Remedy   string     `json:"remedy,omitempty"`
}

// check is one run.
type check struct {
	Options
	Result
	prober  *soft.Prober
	link    admin.Link
	peerMTU rdma.MTU
}

// Run checks the path. A fault of the path is in the Result, and no error. If ctx
// ends, the Result has what was found until then.
func Run(ctx context.Context, o Options) (Result, error) {
	c := &check{Options: o, Result: Result{Peer: o.Peer.WithZone(""), ICRC: ICRCUnknown}}
	links, err := c.Node.Links(ctx)
	if err != nil {
		return c.Result, err
	}
	c.prober, err = (&soft.Provider{RunDir: o.RunDir}).NewProber(o.Source, o.Peer, resolveTime)
	if err != nil {
		err = c.explainUnresolved(err, links)
		return c.Result, err
	}
	defer c.prober.Close()
	c.link = admin.LinkWith(links, c.prober.Source)
	c.Result.Source, c.Link = c.prober.Source, c.link.Name
	err = c.measure(ctx)
	return c.Result, err
}

func (c *check) measure(ctx context.Context) error {
	before, err := c.counters(ctx)
	if err != nil {
		return err
	}
	if err := c.timeRoundTrips(ctx); err != nil {
		return err
	}
	if c.Answered > 0 {
		if err := c.findPathMTU(ctx); err != nil {
			return err
		}
	}
	grown, err := c.counters(ctx)
	if err != nil {
		return err
	}
	for name := range grown {
		grown[name] -= before[name]
	}
	c.conclude(ctx, grown)
	return nil
}

func (c *check) counters(ctx context.Context) (map[string]uint64, error) {
	stats, err := c.Node.Stats(context.WithoutCancel(ctx), admin.Filter{Link: c.Link})
	if len(stats) == 0 {
		return nil, cmp.Or(err, fmt.Errorf("the link %s has gone", c.Link))
	}
	return stats[0].Counters, nil
}

// probe returns 0 if the probe was lost.
func (c *check) probe(mtu rdma.MTU) (time.Duration, error) {
	echo, err := c.prober.Probe(mtu, c.Wait)
	if errors.Is(err, syscall.ETIMEDOUT) {
		return 0, nil
	}
	if err != nil {
		return 0, fmt.Errorf("sending a probe: %w", err)
	}
	c.peerMTU, c.Roced = rdma.MTU(echo.PeerMTU), echo.PeerMTU != 0
	return echo.RoundTrip, nil
}

func (c *check) timeRoundTrips(ctx context.Context) error {
	var times []float64
	tick := time.NewTicker(c.Interval)
	defer tick.Stop()
	for more := true; more; more = c.Sent < c.Count && await(ctx, tick) {
		roundTrip, err := c.probe(0)
		if err != nil {
			return err
		}
		c.Sent++
		c.Progress(c.Sent, roundTrip)
		if roundTrip > 0 {
			times = append(times, float64(roundTrip)/float64(time.Microsecond))
		}
	}
	c.Answered = len(times)
	if c.Answered > 0 {
		slices.Sort(times)
		c.MinUS, c.MedianUS, c.MaxUS = times[0], times[len(times)/2], times[len(times)-1]
	}
	return nil
}

// await reports whether the next tick came before the end of ctx.
func await(ctx context.Context, tick *time.Ticker) bool {
	select {
	case <-tick.C:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

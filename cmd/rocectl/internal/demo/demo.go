// Package demo moves checked data between the two hosts of a lab.
package demo

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/roced/roced/cmd/rocectl/internal/lab"
	"github.com/roced/roced/internal/admin"
)

// Options shape a run.
type Options struct {
	Duration time.Duration // of each operation
	XDPMode  string
	Say      func(format string, args ...any) // tells what happens next
	Progress func(Result)                     // gets each operation's result so far, and at the end
}

// Report is what a run showed. The lists hold h1, then h2 if there is one.
type Report struct {
	Results []Result      `json:"results"`
	Links   []admin.Link  `json:"links"`
	QPs     []admin.QP    `json:"qps"`
	Stats   []admin.Stats `json:"stats"`
}

// Run runs the demo. Whenever it returns, nothing of it is left.
func Run(ctx context.Context, o Options) (report Report, err error) {
	config := lab.Config{Hosts: 2, MTU: 1500, XDPMode: o.XDPMode}
	l, err := lab.Start(config)
	if errors.As(err, new(lab.NamespaceError)) {
		o.Say("One host talks to itself, because rocectl %v\n", err)
		config.Hosts = 1
		l, err = lab.Start(config)
	}
	if err != nil {
		return report, err
	}
	defer l.Close()
	for i, node := range l.Nodes(0) {
		links, err := node.Links(ctx)
		if err != nil {
			return report, err
		}
		h, link := l.Hosts[i], links[0]
		report.Links = append(report.Links, link)
		o.Say("Started %s at %v: back end %s, XDP mode %s, RoCE MTU %d.", h.Name, h.Addr, link.Backend, link.XDPMode, link.ActiveMTU)
	}
	return report, report.exercise(ctx, l, o)
}

func (r *Report) exercise(ctx context.Context, l *lab.Lab, o Options) error {
	a, b := l.Hosts[0], l.Hosts[len(l.Hosts)-1]
	p := new(pair)
	defer p.close()
	if err := p.open(a, b); err != nil {
		return err
	}
	o.Say("Connected QP %d on %s to QP %d on %s. Every byte that arrives is checked.\n", p.a.qp.Number(), a.Name, p.b.qp.Number(), b.Name)
	for _, op := range p.operations() {
		result, err := op.measure(ctx, o)
		if err != nil {
			return fmt.Errorf("%s: %w", op.name, err)
		}
		r.Results = append(r.Results, result)
	}

	if a != b {
		roundTrip, err := ping(l, a, b)
		if err != nil {
			return fmt.Errorf("ping: %w", err)
		}
		if err := sendByTCP(l, a, b, 1<<20); err != nil {
			return fmt.Errorf("TCP: %w", err)
		}
		o.Say("\nOther traffic on the same interfaces still works: ping took %v, and 1 MiB crossed by TCP.", roundTrip.Round(time.Microsecond))
	}

	for _, node := range l.Nodes(0) {
		qps, err := node.QPs(ctx, admin.Filter{})
		if err != nil {
			return err
		}
		stats, err := node.Stats(ctx, admin.Filter{})
		if err != nil {
			return err
		}
		r.QPs, r.Stats = append(r.QPs, qps...), append(r.Stats, stats...)
	}
	return nil
}

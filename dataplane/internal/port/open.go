package port

import (
	"errors"
	"fmt"
	"slices"

	"github.com/roced/roced/bpf"
	"github.com/roced/roced/internal/linkmode"
	"github.com/roced/roced/internal/rdma"
)

// Open takes over the interface's RoCE traffic, by the first plan that works.
func Open(cfg Config) (Port, error) {
	p, err := openInterface(cfg)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", cfg.Interface, err)
	}
	return p, nil
}

func openInterface(cfg Config) (Port, error) {
	facts, err := linkmode.Probe(cfg.Interface, cfg.Addresses)
	if err != nil {
		return nil, err
	}
	choice, err := linkmode.Choose(facts, cfg.Settings)
	if err != nil {
		return nil, err
	}
	var xdpErr, socketErr error
	tryXDP := true
	for _, plan := range choice.Plans {
		if plan.Mode == linkmode.Off {
			var p *udpPort
			p, socketErr = openUDP(cfg.Index, cfg.Addresses, plan.Trains)
			if socketErr == nil {
				p.info.Reason, p.info.Fallback = choice.Reason, textOf(xdpErr)
				return p, nil
			}
		} else if tryXDP {
			p := &xdpPort{index: cfg.Index, socketTrains: slices.Contains(choice.Plans, linkmode.Plan{Mode: linkmode.Off, Trains: true})}
			xdpErr = p.open(cfg, facts, plan)
			if xdpErr == nil {
				p.info.Fallback = textOf(socketErr)
				return p, nil
			}
			// Any other cause, such as a missing privilege, would stop every XDP plan.
			tryXDP = plan.ZeroCopy || errors.Is(xdpErr, errNoQueue) || errors.Is(xdpErr, bpf.ErrNoNative)
			xdpErr = errors.Join(xdpErr, p.Close())
		}
	}
	switch {
	case xdpErr == nil:
		return nil, socketErr
	case socketErr == nil:
		return nil, fmt.Errorf("%w (--xdp-mode off needs no XDP)", xdpErr)
	}
	return nil, fmt.Errorf("neither XDP nor sockets work. XDP: %w. Sockets: %w", xdpErr, socketErr)
}

// NoClassifier returns the classifier's counters, all 0, for a link that has none.
func NoClassifier() []rdma.Counter { return bpf.CounterNames() }

func textOf(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}

package main

import (
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/roced/roced/cmd/rocectl/internal/rates"
	"github.com/roced/roced/cmd/rocectl/internal/text"
	"github.com/roced/roced/internal/admin"
)

// repetition is how often a live view samples.
type repetition struct {
	interval time.Duration
	count    uint
}

func (r *repetition) addFlags(cmd *cobra.Command) {
	cmd.PersistentFlags().DurationVarP(&r.interval, "interval", "i", time.Second, "time between samples")
	cmd.PersistentFlags().UintVarP(&r.count, "count", "n", 0, "stop after this many samples (default: on Ctrl-C)")
}

// run calls sample now and after each interval, until the count is reached or
// the user interrupts.
func (r *repetition) run(cmd *cobra.Command, sample func() error) error {
	const shortest = 10 * time.Millisecond
	if r.interval < shortest {
		return usagef("--interval must be at least %v", shortest)
	}
	ctx, stop := interruptible(cmd)
	defer stop()
	cmd.SetContext(ctx)
	tick := time.NewTicker(r.interval)
	defer tick.Stop()
	err := sample()
	for n := uint(0); err == nil && (r.count == 0 || n < r.count); n++ {
		select {
		case <-ctx.Done():
			return nil
		case <-tick.C:
			err = sample()
		}
	}
	if ctx.Err() != nil {
		return nil // the interrupt cut the last request short
	}
	return err
}

type statOptions struct {
	repetition
	watch, nonzero bool
}

func statCommand(g *globals) *cobra.Command {
	var (
		f qpFilter
		o statOptions
	)
	cmd := &cobra.Command{
		Use:   "stat",
		Short: "Show each link's counters",
		Long: `Show each link's counters. With --watch, go on to print those that change, and their rates;
with --json too, print all of them each time, an array per line.`,
		Example: "  rocectl stat --nonzero\n  rocectl stat --watch --link eth0",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return showCounters(cmd, g, o, "NETDEV", linkCounters, func() ([]admin.Stats, error) {
				return ask(cmd, g, (*admin.Client).Stats, f.Filter)
			})
		},
	}
	perQP := &cobra.Command{
		Use:   "qp [QPN]",
		Short: "Show the counters of each QP on a software link",
		Args:  qpnArgument(&f.Filter, cobra.MaximumNArgs(1)),
		RunE: func(cmd *cobra.Command, _ []string) error {
			return showCounters(cmd, g, o, "LQPN", qpStats.counters, func() ([]qpStats, error) {
				qps, err := ask(cmd, g, f.fetch, f.Filter)
				var stats []qpStats
				for _, qp := range qps {
					if qp.Detail != nil {
						stats = append(stats, qpStats{qp.OnHost, qp.Link, qp.LQPN, qp.Detail.Counters})
					}
				}
				return stats, err
			})
		},
	}
	addLinkFlag(cmd, &f.Filter)
	f.addFlags(perQP)
	addAllHostsFlag(cmd, g)
	addAllHostsFlag(perQP, g)
	o.addFlags(cmd)
	cmd.PersistentFlags().BoolVarP(&o.watch, "watch", "w", false, "keep printing the counters that change")
	cmd.PersistentFlags().BoolVarP(&o.nonzero, "nonzero", "z", false, "leave counters at zero out of the table")
	cmd.AddCommand(perQP)
	return cmd
}

// owner is the link or the QP that some counters belong to.
type owner struct{ host, link, name string }

type counter struct {
	name  string
	value uint64
}

func linkCounters(s admin.Stats) (_ owner, all []counter) {
	for _, name := range s.Names() {
		all = append(all, counter{name, s.Counters[name]})
	}
	return owner{s.Host, s.Link, s.Netdev}, all
}

// qpStats is a flat object in JSON, as a link's counters are.
type qpStats struct {
	admin.OnHost
	Link string `json:"link"`
	LQPN uint32 `json:"lqpn"`
	admin.QPCounters
}

func (s qpStats) counters() (owner, []counter) {
	return owner{s.Host, s.Link, fmt.Sprint(s.LQPN)}, qpCounters(s.QPCounters)
}

func qpCounters(c admin.QPCounters) []counter {
	return []counter{
		{"sent_pkts", c.SentPackets}, {"rcvd_pkts", c.RcvdPackets},
		{"sent_bytes", c.SentBytes}, {"rcvd_bytes", c.RcvdBytes},
		{"retransmits", c.Retransmits}, {"timeouts", c.Timeouts},
		{"naks_sent", c.NAKsSent}, {"naks_rcvd", c.NAKsRcvd},
		{"rnrs_sent", c.RNRsSent}, {"rnrs_rcvd", c.RNRsRcvd},
		{"cnps_sent", c.CNPsSent}, {"cnps_rcvd", c.CNPsRcvd},
	}
}

// showCounters prints what fetch returns, once or for as long as o says.
func showCounters[T any](cmd *cobra.Command, g *globals, o statOptions, heading string, counters func(T) (owner, []counter), fetch func() ([]T, error)) error {
	var meter rates.Meter[[4]string]
	table := func(t *text.Table, rows []T) {
		now := time.Now()
		first := meter.Begin(now)
		if first {
			t.HostRow("HOST", "LINK", heading, "COUNTER", "VALUE")
		} else {
			t.Row()
			t.Row(now.Format(time.TimeOnly))
		}
		for _, row := range rows {
			of, all := counters(row)
			for _, c := range all {
				rate := meter.Rate([4]string{of.host, of.link, of.name, c.name}, c.value)
				if first && (c.value > 0 || !o.nonzero) {
					t.HostRow(of.host, of.link, of.name, c.name, c.value)
				} else if rate > 0 {
					t.HostRow(of.host, of.link, of.name, c.name, c.value, fmt.Sprintf("+%.1f/s", rate))
				}
			}
		}
	}
	sample := func() error {
		rows, err := fetch()
		if err != nil {
			return err
		}
		return list(g, rows, table)
	}
	if o.watch {
		return o.run(cmd, sample)
	}
	if cmd.Flags().Changed("interval") || cmd.Flags().Changed("count") {
		return usagef("--interval and --count go with --watch")
	}
	return sample()
}

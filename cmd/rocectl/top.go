package main

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/roced/roced/cmd/rocectl/internal/rates"
	"github.com/roced/roced/cmd/rocectl/internal/text"
	"github.com/roced/roced/internal/admin"
)

func topCommand(g *globals) *cobra.Command {
	var (
		f qpFilter
		r repetition
	)
	cmd := &cobra.Command{
		Use:   "top",
		Short: "Watch the rates of links and QPs",
		Long: `Watch the rates of links and QPs, the busiest first. Press q to leave.
With --count, or when the output is not a terminal, the samples follow one another.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, quit := context.WithCancel(cmd.Context())
			defer quit()
			cmd.SetContext(ctx)
			var screen *text.Screen
			if !g.json && r.count == 0 {
				screen = text.OpenScreen(quit)
				if screen != nil {
					defer screen.Close()
				}
			}
			var traffic rates.Traffic
			return r.run(cmd, func() error {
				links, err := ask(cmd, g, (*admin.Client).Stats, f.Filter)
				now := time.Now()
				if err != nil {
					return err
				}
				qps, err := ask(cmd, g, f.fetch, f.Filter)
				if err != nil {
					return err
				}
				sample, ok := traffic.Next(now, links, qps)
				if screen != nil {
					return screen.Draw(func(t *text.Table) { topTables(t, sample) })
				}
				if !ok {
					return nil
				}
				return show(g, sample, topTables)
			})
		},
	}
	addLinkFlag(cmd, &f.Filter)
	f.addFlags(cmd)
	r.addFlags(cmd)
	return cmd
}

func topTables(t *text.Table, s rates.Sample) {
	gbps := func(v float64) string { return fmt.Sprintf("%.3f", v) }
	t.Row(s.Time.Format(time.TimeOnly))
	t.Row("LINK", "NETDEV", "QPS", "TX-GBIT/S", "RX-GBIT/S", "TX-PKT/S", "RX-PKT/S")
	for _, l := range s.Links {
		t.Row(l.Link, l.Netdev, l.QPs, gbps(l.SentGbps), gbps(l.RcvdGbps), int(l.SentPackets), int(l.RcvdPackets))
	}
	t.Row()
	t.Row("LINK", "LQPN", "TYPE", "STATE", "TX-GBIT/S", "RX-GBIT/S", "TX-PKT/S", "RX-PKT/S", "RETX/S", "PID", "COMM")
	for _, qp := range s.QPs {
		t.Row(qp.Link, qp.LQPN, qp.Type, qp.State, gbps(qp.SentGbps), gbps(qp.RcvdGbps),
			int(qp.SentPackets), int(qp.RcvdPackets), int(qp.Retransmits), qp.PID, qp.Command)
	}
	t.Row()
}

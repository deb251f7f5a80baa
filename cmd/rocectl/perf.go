package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/roced/roced/cmd/rocectl/internal/perf"
	"github.com/roced/roced/cmd/rocectl/internal/text"
	"github.com/roced/roced/embedded"
	"github.com/roced/roced/verbs"
)

type perfFlags struct {
	perf.Options
	port     uint16
	embedded string
	node     embedded.Config
}

func perfCommand(g *globals) *cobra.Command {
	f := new(perfFlags)
	cmd := &cobra.Command{
		Use:   "perf TEST [HOST]",
		Short: "Measure bandwidth or latency between two hosts",
		Long: `Without HOST, perf serves one run. With HOST, it connects to that server and
runs TEST. Both ends print the result. The tests are

  ` + strings.Join(perf.Tests(), " ") + `

Either end takes --size, --duration, --qps, --depth, --verify and --poll. If both
give a value, the client's holds.`,
		Example: `  rocectl perf write_bw
  rocectl perf write_bw 192.0.2.2 --size 4K --duration 10s --verify`,
		Args:      cobra.RangeArgs(1, 2),
		ValidArgs: perf.Tests(),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := f.check(cmd, args[0]); err != nil {
				return usagef("%w", err)
			}
			ctx, stop := interruptible(cmd)
			defer stop()
			result, err := f.run(ctx, g, args[1:])
			switch {
			case ctx.Err() != nil:
				return errors.New("interrupted")
			case err != nil:
				return err
			}
			return show(g, result, perfTable)
		},
	}
	flags := cmd.Flags()
	flags.VarP(parsed[int]{&f.Size, "size", perf.ParseSize}, "size", "s", "`bytes` in a message, such as 512, 4K or 1M (default 64K for bandwidth, 64 for latency)")
	flags.VarP(timeFlag(&f.Duration), "duration", "d", "`time` to run for, such as 10, 500ms or 1m (default "+perf.DefaultDuration.String()+")")
	flags.IntVarP(&f.QPs, "qps", "q", 0, "`number` of QPs (default 1)")
	flags.IntVar(&f.Depth, "depth", 0, "`requests` in flight on each QP in a bandwidth test (default: by size)")
	flags.BoolVar(&f.Verify, "verify", false, "check the contents of every message")
	flags.BoolVar(&f.Poll, "poll", false, "spin in a latency test, and do not sleep; needs a spare core at each end")
	flags.Uint16VarP(&f.port, "port", "p", perf.DefaultPort, "the server's RDMA `port`")
	flags.StringVar(&f.embedded, "embedded", "", "run a node on this `interface` inside perf, with no daemon; implies --poll")
	flags.StringVar(&f.node.XDPMode, "xdp-mode", "", "with --embedded: the `mode`, one of auto, native, generic and off")
	return cmd
}

func (f *perfFlags) check(cmd *cobra.Command, test string) error {
	f.Test, f.Poll = test, f.Poll || f.embedded != ""
	for name, value := range map[string]int{"qps": f.QPs, "depth": f.Depth, "port": int(f.port)} {
		if value == 0 && cmd.Flags().Changed(name) {
			return fmt.Errorf("--%s must be at least 1", name)
		}
	}
	if f.node.XDPMode != "" && f.embedded == "" {
		return errors.New("--xdp-mode needs --embedded; a daemon's mode is set on roced")
	}
	return f.Check()
}

func (f *perfFlags) run(ctx context.Context, g *globals, host []string) (_ perf.Result, err error) {
	var node *verbs.Node
	if f.embedded == "" {
		node, err = verbs.OpenNode(g.runDir)
	} else {
		f.node.Interfaces = []string{f.embedded}
		node, err = embedded.Start(f.node)
	}
	if err != nil {
		return perf.Result{}, err
	}
	defer func() { err = errors.Join(err, node.Close()) }()

	port := strconv.Itoa(int(f.port))
	if len(host) > 0 {
		return perf.Run(ctx, node, net.JoinHostPort(strings.Trim(host[0], "[]"), port), f.Options)
	}
	listener, err := node.Listen(ctx, ":"+port)
	if err != nil {
		return perf.Result{}, err
	}
	fmt.Fprintf(os.Stderr, "listening for %s on port %s\n", f.Test, port)
	return perf.Serve(ctx, listener, f.Options)
}

func perfTable(t *text.Table, r perf.Result) {
	verified := "no"
	if r.Verified {
		verified = "yes"
	}
	t.Row("TEST", "SIZE", "QPS", "MESSAGES", "GBIT/S", "MMSG/S", "P50_US", "P99_US", "VERIFIED")
	t.Row(r.Test, r.Size, r.QPs, r.Messages,
		fmt.Sprintf("%.3f", r.Gbps), fmt.Sprintf("%.3f", r.Mpps), fmt.Sprintf("%.1f", r.P50), fmt.Sprintf("%.1f", r.P99), verified)
}

package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/roced/roced/cmd/rocectl/internal/demo"
	"github.com/roced/roced/cmd/rocectl/internal/text"
	"github.com/roced/roced/internal/admin"
)

func init() { register(demoCommand) }

func demoCommand(g *globals) *cobra.Command {
	var o demo.Options
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Move data between two nodes on this machine",
		Long: `Make two network namespaces and a veth pair, start roced in each, and run SEND, WRITE, READ and an
atomic between them, with checked contents. It needs root, touches none of the machine's interfaces,
and removes what it made, also on Ctrl-C.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if o.Duration <= 0 {
				return usagef("--duration must be above zero")
			}
			ctx, stop := interruptible(cmd)
			defer stop()
			out := cmd.OutOrStdout()
			if g.json {
				out = io.Discard
			}
			o.Say = func(format string, args ...any) { fmt.Fprintf(out, format+"\n", args...) }
			o.Progress = demoProgress(out, term.IsTerminal(int(os.Stdout.Fd())))
			report, err := demo.Run(ctx, o)
			switch {
			case ctx.Err() != nil:
				fmt.Fprintln(out)
				return errors.New("interrupted; the nodes and their namespaces are gone")
			case err != nil:
				return err
			case g.json:
				return printJSON(cmd.OutOrStdout(), report)
			}
			return demoReport(out, report)
		},
	}
	cmd.Flags().DurationVar(&o.Duration, "duration", time.Second, "how long each operation runs")
	addXDPModeFlag(cmd, &o.XDPMode)
	return cmd
}

// demoProgress prints a line for each operation, which a terminal sees grow.
func demoProgress(w io.Writer, live bool) func(demo.Result) {
	return func(r demo.Result) {
		rate := fmt.Sprintf("%7.2f Gbit/s", r.Gbps)
		if r.Size < 1024 {
			rate = fmt.Sprintf("%7.1f µs each", r.Seconds*1e6/float64(r.Messages))
		}
		line := fmt.Sprintf("  %-9s %8d x %-7s %s", r.Operation, r.Messages, text.Bytes(uint64(r.Size)), rate)
		if r.Done {
			fmt.Fprintf(w, "%-53s verified\n", line)
		} else if live {
			fmt.Fprint(w, line, "\r")
		}
	}
}

func demoReport(w io.Writer, r demo.Report) error {
	fmt.Fprintln(w, "\nrocectl qp, on a and on b:")
	if err := qpTable(w, r.QPs); err != nil {
		return err
	}
	fmt.Fprintln(w, "\nrocectl stat, without the counters at zero:")
	a, b := r.Stats[0], r.Stats[1]
	t := text.NewTable(w, "COUNTER", a.Netdev, b.Netdev)
	for _, name := range a.Names() {
		if a.Counters[name]+b.Counters[name] > 0 || name == "icrc_errors" || name == "xdp_dropped" {
			t.Row(name, a.Counters[name], b.Counters[name])
		}
	}
	if err := t.Flush(); err != nil {
		return err
	}
	if r.Links[1].Backend == admin.BackendXDP {
		fmt.Fprintf(w, "\nb received %d RoCE packets in %d frames (a train is one frame), and XDP redirected %d.\n",
			b.Counters["rcvd_pkts"], b.Counters["rcvd_frames"], b.Counters["xdp_redirected"])
	}
	_, err := fmt.Fprintln(w, "The nodes and their namespaces are gone.")
	return err
}

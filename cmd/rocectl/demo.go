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

func demoCommand(g *globals) *cobra.Command {
	var o demo.Options
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Move data between two nodes on this machine",
		Long: `Start a lab of two hosts, and run SEND, WRITE, READ and an atomic between them, with checked contents.
It needs no root, touches none of the machine's interfaces, and leaves nothing.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if o.Duration <= 0 {
				return usagef("--duration must be above zero")
			}
			ctx, stop := interruptible(cmd)
			defer stop()
			var out io.Writer = os.Stdout
			if g.json {
				out = io.Discard
			}
			o.Say = func(format string, args ...any) { fmt.Fprintf(out, format+"\n", args...) }
			o.Progress = demoProgress(out, term.IsTerminal(int(os.Stdout.Fd())))
			report, err := demo.Run(ctx, o)
			switch {
			case ctx.Err() != nil:
				fmt.Fprintln(out)
				return errors.New("interrupted; the lab is gone")
			case err != nil:
				return err
			}
			return show(g, report, demoReport)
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

func demoReport(t *text.Table, r demo.Report) {
	section := func(format string, args ...any) {
		t.Row()
		t.Line(format, args...)
	}
	section("rocectl qp, on each host:")
	qpTable(t, r.QPs)
	section("rocectl stat, without the counters at zero:")
	t.Row([]any{"COUNTER", "h1", "h2"}[:1+len(r.Stats)]...)
	for _, name := range r.Stats[0].Names() {
		row, shown := []any{name}, name == "icrc_errors" || name == "xdp_dropped"
		for _, host := range r.Stats {
			row, shown = append(row, host.Counters[name]), shown || host.Counters[name] > 0
		}
		if shown {
			t.Row(row...)
		}
	}
	if last := len(r.Links) - 1; r.Links[last].Backend == admin.BackendXDP {
		counters := r.Stats[last].Counters
		section("h2 received %d RoCE packets in %d frames (a train is one frame), and XDP redirected %d.",
			counters["rcvd_pkts"], counters["rcvd_frames"], counters["xdp_redirected"])
	}
	section("The lab is gone. To run your own programs in one: rocectl lab --hosts 2 -- COMMAND")
}

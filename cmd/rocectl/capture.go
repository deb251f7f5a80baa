package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/roced/roced/cmd/rocectl/internal/capture"
	"github.com/roced/roced/internal/admin"
)

type captureOptions struct {
	filter     admin.Filter
	file       string
	count      uint64
	snapLength uint16
	duration   time.Duration
}

func captureCommand(g *globals) *cobra.Command {
	var o captureOptions
	cmd := &cobra.Command{
		Use:   "capture",
		Short: "Record the node's RoCE packets as pcapng",
		Long: `Record the RoCE packets that the node sends and receives, which tcpdump cannot see behind AF_XDP.
When the reader is slow, packets are left out of the capture and counted; the traffic goes on.
It needs root or the daemon's admin-group.`,
		Example: "  rocectl capture -w roce.pcapng --duration 10s\n  rocectl capture --qp 4711 | tshark -r -\n  rocectl capture | rocectl decode -",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if o.file == "-" && term.IsTerminal(int(os.Stdout.Fd())) {
				return usagef("a capture is not text: give -w FILE, or pipe it to rocectl decode -")
			}
			if o.duration < 0 {
				return usagef("--duration must not be negative")
			}
			ctx, stop := interruptible(cmd)
			defer stop()
			return o.run(ctx, g.node())
		},
	}
	addLinkFlag(cmd, &o.filter)
	flags := cmd.Flags()
	flags.StringVarP(&o.file, "write", "w", "-", "write to this `file`; - is standard output")
	flags.Var(qpnFlag(&o.filter.QPN), "qp", "only the packets of this local QP")
	flags.Uint64VarP(&o.count, "count", "c", 0, "stop after this many `packets`")
	flags.DurationVar(&o.duration, "duration", 0, "stop after this long")
	flags.Uint16VarP(&o.snapLength, "snaplen", "s", 0, "keep only the first `bytes` of each packet")
	return cmd
}

func (o captureOptions) run(ctx context.Context, node *admin.Client) (err error) {
	links, err := namedLinks(node, ctx, o.filter)
	if err != nil {
		return err
	}
	if len(links) == 0 {
		return errors.New("roced serves no link")
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := node.Capture(ctx, o.filter)
	if err != nil {
		return err
	}
	defer stream.Close()

	// The file is opened last, so that a refusal leaves an older capture alone.
	// It holds clients' data, so only its owner may read it.
	out := os.Stdout
	if o.file != "-" {
		out, err = os.OpenFile(o.file, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, out.Close()) }()
	}
	w, err := capture.NewWriter(out, links[0].Netdev, int(o.snapLength))
	if err != nil {
		return err
	}
	if o.duration > 0 {
		defer time.AfterFunc(o.duration, cancel).Stop()
	}
	fmt.Fprintln(os.Stderr, "capturing; Ctrl-C stops")
	written, err := w.Copy(stream, o.count)
	fmt.Fprintf(os.Stderr, "%d packets captured, %d dropped\n", written, stream.Dropped())
	if ctx.Err() != nil && errors.Is(err, capture.ErrEnded) {
		return nil
	}
	return err
}

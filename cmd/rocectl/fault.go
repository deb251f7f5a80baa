package main

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/roced/roced/cmd/rocectl/internal/text"
	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/fault"
)

const faultHelp = `Faults make packets, verbs and work requests fail on purpose. In a lab these
commands reach every host. Elsewhere, adding and clearing need an admin of the node.

A fault is a kind, and keys that narrow it, with commas between them.

The network:
  loss=1%  duplicate=1%  corrupt=0.1%  reorder=5%  delay=2ms  jitter=500us
  rate=100mbit  partition  port-down
The device:
  errno=ENOMEM,verb=ibv_reg_mr    status=REM_ACCESS_ERR    rnr
  cm-reject    cm-timeout         event=QP_FATAL
A whole host of a lab:
  power-off,host=h2    freeze,host=h2    partition,traffic=all    port-down,traffic=all
Keys:
  host=h2  peer=192.0.2.1  link=eth0  process=PID|NAME  qp=17  opcode=write
  nth=3  nth=3-5  nth=3-  probability=10%  after=1s  for=2s  seed=7`

func faultCommand(g *globals) *cobra.Command {
	show := faultAction(g, func(ctx context.Context, node *admin.Client, _ []string) ([]fault.Report, error) {
		return node.Faults(ctx)
	})
	add := faultAction(g, func(ctx context.Context, node *admin.Client, texts []string) ([]fault.Report, error) {
		return node.AddFaults(ctx, texts...)
	})
	remove := faultAction(g, func(ctx context.Context, node *admin.Client, texts []string) ([]fault.Report, error) {
		left, err := node.ClearFaults(ctx, strings.Join(texts, ""))
		if refusal, refused := errors.AsType[*admin.Error](err); refused { // a host that lacks the fault is listed all the same
			left, err = node.Faults(ctx)
			return left, cmp.Or[error](err, refusal)
		}
		return left, err
	})
	cmd := &cobra.Command{Use: "fault", Short: "Add, list and clear faults", Long: faultHelp, Args: cobra.NoArgs, RunE: show}
	cmd.AddCommand(&cobra.Command{
		Use: "list", Short: "List the faults and their hits", Args: cobra.NoArgs, RunE: show,
	}, &cobra.Command{
		Use: "add FAULT...", Short: "Add faults", Long: faultHelp, Args: cobra.MinimumNArgs(1), RunE: add,
		Example: "  rocectl fault add loss=1%,opcode=write delay=2ms",
	}, &cobra.Command{
		Use: "clear [FAULT|KIND]", Short: "Remove a fault, all of one kind, or all", Args: cobra.MaximumNArgs(1), RunE: remove,
	})
	return cmd
}

// faultAction makes a request of the node, or of every host in a lab, and prints the faults that they then have.
func faultAction(g *globals, call func(context.Context, *admin.Client, []string) ([]fault.Report, error)) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, texts []string) error {
		reports, err := askEach(cmd, g, func(node *admin.Client) ([]fault.Report, error) { return call(cmd.Context(), node, texts) })
		if err != nil {
			return err
		}
		slices.SortStableFunc(reports, func(a, b fault.Report) int { return strings.Compare(a.Fault, b.Fault) })
		return list(g, reports, faultTable)
	}
}

func faultTable(t *text.Table, reports []fault.Report) {
	t.Row("FAULT", "HOST", "STATE", "HITS", "SEED")
	for _, r := range reports {
		t.Row(r.Fault, r.Host, r.State, r.Hits, orBlank(r.Seed))
	}
}

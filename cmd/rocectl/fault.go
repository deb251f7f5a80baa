package main

import (
	"context"
	"errors"
	"io"
	"net/http"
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

func init() {
	register(func(g *globals) *cobra.Command {
		show := func(cmd *cobra.Command, _ []string) error { return changeFaults(cmd, g, (*admin.Client).Faults) }
		cmd := &cobra.Command{Use: "fault", Short: "Add, list and clear faults", Long: faultHelp, Args: cobra.NoArgs, RunE: show}
		cmd.AddCommand(&cobra.Command{
			Use: "list", Short: "List the faults and their hits", Args: cobra.NoArgs, RunE: show,
		}, &cobra.Command{
			Use: "add FAULT...", Short: "Add faults", Long: faultHelp, Args: cobra.MinimumNArgs(1),
			Example: "  rocectl fault add loss=1%,opcode=write delay=2ms",
			RunE: func(cmd *cobra.Command, texts []string) error {
				return changeFaults(cmd, g, func(c *admin.Client, ctx context.Context) ([]fault.Report, error) {
					return c.AddFaults(ctx, texts...)
				})
			},
		}, &cobra.Command{
			Use: "clear [FAULT|KIND]", Short: "Remove a fault, all of one kind, or all", Args: cobra.MaximumNArgs(1),
			RunE: func(cmd *cobra.Command, texts []string) error {
				return changeFaults(cmd, g, func(c *admin.Client, ctx context.Context) ([]fault.Report, error) {
					return c.ClearFaults(ctx, strings.Join(texts, ""))
				})
			},
		})
		return cmd
	})
}

type faultRequest = func(*admin.Client, context.Context) ([]fault.Report, error)

// changeFaults makes a request of the node, or of every host in a lab, and prints the faults that they then have.
func changeFaults(cmd *cobra.Command, g *globals, change faultRequest) error {
	hosts, err := g.hosts(cmd)
	if err != nil {
		return err
	}
	var reports []fault.Report
	var notFound []error // a fault need not be on every host
	for _, host := range hosts {
		more, err := ask(cmd.Context(), &globals{runDir: host.RunDir}, func(c *admin.Client, ctx context.Context, _ admin.Filter) ([]fault.Report, error) {
			more, err := change(c, ctx)
			if hasStatus(err, http.StatusNotFound) {
				notFound = append(notFound, err)
				return c.Faults(ctx)
			}
			return more, err
		}, admin.Filter{})
		if hasStatus(err, http.StatusBadRequest) {
			return usageError{err}
		} else if err != nil {
			return err
		}
		reports = append(reports, more...)
	}
	if len(notFound) == len(hosts) {
		return notFound[0]
	}
	slices.SortStableFunc(reports, func(a, b fault.Report) int { return strings.Compare(a.Fault, b.Fault) })
	return list(cmd, g, reports, faultTable)
}

func hasStatus(err error, status int) bool {
	refusal, ok := errors.AsType[*admin.Error](err)
	return ok && refusal.Status == status
}

func faultTable(w io.Writer, reports []fault.Report) error {
	t := text.NewTable(w, "FAULT", "HOST", "STATE", "HITS", "SEED")
	for _, r := range reports {
		t.Row(r.Fault, r.Host, r.State, r.Hits, orBlank(r.Seed))
	}
	return t.Flush()
}

package main

import (
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/roced/roced/cmd/rocectl/internal/check"
	"github.com/roced/roced/cmd/rocectl/internal/text"
	"github.com/roced/roced/cmd/rocectl/internal/why"
	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/cause"
)

func init() { register(whyCommand) }

func whyCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:   "why",
		Short: "Say what makes no progress, and why",
		Long: `Why watches the node, or every host of a lab, for half a second. It names each program whose work
stands still, what it waits for and since when, and the cause at either end. The programs need no --check.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			hosts, err := hostsOf(cmd, g)
			if err != nil {
				return err
			}
			var nodes []why.Node
			for _, h := range hosts {
				nodes = append(nodes, why.Node{Host: h.Name, Admin: admin.NewClient(h.RunDir)})
			}
			report, err := why.Find(cmd.Context(), nodes)
			if err != nil {
				return err
			}
			if g.json {
				return printJSON(cmd.OutOrStdout(), report)
			}
			printStalls(cmd.OutOrStdout(), report)
			return nil
		},
	}
}

// printStalls fits on a screen: it shows the first stall of each kind in programs of one name, and counts the others.
func printStalls(w io.Writer, r *why.Report) {
	const mostShown = 6
	type likeness struct {
		kind           cause.Kind
		program, fault string
	}
	line := func(format string, args ...any) { fmt.Fprintln(w, text.Escape(fmt.Sprintf(format, args...))) }
	var order []likeness
	groups := map[likeness][]why.Stall{}
	for _, s := range r.Stalls {
		like := likeness{s.Kind, s.Program, s.Fault}
		if groups[like] == nil {
			order = append(order, like)
		}
		groups[like] = append(groups[like], s)
	}
	left := len(r.Stalls)
	for _, like := range order[:min(len(order), mostShown)] {
		group := groups[like]
		left -= len(group)
		line("%v: %s [%s]", group[0].End, group[0].Message, like.kind)
		if len(group) > 1 {
			var hosts []string
			for _, s := range group[1:] {
				hosts = append(hosts, s.Host)
			}
			line("    and %d more like it, on %s", len(group)-1, text.Few(hosts))
		}
		line("    fix: %s", check.Remedy(like.kind))
	}
	if left > 0 {
		line("and %d more, which rocectl why --json lists", left)
	}
	for _, problem := range r.Errors {
		line("no answer from %s", problem)
	}
	if len(r.Stalls)+len(r.Errors) == 0 {
		line("all is well: nothing stands still among %s on %s", text.Count(r.QPs, "QP"), text.Count(r.Hosts, "host"))
	}
	if len(r.Faults) > 0 {
		line("faults that are set: %s", strings.Join(r.Faults, " "))
	}
}

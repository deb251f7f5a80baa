package main

import (
	"strings"

	"github.com/spf13/cobra"

	"github.com/roced/roced/cmd/rocectl/internal/check"
	"github.com/roced/roced/cmd/rocectl/internal/text"
	"github.com/roced/roced/cmd/rocectl/internal/why"
	"github.com/roced/roced/internal/cause"
)

func whyCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:   "why",
		Short: "Say what makes no progress, and why",
		Long: `Why watches the node, or every host of a lab, for half a second. It names each program whose work
stands still, what it waits for and since when, and the cause at either end. The programs need no --check.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			nodes, err := g.nodes(cmd)
			if err != nil {
				return err
			}
			report, err := why.Find(cmd.Context(), nodes)
			if err != nil {
				return err
			}
			return show(g, report, stallTable)
		},
	}
}

// stallTable fits on a screen: it shows the first stall of each kind in programs of one name, and counts the others.
func stallTable(t *text.Table, r *why.Report) {
	const mostShown = 6
	type likeness struct {
		kind           cause.Kind
		program, fault string
	}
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
		t.Line("%v: %s [%s]", group[0].End, group[0].Message, like.kind)
		if len(group) > 1 {
			var hosts []string
			for _, s := range group[1:] {
				hosts = append(hosts, s.Host)
			}
			t.Line("    and %d more like it, on %s", len(group)-1, text.Few(hosts))
		}
		t.Line("    fix: %s", check.Remedy(like.kind))
	}
	if left > 0 {
		t.Line("and %d more, which rocectl why --json lists", left)
	}
	for _, problem := range r.Errors {
		t.Line("no answer from %s", problem)
	}
	if len(r.Stalls)+len(r.Errors) == 0 {
		t.Line("all is well: nothing stands still among %s on %s", text.Count(r.QPs, "QP"), text.Count(r.Hosts, "host"))
	}
	if len(r.Faults) > 0 {
		t.Line("faults that are set: %s", strings.Join(r.Faults, " "))
	}
}

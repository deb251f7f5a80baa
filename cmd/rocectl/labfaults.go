package main

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/roced/roced/cmd/rocectl/internal/lab"
	"github.com/roced/roced/internal/fault"
)

// The faults of a lab's command line, and what is needed to trust and to repeat a run.

func (o *labOptions) addFaults(ctx context.Context, l *lab.Lab) error {
	if len(o.faults) == 0 {
		return nil
	}
	for _, node := range l.Nodes(0) {
		reports, err := node.AddFaults(ctx, o.faults...)
		if err != nil {
			return fmt.Errorf("%s: %w", node.Host, err)
		}
		o.tellSeed(reports)
	}
	return nil
}

func (o *labOptions) tellSeed(reports []fault.Report) {
	if o.ownSeed && slices.ContainsFunc(reports, func(r fault.Report) bool { return r.Seed == o.Seed }) {
		say("--seed %d repeats this lab's faults", o.Seed)
		o.ownSeed = false
	}
}

// reportHits prints the hits of all faults that the lab has had. It returns an error if one has none, since a test that passed then has shown nothing.
func (o *labOptions) reportHits(l *lab.Lab) error {
	reports, err := l.Hits()
	o.tellSeed(reports)
	var texts []string
	hits := map[string]uint64{}
	for _, r := range reports {
		if _, listed := hits[r.Fault]; !listed {
			texts = append(texts, r.Fault)
		}
		hits[r.Fault] += r.Hits
	}
	for _, text := range texts {
		say("hits of %s: %d", text, hits[text])
	}
	if missed := slices.DeleteFunc(texts, func(text string) bool { return hits[text] > 0 }); len(missed) > 0 {
		return fmt.Errorf("%s never struck", strings.Join(missed, " and "))
	}
	return err
}

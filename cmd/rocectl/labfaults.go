package main

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/roced/roced/cmd/rocectl/internal/lab"
	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/fault"
)

// labFaults sets the faults of a lab's command line, and tells what is needed to trust and to repeat a run.
type labFaults struct {
	lab     *lab.Lab
	seed    uint64
	ownSeed bool // the lab chose it, and has yet to print it
}

func (f *labFaults) add(ctx context.Context, texts []string) error {
	if len(texts) == 0 {
		return nil
	}
	for _, h := range f.lab.Hosts {
		reports, err := admin.NewClient(h.RunDir).AddFaults(ctx, texts...)
		if err != nil {
			return fmt.Errorf("%s: %w", h.Name, err)
		}
		f.tellSeed(reports)
	}
	return nil
}

func (f *labFaults) tellSeed(reports []fault.Report) {
	if f.ownSeed && slices.ContainsFunc(reports, func(r fault.Report) bool { return r.Seed == f.seed }) {
		say("--seed %d repeats this lab's faults", f.seed)
		f.ownSeed = false
	}
}

// report prints the hits of all faults that the lab has had. It returns an error if one has none, since a test that passed then has shown nothing.
func (f *labFaults) report() error {
	reports, err := f.lab.Hits()
	f.tellSeed(reports)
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

// Command bench measures roced beside TCP, raw AF_XDP and the kernel's soft-RoCE. It is make bench.
//
// Speeds on a shared machine drift, so every round takes each figure once, and a ratio is always
// of two figures from the same round. The report gives medians over the rounds, with their ranges.
// The exit status says whether everything could be measured, not whether a target was met.
package main

import (
	"flag"
	"fmt"
	"log"
	"os"
	"regexp"
	"slices"
	"time"

	"github.com/roced/roced/internal/lab"
)

var (
	pattern  = flag.String("rows", "", "measure only the rows whose names match this `regexp`")
	list     = flag.Bool("list", false, "list the rows, and exit")
	repeats  = flag.Int("repeats", 3, "rounds")
	duration = flag.Duration("duration", time.Second, "length of each run of rocectl perf")
	patience = flag.Duration("patience", 5*time.Minute, "time to spend, in all, on repeating runs that other virtual machines disturbed")
	out      = flag.String("out", "build/bench", "`folder` for bench.json and bench.svg")
	extra    = flag.String("roced", "", "more `flags` for every roced")
	pin      = flag.Bool("pin", false, "give each side one core, as the ceilings have, in place of two cores for both")
)

// A round holds what each probe found, once.
type round map[*probe]reading

type bench struct{}

func (bench) Run() int {
	flag.Parse()
	chosen, err := regexp.Compile(*pattern)
	rows := slices.DeleteFunc(allRows(), func(r row) bool { return err != nil || !chosen.MatchString(r.name) })
	switch {
	case len(rows) == 0:
		log.Printf("-rows %q is no regular expression that matches a row; -list shows them", *pattern)
		return 2
	case *repeats < 1 || *duration <= 0 || flag.NArg() > 0:
		flag.Usage()
		return 2
	case *list:
		for _, r := range rows {
			fmt.Printf("%-24s %s\n", r.name, r.what)
		}
		return 0
	}

	rounds, ok := measure(rows)
	report := summarize(rows, rounds)
	report.print(os.Stdout)
	if err := report.save(*out); err != nil {
		log.Print(err)
		return 1
	}
	if !ok {
		log.Print("some figures could not be measured")
		return 1
	}
	return 0
}

// measure runs the rows' probes. Those in the guest come last, so that it does not disturb the others.
func measure(rows []row) (rounds []round, ok bool) {
	var onHost, inGuest []*probe
	for _, r := range rows {
		for _, p := range []*probe{r.base.probe, r.value.probe} {
			switch {
			case p == nil || slices.Contains(onHost, p) || slices.Contains(inGuest, p):
			case p.guest != nil:
				inGuest = append(inGuest, p)
			default:
				onHost = append(onHost, p)
			}
		}
	}
	for range *repeats {
		rounds = append(rounds, round{})
	}
	ok = true
	repeat := func(probes []*probe, run func(lab.T, *probe) reading) {
		for i, found := range rounds {
			for _, p := range probes {
				var got reading
				if lab.Within(func(t lab.T) { got = undisturbed(t, func() reading { return run(t, p) }) }) {
					found[p] = got
					log.Printf("round %d: %s: %v", i+1, p.name, got)
				} else {
					ok = false
				}
			}
		}
	}
	setUp := lab.Within(func(t lab.T) {
		lab.Product(t)
		repeat(onHost, func(t lab.T, p *probe) reading { return p.host(t) })
		if len(inGuest) > 0 {
			g := bootGuest(t)
			repeat(inGuest, func(t lab.T, p *probe) reading { return p.guest(t, g) })
		}
	})
	return rounds, ok && setUp
}

func main() {
	log.SetFlags(0)
	lab.Main(bench{})
}

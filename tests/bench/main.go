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

	"github.com/roced/roced/tests/testnet"
)

var (
	pattern  = flag.String("rows", "", "measure only the rows whose names match this `regexp`")
	list     = flag.Bool("list", false, "list the rows, and exit")
	repeats  = flag.Int("repeats", 3, "rounds")
	duration = flag.Duration("duration", time.Second/2, "length of each run of a program that takes one")
	patience = flag.Duration("patience", 5*time.Minute, "time to spend, in all, on repeating runs that other virtual machines disturbed")
	out      = flag.String("out", "build/bench", "`folder` for bench.json and bench.svg")
	extra    = flag.String("roced", "", "more `flags` for every roced")
	against  = flag.String("against", "", "also run roced from this `commit or folder` of programs, and compare")
	valkey   = flag.String("valkey", "", "`folder` with valkey-server and valkey-benchmark, built with BUILD_RDMA=yes")
	load     = flag.Int("load", 0, "other `processes` that spin on the two cores during every run")
	pin      = flag.Bool("pin", false, "give each side one core, as the ceilings have, in place of two cores for both")
)

type bench struct{}

func (bench) Run() int {
	flag.Parse()
	chosen, err := regexp.Compile(*pattern)
	rows := slices.DeleteFunc(allRows(), func(r row) bool { return err != nil || !chosen.MatchString(r.name) })
	switch {
	case len(rows) == 0:
		log.Printf("-rows %q is no regular expression that matches a row; -list shows them", *pattern)
		return 2
	case *repeats < 1 || *duration <= 0 || *load < 0 || flag.NArg() > 0:
		flag.Usage()
		return 2
	case *list:
		for _, r := range rows {
			fmt.Printf("%-24s %s\n", r.name, r.what)
		}
		return 0
	}

	rounds, ok := measure(rows)
	report := summarize(rows, rounds, *against)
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

func main() {
	log.SetFlags(0)
	testnet.Main(bench{})
}

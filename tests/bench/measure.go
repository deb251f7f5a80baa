package main

import (
	"log"
	"os"
	"slices"
	"time"

	"github.com/roced/roced/tests/testnet"
)

// A run is a probe on one version of roced.
type run struct {
	*probe
	source string // a commit or a folder; empty for this tree
}

func (r run) String() string {
	if r.source == "" {
		return r.name
	}
	return r.name + " on " + r.source
}

// A round holds what each run found, once.
type round map[run]reading

// A version is a folder with roced, rocectl and the preload library.
type version string

const connectRate = "tests/bench/connect-rate"

func buildVersion(t testnet.T, source string) version {
	if source == "" {
		testnet.Build(t, connectRate)
		return version(testnet.Product(t))
	}
	if info, err := os.Stat(source); err != nil || !info.IsDir() {
		return version(testnet.Commit(t, source, connectRate))
	}
	return version(reachableCopy(t, source, "roced", "rocectl", "libroced-preload.so"))
}

// pair makes two hosts that run this version.
func (v version) pair(t testnet.T, link testnet.Link) (a, b *testnet.Host) {
	a, b = testnet.Pair(t, link)
	return a.Using(string(v)), b.Using(string(v))
}

// plan returns the runs that the rows need. Each group has the runs of one probe.
func plan(rows []row) (onHost, inGuest [][]run) {
	add := func(r run) {
		groups := &onHost
		if r.guest != nil {
			groups = &inGuest
		}
		i := slices.IndexFunc(*groups, func(group []run) bool { return group[0].probe == r.probe })
		if i < 0 {
			*groups = append(*groups, []run{r})
		} else if !slices.Contains((*groups)[i], r) {
			(*groups)[i] = append((*groups)[i], r)
		}
	}
	for _, r := range rows {
		if r.base.probe != nil {
			add(r.base.run)
		}
		add(r.value.run)
		if r.value.compared {
			add(run{r.value.probe, *against})
		}
	}
	return onHost, inGuest
}

// measure does the rows' runs. Those in the guest come last, so that it does not disturb the others.
func measure(rows []row) (rounds []round, ok bool) {
	onHost, inGuest := plan(rows)
	for range *repeats {
		rounds = append(rounds, round{})
	}
	ok = true
	repeat := func(groups [][]run, do func(testnet.T, run) reading) {
		for i, found := range rounds {
			for _, r := range slices.Concat(groups...) {
				var got reading
				start := time.Now()
				if !testnet.Within(func(t testnet.T) {
					startLoad(t)
					got = undisturbed(t, func() reading { return do(t, r) })
				}) {
					ok = false
					continue
				}
				found[r] = got
				log.Printf("round %d: %v: %v (%.1f s)", i+1, r, got, time.Since(start).Seconds())
			}
			for _, group := range groups {
				slices.Reverse(group) // so that no version always goes first
			}
		}
	}
	setUp := testnet.Within(func(t testnet.T) {
		versions := map[string]version{"": buildVersion(t, "")}
		for _, r := range slices.Concat(slices.Concat(onHost, inGuest)...) {
			if versions[r.source] == "" {
				versions[r.source] = buildVersion(t, r.source)
			}
		}
		repeat(onHost, func(t testnet.T, r run) reading { return r.host(t, versions[r.source]) })
		if len(inGuest) > 0 {
			g := bootGuest(t)
			repeat(inGuest, func(t testnet.T, r run) reading { return r.guest(t, versions[r.source], g) })
		}
	})
	return rounds, ok && setUp
}

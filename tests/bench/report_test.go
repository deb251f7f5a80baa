package main

import (
	"encoding/xml"
	"strings"
	"testing"
)

func TestRatiosArePairedByRound(t *testing.T) {
	ours, theirs, broken := &probe{name: "ours"}, &probe{name: "theirs"}, &probe{name: "broken"}
	var rounds []round
	for _, pair := range [][2]float64{{1, 4}, {6, 2}, {5, 10}} {
		rounds = append(rounds, round{{probe: ours}: {gbps: pair[0]}, {probe: theirs}: {gbps: pair[1]}})
	}
	rounds[0][run{probe: broken}] = reading{gbps: 100}
	against := func(r row) row {
		r.value, r.base = ours.in(gbps), theirs.in(gbps)
		return r
	}
	rep := summarize([]row{
		against(row{must: 0.5, goal: 1, size: 64}),
		against(row{must: 0.6, goal: 1, size: 4096}),
		against(row{must: 1, goal: 0.5, lower: true}),
		{value: ours.in(gbps), must: 5},
		{value: broken.in(gbps), must: 5},
	}, rounds, "")

	if got := rep.Rows[0].Ratio.String(); got != "0.5 (0.25-3)" {
		t.Errorf("ratio %s; that of the medians would be 1.25", got)
	}
	for i, want := range []string{"must", "MISS", "goal", "must", "FAILED"} {
		if got := rep.Rows[i].Verdict; got != want {
			t.Errorf("row %d: %q, want %q", i, got, want)
		}
	}
	plot := rep.plot()
	if err := xml.Unmarshal([]byte(plot), new(any)); err != nil || strings.Count(plot, "<circle") != 4 || strings.Contains(plot, "%!") {
		t.Errorf("%v in:\n%s", err, plot)
	}
}

func TestGainAboveOneIsBetter(t *testing.T) {
	p := &probe{compared: true}
	rep := summarize([]row{
		{value: p.in(gbps)},
		{value: p.in(micros), lower: true},
		{value: p.in(percentCPU), lower: true, negligible: 0.5},
	}, []round{{
		{probe: p}: {gbps: 4, micros: 4, percentCPU: 0.2},
		{p, "old"}: {gbps: 2, micros: 2, percentCPU: 0.1},
	}}, "old")
	for i, want := range []float64{2, 0.5, 1} {
		if got := rep.Rows[i]; got.Gain.Median != want || got.Slower != (want < 1) {
			t.Errorf("row %d: gain %v, slower %t; want a gain of %v", i, got.Gain, got.Slower, want)
		}
	}
}

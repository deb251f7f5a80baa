package controlplane

import (
	"strings"
	"testing"
	"time"

	"github.com/roced/roced/dataplane"
)

func TestDeafness(t *testing.T) {
	type sample struct {
		atMillis                   int
		steered, arrived, noSocket uint64
	}
	for name, c := range map[string]struct {
		samples []sample
		want    string // of the last; no earlier one has a cause
	}{
		"silence":                    {[]sample{{0, 0, 0, 0}, {2000, 0, 0, 0}, {4000, 0, 0, 0}}, ""},
		"traffic, and then silence":  {[]sample{{0, 9, 9, 0}, {2000, 20, 20, 0}, {4000, 20, 20, 0}, {6000, 20, 20, 0}}, ""},
		"a frame is on its way":      {[]sample{{0, 1, 0, 0}, {10, 1, 0, 0}, {2000, 2, 1, 0}, {4000, 2, 2, 0}}, ""},
		"nothing ever arrives":       {[]sample{{0, 3, 0, 0}, {2000, 3, 0, 0}}, "never gives them"},
		"nothing arrives any longer": {[]sample{{0, 9, 9, 0}, {2000, 12, 9, 0}, {4000, 15, 9, 0}}, "never gives them"},
		"one queue has no socket":    {[]sample{{0, 9, 9, 0}, {2000, 20, 20, 1}}, "no AF_XDP socket"},
	} {
		var d deafness
		start := time.Now()
		for i, s := range c.samples {
			got := d.observe(start.Add(time.Duration(s.atMillis)*time.Millisecond), dataplane.Progress{Steered: s.steered, Arrived: s.arrived, NoSocket: s.noSocket})
			if wanted := i == len(c.samples)-1 && c.want != ""; wanted != (got != "") || wanted && !strings.Contains(got, c.want) {
				t.Errorf("%s: sample %d gives %q", name, i, got)
			}
		}
	}
}

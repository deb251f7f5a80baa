package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"text/tabwriter"
	"time"

	"golang.org/x/sys/unix"
)

// A spread sums up the rounds.
type spread struct {
	Median  float64   `json:"median"`
	Min     float64   `json:"min"`
	Max     float64   `json:"max"`
	Samples []float64 `json:"samples"`
}

func spreadOf(samples []float64) *spread {
	n := len(samples)
	if n == 0 {
		return nil
	}
	sorted := slices.Sorted(slices.Values(samples))
	return &spread{(sorted[(n-1)/2] + sorted[n/2]) / 2, sorted[0], sorted[n-1], samples}
}

func (s *spread) String() string {
	if s == nil {
		return "-"
	}
	return fmt.Sprintf("%s (%s-%s)", short(s.Median), short(s.Min), short(s.Max))
}

// short gives three digits, and no exponent for a large number.
func short(v float64) string {
	if v >= 100 {
		return fmt.Sprintf("%.0f", v)
	}
	return fmt.Sprintf("%.3g", v)
}

type result struct {
	Name      string  `json:"name"`
	What      string  `json:"what"`
	Size      int     `json:"size,omitempty"`
	Unit      string  `json:"unit"`
	Value     *spread `json:"value"`
	BaseName  string  `json:"base_name,omitempty"`
	Base      *spread `json:"base,omitempty"`
	Ratio     *spread `json:"ratio,omitempty"`
	Must      float64 `json:"must,omitempty"`
	Goal      float64 `json:"goal,omitempty"`
	Lower     bool    `json:"lower_is_better"`
	Disturbed int     `json:"disturbed_rounds"`  // in which other machines took time from either figure
	Verdict   string  `json:"verdict,omitempty"` // goal, must, MISS or FAILED

	// With -against:
	Old    *spread `json:"old,omitempty"`
	Gain   *spread `json:"gain,omitempty"` // over Old; above 1 is better
	Slower bool    `json:"slower,omitempty"`
}

type report struct {
	Time    time.Time `json:"time"`
	Machine string    `json:"machine"`
	Rounds  int       `json:"rounds"`
	Against string    `json:"against,omitempty"`
	Load    int       `json:"load,omitempty"`
	Rows    []result  `json:"rows"`
}

func machine() string {
	var name unix.Utsname
	_ = unix.Uname(&name) // fails only on a bad pointer
	info, _ := os.ReadFile("/proc/cpuinfo")
	cpu := runtime.GOARCH
	if model := regexp.MustCompile(`model name\s*: (.*)`).FindSubmatch(info); model != nil {
		cpu = string(model[1])
	}
	return fmt.Sprintf("%s, %d cores, Linux %s", cpu, runtime.NumCPU(), unix.ByteSliceToString(name.Release[:]))
}

func summarize(rows []row, rounds []round, old string) report {
	rep := report{Time: time.Now().UTC().Truncate(time.Second), Machine: machine(), Rounds: len(rounds), Against: old, Load: *load}
	for _, r := range rows {
		var values, bases, ratios []float64
		disturbed := 0
		for _, found := range rounds {
			if max(found[r.value.run][percentStolen], found[r.base.run][percentStolen]) > maxStolen {
				disturbed++
			}
			value, hasValue := found[r.value.run][r.value.unit]
			base := found[r.base.run][r.base.unit]
			if hasValue {
				values = append(values, value)
			}
			if base > 0 {
				bases = append(bases, base)
			}
			if r.asSpeed {
				value, base = base, value
			}
			if hasValue && base > 0 && (value > 0 || !r.asSpeed) {
				ratios = append(ratios, value/base)
			}
		}
		res := result{
			Name: r.name, What: r.what, Size: r.size, Unit: r.value.unit, Must: r.must, Goal: r.goal, Lower: r.lower && !r.asSpeed,
			Value: spreadOf(values), Base: spreadOf(bases), Ratio: spreadOf(ratios), Disturbed: disturbed,
		}
		judged := res.Value
		if r.base.probe != nil {
			res.BaseName, judged = r.base.String(), res.Ratio
		}
		res.Verdict = r.verdict(judged, len(rounds))
		if old != "" && r.value.compared {
			res.Old, res.Gain = r.compare(rounds, old)
			res.Slower = res.Gain != nil && res.Gain.Median < leastGain
		}
		rep.Rows = append(rep.Rows, res)
	}
	return rep
}

// leastGain is the gain below which a row counts as slower.
const leastGain = 0.9

// compare returns the row's value on another version, and how many times better this one is.
func (r row) compare(rounds []round, version string) (old, gain *spread) {
	var olds, gains []float64
	for _, found := range rounds {
		ours, hasOurs := found[r.value.run][r.value.unit]
		theirs, hasTheirs := found[run{r.value.probe, version}][r.value.unit]
		if !hasTheirs {
			continue
		}
		olds = append(olds, theirs)
		ours, theirs = max(ours, r.negligible), max(theirs, r.negligible)
		if r.lower {
			ours, theirs = theirs, ours
		}
		if hasOurs && theirs > 0 {
			gains = append(gains, ours/theirs)
		}
	}
	return spreadOf(olds), spreadOf(gains)
}

func (r row) verdict(s *spread, rounds int) string {
	meets := func(target float64) bool {
		if r.lower && !r.asSpeed {
			return target > 0 && s.Median <= target
		}
		return target > 0 && s.Median >= target
	}
	switch {
	case s == nil || len(s.Samples) < rounds:
		return "FAILED"
	case meets(r.goal):
		return "goal"
	case meets(r.must):
		return "must"
	case r.must > 0:
		return "MISS"
	}
	return ""
}

func (rep report) print(w io.Writer) {
	_, _ = fmt.Fprintf(w, "\n%s. Median (range) of %d rounds, beside %d spinning processes.\n\n", rep.Machine, rep.Rounds, rep.Load)
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, "ROW\tVALUE\tUNIT\tAGAINST\tITS VALUE\tRATIO\tMUST\tGOAL\tMEETS\tDISTURBED")
	for _, r := range rep.Rows {
		target := func(v float64) string {
			switch {
			case v == 0:
				return "-"
			case r.Lower:
				return "<=" + short(v)
			}
			return short(v)
		}
		_, _ = fmt.Fprintf(table, "%s\t%v\t%s\t%s\t%v\t%v\t%s\t%s\t%s\t%d\n",
			r.Name, r.Value, r.Unit, cmp.Or(r.BaseName, "-"), r.Base, r.Ratio, target(r.Must), target(r.Goal), cmp.Or(r.Verdict, "-"), r.Disturbed)
	}
	_ = table.Flush()
	if rep.Against != "" {
		rep.printGains(w)
	}
}

func (rep report) printGains(w io.Writer) {
	_, _ = fmt.Fprintf(w, "\nAgainst %s. A gain above 1 is better.\n\n", rep.Against)
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, "ROW\tNEW\tOLD\tUNIT\tGAIN\t")
	for _, r := range rep.Rows {
		remark := ""
		if r.Slower {
			remark = "SLOWER"
		}
		if r.Old != nil {
			_, _ = fmt.Fprintf(table, "%s\t%v\t%v\t%s\t%v\t%s\n", r.Name, r.Value, r.Old, r.Unit, r.Gain, remark)
		}
	}
	_ = table.Flush()
}

func (rep report) save(dir string) error {
	text, err := json.MarshalIndent(rep, "", "  ")
	return errors.Join(err, os.MkdirAll(dir, 0o755),
		os.WriteFile(filepath.Join(dir, "bench.json"), append(text, '\n'), 0o644),
		os.WriteFile(filepath.Join(dir, "bench.svg"), []byte(rep.plot()), 0o644))
}

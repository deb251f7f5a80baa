package main

import (
	"fmt"
	"html"
	"math"
	"strings"
)

// The geometry of a panel, in pixels.
const (
	panelWidth, panelHeight  = 340, 300
	left, right, top, bottom = 50, 320, 36, 240
	rocedColour, tcpColour   = "#0072b2", "#d55e00"
)

// plot draws the rows that have a size: a panel for each unit, with logarithmic axes.
func (rep report) plot() string {
	var svg strings.Builder
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="11">`+"\n", 3*panelWidth, panelHeight)
	svg.WriteString(`<rect width="100%" height="100%" fill="white"/>` + "\n")
	for i, panel := range []struct{ unit, title string }{
		{gbps, "Bandwidth, Gbit/s"}, {micros, "One-way latency, µs"}, {cpuPerGB, "CPU seconds per gigabyte, both ends"},
	} {
		var rows []result
		for _, r := range rep.Rows {
			if r.Size > 0 && r.Unit == panel.unit && r.Ratio != nil && r.Value.Min > 0 {
				rows = append(rows, r)
			}
		}
		fmt.Fprintf(&svg, `<g transform="translate(%d)"><text x="%d" y="22" font-size="13">%s</text>`+"\n", i*panelWidth, left, panel.title)
		if len(rows) > 0 {
			drawPanel(&svg, rows)
		}
		svg.WriteString("</g>\n")
	}
	fmt.Fprintf(&svg, `<text x="%d" y="286"><tspan fill="%s">● roced</tspan><tspan dx="12" fill="%s">● TCP</tspan>`+
		`<tspan dx="12">By message size in bytes, on a veth pair. Medians and ranges of %d rounds. %s.</tspan></text>`+"\n</svg>\n",
		left, rocedColour, tcpColour, rep.Rounds, html.EscapeString(rep.Machine))
	return svg.String()
}

// logScale maps lo and hi to the pixels from and to.
func logScale(lo, hi, from, to float64) func(float64) float64 {
	return func(v float64) float64 { return from + (to-from)*math.Log(v/lo)/math.Log(hi/lo) }
}

func drawPanel(svg *strings.Builder, rows []result) {
	lo, hi := math.Inf(1), 0.0
	for _, r := range rows {
		lo, hi = min(lo, r.Value.Min, r.Base.Min), max(hi, r.Value.Max, r.Base.Max)
	}
	first, last := int(math.Floor(math.Log10(lo))), int(math.Floor(math.Log10(hi)))+1
	y := logScale(math.Pow10(first), math.Pow10(last), bottom, top)
	x := logScale(float64(rows[0].Size)/1.5, float64(rows[len(rows)-1].Size)*1.5, left, right)
	for power := first; power <= last; power++ {
		fmt.Fprintf(svg, `<path d="M%d %.1fH%d" stroke="#ddd"/><text x="%d" y="%.1[2]f" dy="4" text-anchor="end">%[5]g</text>`+"\n",
			left, y(math.Pow10(power)), right, left-6, math.Pow10(power))
	}
	var ours, theirs string
	point := func(at float64, s *spread, colour string) string {
		fmt.Fprintf(svg, `<path d="M%.1f %.1fV%.1f" stroke="%s"/><circle cx="%.1[1]f" cy="%.1[5]f" r="3" fill="%[4]s"/>`+"\n",
			at, y(s.Min), y(s.Max), colour, y(s.Median))
		return fmt.Sprintf("%.1f,%.1f ", at, y(s.Median))
	}
	for _, r := range rows {
		at := x(float64(r.Size))
		fmt.Fprintf(svg, `<text x="%.1f" y="%d" text-anchor="middle">%s</text>`+"\n", at, bottom+16, sizeName(r.Size))
		ours += point(at, r.Value, rocedColour)
		theirs += point(at, r.Base, tcpColour)
	}
	const line = `<polyline points="%s" fill="none" stroke="%s" stroke-width="1.5"/>` + "\n"
	fmt.Fprintf(svg, line+line, ours, rocedColour, theirs, tcpColour)
}

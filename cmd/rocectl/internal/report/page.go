package report

import (
	_ "embed"
	"fmt"
	"html/template"
	"io"
	"maps"
	"math"
	"slices"

	"github.com/go-analyze/charts"

	"github.com/roced/roced/cmd/rocectl/internal/text"
	"github.com/roced/roced/cmd/rocectl/internal/timeline"
)

//go:embed page.html
var pageText string

// mostSeries is how many lines or bars a chart can tell apart.
const mostSeries = 6

// WritePage writes one page with no script, whose charts are SVG.
func (r *Report) WritePage(w io.Writer) error {
	page, err := template.New("page").Funcs(template.FuncMap{
		"text": func(v any) string { return text.Escape(fmt.Sprint(v)) }, "bytes": text.Bytes,
	}).Parse(pageText)
	if err != nil {
		return err
	}
	hosts, matrix := r.matrix()
	figures := map[string]template.HTML{}
	for name, draw := range map[string]func(*charts.Painter) error{"bandwidth": r.drawBandwidth, "sizes": r.drawSizes, "latencies": r.drawLatencies, "waits": r.drawWaits} {
		if len(r.Operations) == 0 {
			break
		}
		p := charts.NewPainter(charts.PainterOptions{OutputFormat: charts.ChartOutputSVG, Width: 620, Height: 300})
		if err := draw(p); err != nil {
			return fmt.Errorf("draw the %s: %w", name, err)
		}
		svg, err := p.Bytes()
		if err != nil {
			return err
		}
		figures[name] = template.HTML(svg) // the library escapes its texts
	}
	return page.Execute(w, map[string]any{
		"Report": r, "Headline": r.headline(), "Operations": r.operationTable(), "Events": r.eventTable(),
		"Hosts": hosts, "Matrix": matrix, "Charts": figures,
	})
}

type cell struct {
	Traffic
	Shade float64 // from 0 to 1
}

// matrix has the hosts of the heaviest traffic, and a row of cells for each.
func (r *Report) matrix() (hosts []string, rows [][]cell) {
	const mostHosts = 16
	for _, way := range r.Traffic {
		for _, host := range []string{way.From, way.To} {
			if len(hosts) < mostHosts && !slices.Contains(hosts, host) {
				hosts = append(hosts, host)
			}
		}
	}
	slices.SortFunc(hosts, text.CompareNames)
	for range hosts {
		rows = append(rows, make([]cell, len(hosts)))
	}
	for _, way := range r.Traffic {
		if from, to := slices.Index(hosts, way.From), slices.Index(hosts, way.To); from >= 0 && to >= 0 {
			rows[from][to] = cell{way, math.Round(60*float64(way.Bytes)/float64(max(r.Traffic[0].Bytes, 1))) / 100}
		}
	}
	return hosts, rows
}

func legend(names []string) charts.LegendOption {
	for i := range names {
		names[i] = text.Escape(names[i])
	}
	return charts.LegendOption{SeriesNames: names, OverlayChart: new(false)}
}

func percentAxis() []charts.ValueAxisOption {
	return []charts.ValueAxisOption{{
		Min: new(0.0), Max: new(100.0), LabelCount: 6, RangeValuePaddingScale: new(0.0),
		ValueFormatter: func(v float64) string { return fmt.Sprintf("%.0f%%", v) },
	}}
}

// drawBandwidth has a line for each host, or one for all if they are many. It leaves out the silence at both ends.
func (r *Report) drawBandwidth(p *charts.Painter) error {
	s, names := r.trace, slices.Clone(r.Hosts)
	if len(names) > mostSeries {
		names = []string{"all hosts"}
	}
	first, last := math.MaxInt, 0
	for _, h := range s.Hosts {
		for at, bytes := range h.Payload {
			if bytes > 0 {
				first, last = min(first, max(at-1, 0)), max(last, at+1)
			}
		}
	}
	if last == 0 {
		return nil
	}
	var lines [][]float64
	for range names {
		lines = append(lines, make([]float64, last-first+1))
	}
	for i, h := range s.Hosts {
		for at := first; at < min(last, len(h.Payload)); at++ {
			lines[min(i, len(names)-1)][at-first] += 8 * float64(h.Payload[at]) / float64(s.Interval) / 1e3
		}
	}
	o := charts.NewLineChartOptionWithData(lines)
	digits := min(max(7-int(math.Log10(float64(last-first)*float64(s.Interval))), 0), 6) // enough to tell the labels apart
	for i := range o.XAxis.Labels {
		o.XAxis.Labels[i] = fmt.Sprintf("%.*fs", digits, float64(first+i)*float64(s.Interval)/1e6)
	}
	o.XAxis.LabelCount, o.XAxis.BoundaryGap, o.Legend = 6, new(false), legend(names)
	o.YAxis = []charts.YAxisOption{{Min: new(0.0), PreferNiceIntervals: new(true), ValueFormatter: func(v float64) string { return fmt.Sprintf("%.3g", v) }}}
	o.Symbol, o.LineStrokeWidth = charts.Symbol{Shape: charts.SymbolNone}, 1.5
	return p.LineChart(o)
}

// drawSpread draws the share of each operation's requests in each range of powers of two. The ranges are few enough for each to have its label.
func (r *Report) drawSpread(p *charts.Painter, countsOf func(*Operation) map[int]float64, label func(power int) string) error {
	var names []string
	var counts []map[int]float64
	var powers []int
	for _, op := range r.Operations[:min(len(r.Operations), mostSeries)] {
		if c := countsOf(op); len(c) > 0 {
			names, counts, powers = append(names, op.Op), append(counts, c), slices.AppendSeq(powers, maps.Keys(c))
		}
	}
	if len(powers) == 0 {
		return nil
	}
	bars := make([][]float64, len(counts))
	var labels []string
	const mostRanges = 9
	low, high := slices.Min(powers), slices.Max(powers)
	step := (high-low)/mostRanges + 1
	for top := high - (high-low)/step*step; top <= high; top += step {
		labels = append(labels, label(top))
		for i, c := range counts {
			var all, within float64
			for power, n := range c {
				all += n
				if top-step < power && power <= top {
					within += n
				}
			}
			bars[i] = append(bars[i], 100*within/all)
		}
	}
	o := charts.NewBarChartOptionWithData(bars)
	o.CategoryAxis.Labels, o.ValueAxis, o.Legend, o.BarMargin = labels, percentAxis(), legend(names), new(0.0)
	o.CategoryAxis.LabelCount, o.CategoryAxis.LabelFontStyle.FontSize = len(labels), 10
	return p.BarChart(o)
}

func (r *Report) drawSizes(p *charts.Painter) error {
	return r.drawSpread(p, func(op *Operation) map[int]float64 { return op.sizes }, func(power int) string { return text.Bytes(1 << power) })
}

func (r *Report) drawLatencies(p *charts.Painter) error {
	const longest = 40
	return r.drawSpread(p, func(op *Operation) map[int]float64 {
		counts := map[int]float64{}
		for _, latency := range op.times.latency {
			counts[min(int(math.Ceil(math.Log2(max(float64(latency), 1)))), longest)]++
		}
		return counts
	}, func(power int) string { return duration(timeline.Micros(uint64(1) << power)) })
}

func (r *Report) drawWaits(p *charts.Painter) error {
	var names []string
	bars := make([][]float64, 3)
	for _, op := range slices.Backward(r.Operations[:min(len(r.Operations), mostSeries)]) {
		if whole := op.Queued + op.OnWire + op.Unpolled; whole > 0 {
			names = append(names, text.Escape(op.Op))
			for i, part := range []timeline.Micros{op.Queued, op.OnWire, op.Unpolled} {
				bars[i] = append(bars[i], math.Floor(float64(1000*part/whole))/10) // so that the sum fits the axis
			}
		}
	}
	if len(names) == 0 {
		return nil
	}
	o := charts.NewBarChartOptionWithData(bars)
	o.Horizontal, o.StackSeries, o.CategoryAxis.Labels, o.ValueAxis = true, new(true), names, percentAxis()
	o.Legend = legend([]string{"queued", "on the wire", "unpolled"})
	return p.BarChart(o)
}

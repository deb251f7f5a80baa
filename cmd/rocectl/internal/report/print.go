package report

import (
	"fmt"
	"strconv"

	"github.com/roced/roced/cmd/rocectl/internal/text"
	"github.com/roced/roced/cmd/rocectl/internal/timeline"
)

// duration gives three digits and a unit.
func duration(m timeline.Micros) string {
	value, unit := float64(m), "µs"
	switch {
	case m == 0:
		return "-"
	case m >= 999_500:
		value, unit = value/1e6, "s"
	case m >= 999.5:
		value, unit = value/1e3, "ms"
	}
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(value, 'g', 3, 64), 64) // it is a number
	return strconv.FormatFloat(rounded, 'f', -1, 64) + unit
}

// table is for the terminal and the page alike. Its first row is the heading.
type table [][]any

func (r *Report) headline() string {
	return fmt.Sprintf("%s on %s, for %s", text.Count(len(r.Programs), "program"), text.Count(len(r.Hosts), "host"), duration(r.Duration))
}

func (r *Report) operationTable() table {
	t := table{{"OPERATION", "COUNT", "FAILED", "BYTES", "P50", "P99", "MAX", "QUEUED", "WIRE", "UNPOLLED"}}
	for _, op := range r.Operations {
		t = append(t, []any{
			op.Op, op.Count, op.Failed, text.Bytes(op.Bytes), duration(op.Median), duration(op.P99), duration(op.Max),
			duration(op.Queued), duration(op.OnWire), duration(op.Unpolled),
		})
	}
	return t
}

func (r *Report) trafficTable() table {
	t := table{{"FROM", "TO", "BYTES", "MESSAGES"}}
	for _, way := range r.Traffic {
		t = append(t, []any{way.From, way.To, text.Bytes(way.Bytes), way.Messages})
	}
	return t
}

func (r *Report) eventTable() table {
	t := table{{"VERB OR EVENT", "COUNT", "TIME"}}
	for _, e := range r.Events {
		t = append(t, []any{e.Name, e.Count, duration(e.Time)})
	}
	return t
}

// Table lays a report out for a terminal, with the first rows of the longer tables.
func Table(out *text.Table, r *Report) {
	const mostRows = 8
	out.Line("%s", r.headline())
	for _, t := range []table{r.operationTable(), r.trafficTable(), r.eventTable()} {
		if len(t) == 1 {
			continue
		}
		out.Row()
		for _, row := range t[:min(len(t), 1+mostRows)] {
			out.Row(row...)
		}
		if more := len(t) - 1 - mostRows; more > 0 {
			out.Line("and %d more", more)
		}
	}
	out.Row()
	for _, remark := range r.Remarks {
		out.Line("%s: %s [%s]", remark.Who(), remark.Figure, remark.Kind)
		out.Line("    %s", remark.Advice)
	}
	if len(r.Remarks) == 0 {
		out.Line("No remarks.")
	}
	for _, f := range r.Faults {
		out.Line("The fault %s struck %s.", f.Fault, text.Count(int(f.Hits), "time"))
	}
	for _, what := range r.LeftOut {
		out.Line("The trace leaves out %s.", what)
	}
}
